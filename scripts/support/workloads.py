"""Runs a server and its client to the end, and reads their results."""
import contextlib
import dataclasses
import json
import re
import signal
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from support.network import loopback_bytes
from support.process import PATIENCE, Process, require, run
from support.product import program

# Each run has a network namespace to itself, so this port is free.
PORT = 7000
# A run counts as offloaded if less than this share of its payload crosses the kernel.
OFFLOADED_SHARE = 0.01


@dataclasses.dataclass(frozen=True)
class Ends:
    """What to put before the server's and the client's commands, and where they meet."""
    server: Sequence[str] = ()
    client: Sequence[str] = ()
    address: str = "127.0.0.1"
    port: int = PORT
    patience: float = PATIENCE
    spawn_server: Callable[[Sequence[object]], Process] = Process
    spawn_client: Callable[[Sequence[object]], Process] = Process

    def start_server(self, *command: object) -> Process:
        return self.spawn_server([*self.server, *command])

    def start_client(self, *command: object) -> Process:
        return self.spawn_client([*self.client, *command])


@dataclasses.dataclass(frozen=True)
class Outcome:
    payload: int  # bytes, in both directions together
    figure: float  # in the unit that the workload names
    details: Mapping[str, float] = dataclasses.field(default_factory=dict)


class KernelShare:
    """Compares what crosses the loopback from now on with a payload."""

    def __init__(self) -> None:
        self._before = loopback_bytes()

    def of(self, payload: int) -> float:
        return (loopback_bytes() - self._before) / payload


def echo_reports(client: Process) -> list[dict[str, Any]]:
    """What `echo-client --json --interval` has said so far."""
    return [json.loads(line) for line in client.lines if line.startswith('{"event": "report"')]


def echoed_so_far(client: Process) -> int:
    return max((report["bytes"] for report in echo_reports(client)), default=0)


def echo_summary(output: str) -> dict[str, Any]:
    """The last word of `echo-client --json`."""
    summary = re.search(r'^\{"event": "summary".*', output, re.MULTILINE)
    require(summary, f"the echo client printed no summary:\n{output}")
    return json.loads(summary[0])


@contextlib.contextmanager
def echo_server(ends: Ends, name: str = "echo-server") -> Iterator[list[str]]:
    """Serves one connection and then has to exit cleanly. Gives the command for its client."""
    where = ["--address", ends.address, "--port"]
    with Process([*ends.server, program(name), *where, 0, "--connections", 1]) as server:
        port = server.expect(r"listening on \S+:(\d+)", ends.patience)[1]
        yield [*ends.client, program("echo-client"), *where, port, "--json"]
        if f"{name}: " in server.finish(ends.patience):
            raise server.failure("reported an error")


def echo(ends: Ends, total: int, *options: object, server: str = "echo-server") -> Outcome:
    """Echoes `total` bytes, each of them checked. The figure is MB/s."""
    with echo_server(ends, server) as client:
        summary = echo_summary(run([*client, "--bytes", total, *options], ends.patience))
    require(summary["bytes"] == total, f"{summary['bytes']} of {total} bytes were echoed")
    return Outcome(2 * total, summary["megabytes_per_second"])


def iperf3(ends: Ends, *options: object, warmed_up: Callable[[], object] | None = None) -> Outcome:
    """The figure is Gbit/s at the receiver. `warmed_up` is called at the end of `--omit 1`."""
    serve = ["iperf3", "--server", "--one-off", "--forceflush", "--bind", ends.address]
    with ends.start_server(*serve, "--port", ends.port) as server:
        server.expect("Server listening", ends.patience)
        with ends.start_client("iperf3", "--client", ends.address, "--port", ends.port,
                               "--json", *options) as client:
            if warmed_up:
                server.expect(r"\(omitted\)", ends.patience)
                warmed_up()
            output = client.finish(ends.patience)
            # A preloaded library may have logged before or after the report.
            report = json.JSONDecoder().raw_decode(output, output.index("{\n"))[0]
            if "error" in report:
                raise client.failure(f"reported: {report['error']}")
        server.finish(ends.patience)
    received = report["end"]["sum_received"]
    require(received["bytes"] > 0, "iperf3 received nothing")
    return Outcome(received["bytes"], received["bits_per_second"] / 1e9)


