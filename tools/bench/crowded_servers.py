"""Servers as people run them: default settings, and every thread of both ends free to use both CPUs.

At full load a figure is thousands of requests a second. At a given pace it is the 99th percentile.
"""
import contextlib
import dataclasses
import functools
import http.client
import os
import pathlib
import re
import shutil
import tempfile
import time
from collections.abc import Iterator

from applications import SELECT_BYTES, SMALL_FILE_BYTES, load, read_wrk, serving, without_root
from support import servers
from support.process import Process, require, run
from support.workloads import PORT, Ends, Outcome
from trial import Trial

# A disk would set the pace of every commit.
MEMORY = "/dev/shm"
WEB_CONNECTIONS = 8
PACED_BY_WRK = "function delay() return 1 end"


@dataclasses.dataclass
class CpuTime:
    """All that the CPUs do while a load runs, whichever process or interrupt does it."""
    seconds: float = 0

    @contextlib.contextmanager
    def measured(self, trial: Trial) -> Iterator[None]:
        def idle() -> float:
            rows = (row.split() for row in pathlib.Path("/proc/stat").read_text().splitlines())
            names = {f"cpu{cpu}" for cpu in trial.venue.cpus}
            ticks = sum(int(row[4]) + int(row[5]) for row in rows if row[0] in names)
            return ticks / os.sysconf("SC_CLK_TCK")

        start, idle_before = time.monotonic(), idle()
        yield
        self.seconds = len(trial.venue.cpus) * (time.monotonic() - start) - (idle() - idle_before)


def _outcome(paced: bool, requests: int, size: int, rate: float, p99_us: float,
             cpu: CpuTime) -> Outcome:
    details = {"cpu_us_each": cpu.seconds * 1e6 / requests}
    if paced:
        return Outcome(requests * size, p99_us, {**details, "thousands": rate / 1e3})
    return Outcome(requests * size, rate / 1e3, {**details, "p99_us": p99_us})


@functools.cache
def _prepared_database(*user: str) -> tempfile.TemporaryDirectory[str]:
    directory = tempfile.TemporaryDirectory(prefix="ibwsd-bench-", dir=MEMORY)
    data = pathlib.Path(directory.name)
    run([*user, *servers.mariadb_install_command(data)])
    with Process([*user, *servers.mariadb_command("127.0.0.1", PORT, data)]) as server:
        server.expect("ready for connections")
        run([*servers.sysbench_command("oltp_read_write", [f"--mysql-socket={data}/socket"]),
             "prepare"])
        run(["mariadb-admin", "--no-defaults", f"--socket={data}/socket", "shutdown"])
        server.finish()
    return directory


def _percentile_99(histogram: str) -> float:
    """In microseconds. sysbench's own summary rounds to ten of them."""
    bars = [(float(ms), int(count)) for ms, count in re.findall(r"([\d.]+) \|\** +(\d+)", histogram)]
    above = sum(count for _, count in bars) / 100
    for ms, count in reversed(bars):
        above -= count
        if above < 0:
            return ms * 1e3
    return 0


