"""The tests, and their groups."""
import dataclasses
from collections.abc import Callable, Collection
from functools import partial

import applications
import crowded_servers
import memory
import probes
import scale
import spawning
import streams
from contenders import Link
from support.servers import OFFLOADED_BELOW
from support.workloads import OFFLOADED_SHARE, Outcome
from trial import Trial

KIB = 1024
MIB = KIB * KIB
ON_ONE_HOST = ("ibwsd-shm", "tcp")
ON_BOTH_LINKS = (*ON_ONE_HOST, "ibwsd")
ON_STREAMS = (*ON_BOTH_LINKS, "ibwsd-signal", "rsocket", "verbs", "verbs-signal")
THOUSANDS = "thousand requests/s"
ROUND_TRIPS = "thousand round trips/s"


@dataclasses.dataclass(frozen=True)
class Test:
    title: str
    unit: str
    workload: Callable[[Trial], Outcome]
    contenders: Collection[str]
    # Of the payload, what an offloaded run may leave on the kernel. None: it need not be offloaded.
    kernel_share: float | None = OFFLOADED_SHARE
    lower_wins: bool = False
    in_turns: bool = False  # Contenders run at once, on a Rota.
    needs_one_host: bool = False
    charted: bool = True


def _application(title: str, workload: Callable[[Trial], Outcome]) -> Test:
    return Test(title, THOUSANDS, workload, ON_BOTH_LINKS, OFFLOADED_BELOW)


def _crowded(title: str, unit: str, workload: Callable[[Trial], Outcome]) -> Test:
    return Test(title, unit, workload, ON_ONE_HOST, OFFLOADED_BELOW, needs_one_host=True)


def _cost(title: str, unit: str, workload: Callable[[Trial], Outcome]) -> Test:
    return Test(f"{title}, with and without the library", unit, workload, ON_ONE_HOST, None,
                lower_wins=True, in_turns=True, needs_one_host=True, charted=False)


def _scale(connections: int, idles: bool = False) -> Test:
    return Test(f"{connections:,} connections", "ms to set up",
                partial(scale.crowd, connections, idles=idles), ON_BOTH_LINKS, lower_wins=True,
                needs_one_host=True, charted=False)


def _weighed(title: str, unit: str, workload: Callable[[Trial], Outcome]) -> Test:
    return Test(title, unit, workload, ON_ONE_HOST, lower_wins=True, needs_one_host=True,
                charted=False)


def _spawn(way: str, connections: int, inherits: bool) -> tuple[str, Test]:
    kind = "inheritable" if inherits else "close-on-exec"
    return f"spawn-{way}-{connections}" + "-inherited" * inherits, _weighed(
        f"{SPAWNERS[way]}, {connections:,} {kind} connection" + "s" * (connections > 1), "us",
        partial(spawning.spawn, way, connections, inherits))


