"""Debian's RDMA programs, unmodified, between the two hosts.

usage: test_stock_tools.py PROFILE [SUITE...]
"""
import glob
import json
import os
import re
import sys
import unittest
from collections.abc import Callable

from support.network import loopback_bytes, restart_isolated
from support.process import Process, run, until
from support.product import ADDRESSES, BUILD, on_host, simulator

PROFILE = sys.argv[1]
SERVER = ADDRESSES["b"]


def status() -> dict:
    return json.loads(run(simulator("status")))


def bytes_sent(host: str) -> int:
    return status()["hosts"][host]["1"]["bytes_sent"]


def listens_on_rdma() -> bool:
    return bool(status()["cm"]["listeners"])


def listens_on_tcp() -> bool:
    return bool(run(["ss", "--no-header", "--listening", "--tcp"]))


class Pair(unittest.TestCase):
    def exchange(self, server: list, client: list, payload: int,
                 listens: Callable[[], bool] = listens_on_rdma, server_ends: bool = True) -> str:
        """Gives the client's output, having checked that the fabric carried the payload."""
        before = bytes_sent("a")
        with Process([*on_host("b"), *server]) as serving:
            until(lambda: serving.require_running() or listens(), "the server")
            output = run(client)
            if server_ends:
                serving.finish()
        self.assertGreaterEqual(bytes_sent("a") - before, payload)
        self.assertEqual(status()["qps"], [])
        return output


class Tools(Pair):
    def test_devinfo(self) -> None:
        listing = run([*on_host("b"), "ibv_devinfo", "--verbose"])
        devices = ["sim0", "sim1"] if PROFILE == "split-port" else ["sim0"]
        self.assertEqual(re.findall(r"hca_id:\s+(\w+)", listing), devices)
        self.assertEqual(listing.count("PORT_ACTIVE (4)"), 2)
        self.assertEqual(len(set(re.findall(r"sys_image_guid:\s+(\S+)", listing))), 1)
        layer = "Ethernet" if PROFILE == "roce" else "InfiniBand"
        self.assertEqual(re.findall(r"link_layer:\s+(\w+)", listing), [layer, layer])
        guids = ["00", "01"] if PROFILE == "split-port" else ["01", "02"]
        self.assertEqual(re.findall(r"GID\[  0\]:\s+fe80:\S+b(\w\w)\b", listing), guids)

    def test_rc_pingpong(self) -> None:
        for waiting in ([], ["--events"]):
            command = ["ibv_rc_pingpong", "--chk", "--size=8192", "--iters=100", *waiting,
                       *(["--gid-idx=1"] if PROFILE == "roce" else [])]
            output = self.exchange(command, [*command, SERVER], 819200, listens_on_tcp)
            self.assertIn("100 iters", output)

    def test_rping(self) -> None:
        # As it exits, rping closes its event channel under another thread, which may then fail it.
        options = ["-a", SERVER, "-C", 20, "-S", 1000, "-V", "-v"]
        before = bytes_sent("a")
        with Process([*on_host("b"), "rping", "-s", *options]):
            until(listens_on_rdma, "the server")
            with Process(["rping", "-c", *options]) as client:
                client.wait()
        self.assertEqual(client.output.count("ping data: rdma-ping-"), 20, client.output)
        self.assertGreaterEqual(bytes_sent("a") - before, 20000)

    def test_rstream(self) -> None:
        for size in (64, 300000):
            command = ["rstream", "-T", "verify", "-T", "blocking", "-S", size, "-C", 10, "-I", 5]
            output = self.exchange(command, [*command, "-s", SERVER], 50 * size)
            self.assertRegex(output, r"custom +\d")


class Rsocket(Pair):
    def setUp(self) -> None:
        *runtime, fabric = os.environ["LD_PRELOAD"].split(":")
        libraries = [*runtime, str(BUILD / "lib" / "librsocket-shim.so"),
                     *glob.glob("/usr/lib/*/rsocket/librspreload.so"), fabric]
        self.preloaded = ["env", "LD_PRELOAD=" + ":".join(libraries)]

    def tearDown(self) -> None:
        self.assertEqual(loopback_bytes(), 0)

    def test_sockperf(self) -> None:
        where = ["--tcp", "--ip", SERVER]
        # Without a rate, sockperf gives up when it outruns the table of its own guess.
        pace = ["--time", 1, "--mps", 10000]
        output = self.exchange([*self.preloaded, "sockperf", "server", *where],
                               [*self.preloaded, "sockperf", "ping-pong", *where, *pace],
                               1000, server_ends=False)
        self.assertIn("dropped messages = 0", output)

    def test_iperf3(self) -> None:
        output = self.exchange([*self.preloaded, "iperf3", "--server", "--one-off"],
                               [*self.preloaded, "iperf3", "--client", SERVER, "--bytes", "20M"],
                               20 << 20)
        self.assertIn("iperf Done", output)


if __name__ == "__main__":
    restart_isolated(simulator("run", "--profile", PROFILE, "--"))
    unittest.main(argv=[sys.argv[0], *sys.argv[2:]])
