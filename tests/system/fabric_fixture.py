"""For tests that steer programs on the simulated fabric, one socket call at a time."""
import contextlib
import functools
import os
import pathlib
import pickle
import select
import socket
import sys
import unittest
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fixture import MIB
from public_api import Apm, Reason
from support.network import loopback_bytes, restart_isolated
from support.process import PATIENCE, Process, run, until
from support.product import ADDRESSES, fabric_status, on_host, preloaded, simulator
from support.workloads import OFFLOADED_SHARE, PORT

Test = Callable[..., None]
# As a hold-down: no failback, but in the tests that ask for it.
NEVER = "3600s"
# An ack time-out of hours, so that only a port event can end the wait.
NEVER_TIMES_OUT = {"PKT_LIFE": 31}
RECEIVE_QUEUE_DEPTH = 512


class Program(Process):
    """A running puppet.py."""

    def __init__(self, launcher: Sequence[str]) -> None:
        orders, self._orders = os.pipe()
        self._answers, answers = os.pipe()
        script = pathlib.Path(__file__).with_name("puppet.py")
        super().__init__([*launcher, sys.executable, "-S", script, orders, answers],
                         pass_fds=(orders, answers))
        os.close(orders)
        os.close(answers)

    def order(self, number: int | None, name: str, *arguments: object) -> None:
        os.write(self._orders, pickle.dumps((number, name, arguments)))

    def answer(self) -> Any:
        """The result of the last order. Raises what it raised."""
        if not select.select([self._answers], [], [], PATIENCE)[0]:
            raise self.failure("does not answer")
        if not (data := os.read(self._answers, select.PIPE_BUF)):
            raise self.failure(f"ended with status {self.wait()}")
        if isinstance(result := pickle.loads(data), Exception):
            raise result
        return result

    def socket(self, address: str = ADDRESSES["b"]) -> "Socket":
        self.order(None, "socket", socket.AF_INET6 if ":" in address else socket.AF_INET)
        return Socket(self, self.answer())

    def make_completion_queue(self) -> None:
        """The program uses verbs itself."""
        self.order(None, "make_completion_queue")
        self.answer()

    def listen(self, address: str = ADDRESSES["b"], port: int = PORT, backlog: int = 16,
               ipv6_only: bool | None = None) -> "Socket":
        listener = self.socket(address)
        listener.listen(address, port, backlog, ipv6_only)
        return listener

    def connect(self, address: str = ADDRESSES["b"], port: int = PORT) -> "Socket":
        client = self.socket(address)
        client.connect(address, port)
        return client


class Socket:
    """Has the methods of puppet.Socket."""

    def __init__(self, program: Program, number: int) -> None:
        self.program = program
        self._number = number

    def begin(self, name: str, *arguments: object) -> None:
        """Starts a call that may block. program.answer() waits for its end."""
        self.program.order(self._number, name, *arguments)

    def call(self, name: str, *arguments: object) -> Any:
        self.begin(name, *arguments)
        return self.program.answer()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self.call, name)

    def accept(self) -> "Socket":
        return Socket(self.program, self.call("accept"))

    def reason(self) -> Reason:
        return Reason(self.query().reason)

    def apm(self) -> Apm:
        return Apm(self.query().apm)


def fabric(command: str) -> None:
    run(simulator(*command.split()))


def total(name: str) -> int:
    return fabric_status()["totals"][name]


def calls(name: str) -> Any:
    return fabric_status()["calls"][name]


def bound_by_memlock(kib: int) -> list[str]:
    """To put before a command, which then lacks CAP_IPC_LOCK even as root."""
    return ["prlimit", f"--memlock={kib << 10}", "setpriv", "--bounding-set=-ipc_lock",
            "--inh-caps=-ipc_lock"]


def queue_pairs(key: str) -> list[Any]:
    """One property of each queue pair that can send, host a's first."""
    live = [qp for qp in fabric_status()["qps"] if qp["state"] == "RTS"]
    return [qp[key] for qp in sorted(live, key=lambda qp: qp["host"])]


def fabric_bytes() -> int:
    hosts = fabric_status()["hosts"].values()
    return sum(port["bytes_sent"] for ports in hosts for port in ports.values())


def port_bytes() -> dict[str, int]:
    """What each port has sent, by names such as "a 1"."""
    return {f"{host} {number}": port["bytes_sent"]
            for host, ports in fabric_status()["hosts"].items() for number, port in ports.items()}


@contextlib.contextmanager
def tcp_blocked() -> Iterator[None]:
    """A real cable takes the TCP connection's route with it. The simulator's does not."""
    run(["nft", "add table inet cut; add chain inet cut input { type filter hook input priority 0; };"
         "add rule inet cut input meta l4proto tcp drop"])
    try:
        yield
    finally:
        run(["nft", "delete table inet cut"])


def ping_pong(client: Socket, server: Socket, rounds: int = 1, size: int = 1) -> None:
    server.begin("pong", rounds, size)
    client.ping(rounds, size)
    server.program.answer()


def await_offload(*ends: Socket) -> None:
    until(lambda: all(end.reason() == Reason.NONE for end in ends), "offload", 30)


