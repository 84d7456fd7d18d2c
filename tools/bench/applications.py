"""Workloads of Debian's servers, each with its own load generator. Figures are thousands a second.

With --hosts the servers are on a real network, so those that store data get a password.
"""
import contextlib
import csv
import re
import secrets
from collections.abc import Iterator, Sequence

from support import servers
from support.process import require, until
from support.workloads import Ends, Outcome
from trial import Trial

# The least that a request and its answer would take on the loopback, which counts headers too.
HEADER_BYTES = 2 * 52
REDIS_GET_BYTES = 45 + HEADER_BYTES
SELECT_BYTES = 120 + HEADER_BYTES
SMALL_FILE_BYTES = 1024
WEB_CONNECTIONS = 10
FIRST_REQUESTS = 4000
LEAST_SHARE_OF_DURATION = 0.7
MICROSECONDS = {"us": 1, "ms": 1e3, "s": 1e6}


@contextlib.contextmanager
def serving(trial: Trial, ends: Ends, command: Sequence[object]) -> Iterator[None]:
    def is_listening() -> bool:
        server.require_running()
        return "LISTEN" in trial.venue.server.run("ss", "-Hltn", f"sport = :{ends.port}")

    with ends.start_server(*command) as server:
        until(is_listening, f"a listener on port {ends.port}", ends.patience)
        yield
        server.interrupt()


def load(ends: Ends, *command: object) -> str:
    with ends.start_client(*command) as client:
        return client.finish(ends.patience)


def without_root(trial: Trial) -> list[str]:
    """PostgreSQL refuses root, and a user namespace has no other user for nginx to change to."""
    is_root = trial.venue.server.run("id", "--user").splitlines()[-1] == "0"
    return servers.as_user(servers.NOBODY, servers.NOBODY) if is_root else []


def _redis_gets(trial: Trial, clients: int, requests: int) -> Outcome:
    ends, password = trial.ends(), secrets.token_hex()
    where = ["-h", ends.address, "-p", ends.port, "-a", password]
    with trial.venue.server.directory() as directory, serving(trial, ends, [
            *servers.redis_command(ends.address, ends.port, directory), "--requirepass", password]):
        trial.venue.client.run("redis-cli", "-e", *where, "set", "key:__rand_int__", "xxx")
        output = load(ends, "redis-benchmark", *where, "--csv", "-t", "get", "-c", clients,
                       "-n", requests)
    rows = list(csv.DictReader(line for line in output.splitlines() if line.startswith('"')))
    require(rows, f"redis-benchmark printed no result:\n{output}")
    return Outcome(requests * REDIS_GET_BYTES, float(rows[0]["rps"]) / 1e3,
                   {"p99_us": float(rows[0]["p99_latency_ms"]) * 1e3})


def redis(clients: int, trial: Trial) -> Outcome:
    # redis-benchmark takes a count and no duration, so short runs find the count.
    requests = FIRST_REQUESTS
    while True:
        outcome = _redis_gets(trial, clients, requests)
        fitting = int(outcome.figure * 1e3 * trial.seconds)
        if requests >= fitting * LEAST_SHARE_OF_DURATION:
            return outcome
        requests = fitting
        trial.end_preparation()


def read_wrk(output: str) -> tuple[int, float, float]:
    """Gives the requests, their rate, and the 99th percentile in microseconds."""
    report = re.search(r"(?s) 99%\s+([\d.]+)(us|ms|s)\s+([1-9]\d*) requests in.*"
                       r"Requests/sec:\s+([\d.]+)", output)
    require(report and not re.search("Socket errors|Non-2xx", output), f"wrk failed:\n{output}")
    return int(report[3]), float(report[4]), float(report[1]) * MICROSECONDS[report[2]]


def nginx(keep_alive: bool, trial: Trial) -> Outcome:
    ends, host = trial.ends(), trial.venue.server
    with host.directory() as directory:
        host.write(directory / "small", "x" * SMALL_FILE_BYTES)
        configuration = host.write(directory / "nginx.conf", servers.nginx_configuration(
            directory / "nginx", 1,
            f"open_file_cache max=1; server {{ listen {ends.address}:{ends.port}; "
            f"root {directory}; }}"))
        with serving(trial, ends, [*without_root(trial), *servers.nginx_command(configuration)]):
            output = load(ends, "wrk", "--threads", 1, "--connections", WEB_CONNECTIONS,
                           "--duration", trial.seconds, "--latency",
                           *([] if keep_alive else ["--header", "Connection: close"]),
                           f"http://{ends.address}:{ends.port}/small")
    requests, rate, p99_us = read_wrk(output)
    return Outcome(requests * SMALL_FILE_BYTES, rate / 1e3, {"p99_us": p99_us})


def pgbench(trial: Trial) -> Outcome:
    host, user, password = trial.venue.server, without_root(trial), secrets.token_hex()

    def run_pgbench(*options: object) -> str:
        ends = trial.ends()
        where = ["--host", ends.address, "--port", ends.port, "--username", "postgres"]
        command = [*user, *servers.postgres_command(ends.address, ends.port, data)]
        with serving(trial, ends, command):
            # It listens a moment before it lets anyone in.
            trial.venue.client.run("sh", "-c", 'until "$@"; do sleep 0.01; done', "await",
                                   f"{servers.POSTGRESQL}/pg_isready", *where)
            return load(ends, "env", f"PGPASSWORD={password}", f"{servers.POSTGRESQL}/pgbench",
                         *where, *options, "postgres")

    with host.directory() as directory:
        data = directory / "data"
        host.run("env", f"--chdir={directory}", *user, *servers.initdb_command(data),
                 "--auth=scram-sha-256", f"--pwfile={host.write(directory / 'password', password)}")
        host.write(data / "pg_hba.conf", "host all all all scram-sha-256\n")
        run_pgbench("--initialize", "--quiet")
        trial.end_preparation()
        output = run_pgbench("--select-only", "--protocol=prepared", "--no-vacuum",
                             "--time", trial.seconds)
    report = re.search(r"(?s)actually processed: ([1-9]\d*).*tps = ([\d.]+)", output)
    require(report, f"pgbench printed no result:\n{output}")
    return Outcome(int(report[1]) * SELECT_BYTES, float(report[2]) / 1e3)
