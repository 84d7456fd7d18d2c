"""Runs the contenders of one test: one after another, or several at once and in turns."""
import concurrent.futures
import functools
from collections.abc import Sequence

from catalogue import TESTS, Test
from contenders import CONTENDERS, Link
from results import FIGURE, Run
from rota import Rota
from support.process import Failure, require, until
from support.workloads import Outcome
from trial import Trial
from venue import Venue
from witness import Witness


def heats(test: Test, names: Sequence[str], venue: Venue) -> list[list[str]]:
    """The groups that run together. Kernel TCP would spoil the others' witness."""
    def heat_of(name: str) -> object:
        link = CONTENDERS[name].link
        if not test.in_turns or venue.is_remote:
            return name
        if test.kernel_share is None:
            return None
        return name if link is Link.KERNEL else link

    groups: dict[object, list[str]] = {}
    for name in names:
        groups.setdefault(heat_of(name), []).append(name)
    return list(groups.values())


def _run_in_turns(test: Test, trials: Sequence[Trial], rota: Rota) -> list[Outcome]:
    def run_team(trial: Trial) -> Outcome:
        # sockperf waits for two seconds before it starts, and the bare programs do not.
        if trial.contender.is_bare and not all(other.contender.is_bare for other in trials):
            until(lambda: rota.anyone_said("Starting test"), "sockperf to start", 20)
        return test.workload(trial)

    with rota, concurrent.futures.ThreadPoolExecutor(len(trials)) as pool:
        return list(pool.map(run_team, trials))


def _measure(test: Test, names: Sequence[str], venue: Venue,
             seconds: int) -> list[dict[str, float]]:
    witness, rota = Witness([venue.server, venue.client]), Rota()
    trials = [Trial(venue, CONTENDERS[name], seconds * len(names), witness,
                    functools.partial(rota.add, name), len(names)) for name in names]
    outcomes = _run_in_turns(test, trials, rota) if len(trials) > 1 else [test.workload(trials[0])]
    witnessed = {}
    if test.kernel_share is not None and CONTENDERS[names[0]].link is not Link.KERNEL:
        share = witness.kernel_bytes() / min(outcome.payload for outcome in outcomes)
        require(share < test.kernel_share,
                f"not offloaded: the kernel carried {share:.1%} of the payload's size")
        witnessed["kernel_share"] = share
    return [{FIGURE: outcome.figure, **outcome.details, **trial.cpu_seconds(), **witnessed}
            for trial, outcome in zip(trials, outcomes)]


def run_heat(number: int, test: str, names: Sequence[str], venue: Venue, seconds: int) -> list[Run]:
    runs = [Run(number, test, name, venue.label(CONTENDERS[name].link)) for name in names]
    try:
        for run, figures in zip(runs, _measure(TESTS[test], names, venue, seconds)):
            run.figures = figures
    except Failure as failure:
        for run in runs:
            run.error = str(failure)
    return runs
