"""The two programs of the holder trial, and the ledger in which they keep their accounts.

usage: interrupted_holders.py hold|peer LEDGER SEED
"""
import contextlib
import ctypes
import math
import mmap
import os
import pathlib
import random
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator

from support.network import loopback_bytes
from support.process import PATIENCE, until
from support.product import ADDRESSES

PORT = 7002
LARGEST = 20_000
# Its length is a prime, and it has no byte of the second holder's word.
PATTERN = bytes(byte % 255 for byte in random.Random(0).randbytes(65_521)) * 2
ONLY_THE_PEER_IS_STRICT = "ONLY_THE_PEER_IS_STRICT"  # A variable of the environment.
LAST_WORD = b"\xff" * 100
# How long each of the peer's processes keeps a connection. With the first, the owner is
# interrupted only once it is known to be on a link.
TURNS = (math.inf, math.inf, 0.01, 0.03)


class Account(ctypes.Structure):
    """One connection's. A call that the owner was killed in may or may not have moved its bytes."""
    _fields_ = [(name, ctypes.c_int64) for name in (
        "sent", "sending", "read", "reading", "past_kernel", "has_had_link", "was_reset", "held_up", "is_over")]


def empty_ledger(count: int) -> bytes:
    return bytes(count * ctypes.sizeof(Account))


