"""Faults that APM cannot survive: the stream moves to a second rail, or to the kernel."""
import errno
import signal

from fabric_fixture import (NEVER_TIMES_OUT, FabricTest, fabric, main, on_fabric, ping_pong,
                            queue_pairs, tcp_blocked, total)
from fixture import MIB
from public_api import Reason
from support.network import loopback_bytes
from support.process import until

split_port = on_fabric("--profile", "split-port")
roce = on_fabric("--profile", "roce")
FALLBACK_PROBE = 17


def await_standby(*ends):
    until(lambda: all(end.query().standby.port for end in ends), "a standby", 30)
    until(lambda: len(queue_pairs("qpn")) == 2 * len(ends), "its queue pairs", 30)


class Tests(FabricTest):
    def settled_pair(self, *options, **settings):
        """Each end has heard of the other's rails."""
        ends = self.pair(*options, **settings)
        self.assert_on_rdma(*ends)
        return ends

    def check_second_rail(self, fault, *options, **settings):
        ends = self.settled_pair(*options, **settings)
        if options:
            await_standby(*ends)
        requests = total("req")
        with tcp_blocked():
            with self.traffic(*ends) as await_more:
                fabric(fault)
                until(lambda: queue_pairs("port") == [2, 2], "the second rail", 30)
                await_more()
                self.assertEqual([end.query().counters.moves for end in ends], [2, 2])
        self.assertEqual(total("path_migrations"), 0)
        return total("req") - requests

    @split_port
    def test_standby_takes_over_at_the_clients_port_event(self):
        self.assertEqual(self.check_second_rail("port a 1 down", "--apm", **NEVER_TIMES_OUT), 0)

    @roce
    def test_standby_takes_over_at_the_servers_port_event(self):
        self.assertEqual(self.check_second_rail("port b 1 down", "--apm", **NEVER_TIMES_OUT), 0)

    @roce
    def test_client_connects_a_second_rail_on_need(self):
        self.assertEqual(self.check_second_rail("port a 1 down", **NEVER_TIMES_OUT), 1)

    @split_port
    def test_server_connects_a_second_rail_on_need(self):
        self.assertEqual(self.check_second_rail("port b 1 down", **NEVER_TIMES_OUT), 1)

    @split_port
    def test_rail_whose_event_is_still_unread_takes_over(self):
        """The server finds the events of two devices waiting, and may read either first."""
        fabric("port b 2 down")
        client, server = self.settled_pair(**NEVER_TIMES_OUT)
        for failing, returning in (1, 2), (2, 1):
            moves = server.query().counters.moves
            server.program.suspend()
            fabric(f"port b {returning} up")
            fabric(f"port b {failing} down")
            before = loopback_bytes()
            server.program.signal(signal.SIGCONT)
            until(lambda: server.query().counters.moves > moves, "a move", 30)
            self.assertLess(loopback_bytes() - before, FALLBACK_PROBE)
            self.assert_on_rdma(client, server)

    @split_port
    def test_silent_loss_both_ways(self):
        self.check_second_rail("loss a 1 both", QP_RETRY=1)
        self.assertGreaterEqual(total("retry_exceeded"), 1)

    @roce
    def test_silent_loss_one_way(self):
        self.check_second_rail("loss b 1 out", "--apm", QP_RETRY=1)
        self.assertGreaterEqual(total("retry_exceeded"), 1)

    @split_port
    def test_device_removed(self):
        self.check_second_rail("device b 1 remove", "--apm", **NEVER_TIMES_OUT)
        self.assertGreaterEqual(total("qps_lost_with_device"), 1)

    def test_opposite_cables_leave_the_crossed_path(self):
        ends = self.settled_pair("--apm", QP_RETRY=1)
        with tcp_blocked():
            fabric("port b 2 down")
            fabric("port a 1 down")
            self.await_ports(*ends, "a 2", "b 1")

    def test_new_lids(self):
        ends = self.settled_pair("--apm", **NEVER_TIMES_OUT)
        before = ends[0].query().active
        with tcp_blocked(), self.traffic(*ends) as await_more:
            fabric("sm restart")
            until(lambda: ends[0].query().active.local_lid > before.local_lid + 50, "new LIDs", 30)
            await_more()

    def test_fatal_error_of_the_only_device(self):
        ends = self.settled_pair(**NEVER_TIMES_OUT)
        with tcp_blocked(), self.traffic(*ends) as await_more:
            for count, host in enumerate("ab", 2):
                fabric(f"device {host} 1 fatal")
                until(lambda: ends[0].query().counters.moves >= count, "a new link", 30)
                await_more()
        self.assertEqual(total("device_removals"), 2)

    @split_port
    def test_rail_that_returns_while_tcp_is_still_cut_off(self):
        ends = self.settled_pair(**NEVER_TIMES_OUT)
        with tcp_blocked(), self.traffic(*ends) as await_more:
            before = loopback_bytes()
            fabric("port a 2 down")
            fabric("port a 1 down")
            until(lambda: loopback_bytes() > before, "a fallback probe on the anchor", 30)
            fabric("port a 2 up")
            await_more()

    @split_port
    def test_lingering_close_outlasts_a_silent_loss(self):
        client, server = self.settled_pair(QP_RETRY=1)
        with tcp_blocked():
            fabric("loss a 1 both")
            client.linger(100)
            client.send(1000)
            client.close()
            client.program.signal(signal.SIGKILL)
            server.receive(1000)
            with self.assertRaises(EOFError):
                server.receive(1)
        self.assertGreaterEqual(total("retry_exceeded"), 1)

    def check_kernel(self, host, *options):
        ends = self.settled_pair(*options, **NEVER_TIMES_OUT)
        with self.traffic(*ends) as await_more:
            fabric(f"port {host} 2 down")
            fabric(f"port {host} 1 down")
            until(lambda: all(end.reason() != Reason.NONE for end in ends), "the kernel", 30)
            before = loopback_bytes()
            await_more()
            self.assertGreater(loopback_bytes() - before, MIB)
            self.assertIn(Reason.LINK_FAILED, [end.reason() for end in ends])
            until(lambda: not queue_pairs("qpn"), "the queue pairs to go", 30)

    def test_kernel_when_both_ports_of_apm_are_down(self):
        self.check_kernel("a", "--apm")

    @roce
    def test_kernel_without_apm(self):
        self.check_kernel("b")

    @split_port
    def test_kernel_for_an_end_that_has_only_ever_read(self):
        client, server = self.pair(**NEVER_TIMES_OUT)
        server.start_sending()
        client.receive(MIB)
        fabric("port a 2 down")
        fabric("port a 1 down")
        before = loopback_bytes()
        client.receive(16 * MIB)
        self.assertGreater(loopback_bytes() - before, MIB)

    @split_port
    def test_low_water_mark_does_not_hide_the_knock(self):
        client, server = self.settled_pair(**NEVER_TIMES_OUT)
        server.low_water(1000)
        fabric("port a 2 down")
        fabric("port a 1 down")
        before = loopback_bytes()
        ping_pong(client, server, 1, 1000)
        self.assertGreater(loopback_bytes() - before, 2000)

    @split_port
    def test_kernel_when_no_queue_pair_is_left_for_a_second_rail(self):
        ends = self.settled_pair(**NEVER_TIMES_OUT)
        fabric("limit b qps 1")
        fabric("port a 1 down")
        self.await_ports(*ends, "kernel")
        self.assertGreaterEqual(total("limit_refusals"), 1)

    @roce
    def test_kernel_when_no_memory_is_left_for_a_move(self):
        ends = self.settled_pair("--apm", **NEVER_TIMES_OUT)
        await_standby(*ends)
        fabric("limit b memory 0")
        fabric("port a 1 down")
        self.await_ports(*ends, "kernel")
        self.assertGreaterEqual(total("limit_refusals"), 1)

    @split_port
    def test_strict_survives_one_cable_and_fails_at_the_last(self):
        client, server = self.settled_pair("--strict", QP_RETRY=1)
        fabric("port a 1 down")
        self.await_ports(client, server, "a 2", "b 2")
        before = loopback_bytes()
        fabric("port a 2 down")
        with self.assert_errno(errno.ETIMEDOUT):
            client.ping(1, MIB)
        # The server has noticed the fault too if it had a send under way.
        with self.assert_errno(errno.ECONNRESET, errno.ETIMEDOUT):
            server.receive(MIB)
        self.assertLess(loopback_bytes() - before, 1000)

    @split_port
    def test_lost_set_up_messages_of_the_second_rail(self):
        for message in "req", "rep", "rtu", "dreq":
            with self.subTest(message):
                fabric("port a 1 up")
                listener = self.start("b").listen(port=0)
                ends = self.connect(self.start("a"), listener)
                self.assert_on_rdma(*ends)
                lost = total("cm_messages_lost")
                with tcp_blocked():
                    fabric(f"cm drop {message} 1")
                    fabric("port a 1 down")
                    ping_pong(*ends, 1, MIB)
                    until(lambda: total("cm_messages_lost") > lost, "the loss", 30)
                    fabric(f"cm release {message}")
                for end in ends:
                    end.close()


main(Tests)
