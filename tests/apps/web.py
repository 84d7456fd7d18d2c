"""nginx, HAProxy and Apache, with wrk and curl."""
import collections
import contextlib
import hashlib
import os
import re
import signal
from collections.abc import Iterator

from stage import MIB, PROGRAMS, RATE_LIMIT, SERVER, Sample, Stage, require_equal
from support.process import Process, require, until
from support.product import ADDRESSES
from support.servers import apache_command, apache_configuration, nginx_command, nginx_configuration
from support.workloads import PORT

CONNECTIONS = 8
RELOADS = 2
REQUESTS_PER_STEP = 5000
ORIGIN = f"http://{SERVER}:{PORT}"
PROXY_PORT = PORT + 1
PROXY = f"http://{ADDRESSES['a']}:{PROXY_PORT}"
CURL = ("curl", "--disable", "--silent", "--show-error", "--fail")


def start_nginx(stage: Stage, host: str, port: int, site: str, listen_options: str = "") -> Process:
    prefix = stage.directory / f"nginx-{port}"
    configuration = stage.write(f"{prefix.name}.conf", nginx_configuration(prefix, 2, f"""
        log_format served_by $pid/$http_x_proxy;
        sendfile on; tcp_nopush on; send_timeout 10m;
        upstream origin {{ server {SERVER}:{PORT}; keepalive {CONNECTIONS}; }}
        server {{ listen {ADDRESSES[host]}:{port} {listen_options}; {site} }}"""))
    return stage.serve(*nginx_command(configuration), host=host, port=port)


