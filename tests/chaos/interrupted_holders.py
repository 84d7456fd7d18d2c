"""The two programs of the holder trial, and the ledger in which they keep their accounts.

usage: interrupted_holders.py hold|peer LEDGER SEED
"""
import ctypes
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

from support.network import loopback_bytes
from support.product import ADDRESSES

PORT = 7002
LARGEST = 20_000
# Its length is a prime, and it has no byte of the second holder's word.
PATTERN = bytes(byte % 255 for byte in random.Random(0).randbytes(65_521)) * 2
LAST_WORD = b"\xff" * 100


class Account(ctypes.Structure):
    """One connection's. A call that the owner was killed in may or may not have moved its bytes."""
    _fields_ = [(name, ctypes.c_int64) for name in (
        "sent", "sending", "read", "reading", "past_kernel", "was_reset")]


def empty_ledger(count: int) -> bytes:
    return bytes(count * ctypes.sizeof(Account))


def open_ledger(path: pathlib.Path) -> ctypes.Array[Account]:
    with path.open("r+b") as file:
        memory = mmap.mmap(file.fileno(), 0)
    return (Account * (len(memory) // ctypes.sizeof(Account))).from_buffer(memory)


def pattern(offset: int, size: int) -> bytes:
    return PATTERN[offset % (len(PATTERN) // 2):][:size]


def use_until_interrupted(sock: socket.socket, account: Account, dice: random.Random) -> None:
    """Sends to the peer, which echoes, and reads some of that."""
    while True:
        size = int(LARGEST ** dice.random())
        account.sending = account.sent + size
        account.sent += sock.send(pattern(account.sent, size))
        while account.sent - account.read > dice.choice([0, 0, LARGEST]):
            account.reading = account.read + LARGEST
            data = sock.recv(LARGEST)
            assert data and data == pattern(account.read, len(data)), "the owner read wrong bytes"
            account.read += len(data)
        time.sleep(dice.choice([0, 0, 0, 0.001, 0.01]))


def go_on(sock: socket.socket, account: Account) -> None:
    """The peer ends its echo with the number of bytes that it has had before the last word."""
    sock.sendall(LAST_WORD)
    sock.shutdown(socket.SHUT_WR)
    data = b"".join(iter(lambda: sock.recv(LARGEST), b""))
    rest, (total,) = data[:-8], struct.unpack("q", data[-8:])
    start = total - len(rest)
    assert account.sent <= total <= max(account.sent, account.sending), "the peer lacks bytes"
    assert account.read <= start <= max(account.read, account.reading), "bytes were lost or repeated"
    assert rest == pattern(start, len(rest)), "the second holder read wrong bytes"


def hold(account: Account, dice: random.Random) -> None:
    with socket.create_connection((ADDRESSES["b"], PORT)) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        kernel_before = loopback_bytes()
        if (owner := os.fork()) == 0:
            try:
                use_until_interrupted(sock, account, dice)
            except ConnectionError:
                signal.pause()
            finally:
                os._exit(1)
        # From 1 to 200 ms, which covers set-up.
        time.sleep(0.001 * 200 ** dice.random())
        stops = dice.random() < 0.3
        os.kill(owner, signal.SIGSTOP if stops else signal.SIGKILL)
        os.waitid(os.P_PID, owner, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        account.past_kernel = account.read > loopback_bytes() - kernel_before
        # An owner that is stopped within a call holds the others up.
        killer = threading.Timer(0.3, os.kill, (owner, signal.SIGKILL))
        killer.start()
        try:
            go_on(sock, account)
        except OSError:
            account.was_reset = 1
        killer.cancel()
        killer.join()
        os.kill(owner, signal.SIGKILL)
        assert os.waitpid(owner, 0)[1] == signal.SIGKILL, "the owner failed"


def echo(sock: socket.socket) -> None:
    total = last = 0
    with sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            while data := sock.recv(LARGEST):
                owners = data.rstrip(LAST_WORD[:1])
                assert owners == pattern(total, len(owners)) and not (last and owners), "wrong bytes"
                total, last = total + len(owners), last + len(data) - len(owners)
                sock.sendall(owners)
            assert last == len(LAST_WORD), "a clean end with bytes missing"
            sock.sendall(struct.pack("q", total))
        except ConnectionError:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def main() -> None:
    role, ledger, seed = sys.argv[1], open_ledger(pathlib.Path(sys.argv[2])), sys.argv[3]
    if role == "hold":
        for number, account in enumerate(ledger):
            hold(account, random.Random(f"{seed} {number}"))
        return
    with socket.create_server((ADDRESSES["b"], PORT)) as server:
        print("listening", flush=True)
        for _ in ledger:
            echo(server.accept()[0])


if __name__ == "__main__":
    main()