def _blocks(size: int) -> tuple[str, Test]:
    count, unit = (size // MIB, "M") if size >= MIB else (size // KIB, "K")
    return f"size-{count}{unit.lower()}", Test(
        f"{count} {unit}iB", "Gbit/s", partial(probes.blocks, size),
        ("ibwsd", "ibwsd-read", "ibwsd-no-read"), charted=False)


def _server(title: str, workload: Callable[[Trial], Outcome], paced: bool, long_lived: bool,
            *peers: str, in_turns: bool = False) -> Test:
    # Short connections are meant to stay on the kernel, and many long ones take a while to leave it.
    return Test(title + ", paced" * paced, "us, 99th percentile" if paced else THOUSANDS, workload,
                (*ON_BOTH_LINKS, *peers), 0.5 if long_lived else None, lower_wins=paced,
                in_turns=in_turns, needs_one_host=True, charted=False)


def _mariadb(kind: str, threads: int, events_a_second: int = 0) -> tuple[str, Test]:
    script, paced = SYSBENCH_SCRIPTS[kind], events_a_second > 0
    return f"mariadb-{kind}-{threads}" + "-paced" * paced, _server(
        f"MariaDB, {script}, {threads} thread" + "s" * (threads > 1),
        partial(crowded_servers.mariadb, script, threads, events_a_second), paced, not paced, "unix")


def _web_servers(paced: bool) -> dict[str, Test]:
    suffix = "-paced" * paced
    # Short connections lose less than one run differs from the next, so they are measured in turns.
    return {
        **{f"nginx-{count}{suffix}": _server(
            f"nginx, {count:,} request{'s' * (count > 1)} per connection",
            partial(crowded_servers.nginx, count, paced), paced, False,
            in_turns=count <= 100 and not paced)
           for count in (1, 5, 20, 100, 1000)},
        f"apache{suffix}": _server("Apache", partial(crowded_servers.apache, paced), paced, False,
                                   in_turns=not paced),
        f"haproxy{suffix}": _server("HAProxy to nginx", partial(crowded_servers.haproxy, paced),
                                    paced, not paced)}


SYSBENCH_SCRIPTS = {"rw": "oltp_read_write", "select": "oltp_point_select"}
SERVERS = {**dict(_mariadb(kind, threads) for kind in SYSBENCH_SCRIPTS
                  for threads in (1, 2, 4, 16, 64, 256)), **_web_servers(False)}
# Each pace takes about a third of what kernel TCP can do.
PACED = {**dict([_mariadb("rw", 4, 250), _mariadb("select", 64, 5000)]), **_web_servers(True)}
SWEEP = dict(_blocks(64 * KIB << doublings) for doublings in range(9))
MEMORY = {
    "memory-idle": _weighed("address space of an idle connection", "KiB at each end",
                            memory.address_space),
    "memory-locked": _weighed("10 idle pairs under mlockall", "MiB", partial(memory.locked, 10)),
    "memory-full": _weighed("200 full connections with 16 KiB buffers", "MiB",
                            partial(memory.full, 200, 16 * KIB, 0)),
    "memory-slow": _weighed("1,000 slow readers", "MiB", partial(memory.full, 1000, 0, 3)),
    "memory-returned": _weighed("held after a half-closed stream has been read", "KiB each",
                                memory.half_closed),
}
SPAWNERS = {"run": "subprocess.run", "system": "os.system"}
SPAWNING = {connections: dict(_spawn(way, connections, inherits) for way in SPAWNERS
                              for inherits in (False, True)) for connections in (1, 1000)}
TESTS = {
    "latency": Test("sockperf ping-pong, 64 B", "us, median half round trip", streams.latency,
                    (*ON_STREAMS, "ring", "tcp-poll"), lower_wins=True, in_turns=True),
    "rate": Test("sockperf throughput, 64 B", "million messages/s", streams.rate, ON_STREAMS),
    "bulk": Test("iperf3, 128 KiB writes", "Gbit/s", partial(streams.bulk, 128 * KIB),
                 (*ON_STREAMS, "ibwsd-no-read")),
    "bulk-1m": Test("iperf3, 1 MiB writes", "Gbit/s", partial(streams.bulk, MIB),
                    (*ON_BOTH_LINKS, "ibwsd-no-read", "rsocket", "verbs")),
    "rails": Test("iperf3, eight streams at the line rate", "Gbit/s", streams.bulk_at_line_rate,
                  ("ibwsd", "ibwsd-rails"), charted=False),
    **SWEEP,
    "redis-1": _application("Redis GET, 1 client", partial(applications.redis, 1)),
    "redis-50": _application("Redis GET, 50 clients", partial(applications.redis, 50)),
    "nginx": _application("nginx, keep-alive", partial(applications.nginx, True)),
    "pgbench": _application("pgbench, select-only", applications.pgbench),
    "short": Test("nginx, one request per connection", THOUSANDS,
                  partial(applications.nginx, False), ON_BOTH_LINKS, kernel_share=None),
    "one-cpu": _crowded("ping-pong, both ends on one CPU", ROUND_TRIPS,
                        streams.ping_pong_on_one_cpu),
    "one-cpu-bulk": _crowded("iperf3, both ends on one CPU", "Gbit/s", streams.bulk_on_one_cpu),
    "eight-pairs": _crowded("ping-pong, eight pairs on two CPUs", ROUND_TRIPS,
                            streams.crowded_ping_pong),
    "eight-pairs-epoll": _crowded("eight pairs that wait in epoll", ROUND_TRIPS,
                                  partial(streams.crowded_ping_pong, by_epoll=True)),
    **SERVERS,
    **PACED,
    "file": _cost("read and write on a file", "ns a call", partial(probes.calls, "file")),
    "pipe": _cost("read and write on a pipe", "ns a call", partial(probes.calls, "pipe")),
    "start": _cost("a process's start and exit", "us", probes.start),
    "scale-100": _scale(100),
    "scale-1000": _scale(1000),
    "scale-10000": _scale(10_000, idles=True),
    **MEMORY,
    **SPAWNING[1],
    **SPAWNING[1000],
}
STALL = "stall"


@dataclasses.dataclass(frozen=True)
class Group:
    tests: Collection[str]
    links: Collection[Link] = tuple(Link)


GROUPS = {
    "same-host": Group([name for name in TESTS
                        if not name.startswith(("scale", "memory", "spawn"))],
                       (Link.SHARED_MEMORY, Link.KERNEL)),
    "simulated": Group(("latency", "rate", "bulk", "bulk-1m", "rails", *SWEEP, STALL), (Link.RDMA,)),
    "sizes": Group(tuple(SWEEP)),
    "scale": Group(("scale-100", "scale-1000", "scale-10000")),
    "applications": Group(("redis-1", "redis-50", "nginx", "pgbench", "short")),
    "crowded": Group(("one-cpu", "one-cpu-bulk", "eight-pairs", "eight-pairs-epoll")),
    "servers": Group(tuple(SERVERS)),
    "paced": Group(tuple(PACED)),
    "overhead": Group(("file", "pipe", "start")),
    "memory": Group(tuple(MEMORY)),
    "spawning": Group((*SPAWNING[1], *SPAWNING[1000])),
    "idle": Group(("scale-10000",)),
    "epoll": Group(("scale-100", "scale-10000")),
    "setup": Group(("scale-1000", "scale-10000")),
}
