"""The shared-memory link. Unless a test says otherwise, there is no RDMA device."""
import errno
import pathlib
import re
import signal
import socket

from fabric_fixture import (FabricTest, Program, await_fallback, fabric_bytes, main, on_fabric,
                            ping_pong, without_device)
from fixture import MIB
from public_api import Link, Reason
from support.network import loopback_bytes
from support.process import Process, run, until
from support.product import preloaded


def shared_kib(program):
    """What the program's links have in memory."""
    maps = pathlib.Path(f"/proc/{program.pid}/smaps").read_text()
    return sum(map(int, re.findall(r"ibwsd-link.*?\nRss:\s+(\d+)", maps, re.DOTALL)))


def mapped_names(program):
    return set(re.findall(r"memfd:(ibwsd-(?:link|channel))",
                          pathlib.Path(f"/proc/{program.pid}/maps").read_text()))


def sleeps_on_link(program):
    """Whether the first argument of its system call lies in a link's memory."""
    process = pathlib.Path(f"/proc/{program.pid}")
    call = (process / "syscall").read_text().split()
    links = re.findall(r"^(\w+)-(\w+) .*ibwsd-link", (process / "maps").read_text(), re.MULTILINE)
    return len(call) > 1 and any(int(start, 16) <= int(call[1], 16) < int(end, 16)
                                 for start, end in links)


