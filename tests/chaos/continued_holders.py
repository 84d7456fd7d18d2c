"""The two programs of the trial in which a stopped owner is continued, after another holder has used its socket.

usage: continued_holders.py hold|peer LEDGER SEED
"""
import ctypes
import os
import pathlib
import random
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from typing import BinaryIO

from interrupted_holders import LAST_WORD, PATTERN, Account, connections, interrupt, open_ledger, spread, unless_held_up
from support.network import loopback_bytes
from support.process import PATIENCE

LARGEST = 300_000
STREAM = PATTERN * 5
libc = ctypes.CDLL(None, use_errno=True)


def pattern(offset: int, size: int) -> bytes:
    return STREAM[offset % (len(PATTERN) // 2):][:size]


def send_some(sock: socket.socket, data: bytes, dice: random.Random, pipe: tuple[int, int]) -> int:
    if dice.random() < 0.7:
        return sock.send(data)
    size = left = os.write(pipe[1], data[:4096])
    while left:
        left -= os.splice(pipe[0], sock.fileno(), left)
    return size


def read_some(sock: socket.socket, dice: random.Random, pipe: tuple[int, int]) -> bytes:
    size = int(spread(dice, 100, LARGEST))
    if dice.random() < 0.2:
        sock.recv(size, socket.MSG_PEEK)
    return sock.recv(size) if dice.random() < 0.7 else os.read(pipe[0], os.splice(sock.fileno(), pipe[1], size))


def converse(sock: socket.socket, account: Account, dice: random.Random, log: BinaryIO,
             is_over: Callable[[], bool]) -> None:
    """The peer answers each byte with one of its own. What is read of that goes to the log."""
    pipe = os.pipe()
    while not is_over():
        account.sent += send_some(sock, pattern(account.sent, int(LARGEST ** dice.random())), dice, pipe)
        while account.sent - account.read > dice.choice([0, 0, 20_000]):
            data = read_some(sock, dice, pipe)
            assert data, "the owner read an end"
            account.read += log.write(data)
        time.sleep(dice.choice([0, 0, 0, 0.001, 0.01]))


def stop_at_system_call(owner: int, count: int) -> None:
    """Stops the owner as its first thread leaves the kernel, which it has entered or left that many times."""
    seize, to_system_call, detach = 0x4206, 24, 17
    assert libc.ptrace(seize, owner, 0, 0) == 0, "the owner cannot be traced"
    os.kill(owner, signal.SIGCONT)
    os.waitpid(owner, 0)
    for _ in range(count):
        libc.ptrace(to_system_call, owner, 0, 0)
        os.waitpid(owner, 0)
    libc.tgkill(owner, owner, signal.SIGSTOP)
    libc.ptrace(detach, owner, 0, 0)
    os.waitid(os.P_PID, owner, os.WSTOPPED | os.WEXITED | os.WNOWAIT)


def lacks_only(whole: bytes, part: bytes, rest: bytes) -> bool:
    """Whether `rest` is `whole` with `part` cut out at one place."""
    common = len(os.path.commonprefix([whole, rest]))
    return any(whole[place:].startswith(part) and whole[place + len(part):] == rest[place:]
               for place in range(max(common - len(part) - 8, 0), common + 1))


def hold(sock: socket.socket, account: Account, dice: random.Random, awaits_link: bool) -> None:
    with sock, tempfile.TemporaryFile(buffering=0) as log:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        kernel_before = loopback_bytes()

        def is_past_kernel() -> bool:
            return account.read > loopback_bytes() - kernel_before

        if (owner := os.fork()) == 0:
            try:
                converse(sock, account, dice, log, lambda: not awaits_link or is_past_kernel())
                os.kill(os.getpid(), signal.SIGSTOP)
                converse(sock, account, dice, log, lambda: account.is_over)
                os._exit(0)
            except (AssertionError, OSError):
                traceback.print_exc()
                os._exit(1)
        os.waitpid(owner, os.WUNTRACED)
        if dice.random() < 0.7:
            stop_at_system_call(owner, int(spread(dice, 30, 3000)))
        else:
            os.kill(owner, signal.SIGCONT)
            interrupt(owner, signal.SIGSTOP, spread(dice, 0.001, 0.1))
        account.past_kernel = is_past_kernel()
        # A strict holder waits for the next link, and the peer first waits a while for a stopped owner's proof.
        with unless_held_up(owner, account, PATIENCE / (4 if "IBWSD_NO_IPOIB" in os.environ else 10)):
            sock.sendall(LAST_WORD)
            own = sock.recv(len(LAST_WORD))
            assert own, "the second holder read a false end"
        # The owner may also go on while the stream is on its way back to the kernel.
        time.sleep(dice.choice([0, 0.01]))
        account.is_over = 1
        os.kill(owner, signal.SIGCONT)
        assert os.waitpid(owner, 0)[1] == 0, "the owner failed"
        sock.shutdown(socket.SHUT_WR)
        log.seek(0)
        others = log.read() + b"".join(iter(lambda: sock.recv(LARGEST), b""))
        total = account.sent + len(LAST_WORD)
        assert len(own) + len(others) == total, f"{len(own) + len(others)} bytes came back of {total}"
        whole = b"".join(pattern(start, min(total - start, LARGEST)) for start in range(0, total, LARGEST))
        assert lacks_only(whole, own, others), "the holders read wrong bytes"


def answer(sock: socket.socket) -> None:
    owners = answered = 0
    with sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := sock.recv(LARGEST):
            part = data.replace(LAST_WORD[:1], b"")
            assert part == pattern(owners, len(part)), "the peer read wrong bytes"
            sock.sendall(pattern(answered, len(data)))
            owners, answered = owners + len(part), answered + len(data)
    assert answered - owners == len(LAST_WORD), "the second holder's bytes were lost or repeated"


def main() -> None:
    role, ledger, seed = sys.argv[1], open_ledger(pathlib.Path(sys.argv[2])), sys.argv[3]
    for number, sock in enumerate(connections(role, len(ledger))):
        if role == "hold":
            hold(sock, ledger[number], random.Random(f"{seed} {number}"), awaits_link=number % 3 == 0)
        else:
            answer(sock)


if __name__ == "__main__":
    main()