class Site:
    """An nginx on host b with a small and a large file."""

    def __init__(self, stage: Stage, listen_options: str = "") -> None:
        self._stage = stage
        self._log = stage.write("access.log", "")
        self._log_read = 0
        self._served: collections.Counter[bytes] = collections.Counter()
        self.small = stage.sample("small", 32 << 10)
        self.large = stage.sample("large", 256 * MIB)
        self.server = start_nginx(stage, "b", PORT, f"root {stage.directory}; "
                                  f"access_log {self._log} served_by;", listen_options)

    def _read_log(self) -> set[bytes]:
        """Counts the new requests by the processes that handled them, and gives all those."""
        with self._log.open("rb") as log:
            log.seek(self._log_read)
            lines = log.read().split(b"\n")[:-1]
        self._log_read += sum(len(line) + 1 for line in lines)
        self._served.update(lines)
        return set(self._served)

    def download(self, url: str) -> int:
        copy = self._stage.directory / "copy"
        self._stage.run(*CURL, "--limit-rate", RATE_LIMIT, "--output", copy, f"{url}/large")
        self.large.require_copy(copy)
        return self.large.size

    def load(self, url: str, reloading: Process, by: int = signal.SIGHUP) -> int:
        """Runs wrk, which checks each body, and gives its bytes. Reloads a server meanwhile."""
        self._read_log()
        self._served.clear()
        wrk = self._stage.start("wrk", "--threads", 2, "--connections", CONNECTIONS, "--duration",
                                "1h", "--script", PROGRAMS / "check_bodies.lua",
                                f"{url}/small", "--", self.small.path)
        self._await_requests(wrk, set())
        for _ in range(RELOADS):
            with held_download(self._stage, f"{url}/large", self.large):
                old = self._read_log()
                reloading.signal(by)
                self._await_requests(wrk, old)
        wrk.signal(signal.SIGINT)
        counts = {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", wrk.finish())}
        require_equal((counts["wrong"], counts["refused"]), (0, 0), "wrong bodies and refusals")
        # An old worker closes idle connections, perhaps just as a request sets out.
        require(counts["broken"] <= RELOADS * CONNECTIONS, f"{counts['broken']} connections broke")
        return counts["bytes"] + RELOADS * self.large.size

    def _await_requests(self, wrk: Process, not_by: set[bytes]) -> None:
        def enough() -> bool:
            wrk.require_running()
            self._read_log()
            return sum(count for by, count in self._served.items()
                       if by not in not_by) >= REQUESTS_PER_STEP

        until(enough, "requests to be served")


@contextlib.contextmanager
def held_download(stage: Stage, url: str, sample: Sample) -> Iterator[None]:
    """A download that is half done for as long as the block runs."""
    reading, writing = os.pipe()
    command = stage.on("a", [*CURL, "--max-time", 300, "--output", f"/dev/fd/{writing}", url])
    with open(reading, "rb") as body, Process(command, pass_fds=[writing]) as curl:
        os.close(writing)
        digest = hashlib.sha256(body.read(sample.size // 2))
        yield
        digest.update(body.read())
        curl.finish()
    require_equal(digest.hexdigest(), sample.digest, "the digest of a download across a reload")


def stop_nginx(stage: Stage, server: Process) -> None:
    stage.stop(server, signal.SIGQUIT)
    require(not re.search(r"\[(alert|crit|emerg)\]", server.output), "nginx reported a fault")


def nginx(stage: Stage) -> None:
    site = Site(stage)
    with stage.measure("two workers, sendfile, reloads under wrk and curl") as traffic:
        traffic.payload = site.load(ORIGIN, site.server)
    stop_nginx(stage, site.server)


def nginx_proxy(stage: Stage) -> None:
    site = Site(stage, "reuseport")
    proxy = start_nginx(stage, "a", PROXY_PORT, """location / {
        proxy_pass http://origin; proxy_http_version 1.1; proxy_set_header Connection "";
        proxy_set_header X-Proxy $pid; }""")
    with stage.measure("proxy to a reuseport origin, reloads under wrk") as traffic:
        traffic.payload = 2 * site.load(PROXY, proxy)
    stop_nginx(stage, proxy)

    # nginx trusts FIONREAD and the edges of epoll, and here every download moves in mid-flow.
    proxy = start_nginx(stage, "a", PROXY_PORT,
                        "location / { proxy_pass http://origin; proxy_buffering off; }")
    medium, copy = stage.sample("medium", 24 * MIB), stage.directory / "copy"
    for _ in range(20):
        stage.run(*CURL, "--output", copy, f"{PROXY}/medium")
        medium.require_copy(copy)
    stop_nginx(stage, proxy)
    stop_nginx(stage, site.server)


def start_haproxy(stage: Stage, options: str) -> Process:
    user = "user nobody" if os.geteuid() == 0 else ""
    configuration = stage.write("haproxy.cfg", f"""
        global
            nbthread 2
            maxconn 100
            {user}
        listen proxy
            bind {ADDRESSES['a']}:{PROXY_PORT}
            timeout connect 2m
            timeout client 10m
            timeout server 10m
            {options}
            server origin {SERVER}:{PORT}\n""")
    return stage.serve("haproxy", "-W", "-db", "-f", configuration, host="a", port=PROXY_PORT)


def haproxy(stage: Stage) -> None:
    site = Site(stage)
    proxy = start_haproxy(stage, "mode http\n http-request set-header X-Proxy %pid")
    with stage.measure("HTTP, two threads, reloads under wrk") as traffic:
        traffic.payload = 2 * site.load(PROXY, proxy, signal.SIGUSR2)
    stage.stop(proxy, signal.SIGUSR1)

    proxy = start_haproxy(stage, "mode tcp")
    with stage.measure("TCP") as traffic:
        traffic.payload = 2 * site.download(PROXY)
    stage.stop(proxy, signal.SIGUSR1)

    proxy = start_haproxy(stage, "mode tcp\n option splice-request\n option splice-response")
    with stage.measure("TCP with splice") as traffic:
        traffic.payload = 2 * site.download(PROXY)
    stage.stop(proxy, signal.SIGUSR1)
    stop_nginx(stage, site.server)


def apache(stage: Stage) -> None:
    large = stage.sample("large", 1 * MIB)
    configuration = stage.write("apache.conf", apache_configuration(stage.directory, SERVER, PORT))
    server = stage.serve(*apache_command(configuration))
    with stage.measure("the event module, 100 requests for each connection") as traffic:
        output = stage.run("wrk", "--threads", 2, "--connections", CONNECTIONS, "--duration", 5,
                           "--script", PROGRAMS / "check_bodies.lua", f"{ORIGIN}/large", "--",
                           large.path)
        counts = {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", output)}
        traffic.payload = counts.pop("bytes")
    require_equal(counts, {"wrong": 0, "refused": 0, "broken": 0}, "wrk's errors")
    stage.stop(server)
    require(not re.search("exit signal|:(crit|emerg)]", server.output), "Apache reported a fault")


APPLICATIONS = (nginx, nginx_proxy, haproxy, apache)
