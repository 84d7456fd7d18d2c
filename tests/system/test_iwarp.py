"""No RDMA listener covers an iWARP device, where it would take the program's TCP port away."""
import os
import pathlib
import socket
import tempfile
from unittest import mock

from fabric_fixture import FabricTest, fabric, main, on_fabric, ping_pong, tcp_blocked
from support.process import run, until
from support.product import ADDRESSES, fabric_status

IWARP = {"a": "127.0.2.1", "b": "127.0.2.2"}
NETLINK_KOBJECT_UEVENT = 15

with_iwarp = on_fabric("--iwarp")


def add_addresses(*addresses):
    for address in addresses:
        run(["ip", "address", "add", address, "dev", "lo"])
        # Linux would otherwise give host a's connections to that address the same one as a source.
        run(["ip", "route", "replace", "local", address, "dev", "lo", "table", "local",
             "src", ADDRESSES["a"]])


def listeners():
    return [listener["host"] for listener in fabric_status()["cm"]["listeners"]]


class Tests(FabricTest):
    def assert_tcp_works_on_iwarp(self, listener):
        client = self.start("a").socket()
        client.bind(IWARP["a"])
        client.connect(IWARP["b"], listener.port())
        server = listener.accept()
        ping_pong(client, server)
        self.assert_on_kernel(client, server)
        self.assertEqual(fabric_status()["cm"]["iwarp_listeners"], 0)

    @with_iwarp
    def test_a_listener_at_its_address(self):
        self.assert_tcp_works_on_iwarp(self.start("b").listen(IWARP["b"]))

    def check_wildcard(self, wildcard):
        add_addresses("127.0.0.2", "127.0.1.2", "127.0.1.1", *IWARP.values())
        listener = self.start("b").listen(wildcard)
        self.assert_tcp_works_on_iwarp(listener)
        ends = self.connect(self.start("a"), listener)
        self.assert_on_rdma(*ends)
        self.assertEqual(fabric_status()["cm"]["iwarp_listeners"], 0)
        return ends

    @with_iwarp
    def test_a_wildcard_still_serves_infiniband(self):
        self.check_wildcard("0.0.0.0")

    @on_fabric("--iwarp", "--profile", "roce")
    def test_an_ipv6_wildcard_and_the_desk_still_serve_each_roce_rail(self):
        ends = self.check_wildcard("::")
        with tcp_blocked():
            fabric("port a 1 down")
            self.await_ports(*ends, "a 2", "b 2")

    @with_iwarp
    def test_a_wildcard_follows_the_addresses(self):
        add_addresses("127.0.1.2")
        listener = self.start("b").listen("0.0.0.0")
        self.assertEqual(listeners(), ["b"])
        add_addresses("127.0.0.2")
        until(lambda: listeners() == ["b", "b"], "a listener at the new address", 30)
        run(["ip", "address", "del", "127.0.1.2/32", "dev", "lo"])
        until(lambda: listeners() == ["b"], "the old one to go", 30)
        self.assert_on_rdma(*self.connect(self.start("a"), listener))

    def test_a_device_that_comes_later_and_only_sysfs_shows(self):
        sysfs = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(mock.patch.dict(os.environ, SYSFS_PATH=str(sysfs)))
        add_addresses("127.0.0.2", "127.0.1.2")
        listener = self.start("b").listen("0.0.0.0")
        self.assertEqual(listeners(), ["b"])

        device = sysfs / "class/infiniband/irdma0"
        device.mkdir(parents=True)
        (device / "node_type").write_text("4: RNIC\n")
        # Only the sockets of this test's own network namespace hear it.
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_KOBJECT_UEVENT) as events:
            events.sendto(b"add@/irdma0\0ACTION=add\0SUBSYSTEM=infiniband\0", (0, 1))
        until(lambda: listeners() == ["b", "b"], "a listener at each address", 30)
        self.assert_on_rdma(*self.connect(self.start("a"), listener))


main(Tests)