def await_armed(*ends: Socket) -> None:
    await_offload(*ends)
    groups = {(end.program, end.query().group) for end in ends}
    until(lambda: queue_pairs("migration_state") == ["ARMED"] * len(groups), "armed queue pairs", 30)
    until(lambda: all(end.apm() == Apm.ARMED for end in ends), "the library to say so", 30)


def await_fallback(client: Socket) -> Reason:
    until(lambda: client.reason() not in (Reason.NONE, Reason.SETTING_UP), "the kernel", 30)
    return client.reason()


class FabricTest(unittest.TestCase):
    def start(self, host: str, *options: str, **settings: object) -> Program:
        """A program under `ibwsd run`. A setting is named as its variable is, less IBWSD_."""
        variables = [f"IBWSD_{name}={value}"
                     for name, value in {"OFFLOAD_AFTER": 0, "HOLD_DOWN": NEVER, **settings}.items()]
        return self.enterContext(Program([*on_host(host), *variables, *preloaded(*options)]))

    def start_plain(self, host: str) -> Program:
        return self.enterContext(Program(on_host(host)))

    def connect(self, client: Program, listener: Socket,
                address: str = ADDRESSES["b"]) -> tuple[Socket, Socket]:
        """Gives both ends, offloaded."""
        ends = client.connect(address, listener.port()), listener.accept()
        await_offload(*ends)
        return ends

    def pair(self, *options: str, **settings: object) -> tuple[Socket, Socket]:
        """An offloaded connection from a to b, between two new programs."""
        client = self.start("a", *options, **settings)
        return self.connect(client, self.start("b", *options, **settings).listen())

    def check_further_connections_need_one_request(self) -> None:
        """With the default delay, they are offloaded without a call after their first request."""
        program, listener = self.start("a", OFFLOAD_AFTER=2), self.start("b", OFFLOAD_AFTER=2).listen()
        first = program.connect(), listener.accept()
        until(lambda: ping_pong(*first) or all(end.reason() == Reason.NONE for end in first),
              "the first link", 30)
        for _ in range(10):
            client = program.socket()
            listener.begin("accept_and_pong")
            client.connect_and_ping(ADDRESSES["b"], PORT)
            server = Socket(listener.program, listener.program.answer())
            await_offload(client, server)
            before = loopback_bytes()
            ping_pong(client, server, 1, 10_000)
            self.assertLess(loopback_bytes() - before, 10_000)

    def assert_on_rdma(self, client: Socket, server: Socket) -> None:
        kernel_before, fabric_before = loopback_bytes(), fabric_bytes()
        ping_pong(client, server, 1, MIB)
        self.assertLess(loopback_bytes() - kernel_before, 2 * MIB * OFFLOADED_SHARE)
        self.assertGreaterEqual(fabric_bytes() - fabric_before, 2 * MIB)

    def await_ports(self, client: Socket, server: Socket, *ports: str) -> None:
        """Waits until the bytes leave by these two ports, and by nothing else."""
        def used() -> set[str]:
            kernel_before, before = loopback_bytes(), port_bytes()
            ping_pong(client, server, 1, MIB)
            ports = {port for port, sent in port_bytes().items() if sent - before[port] > MIB / 100}
            return ports | ({"kernel"} if loopback_bytes() - kernel_before > MIB / 100 else set())

        until(lambda: used() == set(ports), f"traffic on {ports}", 30)

    def assert_on_kernel(self, client: Socket, server: Socket) -> None:
        before = loopback_bytes()
        ping_pong(client, server, 1, MIB)
        self.assertGreaterEqual(loopback_bytes() - before, 2 * MIB)

    @contextlib.contextmanager
    def assert_errno(self, *numbers: int) -> Iterator[None]:
        with self.assertRaises(OSError) as caught:
            yield
        self.assertIn(caught.exception.errno, numbers, caught.exception)

    @contextlib.contextmanager
    def traffic(self, client: Socket, server: Socket) -> Iterator[Callable[[], None]]:
        """Keeps both directions busy, then ends them. Gives a wait for more bytes to arrive."""
        def await_more() -> None:
            for end in client, server:
                enough = end.progress()[1] + 4 * MIB
                until(lambda: end.progress()[1] > enough, "traffic", 30)

        for end in client, server:
            end.start_receiving()
            end.start_sending()
        await_more()
        yield await_more
        client.stop_sending()
        server.stop_sending()
        self.assertEqual(client.join(), server.join()[::-1])


def on_fabric(*options: str, under: Sequence[object] = ()) -> Callable[[Test], Test]:
    """Gives a test's fabric these options of `ibwsd-sim run`."""
    def mark(test: Test) -> Test:
        setattr(test, "wrapper", [*under, *simulator("run", *options, "--")])
        return test

    return mark


def without_device(test: Test) -> Test:
    setattr(test, "wrapper", [])
    return test


def main(tests: type[FabricTest]) -> None:
    """Runs one test on a fabric of its own."""
    test = getattr(tests, sys.argv[-1].removeprefix("Tests."), None)
    if test is None:
        sys.exit(f"usage: {sys.argv[0]} Tests.test_NAME")
    restart_isolated(getattr(test, "wrapper", simulator("run", "--")))
    unittest.main()
