"""Writers that are killed at any point, and what their readers may then see."""
import ctypes
import errno
import pathlib
import signal
import sys
from collections.abc import Callable, Mapping

import killed_writers
from killed_writers import CLEAN_END, WRONG_BYTES, Account, open_ledger
from support.network import loopback_bytes
from support.process import Process, require, until
from support.product import on_host, preloaded


def find_fault(account: Account, on_fabric: bool) -> str | None:
    if account.dead != signal.SIGKILL:
        return "the writer failed"
    if account.ending == WRONG_BYTES:
        return "wrong bytes"
    if account.ending == CLEAN_END:
        return "a clean end with bytes missing" if account.received < account.accepted else None
    if account.closed or not on_fabric:
        return "an error, though every byte could be delivered"
    return None if account.ending == errno.ECONNRESET else "an error that is no reset"


def run_kill_trial(directory: pathlib.Path, settings: Mapping[str, str], seed: int, kills: int,
                   patience: float, inject_fault: Callable[[], None] | None) -> str:
    """`inject_fault` is called again and again meanwhile. Without it, the link is shared memory."""
    path = directory / "ledger"
    path.write_bytes(bytes(kills * ctypes.sizeof(Account)))
    ledger, kernel_before = open_ledger(path), loopback_bytes()

    def start(host: str, role: str) -> Process:
        return Process([*on_host(host), *preloaded(), sys.executable, killed_writers.__file__, role,
                        path, seed], env={**settings, "ASAN_OPTIONS": "detect_leaks=0"})

    with start("b", "read") as reader:
        reader.expect("listening")
        with start("a", "write") as writers:
            # The first third meet no fault, so that the first writer is sure to get its link.
            for number, account in enumerate(ledger):
                if inject_fault and 3 * number >= kills:
                    inject_fault()
                until(lambda: account.dead, f"the death of writer {number}", patience)
            writers.finish()
        for number, account in enumerate(ledger):
            until(lambda: reader.require_running() or account.ending,
                  f"the end of the stream of writer {number}", patience)
            fault = find_fault(account, inject_fault is not None)
            require(not fault, f"writer {number}, from port "
                               f"{killed_writers.FIRST_CLIENT_PORT + number}: {fault}: " +
                    ", ".join(f"{name} {getattr(account, name)}" for name, _ in Account._fields_))
    require(sum(account.received for account in ledger) > loopback_bytes() - kernel_before,
            "no killed writer had a link")
    resets = sum(account.ending != CLEAN_END for account in ledger)
    return f"{kills} writers killed, {sum(account.closed for account in ledger)} of them after " \
           f"their close; {resets} readers were reset"
