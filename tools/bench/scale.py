"""The workload of many connections: their set-up, what they cost when idle, and epoll_wait."""
import itertools
import os
import pathlib
import re
import signal
import time
from collections.abc import Sequence

from contenders import Link
from hosts import Host
from probes import await_report, probe
from support.process import Process, require
from support.workloads import Outcome
from trial import Trial
from witness import data_segments

# The last of these seconds has to leave the memory as it was. Idle rings shrink after three.
LEAST_IDLE_SECONDS = 5
MOST_IDLE_SECONDS = 20
SETTLED_CHANGE = 0.01
# Seconds for the connections on the kernel to fall to this share of their number.
PROGRESS_PATIENCE = 10
LEAST_PROGRESS = 0.9
CONNECT_PATIENCE = 120
BYTES_PER_ROUND = 20
# The ends rest when they use less than this share of a CPU for this long.
RESTING_SHARE = 0.1
REST_SECONDS = 0.005


def _memory_kib(pids: Sequence[int]) -> int:
    """The proportional set and the page tables of the heavier end."""
    def of(pid: int) -> int:
        text = "".join(pathlib.Path(f"/proc/{pid}/{name}").read_text()
                       for name in ("smaps_rollup", "status"))
        return sum(map(int, re.findall(r"^(?:Pss|VmPTE):\s*(\d+)", text, re.MULTILINE)))

    return max(map(of, pids))


def _kib_outside_simulator(pids: Sequence[int]) -> int:
    """Without the queues that stand for the wire, or the page tables, which are nearly all theirs."""
    def of(pid: int) -> int:
        mappings = re.findall(r"(?m)^[0-9a-f]+-(.*)\n(?:.*\n)*?Pss:\s*(\d+)",
                              pathlib.Path(f"/proc/{pid}/smaps").read_text())
        return sum(int(kib) for name, kib in mappings if "memfd:ibwsd-sim" not in name)

    return max(map(of, pids))


def _cpu_seconds(pids: Sequence[int]) -> float:
    # Python has no clock_getcpuclockid, and /proc counts only in ticks.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def _await_rest(pids: Sequence[int]) -> None:
    """Sweeps without a pause would take the CPUs from the set-up that they wait for."""
    deadline = time.monotonic() + CONNECT_PATIENCE
    used = _cpu_seconds(pids)
    while time.monotonic() < deadline:
        time.sleep(REST_SECONDS)
        before, used = used, _cpu_seconds(pids)
        if used - before < REST_SECONDS * RESTING_SHARE:
            return


def _set_up(client: Process, pids: Sequence[int], offloads: bool) -> tuple[float, int]:
    """Sweeps until TCP carries no data.

    Gives the milliseconds that this took, and TCP's segments in the sweep of the second requests.
    """
    def await_sweep(number: int) -> float:
        return float(client.expect(rf"sweep {number} ended at (\S+)", CONNECT_PATIENCE)[1])

    await_sweep(0)
    fewest, progressed, second = float("inf"), time.monotonic(), 0
    for number in itertools.count(1):
        segments_before = data_segments(Host())
        os.kill(pids[1], signal.SIGUSR1)
        ended = await_sweep(number)
        segments = data_segments(Host()) - segments_before
        second = segments if number == 1 else second
        if not offloads or segments == 0:
            break
        _await_rest(pids)
        if segments < fewest * LEAST_PROGRESS:
            fewest, progressed = segments, time.monotonic()
        require(time.monotonic() < progressed + PROGRESS_PATIENCE,
                f"not offloaded: about {(segments + 1) // 2} connections stay on the kernel; "
                "IBWSD_DBG_LEVEL=3 with IBWSD_LOG_FILE shows why")
    return ended, second


def _idle_costs(pids: Sequence[int], connections: int, seconds: int) -> dict[str, float]:
    memory = _memory_kib(pids)
    for idle_seconds in range(1, MOST_IDLE_SECONDS + 1):
        time.sleep(1)
        before, memory = memory, _memory_kib(pids)
        if idle_seconds >= LEAST_IDLE_SECONDS and abs(memory - before) <= before * SETTLED_CHANGE:
            break
    cpu_before = _cpu_seconds(pids)
    time.sleep(seconds)
    return {"idle_kib_each": memory / connections,
            "idle_own_kib_each": _kib_outside_simulator(pids) / connections,
            "idle_cpu_percent": 100 * (_cpu_seconds(pids) - cpu_before) / seconds}


def crowd(connections: int, trial: Trial, idles: bool = False) -> Outcome:
    """The figure is the milliseconds that set-up takes."""
    ends = trial.ends()
    offloads = trial.contender.link is not Link.KERNEL
    all_descriptors = ["sh", "-c", 'ulimit -n "$(ulimit -Hn)" && exec "$@"', "unlimited"]
    with ends.start_server(*all_descriptors, *probe("crowd-server", ends, trial.seconds)) as server:
        server.expect("listening on", ends.patience)
        with ends.start_client(*all_descriptors, *probe("crowd", ends, trial.seconds),
                               "--connections", connections) as client:
            pids = [int(end.expect(r"process (\d+)")[1]) for end in (server, client)]
            took, segments = _set_up(client, pids, offloads)
            details = {"setup_mib": _memory_kib(pids) / 1024,
                       "second_on_kernel_percent": 100 * segments / (2 * connections)}
            if idles:
                details |= _idle_costs(pids, connections, trial.seconds)
            trial.witness.restart()
            os.kill(pids[1], signal.SIGUSR2)
            waits = await_report(client, "epoll_wait", ends.patience)
            rounds = await_report(client, "round", 0)
            # Each connection's close crosses the kernel.
            trial.witness.stop()
            # The server fails at the first close, so it goes first.
            server.interrupt()
            client.interrupt()
    return Outcome(rounds["count"] * BYTES_PER_ROUND, took,
                   {**details, "epoll_ns": waits["median_ns"],
                    "round_us": rounds["median_ns"] / 1e3})
