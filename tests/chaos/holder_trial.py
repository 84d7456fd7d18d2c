"""Owners of a shared socket that are killed or stopped at any point, while another holder goes on."""
import pathlib
import sys
from collections.abc import Collection, Mapping

import continued_holders
import interrupted_holders
from support.process import Process, require
from support.product import on_host, preloaded


def run_programs(programs: str, ledger: pathlib.Path, settings: Mapping[str, str], seed: int, count: int,
                 patience: float, strict_roles: Collection[str] = ()) -> str:
    """The programs check every byte. No holder may wait for a stopped one, and no stream may fail."""
    ledger.write_bytes(interrupted_holders.empty_ledger(count))

    def start(host: str, role: str) -> Process:
        strict = {"IBWSD_NO_IPOIB": "1"} if role in strict_roles else {}
        if strict_roles and not strict:
            strict = {interrupted_holders.ONLY_THE_PEER_IS_STRICT: "1"}
        return Process([*on_host(host), *preloaded(), sys.executable, programs, role, ledger, seed],
                       env={**settings, **strict, "ASAN_OPTIONS": "detect_leaks=0", "IBWSD_OFFLOAD_SHORT": "1"})

    with start("b", "peer") as peer:
        peer.expect("listening")
        with start("a", "hold") as holders:
            holders.finish(patience + count)
        peer.finish(patience)
    accounts = interrupted_holders.open_ledger(ledger)
    on_a_link = sum(account.past_kernel for account in accounts)
    require(on_a_link > 0, "no interrupted owner had a link")
    resets = [number for number, account in enumerate(accounts) if account.was_reset]
    require(not resets, f"of {count} streams, these were reset with their owner: {resets}")
    waits = [number for number, account in enumerate(accounts) if account.held_up]
    require(not waits, f"of {count} owners, these held the other holder up: {waits}")
    return f"{on_a_link} of them mostly on a link"


def run_holder_trial(directory: pathlib.Path, settings: Mapping[str, str], seed: int, count: int,
                     patience: float) -> str:
    ledger = directory / "holders"
    ended = run_programs(interrupted_holders.__file__, ledger, settings, seed, count, patience)
    continued = run_programs(continued_holders.__file__, ledger, settings, seed, count, patience)
    for strict_roles in (("hold",), ("peer",), ("hold", "peer")):
        for programs in interrupted_holders, continued_holders:
            run_programs(programs.__file__, ledger, settings, seed, (count + 2) // 3, patience + 2 * count, strict_roles)
    return f"{count} owners killed or stopped, {ended}; {count} stopped and continued, {continued}"
