"""The echo examples on the kernel's RDMA stack. scripts/test-softroce runs this inside the rig.

The witnesses are the guest kernel's own counters: TCP's segments with data and rxe's packets.
"""
import collections
import contextlib
import dataclasses
import json
import re
import signal
import sys
import unittest

from fixture import MIB
from support import workloads
from support.process import Process, run, until
from support.product import SOURCE, preloaded, program
from support.workloads import Ends

RAIL1, RAIL1_IPV6, RAIL2 = "192.0.2.2", "2001:db8:1::2", "198.51.100.2"
# As tests/rigs/softroce_rig/init sets them up.
ETHERNET_MTU = 4200
RDMA_MTU = 4096
BLOCKING_CLIENT = """
import os, socket, sys
peer = socket.create_connection((sys.argv[1], int(sys.argv[2])))
while True:
    block = os.urandom(100_000)
    peer.sendall(block)
    assert peer.recv(len(block), socket.MSG_WAITALL) == block
"""
MANY_CLIENTS = """
import os, socket, sys
peers = [socket.create_connection((sys.argv[1], int(sys.argv[2]))) for _ in range(int(sys.argv[3]))]
for number in range(1 << 30):
    for peer in peers:
        peer.sendall(block := os.urandom(1000))
        assert peer.recv(len(block), socket.MSG_WAITALL) == block
    print("round", number, flush=True)
"""
# The parent has the CM listener.
SERVER_WITH_A_STOPPED_PARENT = """
import os, signal, socket, sys
listener = socket.create_server((sys.argv[1], int(sys.argv[2])))
if os.fork():
    os.kill(os.getpid(), signal.SIGSTOP)
    sys.exit(os.wait()[1])
while open(f"/proc/{os.getppid()}/stat").read().rpartition(")")[2].split()[0] != "T":
    os.sched_yield()
try:
    print("listening", flush=True)
    peer = listener.accept()[0]
    while block := peer.recv(1 << 16):
        peer.sendall(block)
finally:
    os.kill(os.getppid(), signal.SIGCONT)
"""
# Prints the traffic classes of some RoCE v2 packets on the first rail, in both directions.
CAPTURE = """
import socket
with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(3)) as tap:
    tap.bind(("rail1", 0))
    classes = []
    while len(classes) < 500:
        packet = tap.recv(64)
        # Queue pair 1 is the connection manager's.
        if packet[9] == socket.IPPROTO_UDP and packet[22:24] == (4791).to_bytes(2) and packet[33:36] != b"\\0\\0\\1":
            classes.append(packet[1] & 0xfc)
print(*set(classes))
"""
# A guest's own network is a VLAN of the first rail, and its gateway is in the other guest.
ROUTED_NETWORK = """
ip link add link rail1 lan up type vlan id 10$1
ip address add 198.19.$1.1/24 dev lan
ip route add 198.19.$2.0/24 via 198.19.$1.254
ip netns add router
ip link add link rail1 gateway netns router type vlan id 10$2
ip link add link rail3 transit netns router type vlan id 100
ip netns exec router sh -ec "
    echo 1 >/proc/sys/net/ipv4/ip_forward
    ip link set gateway up; ip address add 198.19.$2.254/24 dev gateway
    ip link set transit up; ip address add 198.19.0.$1/24 dev transit
    ip route add 198.19.$1.0/24 via 198.19.0.$2"
"""
WITH_IWARP = """
devices=$(realpath /sys/class/infiniband/*)
mount -t tmpfs devices /sys/class/infiniband
ln -s $devices /sys/class/infiniband
mkdir /sys/class/infiniband/irdma0
echo 4: RNIC >/sys/class/infiniband/irdma0/node_type
exec "$@"
"""


def on(guest, *options):
    return [sys.executable, str(SOURCE / "tests/rigs/softroce"), "on", *options, guest, "--"]


