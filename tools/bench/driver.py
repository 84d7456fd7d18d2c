"""Compares ibwsd with rsocket, bare verbs and kernel TCP, in one run. Start it by scripts/bench.

The RDMA contenders share one simulated fabric, so their figures show the software's cost and say
nothing about an adapter. Contenders take turns within each round. IBWSD_* settings are passed on.
"""
import argparse
import dataclasses
import glob
import os
import statistics
import sys
from collections.abc import Callable, Collection, Sequence

from support import workloads
from support.network import restart_isolated
from support.process import Failure, require, run_main
from support.product import ADDRESSES, BUILD, on_host, preloaded, simulator
from support.workloads import Ends, Outcome

SMALL = 64
BULK = 128 * 1024  # iperf3's own block size

Workload = Callable[[Ends, int, int], Outcome]


@dataclasses.dataclass(frozen=True)
class Test:
    title: str
    size: int
    on_sockets: Workload
    verbs_mode: str
    verbs_figure: str


@dataclasses.dataclass(frozen=True)
class Contender:
    title: str
    launcher: Sequence[str] = ()
    is_rdma: bool = True
    verbs_options: Sequence[str] | None = None  # None: it runs the socket programs


def rsocket_preload() -> list[str]:
    """rsocket goes above the simulator's own preload, as ibwsd does."""
    found = glob.glob("/usr/lib/*/rsocket/librspreload.so") or ["librspreload.so"]
    shim = BUILD / "lib/librsocket-shim.so"
    return ["env", f"LD_PRELOAD={shim} {found[0]} {os.environ.get('LD_PRELOAD', '')}"]


TESTS = {
    "latency": Test("Latency: sockperf ping-pong, 64 B, median half round trip in us (lower wins)",
                    SMALL, workloads.sockperf_ping_pong, "ping-pong", "median_half_round_trip_us"),
    "rate": Test("Message rate: sockperf throughput, 64 B, in millions a second",
                 SMALL, workloads.sockperf_throughput, "stream", "million_messages_per_second"),
    "bulk": Test("Throughput: iperf3, 128 KiB writes, in Gbit/s", BULK,
                 lambda ends, size, seconds: workloads.iperf3(ends, "-l", size, "-t", seconds),
                 "stream", "gigabits_per_second"),
}
CONTENDERS = {
    "ibwsd": Contender("ibwsd", preloaded()),
    "ibwsd-signal": Contender("ibwsd, every send signalled",
                              ["env", "IBWSD_SIGNAL_EVERY=1", *preloaded()]),
    "rsocket": Contender("rsocket", rsocket_preload()),
    "verbs": Contender("bare verbs", verbs_options=[]),
    "verbs-signal": Contender("bare verbs, every send signalled",
                              verbs_options=["--signal-every-send"]),
    "tcp": Contender("kernel TCP", ["env", "-u", "LD_PRELOAD"], is_rdma=False),
}
PEERS = ("verbs", "rsocket", "tcp")


def measure(test: Test, contender: Contender, port: int, args: argparse.Namespace) -> float:
    server, client = ([*on_host(host), "taskset", "--cpu-list", str(cpu), *contender.launcher]
                      for host, cpu in zip("ba", args.cpus))
    ends = Ends(server, client, ADDRESSES["b"], port, patience=args.duration + 20)
    kernel_share = workloads.KernelShare()
    if contender.verbs_options is None:
        outcome = test.on_sockets(ends, test.size, args.duration)
    else:
        outcome = workloads.bare_verbs(ends, test.size, args.duration, test.verbs_figure,
                                       "--mode", test.verbs_mode, *contender.verbs_options)
    share = kernel_share.of(outcome.payload)
    require(not contender.is_rdma or share < workloads.OFFLOADED_SHARE,
            f"not offloaded: the loopback carried {share:.1%} of the payload's size")
    return outcome.figure