class Tests(FabricTest):
    def assert_on_shm(self, client, server):
        before = server.bytes_received_by_tcp() + client.bytes_received_by_tcp()
        ping_pong(client, server, 1, MIB)
        self.assertEqual(server.bytes_received_by_tcp() + client.bytes_received_by_tcp(), before)
        for info in client.query(), server.query():
            self.assertEqual((info.send_link, info.receive_link), (Link.SHM, Link.SHM))
            self.assertGreaterEqual(min(info.shm_bytes_sent, info.shm_bytes_received), MIB)
            self.assertEqual(info.counters.rdma_bytes_sent, 0)

    def await_link_under_traffic(self, client, server):
        until(lambda: ping_pong(client, server) or client.reason() == server.reason() == Reason.NONE,
              "offload", 30)

    @without_device
    def test_further_connection_is_offloaded_by_its_second_request(self):
        self.check_further_connections_need_one_request()

    @without_device
    def test_line_carries_offers_again_after_a_failed_exec(self):
        listener = self.start("b", OFFLOAD_AFTER=1).listen()
        program = self.start("a", OFFLOAD_AFTER=1)
        pairs = []
        for _ in range(2):
            pairs.append((program.connect(), listener.accept()))
            for pair in pairs:
                self.await_link_under_traffic(*pair)
                self.assert_on_shm(*pair)
            with self.assert_errno(errno.E2BIG):
                pairs[0][0].fail_to_exec()

    @without_device
    def test_killed_writer_loses_nothing_and_leaves_nothing(self):
        client, server = self.pair()
        self.assert_on_shm(client, server)
        self.assertEqual(mapped_names(server.program), {"ibwsd-link", "ibwsd-channel"})
        before = loopback_bytes()
        server.program.suspend()
        # One write each, which is more than the queue of events holds.
        with self.assert_errno(errno.EAGAIN):
            client.send(100 * MIB, 100, socket.MSG_DONTWAIT)
        sent = client.progress()[0] - MIB
        client.program.signal(signal.SIGKILL)
        client.program.wait()
        server.program.signal(signal.SIGCONT)
        server.receive(sent)
        with self.assertRaises(EOFError):
            server.receive(1)
        self.assertLess(loopback_bytes() - before, 1000)
        until(lambda: not mapped_names(server.program), "the memory to go", 30)

    @without_device
    def test_blocked_reader_sleeps_and_sees_its_peer_killed(self):
        client, server = self.pair(POLL=0)
        self.assert_on_shm(client, server)
        server.begin("receive", MIB)
        until(lambda: client.send(1) or sleeps_on_link(server.program), "a nap", 30)
        client.program.signal(signal.SIGKILL)
        with self.assertRaises(EOFError):
            server.program.answer()

    @without_device
    def test_idle_link_gives_its_rings_back(self):
        client, server = self.pair()
        client.send(2 * MIB)
        self.assertGreater(shared_kib(client.program), 2048)
        server.receive(2 * MIB)
        until(lambda: shared_kib(client.program) + shared_kib(server.program) <= 8, "a rest", 30)
        self.assert_on_shm(client, server)

    @without_device
    def test_more_connections_than_advertisements(self):
        listener = self.start("b", OFFLOAD_AFTER=1).listen(backlog=200)
        program = self.start("a", OFFLOAD_AFTER=1)
        pairs = [(program.connect(), listener.accept()) for _ in range(200)]

        def sweep():
            # Each notice is down again before the server looks for it.
            for client, _ in pairs:
                client.send(1)
            for _, server in pairs:
                server.receive(1)
            return all(end.reason() == Reason.NONE for pair in pairs for end in pair)

        until(sweep, "offload", 30)
        self.assert_on_shm(*pairs[0])

    @without_device
    def test_client_that_wasted_links_makes_the_next_earn_theirs(self):
        listener = self.start("b", OFFLOAD_AFTER=1).listen()
        program = self.start("a", OFFLOAD_AFTER="1us")

        def is_slow_to_ask():
            ends = program.connect(), listener.accept()
            ping_pong(*ends)
            young = ends[0].reason() == Reason.TOO_YOUNG
            if young:
                ping_pong(*ends, 100)
                self.assertNotEqual(ends[0].reason(), Reason.TOO_YOUNG)
                self.await_link_under_traffic(*ends)
                self.assert_on_shm(*ends)
            for end in ends:
                end.close()
            return young

        self.assertFalse(is_slow_to_ask())
        until(is_slow_to_ask, "a connection that waits", 30)

    @without_device
    def test_strict_ends_need_no_device(self):
        client, server = self.pair("--strict")
        self.assert_on_shm(client, server)
        self.assertLess(loopback_bytes(), 2000)

    @without_device
    def test_peer_without_it_stays_on_the_kernel(self):
        for port, (client_has, server_has) in enumerate(((1, 0), (0, 1)), 7000):
            listener = self.start("b", SHM=server_has).listen(port=port)
            client, server = self.start("a", SHM=client_has).connect(port=port), listener.accept()
            self.assertEqual(await_fallback(client),
                             Reason.PLAIN_PEER if client_has else Reason.NO_DEVICE)
            self.assert_on_kernel(client, server)
            self.assertEqual(server.bytes_received_by_tcp(), MIB)

    @without_device
    def test_across_network_namespaces(self):
        holder = self.enterContext(Process(["unshare", "--net", "sh", "-c", "echo up; exec sleep 600"]))
        holder.expect("up")
        inside = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        run(["ip", "link", "add", "near", "type", "veth", "peer", "far", "netns", holder.pid])
        for place, device, address in ([], "near", "192.0.2.1/24"), (inside, "far", "192.0.2.2/24"):
            run([*place, "ip", "address", "add", address, "dev", device])
            run([*place, "ip", "link", "set", device, "up"])
        listener = self.enterContext(Program([*inside, *preloaded()])).listen("192.0.2.2")
        client = self.enterContext(Program(preloaded())).connect("192.0.2.2")
        server = listener.accept()
        self.await_link_under_traffic(client, server)
        self.assert_on_shm(client, server)

    def check_two_users(self, accepts_as_root):
        if pathlib.Path("/proc/self/uid_map").read_text().split()[2] == "1":
            self.skipTest("only root has two users to give")
        listener = self.start("b", OFFLOAD_AFTER=1).listen()
        if not accepts_as_root:
            listener.become(65534)
        client = self.start("a", OFFLOAD_AFTER=1).socket()
        client.become(65533)
        client.connect("127.0.0.2", listener.port())
        server = listener.accept()
        server.become(65534)
        self.await_link_under_traffic(client, server)
        self.assert_on_shm(client, server)

    @without_device
    def test_between_two_users(self):
        self.check_two_users(accepts_as_root=False)

    @without_device
    def test_server_that_gives_up_root_after_accept(self):
        self.check_two_users(accepts_as_root=True)

    @on_fabric()
    def test_comes_before_a_queue_pair_unless_the_peer_has_it_off(self):
        self.assert_on_shm(*self.pair(SHM=1))
        self.assertEqual(fabric_bytes(), 0)
        listener = self.start("b", SHM=0).listen(port=7001)
        self.assert_on_rdma(*self.connect(self.start("a", SHM=1), listener))


main(Tests)