@dataclasses.dataclass
class Counters:
    tcp_segments: int
    by_device: collections.Counter

    @classmethod
    def read(cls):
        """What both guests have sent. Segments received would not do: the kernel merges them."""
        total = cls(0, collections.Counter())
        for guest in "ab":
            text = run([*on(guest), "sh", "-c",
                        "grep ^TcpExt: /proc/net/netstat && rdma stat show link"])
            tcp = dict(zip(*(line.split() for line in text.splitlines()[:2])))
            total.tcp_segments += int(tcp["TCPOrigDataSent"])
            for device, packets in re.findall(r"link (rxe\d)/1 .*?\bsent_pkts (\d+)", text):
                total.by_device[device] += int(packets)
        return total

    def growth(self):
        now = self.read()
        return Counters(now.tcp_segments - self.tcp_segments, now.by_device - self.by_device)

    @property
    def rdma_packets(self):
        return self.by_device.total()

    @property
    def most_tcp_bytes(self):
        return self.tcp_segments * ETHERNET_MTU


def await_echo(client, more):
    enough = workloads.echoed_so_far(client) + more
    until(lambda: client.require_running() or workloads.echoed_so_far(client) > enough, "more echo")
    return workloads.echoed_so_far(client)


def set_link(guest, rail, state):
    run([*on(guest), "ip", "link", "set", rail, state])


@contextlib.contextmanager
def tcp_by_third_rail():
    """Gives the first rail's TCP connections a route that outlasts both RDMA links."""
    for guest, far in (("a", 2), ("b", 1)):
        run([*on(guest), "sh", "-c", f"ip route replace 192.0.2.{far} via 203.0.113.{far} table 3 "
                                     "&& ip rule add ipproto tcp table 3"])
    try:
        yield
    finally:
        for guest in "ab":
            run([*on(guest), "ip", "rule", "delete", "table", "3"])


