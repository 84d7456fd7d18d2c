"""The workloads that weigh connections: idle, locked, full, and half-closed."""
import time

import footprint
from couple import Couple, couple_for
from support.process import require
from support.workloads import Outcome
from trial import Trial

KIB = 1024
IDLE_CONNECTIONS = 200
HALF_CLOSED_CONNECTIONS = 20
# Idle rings shrink after three.
SILENT_SECONDS = 5
SIP_SIZE = 16 * KIB


def _read_to_the_end(couple: Couple, unread: int) -> None:
    couple.server.do("shut_down")
    received = couple.client.do("drain")
    require(received == unread, f"{received} bytes arrived instead of {unread}")


def address_space(trial: Trial) -> Outcome:
    """The figure is the KiB that a further connection adds to the end that grows more."""
    with couple_for(trial) as couple:
        sizes = [[footprint.address_space(pid) for pid in couple.pids]]
        for count in (1, IDLE_CONNECTIONS):
            couple.connect(count)
            sizes.append([footprint.address_space(pid) for pid in couple.pids])
        payload = couple.while_echoing("ping")
    first, further = (max(new - old for old, new in zip(before, after))
                      for before, after in zip(sizes, sizes[1:]))
    return Outcome(payload, further / IDLE_CONNECTIONS, {"first_mib": first / KIB})


def locked(pairs: int, trial: Trial) -> Outcome:
    """The figure is the MiB of both processes, the interpreters included."""
    with couple_for(trial) as couple:
        others = footprint.tcp_memory()
        couple.both("lock_memory")
        sizes = [footprint.memory(couple.pids) - others]
        for count in (1, pairs - 1):
            couple.connect(count)
            sizes.append(footprint.memory(couple.pids) - others)
        payload = couple.while_echoing("ping")
    none, one, every = (size / KIB for size in sizes)
    return Outcome(payload, every, {"unconnected_mib": none, "first_mib": one - none})


def full(connections: int, buffers: int, sips: int, trial: Trial) -> Outcome:
    """The figure is the MiB that both processes and TCP have gained since before any socket.

    With `buffers` of 0 the sockets keep their defaults. The readers take a little `sips` times.
    """
    with couple_for(trial) as couple:
        couple.both("use_buffers", buffers)
        before = footprint.memory(couple.pids)
        tcp_before, shared_before = footprint.tcp_memory(), footprint.shared_memory()
        couple.connect(connections)
        sent, received = couple.server.do("fill"), 0
        for _ in range(sips):
            received += couple.client.do("sip", SIP_SIZE)
            sent += couple.server.do("fill")
        gained = footprint.memory(couple.pids) - before
        details = {"unread_mib": (sent - received) / KIB / KIB,
                   "tcp_mib": (footprint.tcp_memory() - tcp_before) / KIB,
                   "shared_mib": (footprint.shared_memory() - shared_before) / KIB}
        # Until they are read, the witness cannot tell which way the bytes take.
        _read_to_the_end(couple, sent - received)
    return Outcome(sent, gained / KIB, details)


def half_closed(trial: Trial) -> Outcome:
    """The figure is the KiB that a connection holds beyond what it did before it was filled."""
    with couple_for(trial) as couple:
        couple.connect(HALF_CLOSED_CONNECTIONS)
        before, shared_before = footprint.memory(couple.pids), footprint.shared_memory()

        def gained_each() -> float:
            return (footprint.memory(couple.pids) - before) / HALF_CLOSED_CONNECTIONS

        sent = couple.server.do("fill")
        details = {"full_kib_each": gained_each()}
        _read_to_the_end(couple, sent)
        details["at_once_kib_each"] = gained_each()
        time.sleep(SILENT_SECONDS)
        details["shared_mib"] = (footprint.shared_memory() - shared_before) / KIB
        return Outcome(sent, gained_each(), details)
