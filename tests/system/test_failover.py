"""Pulled cables, with path migration and without."""
import signal

from fabric_fixture import (NEVER_TIMES_OUT, RECEIVE_QUEUE_DEPTH, FabricTest, await_armed, fabric, main,
                            ping_pong, queue_pairs, tcp_blocked, total)
from fixture import MIB
from public_api import Apm
from support.network import loopback_bytes
from support.process import until
from support.product import ADDRESSES


def await_port(port):
    until(lambda: queue_pairs("port") == [port] * 2, f"a migration to port {port}", 30)


class Tests(FabricTest):
    def check_three_faults(self, hosts, ends, use):
        numbers, before = queue_pairs("qpn"), loopback_bytes()
        for host, port, other in zip(hosts, (1, 2, 1), (2, 1, 2)):
            await_armed(*ends)
            fabric(f"port {host} {port} down")
            await_port(other)
            use()
            for end in ends:
                info = end.query()
                self.assertEqual((info.apm, info.active.port), (Apm.MIGRATED, other))
            fabric(f"port {host} {port} up")
        await_armed(*ends)
        self.assertEqual(queue_pairs("qpn"), numbers)
        self.assertEqual((total("path_migrations"), total("retry_exceeded")), (6, 0))
        self.assertEqual({end.query().counters.migrations for end in ends}, {3})
        self.assertLess(loopback_bytes() - before, MIB / 100)

    def check_idle(self, hosts):
        ends = self.pair("--apm", **NEVER_TIMES_OUT)
        self.check_three_faults(hosts, ends, lambda: None)
        self.assert_on_rdma(*ends)

    def check_busy(self, hosts):
        ends = self.pair("--apm", **NEVER_TIMES_OUT)
        with self.traffic(*ends) as await_more:
            self.check_three_faults(hosts, ends, await_more)

    def test_idle_from_the_client(self):
        self.check_idle("aab")

    def test_idle_from_the_server(self):
        self.check_idle("bba")

    def test_busy_from_the_client(self):
        self.check_busy("aba")

    def test_busy_from_the_server(self):
        self.check_busy("bba")

    def test_many_connections_migrate_together(self):
        program = self.start("a", "--apm", **NEVER_TIMES_OUT)
        listener = self.start("b", "--apm", **NEVER_TIMES_OUT).listen()
        pairs = [self.connect(program, listener) for _ in range(8)]
        self.check_three_faults("aba", sum(pairs, ()), lambda: [ping_pong(*ends) for ends in pairs])

    def test_both_ends_on_one_host(self):
        listener = self.start("a", "--apm", **NEVER_TIMES_OUT).listen(ADDRESSES["a"])
        ends = self.connect(self.start("a", "--apm", **NEVER_TIMES_OUT), listener, ADDRESSES["a"])
        self.check_three_faults("aaa", ends, lambda: self.assert_on_rdma(*ends))

    def test_peer_that_has_no_receive_left_follows_a_migration(self):
        client, server = self.pair("--apm", **NEVER_TIMES_OUT)
        await_armed(client, server)
        server.program.suspend()
        for _ in range(2 * RECEIVE_QUEUE_DEPTH):
            client.send(1)
        fabric("port a 1 down")
        await_port(2)
        server.program.signal(signal.SIGCONT)
        server.receive(2 * RECEIVE_QUEUE_DEPTH)
        self.assertEqual((total("path_migrations"), total("retry_exceeded")), (2, 0))
        self.assert_on_rdma(client, server)

    def test_stopped_end_migrates_when_its_peer_runs_out_of_retries(self):
        client, server = self.pair("--apm", QP_RETRY=1)
        await_armed(client, server)
        server.program.suspend()
        fabric("port b 1 down")
        client.send(1000)
        await_port(2)
        server.program.signal(signal.SIGCONT)
        server.receive(1000)
        fabric("port b 1 up")
        await_armed(client, server)
        self.assert_on_rdma(client, server)

    def test_alternate_that_comes_and_goes(self):
        client, server = self.pair("--apm", **NEVER_TIMES_OUT)
        await_armed(client, server)
        fabric("port a 2 down")
        until(lambda: client.apm() == Apm.MIGRATED, "the client to have its port's event")
        self.assert_on_rdma(client, server)
        fabric("port a 2 up")
        await_armed(client, server)
        fabric("port a 1 down")
        self.assert_on_rdma(client, server)
        self.assertEqual(queue_pairs("port"), [2, 2])

    def test_arms_again_once_the_sa_is_back(self):
        client, server = self.pair("--apm", SA_TIMEOUT=10)
        await_armed(client, server)
        fabric("sa down")
        fabric("port a 1 down")
        self.assert_on_rdma(client, server)
        enough = total("sa_queries") + 12
        fabric("port a 1 up")
        until(lambda: total("sa_queries") > enough, "queries to time out")
        self.assertEqual(queue_pairs("migration_state"), ["MIGRATED"] * 2)
        fabric("sa up")
        await_armed(client, server)

    def check_refused(self, client_options, server_options, states):
        ends = self.connect(self.start("a", *client_options), self.start("b", *server_options).listen())
        self.assertEqual([end.apm() for end in ends], states)
        self.assertEqual(queue_pairs("alt_port"), [0, 0])
        numbers = set(queue_pairs("qpn"))
        with self.traffic(*ends) as await_more:
            fabric("port a 1 down")
            until(lambda: numbers.isdisjoint(queue_pairs("qpn")), "the queue pairs to break", 30)
            await_more()
        self.assertEqual(total("path_migrations"), 0)

    def test_apm_off_at_the_server(self):
        self.check_refused(["--apm"], [], [Apm.REFUSED, Apm.OFF])

    def test_apm_off_at_the_client(self):
        self.check_refused([], ["--apm"], [Apm.OFF, Apm.REFUSED])

    def test_migrates_with_tcp_blocked(self):
        ends = self.pair("--apm", **NEVER_TIMES_OUT)
        with tcp_blocked(), self.traffic(*ends) as await_more:
            self.check_three_faults("aba", ends, await_more)

    def test_silent_loss_in_one_direction(self):
        ends = self.pair("--apm", QP_RETRY=1)
        await_armed(*ends)
        with tcp_blocked(), self.traffic(*ends) as await_more:
            fabric("loss b 1 in")
            await_port(2)
            await_more()
        self.assertEqual(total("retry_exceeded"), 0)

    def test_fails_back_and_is_armed_there(self):
        ends = self.pair("--apm", HOLD_DOWN=20, **NEVER_TIMES_OUT)
        for host in "ab":
            await_armed(*ends)
            with tcp_blocked():
                fabric(f"port {host} 1 down")
                self.await_ports(*ends, "a 2", "b 2")
                fabric(f"port {host} 1 up")
                self.await_ports(*ends, "a 1", "b 1")
        self.assertEqual(total("path_migrations"), 4)


main(Tests)
