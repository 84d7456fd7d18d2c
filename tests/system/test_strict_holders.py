"""A socket whose peer has `--strict` passes from holder to holder, and gets a new link each time."""
import itertools
import os
import pathlib
import signal
import socket

from fabric_fixture import FabricTest, await_offload, main, ping_pong, without_device
from fixture import MIB
from support.network import loopback_bytes
from support.process import until
from support.product import ADDRESSES
from support.workloads import OFFLOADED_SHARE

STRICT = ("--strict",)


def state_of(pid):
    return pathlib.Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    until(lambda: state_of(pid) == "T", "the stop")


class Tests(FabricTest):
    def on_each_end(self, check, client_host):
        """The holders are the client and the server in turn, with `--strict` and without."""
        for holders_connect, mode in itertools.product((True, False), ((), STRICT)):
            with self.subTest(holders_connect=holders_connect, mode=mode):
                clients_mode, servers_mode = (mode, STRICT) if holders_connect else (STRICT, mode)
                listener = self.start("b", *servers_mode, OFFLOAD_AFTER=2).listen(port=0)
                client = self.start(client_host, *clients_mode, OFFLOAD_AFTER=2).socket()
                client.connect(ADDRESSES["b"], listener.port())
                server = listener.accept()
                holder, peer = (client, server) if holders_connect else (server, client)
                check(holder, peer)

    def assert_arrives_on_a_link(self, sender, receiver):
        before = loopback_bytes()
        receiver.begin("receive", MIB)
        sender.send(MIB)
        receiver.program.answer()
        self.assertLess(loopback_bytes() - before, MIB * OFFLOADED_SHARE)

    def assert_ended(self, end):
        with self.assertRaises(EOFError):
            end.receive(1, socket.MSG_DONTWAIT)

    def offload(self, holder, peer):
        ping_pong(holder, peer)
        await_offload(holder, peer)

    def half_closed(self, holder, peer):
        self.offload(holder, peer)
        holder.shut_down()
        peer.is_readable(None)
        for passed_on in holder, peer, holder:
            self.assert_ended(peer)
            passed_on.go_on_in_child()
            self.assertFalse(holder.is_readable())
            self.assert_ended(peer)
            self.assert_arrives_on_a_link(peer, holder)
        peer.shut_down()
        holder.is_readable(None)
        self.assert_ended(holder)

    def shutdown_by_the_new_owner(self, holder, peer):
        self.offload(holder, peer)
        holder.go_on_in_child()
        holder.shut_down()
        peer.is_readable(None)
        self.assert_ended(peer)
        self.assert_arrives_on_a_link(peer, holder)

    def shutdown_by_an_owner_that_exits(self, holder, peer):
        self.offload(holder, peer)
        holder.close_in_child(0, True)
        peer.is_readable(None)
        self.assert_ended(peer)

    def send_by_an_owner_that_closes(self, holder, peer):
        self.offload(holder, peer)
        self.addCleanup(os.kill, holder.send_in_child(1, True), signal.SIGKILL)
        peer.receive(1)
        holder.close_in_child(1)
        peer.receive(1)
        self.assert_arrives_on_a_link(peer, holder)

    def input_shut_down(self, holder, peer):
        self.offload(holder, peer)
        holder.shut_down(socket.SHUT_RD)
        holder.go_on_in_child()
        self.assert_ended(holder)
        self.assertFalse(peer.is_readable())
        await_offload(holder, peer)
        self.assert_ended(holder)
        self.assert_arrives_on_a_link(holder, peer)

    def new_owner_only_polls(self, holder, peer):
        self.offload(holder, peer)
        holder.go_on_in_child()
        self.assertFalse(holder.is_readable())
        peer.send(1)
        holder.is_readable(None)
        holder.receive(1)
        self.assert_arrives_on_a_link(peer, holder)

    def last_owner_waits_in_epoll(self, holder, peer):
        self.offload(holder, peer)
        holder.watch_by_epoll()
        self.addCleanup(os.kill, holder.send_in_child(1), signal.SIGKILL)
        peer.pong(1, 1)
        holder.await_epoll()
        holder.receive(1)
        self.assert_arrives_on_a_link(peer, holder)

    def owner_is_stopped_while_another_waits_in_epoll(self, holder, peer):
        self.offload(holder, peer)
        holder.watch_by_epoll()
        owner = holder.send_in_child(1)
        self.addCleanup(os.kill, owner, signal.SIGKILL)
        peer.receive(1)
        await_offload(peer)
        stop(owner)
        peer.send(1)
        holder.await_epoll()
        holder.receive(1)
        self.assert_arrives_on_a_link(peer, holder)

    def waiter_is_stopped(self, holder, peer):
        self.offload(holder, peer)
        waiter = holder.peek_in_child()
        until(lambda: state_of(waiter) == "S", "the child's read")
        stop(waiter)
        self.assertFalse(holder.is_readable())
        await_offload(holder)
        self.assert_arrives_on_a_link(peer, holder)
        peer.send(1)
        os.kill(waiter, signal.SIGCONT)
        holder.await_child(waiter)
        holder.receive(1)

    def waiter_is_stopped_before_the_first_link(self, client_host):
        listener = self.start("b", *STRICT).listen()
        holder = self.start(client_host, OFFLOAD_AFTER=2).connect()
        waiter = holder.peek_in_child()
        self.addCleanup(os.kill, waiter, signal.SIGKILL)
        until(lambda: state_of(waiter) == "S", "the child's read")
        stop(waiter)
        peer = listener.accept()
        ping_pong(holder, peer)
        self.assert_arrives_on_a_link(peer, holder)

    def test_waiter_is_stopped_before_the_first_link_on_rdma(self):
        self.waiter_is_stopped_before_the_first_link("a")

    @without_device
    def test_waiter_is_stopped_before_the_first_link_on_shared_memory(self):
        self.waiter_is_stopped_before_the_first_link("b")

    def test_half_closed_on_rdma(self):
        self.on_each_end(self.half_closed, "a")

    @without_device
    def test_half_closed_on_shared_memory(self):
        self.on_each_end(self.half_closed, "b")

    def test_shutdown_by_the_new_owner_on_rdma(self):
        self.on_each_end(self.shutdown_by_the_new_owner, "a")

    @without_device
    def test_shutdown_by_the_new_owner_on_shared_memory(self):
        self.on_each_end(self.shutdown_by_the_new_owner, "b")

    def test_shutdown_by_an_owner_that_exits_on_rdma(self):
        self.on_each_end(self.shutdown_by_an_owner_that_exits, "a")

    @without_device
    def test_shutdown_by_an_owner_that_exits_on_shared_memory(self):
        self.on_each_end(self.shutdown_by_an_owner_that_exits, "b")

    def test_send_by_an_owner_that_closes_on_rdma(self):
        self.on_each_end(self.send_by_an_owner_that_closes, "a")

    @without_device
    def test_send_by_an_owner_that_closes_on_shared_memory(self):
        self.on_each_end(self.send_by_an_owner_that_closes, "b")

    def test_input_shut_down_on_rdma(self):
        self.on_each_end(self.input_shut_down, "a")

    @without_device
    def test_input_shut_down_on_shared_memory(self):
        self.on_each_end(self.input_shut_down, "b")

    def test_new_owner_only_polls_on_rdma(self):
        self.on_each_end(self.new_owner_only_polls, "a")

    @without_device
    def test_new_owner_only_polls_on_shared_memory(self):
        self.on_each_end(self.new_owner_only_polls, "b")

    def test_last_owner_waits_in_epoll_on_rdma(self):
        self.on_each_end(self.last_owner_waits_in_epoll, "a")

    @without_device
    def test_last_owner_waits_in_epoll_on_shared_memory(self):
        self.on_each_end(self.last_owner_waits_in_epoll, "b")

    def test_owner_is_stopped_while_another_waits_in_epoll_on_rdma(self):
        self.on_each_end(self.owner_is_stopped_while_another_waits_in_epoll, "a")

    @without_device
    def test_owner_is_stopped_while_another_waits_in_epoll_on_shared_memory(self):
        self.on_each_end(self.owner_is_stopped_while_another_waits_in_epoll, "b")

    def test_waiter_is_stopped_on_rdma(self):
        self.on_each_end(self.waiter_is_stopped, "a")

    @without_device
    def test_waiter_is_stopped_on_shared_memory(self):
        self.on_each_end(self.waiter_is_stopped, "b")


main(Tests)