def open_ledger(path: pathlib.Path) -> ctypes.Array[Account]:
    with path.open("r+b") as file:
        memory = mmap.mmap(file.fileno(), 0)
    return (Account * (len(memory) // ctypes.sizeof(Account))).from_buffer(memory)


def pattern(offset: int, size: int) -> bytes:
    return PATTERN[offset % (len(PATTERN) // 2):][:size]


def spread(dice: random.Random, least: float, most: float) -> float:
    """Each order of magnitude is as likely as the next."""
    return least * (most / least) ** dice.random()


def await_first_link(sock: socket.socket, account: Account) -> None:
    """An end without `--strict` must not shut down before that if its peer has it, whatever becomes of its owners."""
    if ONLY_THE_PEER_IS_STRICT in os.environ and not account.has_had_link:
        sock.recv(1, socket.MSG_PEEK)
        account.has_had_link = 1


def converse(sock: socket.socket, account: Account, dice: random.Random, seconds: float) -> None:
    """Sends to the peer, which echoes, and reads some of that."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        size = int(LARGEST ** dice.random())
        account.sending = account.sent + size
        account.sent += sock.send(pattern(account.sent, size))
        while account.sent - account.read > dice.choice([0, 0, LARGEST]):
            await_first_link(sock, account)
            account.reading = account.read + LARGEST
            if dice.random() < 0.2:
                sock.recv(LARGEST, socket.MSG_PEEK)
            data = sock.recv(LARGEST)
            assert data and data == pattern(account.read, len(data)), "the owner read wrong bytes"
            account.read += len(data)
        time.sleep(dice.choice([0, 0, 0, 0.001, 0.01]))


def peek(sock: socket.socket) -> None:
    with contextlib.suppress(BlockingIOError):
        sock.recv(LARGEST, socket.MSG_PEEK | socket.MSG_DONTWAIT)


def go_on(sock: socket.socket, account: Account) -> None:
    """The peer ends its echo with the number of bytes that it has had before the last word."""
    sock.sendall(LAST_WORD)
    await_first_link(sock, account)
    sock.shutdown(socket.SHUT_WR)
    data = b"".join(iter(lambda: sock.recv(LARGEST), b""))
    rest, (total,) = data[:-8], struct.unpack("q", data[-8:])
    start = total - len(rest)
    assert account.sent <= total <= max(account.sent, account.sending), "the peer lacks bytes"
    assert account.read <= start <= max(account.read, account.reading), "bytes were lost or repeated"
    assert rest == pattern(start, len(rest)), "the second holder read wrong bytes"


@contextlib.contextmanager
def unless_held_up(owner: int, account: Account, seconds: float = PATIENCE / 10) -> Iterator[None]:
    """A holder that waits for the stopped owner would hang, so that is noted and the owner is killed."""
    def end_the_wait() -> None:
        account.held_up = 1
        os.kill(owner, signal.SIGKILL)
    killer = threading.Timer(seconds, end_the_wait)
    killer.start()
    try:
        yield
    finally:
        killer.cancel()
        # join() returns before the thread has ended. As it ends, it takes a lock of AddressSanitizer's,
        # which the child of the next fork would inherit and wait for.
        until(lambda: not os.path.exists(f"/proc/self/task/{killer.native_id}"), "the timer's end", pause=0)


def start_holder(prepare: Callable[[], object], last_step: Callable[[], object]) -> int:
    """Returns as the new process begins its last step, after which that waits to be killed."""
    ready, tell = os.pipe()
    if (holder := os.fork()) == 0:
        try:
            with contextlib.suppress(ConnectionError):
                prepare()
                os.write(tell, b".")
                last_step()
            os.close(tell)
            signal.pause()
        except AssertionError:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(tell)
    os.read(ready, 1)
    os.close(ready)
    return holder


def interrupt(holder: int, how: signal.Signals, delay: float) -> None:
    time.sleep(delay)
    os.kill(holder, how)
    os.waitid(os.P_PID, holder, os.WSTOPPED | os.WEXITED | os.WNOWAIT)


def reap(holder: int) -> None:
    os.kill(holder, signal.SIGKILL)
    assert os.waitpid(holder, 0)[1] == signal.SIGKILL, "a holder failed"


def hold(sock: socket.socket, account: Account, dice: random.Random, awaits_link: bool) -> None:
    with sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        kernel_before = loopback_bytes()
        if ONLY_THE_PEER_IS_STRICT in os.environ:
            account.sent = sock.send(pattern(0, 1))

        def note_carrier() -> None:
            account.past_kernel |= account.read > loopback_bytes() - kernel_before

        def warm_up(seconds: float) -> None:
            while awaits_link and not account.past_kernel:
                converse(sock, account, dice, 0.01)
                note_carrier()
            converse(sock, account, dice, seconds)

        # This covers set-up.
        life = spread(dice, 0.001, 0.2)
        how = signal.SIGSTOP if dice.random() < 0.3 else signal.SIGKILL
        if dice.random() < 0.3:
            # An owner that closes its descriptor leaves the link, and spills the stream.
            owner = start_holder(lambda: warm_up(life), sock.close)
            interrupt(owner, how, spread(dice, 1e-5, 0.003))
        else:
            owner = start_holder(lambda: warm_up(0), lambda: converse(sock, account, dice, math.inf))
            interrupt(owner, how, life)
        note_carrier()
        if how == signal.SIGKILL and dice.random() < 0.3:
            # The next holder is killed too, as it takes the stream over.
            heir = start_holder(lambda: None, lambda: peek(sock))
            interrupt(heir, signal.SIGKILL, spread(dice, 1e-5, 0.01))
            reap(heir)
        try:
            with unless_held_up(owner, account):
                go_on(sock, account)
        except OSError:
            account.was_reset = 1
        reap(owner)


def echo(sock: socket.socket, turn: float) -> None:
    """Passes the socket on to a new process after each turn, and the owner has to leave its link."""
    total = last = 0
    first_process = os.getpid()
    turn_ends = time.monotonic() + turn
    with sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            while data := sock.recv(LARGEST):
                owners = data.rstrip(LAST_WORD[:1])
                assert owners == pattern(total, len(owners)) and not (last and owners), "wrong bytes"
                total, last = total + len(owners), last + len(data) - len(owners)
                if time.monotonic() > turn_ends:
                    if (successor := os.fork()) != 0:
                        assert os.waitpid(successor, 0)[1] == 0, "the peer's next process failed"
                        break
                    turn_ends = time.monotonic() + turn
                sock.sendall(owners)
            else:
                assert last == len(LAST_WORD), "a clean end with bytes missing"
                sock.sendall(struct.pack("q", total))
        except ConnectionError:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    if os.getpid() != first_process:
        sys.exit()


def connections(role: str, count: int) -> Iterator[socket.socket]:
    """The holders are the client of half of them, whichever of the TURNS those have."""
    own, other = ("a", "b") if role == "hold" else ("b", "a")
    with socket.create_server((ADDRESSES[own], PORT)) as server:
        print("listening", flush=True)
        for number in range(count):
            connects = ((number + number // len(TURNS)) % 2 == 0) == (role == "hold")
            yield socket.create_connection((ADDRESSES[other], PORT)) if connects else server.accept()[0]


def main() -> None:
    role, ledger, seed = sys.argv[1], open_ledger(pathlib.Path(sys.argv[2])), sys.argv[3]
    for number, sock in enumerate(connections(role, len(ledger))):
        if role == "hold":
            hold(sock, ledger[number], random.Random(f"{seed} {number}"), awaits_link=number % len(TURNS) == 0)
        else:
            echo(sock, TURNS[number % len(TURNS)])


if __name__ == "__main__":
    main()
