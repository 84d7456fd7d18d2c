"""What ibwsd aims for, as formulas over one round's figures."""
import dataclasses
import operator
import statistics
from collections.abc import Callable

from catalogue import PACED, SERVERS, SPAWNING, TESTS
from contenders import CONTENDERS
from results import FIGURE, Results, Round

SHM, RDMA = "ibwsd-shm", "ibwsd"
RELATIONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt}
# "No CPU", as far as it can be measured.
IDLE_CPU_PERCENT = 0.1
# What an idle connection may map. Memory counts as returned if less than this is still held.
IDLE_KIB = 256


@dataclasses.dataclass(frozen=True)
class Goal:
    title: str
    contender: str
    formula: Callable[[Round], float]
    relation: str
    bound: float
    unit: str = "x"


@dataclasses.dataclass(frozen=True)
class Verdict:
    title: str
    label: str
    goal: str
    rounds: list[float]
    met: bool
    runs_failed: bool


def _times(test: str, ours: str, peer: str, relation: str, bound: float) -> Goal:
    return Goal(f"{TESTS[test].title}: times {CONTENDERS[peer].title}", ours,
                lambda figure: figure(test, ours) / figure(test, peer), relation, bound)


def _latency_below(peer: str, bound: float) -> Goal:
    return Goal(f"{TESTS['latency'].title}: times lower than {CONTENDERS[peer].title}", SHM,
                lambda figure: figure("latency", peer) / figure("latency", SHM), ">=", bound)


def _added(figure: Round, test: str, ours: str, name: str = FIGURE) -> float:
    return figure(test, ours, name) - figure(test, "tcp", name)


def _adds_under(title: str, test: str, bound: float, unit: str, name: str = FIGURE) -> Goal:
    return Goal(f"added to {title}", SHM, lambda figure: _added(figure, test, SHM, name), "<",
                bound, unit)


def _at_scale(ours: str) -> list[Goal]:
    def growth(name: str, fewer: str) -> Callable[[Round], float]:
        return lambda figure: figure(most, ours, name) / figure(fewer, ours, name)

    most = "scale-10000"
    memory, less = (("idle_kib_each", "") if ours == SHM
                    else ("idle_own_kib_each", ", less the simulator's"))
    return [
        Goal(f"10,000 idle connections: memory added to each{less}", ours,
             lambda figure: _added(figure, most, ours, memory), "<", 4, "KiB"),
        Goal("10,000 idle connections: CPU", ours,
             lambda figure: figure(most, ours, "idle_cpu_percent"), "<", IDLE_CPU_PERCENT, "%"),
        Goal("epoll_wait with 10 busy: among 10,000 against 100", ours,
             growth("epoll_ns", "scale-100"), "<=", 1.2),
        Goal("10,000 connections: second requests that cross the kernel", ours,
             lambda figure: figure(most, ours, "second_on_kernel_percent"), "<", 1, "%"),
        Goal("time to set up: 10,000 against 1,000", ours, growth(FIGURE, "scale-1000"), "<=", 11),
        Goal("memory added by set-up: 10,000 against 1,000", ours,
             lambda figure: (_added(figure, most, ours, "setup_mib")
                             / _added(figure, "scale-1000", ours, "setup_mib")), "<=", 11),
    ]


def _on_real_servers() -> list[Goal]:
    databases = [test for test in SERVERS if test.startswith("mariadb")]
    floors = {**dict.fromkeys(SERVERS, 0.97), **dict.fromkeys(databases, 1.0),
              "mariadb-rw-4": 1.2, "mariadb-select-64": 1.2}
    return [*(_times(test, SHM, "tcp", ">=", floor) for test, floor in floors.items()),
            *(_times(test, SHM, "unix", ">=", 1) for test in databases),
            *(_times(test, SHM, "tcp", "<=", 1) for test in PACED)]


def _on_memory() -> list[Goal]:
    def under(test: str, bound: float) -> Goal:
        return Goal(TESTS[test].title, SHM, lambda figure: figure(test, SHM), "<", bound, "KiB")

    return [under("memory-idle", IDLE_KIB),
            _adds_under(TESTS["memory-locked"].title, "memory-locked", 10, "MiB"),
            _times("memory-full", SHM, "tcp", "<=", 2),
            _times("memory-slow", SHM, "tcp", "<=", 1),
            under("memory-returned", IDLE_KIB)]


GOALS = [
    _latency_below("tcp", 30),
    _latency_below("tcp-poll", 10),
    _times("latency", SHM, "ring", "<=", 2),
    *(_times(test, SHM, "tcp", ">=", bound) for test, bound in {
        "rate": 10, "bulk": 4, "redis-1": 10, "redis-50": 3, "nginx": 2, "short": 0.95,
        "one-cpu": 1, "one-cpu-bulk": 1, "eight-pairs": 1}.items()),
    *_on_real_servers(),
    _adds_under("read and write on a file", "file", 10, "ns", "added_ns"),
    _adds_under("read and write on a pipe", "pipe", 10, "ns", "added_ns"),
    _adds_under("a process's start", "start", 1000, "us"),
    _times("latency", RDMA, "verbs", "<=", 1.15),
    _times("latency", RDMA, "rsocket", "<=", 0.95),
    _times("rate", RDMA, "rsocket", ">=", 3),
    _times("bulk-1m", RDMA, "verbs", ">=", 0.9),
    _times("bulk-1m", RDMA, "rsocket", ">=", 1),
    _times("rails", "ibwsd-rails", RDMA, ">=", 1.8),
    *(_times("scale-10000", ours, "tcp", "<=", 2) for ours in (SHM, RDMA)),
    *_at_scale(SHM),
    *_at_scale(RDMA),
    *_on_memory(),
    *(_times(test, SHM, "tcp", "<=", bound) for connections, bound in {1: 1.3, 1000: 2}.items()
      for test in SPAWNING[connections]),
]


def verdicts(results: Results) -> list[Verdict]:
    """Of the goals whose tests were run. A failed run misses the goals that needed it."""
    judged = []
    for goal in GOALS:
        rounds, failed = results.each_round(goal.formula), results.failures_spoil(goal.formula)
        if rounds or failed:
            met = not failed and RELATIONS[goal.relation](statistics.median(rounds), goal.bound)
            judged.append(Verdict(goal.title, results.label(goal.contender),
                                  f"{goal.relation} {goal.bound:g} {goal.unit}", rounds, met,
                                  failed))
    return judged