def print_table(test: Test, figures: dict[str, list[float]], rounds: int) -> None:
    medians = {name: statistics.median(runs) for name, runs in figures.items() if runs}
    peers = [name for name in PEERS if name in medians]
    print(f"\n{test.title}")
    print(f"  {'':33}{'fabric':10}{'median':>9}{'min':>9}{'max':>9}",
          *(f"{'x ' + name:>10}" for name in peers))
    for name, runs in figures.items():
        contender = CONTENDERS[name]
        row = [f"  {contender.title:33}{'simulated' if contender.is_rdma else 'same host':10}"]
        if runs:
            row[0] += f"{medians[name]:9.3f}{min(runs):9.3f}{max(runs):9.3f}"
            row += [f"{medians[name] / medians[peer]:10.2f}" for peer in peers]
        if len(runs) < rounds:
            row.append(f"  {rounds - len(runs)} of {rounds} runs failed")
        print(*row)
    for name in ("ibwsd", "verbs"):
        if name in medians and f"{name}-signal" in medians:
            print(f"  {CONTENDERS[name].title}, selective signalling against every send signalled: "
                  f"{medians[name] / medians[name + '-signal']:.2f} x")


def describe_machine(args: argparse.Namespace) -> str:
    with open("/proc/cpuinfo") as info:
        model = next((line.split(":")[1].strip() for line in info if line.startswith("model name")),
                     os.uname().machine)
    return (f"{model}, Linux {os.uname().release}\nServer on CPU {args.cpus[0]}, client on CPU "
            f"{args.cpus[1]}; {args.rounds} x {args.duration} s each.\n"
            "Bare verbs is verbs-bench, which copies nothing out. rsocket runs under "
            "tools/bench/rsocket_shim.cpp.")


def parse_arguments() -> argparse.Namespace:
    def some_of(known: Collection[object]) -> Callable[[str], list[str]]:
        def parse(text: str) -> list[str]:
            if not set(text.split(",")) <= set(map(str, known)):
                raise argparse.ArgumentTypeError(f"choose from {','.join(map(str, known))}")
            return list(dict.fromkeys(text.split(",")))
        return parse

    cpus = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    for flag, name, known in (("-c", "--contenders", CONTENDERS), ("-t", "--tests", TESTS)):
        parser.add_argument(flag, name, type=some_of(known), default=list(known), metavar="LIST",
                            help=f"some of {','.join(known)} (default: all)")
    parser.add_argument("-d", "--duration", type=int, default=2, metavar="SECONDS",
                        help="of one run, in whole seconds (default: 2)")
    parser.add_argument("-r", "--rounds", type=int, default=3, help="(default: 3)")
    parser.add_argument("--cpus", type=some_of(cpus), default=[cpus[0], *cpus[1:][-1:]],
                        metavar="SERVER,CLIENT", help="(default: the first and the last)")
    args = parser.parse_args()
    if args.duration < 1 or args.rounds < 1:
        parser.error("the duration and the rounds have to be at least 1")
    if len(args.cpus) != 2:
        parser.error("the two ends spin, so they need two different CPUs")
    return args


def main() -> int:
    args = parse_arguments()
    restart_isolated(simulator("run", "--"))
    figures = {test: {name: [] for name in args.contenders} for test in args.tests}
    runs = [(test, name) for _ in range(args.rounds) for test in args.tests
            for name in args.contenders]
    failed = False
    for index, (test, name) in enumerate(runs):
        try:
            # A port for each run, since sockperf cannot bind one that is in TIME_WAIT.
            figure = measure(TESTS[test], CONTENDERS[name], workloads.PORT + index, args)
            figures[test][name].append(figure)
            verdict = f"{figure:.3f}"
        except Failure as failure:
            failed, verdict = True, f"FAILED: {failure}"
        print(f"[{index + 1}/{len(runs)}] {test}, {name}: {verdict}", file=sys.stderr, flush=True)

    print(f"\n{describe_machine(args)}")
    for test in args.tests:
        print_table(TESTS[test], figures[test], args.rounds)
    return int(failed)


run_main("bench", main)
