"""`ibwsd run --strict`: an error instead of the kernel."""
import errno
import os
import signal
import socket

from fabric_fixture import FabricTest, fabric, main, total
from support.network import loopback_bytes
from support.process import until
from support.product import ADDRESSES, fabric_status
from support.workloads import PORT

SO_TIMESTAMPING = 37
TOKEN_SIZE = 16
CLIENTS_PROOF = 1 + TOKEN_SIZE  # It begins with an urgent byte.
SERVER = (ADDRESSES["b"], PORT)


class Tests(FabricTest):
    def test_silent_sa_fails_a_blocking_connect(self):
        fabric("sa down")
        self.start("b", "--strict").listen()
        with self.assert_errno(errno.EHOSTUNREACH):
            self.start("a", "--strict", SA_TIMEOUT=10).connect()
        self.assertEqual((total("sa_queries"), total("req")), (5, 0))

    def test_silent_sa_fails_a_non_blocking_connect(self):
        fabric("sa down")
        self.start("b", "--strict").listen()
        client = self.start("a", "--strict", SA_TIMEOUT=10).socket()
        self.assertEqual(client.connect_without_blocking(*SERVER),
                         (errno.EINPROGRESS, errno.EHOSTUNREACH))
        self.assertEqual((total("sa_queries"), total("req")), (5, 0))

    def test_connect_may_be_tried_again(self):
        fabric("port b 1 down")
        self.start_plain("b").listen(port=PORT + 1)
        listener = self.start("b", "--strict").listen()
        client = self.start("a", "--strict").socket()
        with self.assert_errno(errno.EHOSTUNREACH):
            client.connect(ADDRESSES["b"], PORT + 1)
        fabric("port b 1 up")
        client.connect(*SERVER)
        self.assert_on_rdma(client, listener.accept())

    def test_option_that_needs_the_kernel_fails_a_later_connect(self):
        self.start_plain("b").listen()
        client = self.start("a", "--strict").socket()
        client.set_option(socket.SOL_SOCKET, SO_TIMESTAMPING, 16)
        for _ in range(2):
            with self.assert_errno(errno.ECONNRESET):
                client.connect(*SERVER)
        client.program.expect("failed, as IBWSD_NO_IPOIB is set.*SO_TIMESTAMPING")

    def test_listeners_option_that_needs_the_kernel_fails_its_connections(self):
        listener = self.start("b", "--strict").listen()
        listener.set_option(socket.SOL_SOCKET, SO_TIMESTAMPING, 16)
        self.start_plain("a").connect().send(1)
        with self.assert_errno(errno.ECONNRESET):
            listener.accept().receive(1)
        listener.program.expect("failed, as IBWSD_NO_IPOIB is set.*SO_TIMESTAMPING")

    def test_fast_open_send_is_refused(self):
        with self.assert_errno(errno.EOPNOTSUPP):
            self.start("a", "--strict").socket().send(1, 1, int(socket.MSG_FASTOPEN))

    def test_closed_port_is_refused(self):
        program = self.start("a", "--strict")
        with self.assert_errno(errno.ECONNREFUSED):
            program.connect()
        self.assertEqual(program.socket().connect_without_blocking(*SERVER),
                         (errno.EINPROGRESS, errno.ECONNREFUSED))
        self.assertEqual(total("req"), 0)

    def test_only_the_tokens_cross_the_kernel(self):
        listener = self.start("b", "--strict", OFFLOAD_AFTER="1s").listen()
        client = self.start("a", "--strict", OFFLOAD_AFTER="1s").socket()
        self.assertEqual(client.connect_without_blocking(*SERVER), (errno.EINPROGRESS, 0))
        server = listener.accept()
        self.assert_on_rdma(client, server)
        self.assertEqual([end.bytes_received_by_tcp() for end in (client, server)],
                         [TOKEN_SIZE, CLIENTS_PROOF])

    def test_one_thread_connects_and_then_accepts(self):
        program = self.start("a", "--strict")
        listener = program.listen(ADDRESSES["a"])
        client, server = program.connect(ADDRESSES["a"]), listener.accept()
        for sender, receiver, proof in (client, server, CLIENTS_PROOF), (server, client, TOKEN_SIZE):
            sender.send(1000)
            receiver.receive(1000)
            self.assertEqual(receiver.bytes_received_by_tcp(), proof)

    def test_sends_are_held_until_the_link_is_up(self):
        fabric("cm hold rep")
        listener = self.start("b", "--strict").listen()
        client, server = self.start("a", "--strict").connect(), listener.accept()
        until(lambda: fabric_status()["cm"]["held"]["rep"], "the REP")
        before = loopback_bytes()
        for end in client, server:
            end.send(30_000, 30_000, socket.MSG_DONTWAIT)
        for end in client, server:
            self.assertEqual(end.bytes_received_by_tcp(), 0)
        fabric("cm release rep")
        for end in client, server:
            end.receive(30_000)
        self.assertLess(loopback_bytes() - before, 30_000)
        self.assertGreaterEqual(total("rtu"), 1)

    def test_answer_to_an_early_fin_resets_the_client_and_loses_none_of_its_bytes(self):
        listener = self.start("b", "--strict").listen()
        client = self.start_plain("a").connect()
        client.send(30_000)
        client.shut_down()
        server = listener.accept()
        server.send(1)
        server.receive(30_000)
        with self.assert_errno(errno.ECONNRESET):
            client.receive(1)

    def test_plain_server_gives_an_error(self):
        listener = self.start_plain("b").listen()
        client = self.start("a", "--strict").socket()
        # connect does not wait for the REJ, but may see it.
        with self.assert_errno(errno.ECONNRESET):
            client.connect(*SERVER)
            client.send(1)
            client.receive(1)
        server = listener.accept()
        with self.assert_errno(errno.ECONNRESET):
            server.receive(1)
        self.assertEqual(total("rej"), 1)

    def test_plain_client_gives_an_error(self):
        listener = self.start("b", "--strict").listen()
        client, server = self.start_plain("a").connect(), listener.accept()
        server.send(1)
        with self.assert_errno(errno.ETIMEDOUT):
            server.receive(1)
        with self.assert_errno(errno.ECONNRESET):
            client.receive(1)

    def test_fault_is_not_taken_for_a_killed_owner(self):
        ends = client, _ = self.pair("--strict", QP_RETRY=1)
        for end in ends:
            self.addCleanup(os.kill, end.fork(0), signal.SIGKILL)
        self.assert_on_rdma(*ends)
        fabric("port a 2 down")
        fabric("loss a 1 both")
        with self.assert_errno(errno.ETIMEDOUT, errno.ECONNRESET):
            client.ping(1, 30_000)
        self.assertGreaterEqual(total("retry_exceeded"), 1)

    def test_broken_queue_pair_gives_an_error(self):
        client, server = self.pair("--strict", QP_RETRY=1)
        fabric("port a 2 down")
        fabric("loss a 1 both")
        before = loopback_bytes()
        with self.assert_errno(errno.ETIMEDOUT):
            client.ping(1, 30_000)
        # The server has noticed the fault too if it had a send under way.
        with self.assert_errno(errno.ECONNRESET, errno.ETIMEDOUT):
            server.receive(1)
        self.assertGreaterEqual(total("retry_exceeded"), 1)
        self.assertLess(loopback_bytes() - before, 30_000)


main(Tests)
