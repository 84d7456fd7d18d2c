"""Large blocking sends, which the reader fetches by RDMA READ."""
import errno
import signal
import socket

from fabric_fixture import FabricTest, fabric, fabric_bytes, main, on_fabric, ping_pong, total
from fixture import MIB
from monitoring import row_of
from puppet import PERIOD
from support.network import loopback_bytes
from support.process import until

# Less than the puppet's pieces.
LENDS = {"READ_FROM": 16384}
ROUNDS = 200


class Tests(FabricTest):
    def transfer(self, sender, reader, flags=0):
        before = loopback_bytes()
        reader.begin("receive", ROUNDS * PERIOD, flags)
        sender.send_from_fresh_pages(ROUNDS)
        reader.program.answer()
        self.assertLess(loopback_bytes() - before, PERIOD)

    def await_reads(self, sender, reader, flags=0):
        before = total("reads")
        until(lambda: self.transfer(sender, reader, flags) or total("reads") > before, "a READ")

    def test_buffer_is_the_programs_again_when_send_returns(self):
        client, server = self.pair(**LENDS)
        self.await_reads(client, server)
        self.await_reads(server, client, socket.MSG_WAITALL)
        for end in client, server:
            self.assertGreater(row_of(end)["bytes_read_by_rdma"], 0)

    def test_no_read_at_either_end_turns_it_off(self):
        client, server = self.connect(self.start("a", NO_READ=1, **LENDS),
                                      self.start("b", **LENDS).listen())
        self.transfer(client, server)
        self.transfer(server, client)
        self.assertEqual(total("reads"), 0)

    def test_small_sends_are_copied(self):
        self.transfer(*self.pair())
        self.assertEqual(total("reads"), 0)

    def test_by_default_it_is_tried_from_a_mebibyte(self):
        client, server = self.pair()
        server.begin("discard", 8 * MIB, 1_000_000)
        until(lambda: client.send_zeroes(2 * MIB) or total("reads") > 0, "a READ")

    def test_reader_that_turns_to_polling_declines(self):
        client, server = self.pair(**LENDS)
        self.await_reads(client, server)
        server.set_timeout(600)
        before = total("reads")
        self.transfer(client, server)
        self.assertEqual(total("reads"), before)

    def test_both_ends_send_before_they_read(self):
        ends = self.pair(**LENDS)
        self.await_reads(*ends)
        self.await_reads(*reversed(ends))
        for call in "send", "receive":
            for end in ends:
                end.begin(call, 40 * PERIOD)
            for end in ends:
                end.program.answer()

    def test_stopped_reader_does_not_keep_the_buffer(self):
        client, server = self.pair(**LENDS)
        # These are copied, and so cannot be declined, but the reader shows what it could take. A read
        # without flags may find its bytes at once, and then shows nothing.
        for _ in range(2):
            client.send(PERIOD, 1000)
            server.receive(PERIOD, socket.MSG_WAITALL)
        ping_pong(client, server)
        server.program.suspend()
        before = fabric_bytes()
        # Only the first is offered. The others fit into the send buffer, and so must not wait.
        client.send_from_fresh_pages(3)
        self.assertLess(fabric_bytes() - before, 1000, "it was not lent")
        server.program.signal(signal.SIGCONT)
        server.receive(3 * PERIOD)
        self.await_reads(client, server)

    def test_reader_that_closes_cuts_a_long_send_short(self):
        client, server = self.pair(**LENDS)
        self.await_reads(client, server)
        client.begin("send_zeroes", 256 * MIB)
        server.discard(PERIOD, 3)
        server.close()
        with self.assert_errno(errno.ECONNRESET, errno.EPIPE):
            client.program.answer()

    def test_loan_gives_another_threads_epoll_no_edges(self):
        client, server = self.pair(**LENDS)
        self.await_reads(client, server)
        server.send(1)
        client.start_counting_edges()
        self.await_reads(client, server)
        self.assertEqual(client.edges(), 1)

    def check_cable_pulls(self, *options):
        def await_both_kinds():
            before = total("reads")
            until(lambda: await_more() or total("reads") > before, "a READ")

        client, server = self.pair(*options, HOLD_DOWN="20ms", **LENDS)
        with self.traffic(client, server) as await_more:
            await_both_kinds()
            fabric("port a 1 down")
            await_both_kinds()
            before = loopback_bytes()
            fabric("port a 2 down")
            until(lambda: loopback_bytes() > before + MIB, "the kernel")
            fabric("port a 1 up")
            await_both_kinds()

    def test_apm_and_the_kernel(self):
        self.check_cable_pulls("--apm")

    @on_fabric("--profile", "roce")
    def test_second_rail_and_the_kernel(self):
        self.check_cable_pulls()


main(Tests)