def mariadb(script: str, threads: int, events_a_second: int, trial: Trial) -> Outcome:
    """With 0 events a second, as fast as it goes."""
    ends, user, cpu = trial.ends(trial.venue.cpus), without_root(trial), CpuTime()
    with tempfile.TemporaryDirectory(prefix="ibwsd-bench-", dir=MEMORY) as directory:
        data = shutil.copytree(_prepared_database(*user).name, pathlib.Path(directory, "data"))
        where = ([f"--mysql-socket={data}/socket"] if trial.contender.by_unix_socket else
                 [f"--mysql-host={ends.address}", f"--mysql-port={ends.port}"])
        with ends.start_server(*user, *servers.mariadb_command(ends.address, ends.port, data)) as server:
            server.expect("ready for connections", ends.patience)
            trial.end_preparation()
            # With 256 threads, one transaction can take two seconds.
            seconds = max(trial.seconds, threads // 32)
            with cpu.measured(trial):
                output = load(ends, *servers.sysbench_command(script, where), f"--threads={threads}",
                              f"--time={seconds}", f"--rate={events_a_second}",
                              "--histogram=on", "run")
    report = re.search(r"queries: +([1-9]\d*) +\(([\d.]+) per sec", output)
    require(report, f"sysbench printed no result:\n{output}")
    # Three of a read-write transaction's twenty queries each give 100 rows of 120 bytes.
    size = SELECT_BYTES + (3 * 100 * 120 // 20 if script == "oltp_read_write" else 0)
    return _outcome(events_a_second > 0, int(report[1]), size, float(report[2]),
                    _percentile_99(output), cpu)


def _run_wrk(trial: Trial, ends: Ends, directory: pathlib.Path, paced: bool) -> Outcome:
    pace = ["--script", trial.venue.client.write(directory / "pace.lua", PACED_BY_WRK)]
    # A server listens before its workers are ready.
    with contextlib.closing(http.client.HTTPConnection(ends.address, ends.port)) as first:
        first.request("GET", "/small")
        require(first.getresponse().status == http.HTTPStatus.OK, "the server does not serve")
    cpu = CpuTime()
    with cpu.measured(trial):
        output = load(ends, "wrk", "--threads", 2, "--connections", WEB_CONNECTIONS, "--duration",
                      trial.seconds, "--latency", *(pace if paced else []),
                      f"http://{ends.address}:{ends.port}/small")
    requests, rate, p99_us = read_wrk(output)
    if trial.teams > 1:
        # The others' turns spoil the percentile and the CPU time.
        return Outcome(requests * SMALL_FILE_BYTES, rate * trial.teams / 1e3)
    return _outcome(paced, requests, SMALL_FILE_BYTES, rate, p99_us, cpu)


@contextlib.contextmanager
def _site(trial: Trial) -> Iterator[pathlib.Path]:
    with trial.venue.server.directory() as directory:
        trial.venue.server.write(directory / "small", "x" * SMALL_FILE_BYTES)
        yield directory


@contextlib.contextmanager
def _nginx(trial: Trial, directory: pathlib.Path, requests_each: int) -> Iterator[Ends]:
    """With the settings of Debian's nginx.conf."""
    ends = trial.ends(trial.venue.cpus)
    configuration = trial.venue.server.write(directory / "nginx.conf", servers.nginx_configuration(
        directory / "nginx", len(trial.venue.cpus),
        f"sendfile on; tcp_nopush on; server {{ listen {ends.address}:{ends.port}; "
        f"root {directory}; keepalive_requests {requests_each}; }}"))
    with serving(trial, ends, [*without_root(trial), *servers.nginx_command(configuration)]):
        yield ends


def nginx(requests_each: int, paced: bool, trial: Trial) -> Outcome:
    with _site(trial) as directory, _nginx(trial, directory, requests_each) as ends:
        return _run_wrk(trial, ends, directory, paced)


def apache(paced: bool, trial: Trial) -> Outcome:
    ends = trial.ends(trial.venue.cpus)
    with _site(trial) as directory:
        configuration = trial.venue.server.write(
            directory / "apache.conf", servers.apache_configuration(directory, ends.address, ends.port))
        with serving(trial, ends, [*without_root(trial), *servers.apache_command(configuration)]):
            return _run_wrk(trial, ends, directory, paced)


def haproxy(paced: bool, trial: Trial) -> Outcome:
    nginx_default = 1000
    ends = trial.ends(trial.venue.cpus)
    with _site(trial) as directory, _nginx(trial, directory, nginx_default) as origin:
        configuration = trial.venue.server.write(directory / "haproxy.cfg", f"""
            listen proxy
                mode http
                bind {ends.address}:{ends.port}
                timeout connect 1m
                timeout client 1m
                timeout server 1m
                server origin {origin.address}:{origin.port}\n""")
        with serving(trial, ends, ["/usr/sbin/haproxy", "-db", "-f", configuration]):
            return _run_wrk(trial, ends, directory, paced)
