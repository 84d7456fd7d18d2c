"""The echo examples on the kernel's RDMA stack. scripts/test-softroce runs this inside the rig.

The witnesses are the guest kernel's own counters: TCP's segments and rxe's packets.
"""
import dataclasses
import re
import signal
import sys
import unittest

from fixture import MIB
from support import workloads
from support.process import Process, run, until
from support.product import SOURCE, preloaded
from support.workloads import Ends

RAIL1, RAIL1_IPV6, RAIL2 = "192.0.2.2", "2001:db8:1::2", "198.51.100.2"
# As tests/rigs/softroce_rig/init sets them up.
ETHERNET_MTU = 4200
RDMA_MTU = 4096


def on(guest, *options):
    return [sys.executable, str(SOURCE / "tests/rigs/softroce"), "on", *options, guest, "--"]


@dataclasses.dataclass
class Counters:
    tcp_segments: int
    rdma_packets: int

    @classmethod
    def read(cls):
        """What both guests have sent. Segments received would not do: the kernel merges them."""
        total = cls(0, 0)
        for guest in "ab":
            text = run([*on(guest), "sh", "-c", "grep ^Tcp: /proc/net/snmp && rdma stat show link"])
            tcp = dict(zip(*(line.split() for line in text.splitlines()[:2])))
            total.tcp_segments += int(tcp["OutSegs"]) + int(tcp["RetransSegs"])
            total.rdma_packets += sum(map(int, re.findall(r"\bsent_pkts (\d+)", text)))
        return total

    def growth(self):
        now = self.read()
        return Counters(now.tcp_segments - self.tcp_segments, now.rdma_packets - self.rdma_packets)

    @property
    def most_tcp_bytes(self):
        return self.tcp_segments * ETHERNET_MTU


class SoftRoce(unittest.TestCase):
    def check_offloaded(self, server, address, launcher=preloaded(), rig_options=()):
        """Counts from the offload on: the guests are too slow to outweigh the early bytes."""
        def await_echo(more):
            enough = workloads.echoed_so_far(client) + more
            until(lambda: client.require_running() or workloads.echoed_so_far(client) > enough,
                  "more echo")
            return workloads.echoed_so_far(client)

        ends = Ends([*on("b", *rig_options), *launcher],
                    [*on("a", *rig_options), "env", "IBWSD_DBG_LEVEL=3", *launcher], address)
        with workloads.echo_server(ends, server) as command:
            with Process([*command, "--duration", 0, "--interval", 0.2]) as client:
                client.expect("offloaded: rxe")
                before = Counters.read()
                start = await_echo(0)
                payload = 2 * (await_echo(4 * MIB) - start)
                used = before.growth()
                client.signal(signal.SIGINT)
                workloads.echo_summary(client.finish())
        print(f"{payload} bytes: {used.tcp_segments} TCP segments, {used.rdma_packets} RDMA packets",
              end=" ... ", file=sys.stderr)
        self.assertLess(used.most_tcp_bytes, payload * workloads.OFFLOADED_SHARE)
        self.assertGreater(used.rdma_packets * RDMA_MTU, payload / 2)

    def test_rig_carries_stock_rping(self):
        before = Counters.read()
        options = ["-a", RAIL1, "-C", 10, "-V", "-v"]
        with Process([*on("b"), "rping", "-s", *options]) as server:
            until(lambda: "LISTEN" in run([*on("b"), "rdma", "resource", "show", "cm_id"]), "rping")
            self.assertEqual(run([*on("a"), "rping", "-c", *options]).count("ping data"), 10)
            server.finish()
        self.assertGreater(before.growth().rdma_packets, 0)

    def test_rig_sees_kernel_tcp(self):
        before = Counters.read()
        outcome = workloads.echo(Ends(on("b"), on("a"), RAIL1), 8 * MIB)
        used = before.growth()
        self.assertGreaterEqual(used.most_tcp_bytes, outcome.payload)
        self.assertEqual(used.rdma_packets, 0)

    def test_threads(self):
        self.check_offloaded("echo-server", RAIL1)

    def test_libuv_on_the_second_rail(self):
        self.check_offloaded("echo-server-uv", RAIL2)

    def test_ipv6(self):
        self.check_offloaded("echo-server", RAIL1_IPV6)

    def test_with_apm(self):
        self.check_offloaded("echo-server", RAIL1, preloaded("--apm"))

    def test_without_root(self):
        self.check_offloaded("echo-server", RAIL1, rig_options=["--user"])


unittest.main()
