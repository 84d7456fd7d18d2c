"""The results as text."""
import itertools
import statistics
from collections.abc import Collection, Iterator, Sequence

from catalogue import SWEEP, TESTS
from contenders import CONTENDERS
from goals import GOALS, verdicts
from results import FIGURE, Results, Run, Stall

PEERS = ("tcp", "unix", "rsocket", "verbs")
COLUMNS = {
    "p99_us": "p99 us", "setup_mib": "MiB", "idle_kib_each": "idle KiB each",
    "idle_cpu_percent": "idle CPU %", "epoll_ns": "epoll_wait ns", "round_us": "round us",
    "added_ns": "added ns", "idle_own_kib_each": "less simulator, tables",
    "second_on_kernel_percent": "second requests on TCP %",
    "thousands": "thousand/s", "cpu_us_each": "CPU us each",
    "unconnected_mib": "MiB with none", "first_mib": "MiB for the first",
    "unread_mib": "MiB unread", "tcp_mib": "TCP MiB", "shared_mib": "Shmem MiB",
    "full_kib_each": "when full", "at_once_kib_each": "at once",
    "server_cpu_s": "server CPU s", "client_cpu_s": "client CPU s",
}
# A contender, the same without one mechanism, and what that is.
MECHANISMS = (("ibwsd", "ibwsd-signal", "selective signalling against every send signalled"),
              ("verbs", "verbs-signal", "selective signalling against every send signalled"),
              ("ibwsd", "ibwsd-no-read", "with RDMA READ against without"))


def _number(value: float | None) -> str:
    if value is None:
        return ""
    decimals = 3 if abs(value) < 10 else 1 if abs(value) < 1000 else 0
    return f"{value:,.{decimals}f}"


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """The first two columns are text, and the rest are figures."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        yield "".join(f"  {cell:{'<' if index < 2 else '>'}{width}}"
                      for index, (cell, width) in enumerate(zip(row, widths))).rstrip()


def _spread(values: Sequence[float]) -> list[str]:
    return [_number(pick(values) if values else None) for pick in (statistics.median, min, max)]


def _values(runs: Sequence[Run], figure: str) -> list[float]:
    return [run.figures[figure] for run in runs if figure in run.figures]


def _rows(results: Results, tests: Collection[str], peers: Sequence[str]) -> list[list[str]]:
    """The heading, and a row for each test and contender."""
    all_runs = [run for run in results.runs if run.test in tests]
    columns = [figure for figure in COLUMNS if _values(all_runs, figure)]
    peers = [peer for peer in peers if any(run.contender == peer for run in all_runs)]
    rows = [["", "", "median", "min", "max", *(COLUMNS[figure] for figure in columns),
             *(f"x {peer}" for peer in peers), ""]]
    for test, name in itertools.product(tests, CONTENDERS):
        if runs := [run for run in all_runs if (run.test, run.contender) == (test, name)]:
            failed = sum(bool(run.error) for run in runs)
            rows.append([f"{TESTS[test].title}: " * (len(tests) > 1) + CONTENDERS[name].title,
                         runs[0].label, *_spread(_values(runs, FIGURE)),
                         *(_spread(_values(runs, figure))[0] for figure in columns),
                         *(_number(results.ratio(test, name, peer)) for peer in peers),
                         f"{failed} of {len(runs)} runs FAILED" if failed else ""])
    return rows


def _sweep_table(results: Results) -> Iterator[str]:
    yield "\nsizes: blocking send and recv of one size; Gbit/s"
    yield from _aligned(_rows(results, SWEEP, ["ibwsd-no-read"]))


def _test_table(results: Results, test: str) -> Iterator[str]:
    yield (f"\n{test}: {TESTS[test].title}; {results.units[test]}"
           f"{' (lower wins)' * TESTS[test].lower_wins}")
    yield from _aligned(_rows(results, [test], PEERS))
    for name, without, what in MECHANISMS:
        if ratio := results.ratio(test, name, without):
            yield f"  {CONTENDERS[name].title}, {what}: {ratio:.2f} x"


def _stall_table(stalls: Sequence[Stall]) -> Iterator[str]:
    yield (f"\nstall: a connection's longest gap between echoes over {stalls[0].faults} faults, "
           "not pinned; ms")
    yield from _aligned([["", "", "connections", "median", "worst", ""], *(
        [stall.title, stall.label, f"{stall.connections:,}", _number(stall.median_ms),
         _number(stall.worst_ms), "FAILED" if stall.error else ""] for stall in stalls)])


def _goal_table(results: Results) -> Iterator[str]:
    rows = [[verdict.title, verdict.label, *_spread(verdict.rounds), verdict.goal,
             "met" if verdict.met else "MISSED" + " (a run failed)" * verdict.runs_failed]
            for verdict in verdicts(results)]
    if rows:
        yield f"\nGoals: {len(rows)} of {len(GOALS)} measured"
        yield from _aligned([["", "", "median", "min", "max", "goal", ""], *rows])


def report(results: Results) -> str:
    lines = [results.machine, results.method, results.command]
    for test in TESTS:
        if test not in SWEEP and any(run.test == test for run in results.runs):
            lines += _test_table(results, test)
    if any(run.test in SWEEP for run in results.runs):
        lines += _sweep_table(results)
    if results.stalls:
        lines += _stall_table(results.stalls)
    return "\n".join([*lines, *_goal_table(results)])
