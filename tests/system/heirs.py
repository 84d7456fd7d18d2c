"""Ends that pass their socket on by fork, at random moments of its set-up, as rsync's do.

usage: heirs.py server|client ADDRESS CONNECTIONS SEED
The client says of each connection whether its last two holders had it offloaded.
"""
import os
import random
import signal
import socket
import sys
import time
from collections.abc import Callable

import public_api
from support.network import loopback_bytes
from support.process import PATIENCE
from support.workloads import OFFLOADED_SHARE, PORT

NOBODY = 65534
# Set-up takes a few milliseconds on an idle machine, and a few tens on a crowded one.
SPANS = (0.002, 0.008, 0.030)
BUSY, SETTLED = b".", b"!"
# A link that has carried less does not count as earned, and later connections would wait for one.
BULK = bytes(256 << 10)


def keep_using(seconds: float, take_turn: Callable[[], object]) -> None:
    moment = time.monotonic() + seconds
    while time.monotonic() < moment:
        take_turn()


def pass_on(dice: random.Random, take_turn: Callable[[], object]) -> None:
    """Returns in the last heir."""
    if dice.random() < 0.5:
        lend(dice, take_turn)
    for _ in range(dice.randrange(3)):
        keep_using(dice.uniform(0, dice.choice(SPANS)), take_turn)
        stays, drops_privileges = dice.random() < 0.7, dice.random() < 0.3
        if drops_privileges and os.geteuid() == 0 and can_become_nobody():
            os.setuid(NOBODY)
        if child := os.fork():
            if stays:
                os.waitpid(child, 0)
            os._exit(0)


def lend(dice: random.Random, take_turn: Callable[[], object]) -> None:
    """A child has the socket for a moment, twice, and this process goes on."""
    here, there = socket.socketpair()
    if os.fork() == 0:
        here.close()
        while there.recv(1):
            keep_using(dice.uniform(0, SPANS[0]), take_turn)
            there.send(BUSY)
        os._exit(0)
    with here, there:
        for _ in range(2):
            keep_using(dice.uniform(0, 2 * SPANS[0]), take_turn)
            here.send(BUSY)
            here.recv(1)


def can_become_nobody() -> bool:
    with open("/proc/self/uid_map") as ranges:
        return any(int(line.split()[2]) > NOBODY for line in ranges)


def reason_of(end: socket.socket) -> public_api.Reason:
    return public_api.Reason(public_api.query(end.fileno()).reason)


def serve(end: socket.socket, dice: random.Random) -> None:
    pass_on(dice, lambda: end.recv(1) and end.send(BUSY))
    while (request := end.recv(1)) == BUSY:
        end.send(SETTLED if reason_of(end) == public_api.Reason.NONE else BUSY)
    if request:
        end.sendall(BULK)


def call(address: str, dice: random.Random) -> str:
    """Gives the verdict."""
    def ask() -> bytes:
        end.send(BUSY)
        return end.recv(1)

    end = socket.create_connection((address, PORT))
    pass_on(dice, ask)
    start = time.monotonic()
    while ask() != SETTLED or reason_of(end) != public_api.Reason.NONE:
        if time.monotonic() > start + PATIENCE / 4:
            return f"on the kernel: {reason_of(end).name}, from port {end.getsockname()[1]}"
    took = time.monotonic() - start
    before = loopback_bytes()
    end.send(SETTLED)
    if end.makefile("rb").read(len(BULK)) != BULK:
        return "bytes were lost"
    if loopback_bytes() - before > len(BULK) * OFFLOADED_SHARE:
        return "the bytes crossed the kernel"
    return f"offloaded after {took * 1000:.0f} ms, from port {end.getsockname()[1]}"


def run_server(address: str, connections: int, seed: str) -> None:
    with socket.create_server((address, PORT)) as listener:
        print("listening", flush=True)
        for number in range(connections):
            with listener.accept()[0] as end:
                if os.fork() == 0:
                    listener.close()
                    serve(end, random.Random(f"server {seed} {number}"))
                    os._exit(0)
        signal.pause()


def run_client(address: str, connections: int, seed: str) -> None:
    for number in range(connections):
        verdicts, verdict = os.pipe()
        if (child := os.fork()) == 0:
            os.write(verdict, call(address, random.Random(f"client {seed} {number}")).encode())
            os._exit(0)
        os.close(verdict)
        with open(verdicts) as said:
            print(f"{number}: {said.read()}", flush=True)
        os.waitpid(child, 0)


if __name__ == "__main__":
    role, address, connections, seed = sys.argv[1:]
    (run_server if role == "server" else run_client)(address, int(connections), seed)