class SoftRoce(unittest.TestCase):
    def check_offloaded(self, server, address, launcher=preloaded(), rig_options=(), mtu=RDMA_MTU):
        """Counts from the offload on: the guests are too slow to outweigh the early bytes."""
        ends = Ends([*on("b", *rig_options), *launcher],
                    [*on("a", *rig_options), "env", "IBWSD_DBG_LEVEL=3", *launcher], address)
        with workloads.echo_server(ends, server) as command:
            self.check_client(command, mtu)

    def check_client(self, command, mtu=RDMA_MTU):
        with Process([*command, "--duration", 0, "--interval", 0.2]) as client:
            client.expect("offloaded: rxe")
            before = Counters.read()
            start = await_echo(client, 0)
            payload = 2 * (await_echo(client, 4 * MIB) - start)
            used = before.growth()
            client.signal(signal.SIGINT)
            workloads.echo_summary(client.finish())
        print(f"{payload} bytes: {used.tcp_segments} TCP segments, {used.rdma_packets} RDMA packets",
              end=" ... ", file=sys.stderr)
        self.assertLess(used.most_tcp_bytes, payload * workloads.OFFLOADED_SHARE)
        self.assertGreater(used.rdma_packets * mtu, payload / 2)

    def check_carrier(self, client, device):
        """The echo goes by this device alone, or with None by the kernel."""
        # What was on its way at the move has to be through first.
        await_echo(client, 2 * MIB)
        before = Counters.read()
        start = await_echo(client, 0)
        payload = 2 * (await_echo(client, 2 * MIB) - start)
        used = before.growth()
        print(f"\n  {device or 'kernel'}: {payload} bytes, {used.tcp_segments} TCP segments, "
              f"RDMA packets {dict(used.by_device)}", end=" ", file=sys.stderr)
        if device:
            self.assertLess(used.most_tcp_bytes, payload * workloads.OFFLOADED_SHARE)
            self.assertGreater(used.by_device[device] * RDMA_MTU, payload / 2)
        else:
            self.assertGreater(used.most_tcp_bytes, payload / 2)
        others = used.rdma_packets - used.by_device[device]
        self.assertLess(others * RDMA_MTU, payload * workloads.OFFLOADED_SHARE)

    def check_failover(self, guest, *options):
        """Only `guest` sees its links go down. To the other, the loss is silent."""
        def change(rail, state):
            seen = len(client.lines)
            set_link(guest, rail, state)
            return seen

        def check_move(seen, device):
            event = f"(moved|offloaded): {device}" if device else "on the kernel: "
            try:
                until(lambda: client.require_running()
                      or re.search(event, "\n".join(client.lines[seen:])), f"'{event}'")
            finally:
                print(*(f"\n  | {line}" for line in client.lines[seen:] if "ibwsd[" in line),
                      end="", file=sys.stderr)
            self.check_carrier(client, device)

        for rail in ("rail1", "rail2"):
            self.addCleanup(set_link, guest, rail, "up")
        # An emulated guest can take longer to acknowledge than the default time-out allows.
        launcher = ["env", "IBWSD_PKT_LIFE=4", *preloaded(*options)]
        ends = Ends([*on("b"), *launcher], [*on("a", "--env", "IBWSD_DBG_LEVEL=3"), *launcher], RAIL1)
        with workloads.echo_server(ends) as command:
            with Process([*command, "--duration", 0, "--interval", 0.2, "--timeout", 0]) as client:
                client.expect("offloaded: rxe1 port 1, GID")
                if options:
                    client.expect("standby: rxe2")
                self.check_carrier(client, "rxe1")
                # The TCP connection's route goes with it.
                check_move(change("rail1", "down"), "rxe2")
                # Before TCP has a route again: a slow move has knocked, and would follow that.
                seen = change("rail2", "down")
                with tcp_by_third_rail():
                    check_move(seen, None)
                    check_move(change("rail2", "up"), "rxe2")
                    check_move(change("rail1", "up"), "rxe1")
                client.signal(signal.SIGINT)
                workloads.echo_summary(client.finish())

    def test_failover_at_the_client(self):
        self.check_failover("a")

    def test_failover_at_the_server_with_a_standby(self):
        self.check_failover("b", "--apm")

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

    def test_the_servers_mtu_is_smaller(self):
        self.addCleanup(run, [*on("b"), "ip", "link", "set", "rail1", "mtu", ETHERNET_MTU])
        run([*on("b"), "ip", "link", "set", "rail1", "mtu", 1500])
        self.check_offloaded("echo-server", RAIL1, mtu=1024)

    def test_a_wildcard_beside_an_iwarp_device(self):
        """Debian's kernel has no Soft-iWARP, so the device is only an entry in sysfs."""
        launcher = [*on("b"), "unshare", "--mount", "sh", "-ec", WITH_IWARP, "sh", *preloaded()]
        port = workloads.PORT
        with Process([*launcher, program("echo-server"), "-a", "0.0.0.0", "-p", port]) as server:
            server.expect("listening")
            ids = run([*on("b"), "rdma", "resource", "show", "cm_id"])
            addresses = re.findall(rf"LISTEN .* src-addr (\S+):{port}", ids)
            self.assertCountEqual(addresses, [RAIL1, RAIL2])
            self.check_client([*on("a"), "env", "IBWSD_DBG_LEVEL=3", *preloaded(),
                               program("echo-client"), "-a", RAIL1, "-p", port, "--json"])

    def test_rdma_read(self):
        def has_read(guest):
            processes = json.loads(run([*on(guest), program("ibwsd"), "stat", "--json"]))["processes"]
            return sum(each["totals"]["bytes_read_by_rdma"] for each in processes) > 4 * MIB

        launcher = ["env", "IBWSD_READ_FROM=16384", "IBWSD_PKT_LIFE=4", *preloaded()]
        ends = Ends([*on("b"), *launcher], [*on("a"), *launcher], RAIL1)
        before = Counters.read()
        with ends.start_server(program("echo-server"), "-a", RAIL1, "-p", ends.port) as server:
            server.expect("listening")
            with ends.start_client("/usr/bin/python3", "-c", BLOCKING_CLIENT, RAIL1, ends.port) as client:
                until(lambda: client.require_running() or all(map(has_read, "ab")), "READs")
        self.assertGreater(before.growth().rdma_packets * RDMA_MTU, 8 * MIB)

    def test_many_connections_share_a_queue_pair_through_a_fault(self):
        def await_rounds(count):
            enough = len(client.lines) + count
            until(lambda: client.require_running() or len(client.lines) >= enough, "rounds")

        def passes_the_kernel_by(device):
            before = Counters.read()
            await_rounds(2)
            used = before.growth()
            return used.tcp_segments == 0 and used.by_device[device] >= 2 * count

        count = 100
        self.addCleanup(set_link, "a", "rail1", "up")
        launcher = ["env", "IBWSD_PKT_LIFE=4", *preloaded()]
        ends = Ends([*on("b", "--user"), *launcher], [*on("a", "--user"), *launcher], RAIL1)
        with ends.start_server(program("echo-server-uv"), "-a", RAIL1, "-p", ends.port) as server:
            server.expect("listening")
            with ends.start_client("/usr/bin/python3", "-c", MANY_CLIENTS, RAIL1, ends.port,
                                   count) as client:
                until(lambda: passes_the_kernel_by("rxe1"), "all to be offloaded")
                listed = run([*on("b"), "rdma", "resource", "show", "qp"])
                self.assertEqual(listed.count("type RC"), 1, listed)
                set_link("a", "rail1", "down")
                until(lambda: passes_the_kernel_by("rxe2"), "all to be on the second rail")
                # An exit now would send a DREQ on the dead rail; see the limits in docs/failover.md.
                set_link("a", "rail1", "up")
                until(lambda: passes_the_kernel_by("rxe1"), "all to fail back")

    def test_standby_listener(self):
        launcher = ["env", "IBWSD_PKT_LIFE=4", *preloaded()]
        ends = Ends([*on("b", "--user"), *launcher],
                    [*on("a", "--user"), "env", "IBWSD_DBG_LEVEL=3", *launcher], RAIL1)
        with ends.start_server("/usr/bin/python3", "-c", SERVER_WITH_A_STOPPED_PARENT, RAIL1,
                               ends.port) as server:
            server.expect("listening")
            self.check_client([*ends.client, program("echo-client"), "-a", RAIL1, "-p", ends.port, "--json"])

    def test_packets_have_the_chosen_dscp(self):
        launcher = ["env", "IBWSD_PKT_LIFE=4", *preloaded()]
        ends = Ends([*on("b"), *launcher],
                    [*on("a"), "env", "IBWSD_DBG_LEVEL=3", "IBWSD_TOS=104", *launcher], RAIL1)
        with workloads.echo_server(ends) as command, Process([*command, "--duration", 0]) as client:
            client.expect("offloaded: rxe")
            self.assertEqual(run([*on("b"), "/usr/bin/python3", "-c", CAPTURE]).split(), ["104"])
            client.signal(signal.SIGINT)
            workloads.echo_summary(client.finish())

    def test_on_the_last_of_many_vlans(self):
        """Their addresses make for more than 32 GIDs on the port."""
        for guest, host in ("a", 1), ("b", 2):
            self.addCleanup(run, [*on(guest), "ip", "link", "delete", "group", "7"])
            run([*on(guest), "sh", "-ec",
                 "for n in $(seq 20); do ip link add link rail1 vlan$n group 7 up type vlan id $n; "
                 f"ip address add 198.18.$n.{host}/24 dev vlan$n; done"])
        self.check_offloaded("echo-server", "198.18.20.2")

    def test_through_routers(self):
        """Each guest has a router in a namespace. The third rail joins the two."""
        for guest, host, far in ("a", 1, 2), ("b", 2, 1):
            self.addCleanup(run, [*on(guest), "sh", "-c", "ip netns delete router; ip link delete lan"])
            run([*on(guest), "sh", "-ec", ROUTED_NETWORK, "sh", host, far])
        self.check_offloaded("echo-server", "198.19.2.1")
        for guest in "ab":
            counters = run([*on(guest), "ip", "netns", "exec", "router", "grep", "^Ip:", "/proc/net/snmp"])
            forwarded = dict(zip(*(line.split() for line in counters.splitlines())))["ForwDatagrams"]
            self.assertGreater(int(forwarded) * RDMA_MTU, 4 * MIB)

    def test_without_root(self):
        self.check_offloaded("echo-server", RAIL1, rig_options=["--user"])


unittest.main()