@contextlib.contextmanager
def _sockperf_place(ends: Ends, by_epoll: bool) -> Iterator[Sequence[object]]:
    if not by_epoll:
        yield ["--tcp", "--ip", ends.address, "--port", ends.port]
        return
    # sockperf waits in epoll only for addresses from a file, so both ends must be on this host.
    with tempfile.NamedTemporaryFile("w") as feed:
        print(f"T:{ends.address}:{ends.port}", file=feed, flush=True)
        yield ["--file", feed.name, "--iomux-type", "epoll"]


@contextlib.contextmanager
def _sockperf(ends: Ends, mode: str, size: int, seconds: int,
              options: Sequence[object], spinning: bool = False, by_epoll: bool = False
              ) -> Iterator[tuple[Process, Process]]:
    """Gives the server and the client, both ended."""
    spin = ["--nonblocked"] * spinning
    with (_sockperf_place(ends, by_epoll) as where,
          ends.start_server("sockperf", "server", *where, *spin) as server):
        server.expect("to block on socket", ends.patience)
        with ends.start_client("sockperf", mode, *where, *spin, "--msg-size", size,
                               "--time", seconds, *options) as client:
            # sockperf's exit status is 0 after most errors.
            if "ERROR" in client.finish(ends.patience):
                raise client.failure("reported an error")
            server.signal(signal.SIGINT)
            server.finish(ends.patience)
            yield server, client


def sockperf_ping_pong(ends: Ends, size: int, seconds: int, *options: object,
                       spinning: bool = False, by_epoll: bool = False) -> Outcome:
    """The figure is the median of half the round trip, in microseconds."""
    # With no rate given, sockperf sizes its table for a round trip that RDMA beats, and aborts.
    options = ("--mps", 4_000_000, *options)
    with _sockperf(ends, "ping-pong", size, seconds, options, spinning, by_epoll) as (_, client):
        client.expect("dropped messages = 0; # duplicated messages = 0; "
                      "# out-of-order messages = 0")
        messages = int(client.expect(r"\[Total Run\].*ReceivedMessages=(\d+)")[1])
        median, p99 = (float(client.expect(rf"percentile {percent}\.000 =\s*([\d.]+)")[1])
                       for percent in (50, 99))
        valid = client.expect(r"\[Valid Duration\] RunTime=([\d.]+).*ReceivedMessages=(\d+)")
        return Outcome(2 * size * messages, median,
                       {"p99_us": p99, "round_trips_per_second": int(valid[2]) / float(valid[1])})


def sockperf_throughput(ends: Ends, size: int, seconds: int, *options: object) -> Outcome:
    """The figure is millions of messages a second."""
    with _sockperf(ends, "throughput", size, seconds, options) as (server, client):
        received = int(server.expect(r"Total (\d+) messages received")[1])
        require(received > 0, "sockperf's server received nothing")
        return Outcome(size * received, int(client.expect(r"Message Rate is (\d+)")[1]) / 1e6)


def bare_verbs(ends: Ends, size: int, seconds: float, figure: str, *options: object) -> Outcome:
    """`figure` names a field of verbs-bench's report."""
    command = [program("verbs-bench"), "--address", ends.address, "--port", ends.port]
    with ends.start_server(*command, "--listen") as server:
        server.expect("listening on", ends.patience)
        with ends.start_client(*command, "--size", size, "--duration", seconds, *options) as client:
            report = json.loads(client.finish(ends.patience).splitlines()[-1])
        server.finish(ends.patience)
    return Outcome(size * report["messages"], report[figure],
                   {"p99_us": report["p99_us"]} if "p99_us" in report else {})
