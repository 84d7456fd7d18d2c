"""One end of many connections, which does as a Couple tells it. It runs under a contender.

It reads commands from the file that its argument names: a line of JSON each, with a method of Puppet
and the arguments. It prints each result, numbered.
"""
import contextlib
import ctypes
import json
import mmap
import os
import resource
import select
import socket
import statistics
import subprocess
import sys
import time

MESSAGE = bytes(1024)
LAST_MESSAGE = b"\1" * len(MESSAGE)
BLOCK = bytes(64 << 10)
MCL_CURRENT, MCL_FUTURE = 1, 2
# A socket that has had no room for this long is full. It outlasts a delayed acknowledgement.
FULL_AFTER_MS = 300
LEAST_SPAWNS = 20


def _receive(connection: socket.socket, size: int) -> bytes:
    data = connection.recv(size, socket.MSG_WAITALL)
    if len(data) < size:
        sys.exit("a stream ended early")
    return data


def _spawn_by_run(inherits: bool) -> None:
    # Given a directory, Python uses vfork even if it has no descriptors to close.
    subprocess.run(["/bin/true"], check=True, close_fds=not inherits, cwd="/")


def _spawn_by_system(_: bool) -> None:
    if os.system("/bin/true"):
        sys.exit("/bin/true failed")


SPAWNERS = {"run": _spawn_by_run, "system": _spawn_by_system}


class Puppet:
    def __init__(self) -> None:
        self._connections: list[socket.socket] = []
        self._listener: socket.socket | None = None
        self._ballast: mmap.mmap | None = None
        self._buffers = 0

    def pid(self) -> int:
        return os.getpid()

    def lock_memory(self) -> None:
        if ctypes.CDLL(None, use_errno=True).mlockall(MCL_CURRENT | MCL_FUTURE):
            sys.exit(f"mlockall: {os.strerror(ctypes.get_errno())}; it needs root or `ulimit -l`")

    def grow(self, size: int) -> None:
        self._ballast = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        # Huge pages would hide the cost of a fork, which copies the page tables.
        self._ballast.madvise(mmap.MADV_NOHUGEPAGE)
        for offset in range(0, size, mmap.PAGESIZE):
            self._ballast[offset] = 1

    def use_buffers(self, size: int) -> None:
        self._buffers = size

    def listen(self, address: str, port: int) -> None:
        self._listener = self._socket()
        self._listener.bind((address, port))
        self._listener.listen(socket.SOMAXCONN)

    def accept(self, count: int) -> None:
        assert self._listener
        self._connections += [self._listener.accept()[0] for _ in range(count)]

    def connect(self, count: int, address: str, port: int) -> None:
        for _ in range(count):
            self._connections.append(self._socket())
            self._connections[-1].connect((address, port))

    def ping(self, last: bool = True) -> int:
        """Has a message echoed on each connection. Gives the bytes that were moved."""
        message = LAST_MESSAGE if last else MESSAGE
        for connection in self._connections:
            connection.sendall(message)
        for connection in self._connections:
            _receive(connection, len(message))
        return 2 * len(message) * len(self._connections)

    def echo(self) -> None:
        message = MESSAGE
        while message != LAST_MESSAGE:
            for connection in self._connections:
                message = _receive(connection, len(MESSAGE))
                connection.sendall(message)

    def fill(self) -> int:
        """Writes to the connections in turns until none takes more. Gives the bytes accepted."""
        by_number = {connection.fileno(): connection for connection in self._connections}
        waiting, sent = select.poll(), 0
        for number in by_number:
            waiting.register(number, select.POLLOUT)
        # A socket stops being writable before it refuses bytes, so all are tried until they do.
        writable = self._connections
        while writable:
            before = sent
            for connection in writable:
                with contextlib.suppress(BlockingIOError):
                    sent += connection.send(BLOCK, socket.MSG_DONTWAIT)
            if sent == before:
                writable = [by_number[number] for number, _ in waiting.poll(FULL_AFTER_MS)]
        return sent

    def sip(self, size: int) -> int:
        return sum(len(connection.recv(size)) for connection in self._connections)

    def shut_down(self) -> None:
        for connection in self._connections:
            connection.shutdown(socket.SHUT_WR)

    def drain(self) -> int:
        """Reads every stream to its end, and leaves it open."""
        received, into = 0, bytearray(len(BLOCK))
        for connection in self._connections:
            while size := connection.recv_into(into):
                received += size
        return received

    def spawn(self, way: str, inherits: bool, seconds: float) -> dict[str, float]:
        """Every connection is used between two spawns, as a server's are. That is not timed."""
        for connection in self._connections:
            connection.set_inheritable(inherits)
        times: list[float] = []
        payload, end = 0, time.monotonic() + seconds
        while len(times) < LEAST_SPAWNS or time.monotonic() < end:
            payload += self.ping(last=False)
            start = time.perf_counter()
            SPAWNERS[way](inherits)
            times.append((time.perf_counter() - start) * 1e6)
        return {"payload": payload + self.ping(), "median_us": statistics.median(times),
                "p99_us": statistics.quantiles(times, n=100, method="inclusive")[-1]}

    def _socket(self) -> socket.socket:
        made = socket.socket()
        if self._buffers:
            for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
                made.setsockopt(socket.SOL_SOCKET, option, self._buffers)
        return made


def main() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    puppet = Puppet()
    with open(sys.argv[1]) as commands:
        for number, line in enumerate(commands):
            method, *arguments = json.loads(line)
            result = json.dumps(getattr(puppet, method)(*arguments))
            print(f"result {number}: {result}", flush=True)


if __name__ == "__main__":
    main()
