"""Runs the selected benchmarks in rounds, and reports them. Start it by scripts/bench."""
import argparse
import itertools
import shlex
import sys

import chart
import stall
import tables
from catalogue import TESTS
from goals import verdicts
from heats import heats, run_heat
from options import parse_arguments, venue_of
from results import FIGURE, Results
from support.network import restart_isolated
from support.process import run_main
from support.product import simulator


def show_progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def measure(args: argparse.Namespace) -> Results:
    if not args.hosts:
        restart_isolated(simulator("run", "--"))
    venue = venue_of(args)
    results = Results(venue.describe(), shlex.join(["scripts/bench", *sys.argv[1:]]),
                      f"Medians of {args.rounds} x {args.duration} s; server on CPU "
                      f"{args.cpus[0]}, client on CPU {args.cpus[1]}, unless a test shares both.",
                      {test: TESTS[test].unit for test in args.plan})
    # Every other round is backwards, so that no contender always follows the same one.
    schedule = [(number, test, heat) for number in range(args.rounds)
                for test, names in args.plan.items()
                for heat in heats(TESTS[test], names, venue)[::-1 if number % 2 else 1]]
    for index, (number, test, heat) in enumerate(schedule, 1):
        runs = run_heat(number, test, heat, venue, args.duration)
        results.runs += runs
        verdict = (f"{', '.join(heat)} FAILED: {runs[0].error}" if runs[0].error else
                   ", ".join(f"{run.contender} {run.figures[FIGURE]:.3f}" for run in runs))
        show_progress(f"[{index}/{len(schedule)}] {test}: {verdict}")
    for step, count in itertools.product(args.steps if args.stall else (), args.connections):
        results.stalls.append(stall.measure(step, count, args.rounds))
        error = results.stalls[-1].error
        show_progress(f"stall: {step}, {count} connections{f' FAILED: {error}' if error else ''}")
    return results


def main() -> int:
    args = parse_arguments()
    results = Results.load(args.load) if args.load else measure(args)
    if args.json:
        args.json.write_text(results.as_json(verdicts(results)))
    print(tables.report(results))
    if args.chart:
        args.chart.write_text(chart.draw(results), encoding="utf-8")
    return int(not results.all_passed)


run_main("bench", main)
