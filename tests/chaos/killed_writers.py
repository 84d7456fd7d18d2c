"""The two programs of the kill trial, and the ledger in which they keep their accounts.

usage: killed_writers.py write|read LEDGER SEED
"""
import ctypes
import mmap
import os
import pathlib
import random
import select
import signal
import socket
import sys
import threading
import time

from support.network import loopback_bytes
from support.product import ADDRESSES

PORT = 7001
FIRST_CLIENT_PORT = 10_000
AT_ONCE = 3
# A prime, so that a lost or repeated block of any round size shows.
PERIOD = 65_521
PATTERN = random.Random(0).randbytes(PERIOD) * 2
CLEAN_END, WRONG_BYTES = -1, -2


class Account(ctypes.Structure):
    """One connection's. The ending is 0 until the reader has one, and else may be an errno value."""
    _fields_ = [(name, ctypes.c_int64) for name in (
        "connected", "accepted", "closed", "dead", "received", "ending")]


def open_ledger(path: pathlib.Path) -> ctypes.Array[Account]:
    with path.open("r+b") as file:
        memory = mmap.mmap(file.fileno(), 0)
    return (Account * (len(memory) // ctypes.sizeof(Account))).from_buffer(memory)


def send_until_on_a_link(sock: socket.socket, account: Account) -> None:
    """So that one writer has a link however long set-up takes. The margin outweighs all headers."""
    before = loopback_bytes()
    while account.received - (loopback_bytes() - before) < 64 * PERIOD:
        start = account.accepted % PERIOD
        account.accepted += sock.send(PATTERN[start:start + PERIOD])
        select.select([], [], [], 0.001)


def write(number: int, account: Account, dice: random.Random, connected: int) -> None:
    """Sends bursts of all sizes, with pauses in which the stream turns quiet, and may close."""
    sock = socket.create_connection((ADDRESSES["b"], PORT),
                                    source_address=(ADDRESSES["a"], FIRST_CLIENT_PORT + number))
    account.connected = 1
    if number == 0:
        send_until_on_a_link(sock, account)
    os.close(connected)
    for _ in range(dice.choice([5, 20, 60, 1000])):
        size = int(PERIOD ** dice.random())
        for _ in range(dice.choice([1, 1, 10])):
            start = account.accepted % PERIOD
            account.accepted += sock.send(PATTERN[start:start + size])
        time.sleep(dice.choice([0, 0, 0.001, 0.01]))
    sock.close()
    account.closed = 1
    os.kill(os.getpid(), signal.SIGKILL)


def kill_writers(ledger: ctypes.Array[Account], numbers: range, seed: str) -> None:
    for number in numbers:
        dice = random.Random(f"{seed} {number}")
        # From 0.2 to 300 ms, which covers set-up.
        life = 0.0002 * 1500 ** dice.random()
        connecting, connected = os.pipe()
        if (writer := os.fork()) == 0:
            try:
                write(number, ledger[number], dice, connected)
            finally:
                os._exit(1)
        os.close(connected)
        os.read(connecting, 1)
        os.close(connecting)
        select.select([], [], [], life)
        os.kill(writer, signal.SIGKILL)
        ledger[number].dead = os.waitpid(writer, 0)[1]


def read(sock: socket.socket, account: Account) -> None:
    with sock:
        try:
            while data := sock.recv(PERIOD):
                start = account.received % PERIOD
                if data != PATTERN[start:start + len(data)]:
                    account.ending = WRONG_BYTES
                    return
                account.received += len(data)
            account.ending = CLEAN_END
        except OSError as error:
            account.ending = error.errno


def main() -> None:
    role, ledger, seed = sys.argv[1], open_ledger(pathlib.Path(sys.argv[2])), sys.argv[3]
    if role == "write":
        for first in range(AT_ONCE):
            if os.fork() == 0:
                kill_writers(ledger, range(first, len(ledger), AT_ONCE), seed)
                os._exit(0)
        sys.exit(any([os.wait()[1] for _ in range(AT_ONCE)]))
    server = socket.create_server((ADDRESSES["b"], PORT))
    print("listening", flush=True)
    while True:
        sock, (_, port) = server.accept()
        threading.Thread(target=read, args=(sock, ledger[port - FIRST_CLIENT_PORT])).start()


if __name__ == "__main__":
    main()
