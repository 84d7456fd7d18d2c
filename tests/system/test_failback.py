"""The way back to a better link, and how it is paced."""
import signal

from fabric_fixture import (NEVER_TIMES_OUT, FabricTest, await_fallback, fabric, main, on_fabric,
                            ping_pong, queue_pairs, tcp_blocked, total)
from public_api import Reason
from support.process import until
from support.product import fabric_status
from support.workloads import PORT

SOON = {"HOLD_DOWN": 20, "SA_TIMEOUT": 20}


class Tests(FabricTest):
    def check_every_step(self, host, *options):
        ends = self.pair(*options, **SOON, **NEVER_TIMES_OUT)
        self.assert_on_rdma(*ends)
        for change, ports in (("1 down", ("a 2", "b 2")), ("2 down", ("kernel",)),
                              ("2 up", ("a 2", "b 2")), ("1 up", ("a 1", "b 1"))):
            fabric(f"port {host} {change}")
            self.await_ports(*ends, *ports)
        until(lambda: len(queue_pairs("qpn")) == (4 if options else 2), "old links to go", 30)

    @on_fabric("--profile", "split-port")
    def test_down_every_step_and_up_again(self):
        self.check_every_step("a", "--apm")

    @on_fabric("--profile", "roce")
    def test_the_same_from_the_server_without_a_standby(self):
        self.check_every_step("b")

    @on_fabric("--profile", "split-port")
    def test_stays_away_for_the_hold_down(self):
        ends = self.pair(**NEVER_TIMES_OUT)
        self.assert_on_rdma(*ends)
        fabric("port a 1 down")
        self.await_ports(*ends, "a 2", "b 2")
        requests = total("req")
        fabric("port a 1 up")
        self.await_ports(*ends, "a 2", "b 2")
        self.assertEqual(total("req"), requests)

    @on_fabric("--profile", "roce")
    def test_after_a_silent_loss(self):
        ends = self.pair(QP_RETRY=1, **SOON)
        self.assert_on_rdma(*ends)
        with tcp_blocked():
            fabric("loss b 1 in")
            self.await_ports(*ends, "a 2", "b 2")
            until(lambda: total("cm_messages_lost") > 0, "a trial of the old path", 30)
            fabric("loss b 1 none")
            self.await_ports(*ends, "a 1", "b 1")

    @on_fabric("--profile", "roce")
    def test_after_a_port_has_refused_requests_while_it_came_up(self):
        ends = self.pair(**SOON, **NEVER_TIMES_OUT)
        self.assert_on_rdma(*ends)
        fabric("port b 1 down")
        self.await_ports(*ends, "a 2", "b 2")
        fabric("port a 1 down")
        fabric("port b 2 down")
        self.await_ports(*ends, "kernel")
        fabric("cm refuse req")
        rejections = total("rej")
        fabric("port b 2 up")
        until(lambda: ping_pong(*ends) or total("rej") > rejections, "a refusal", 30)
        fabric("cm release req")
        self.await_ports(*ends, "a 2", "b 2")

    def test_after_the_device_was_gone(self):
        server = self.start("b", **SOON)
        program, listener = self.start("a", **SOON), server.listen()
        ends = self.connect(program, listener)
        self.assert_on_rdma(*ends)
        fabric("device b 1 remove")
        self.await_ports(*ends, "kernel")
        fabric("device b 1 add")
        self.await_ports(*ends, "a 1", "b 1")
        # The CM listener has come back too.
        until(lambda: {"host": "b", "port": PORT} in fabric_status()["cm"]["listeners"],
              "the CM listener", 30)
        self.assert_on_rdma(*self.connect(program, listener))

    def test_after_the_peers_device_failed_during_the_proof(self):
        listener = self.start("b", **SOON).listen()
        program = self.start("a", QP_RETRY=1, OFFLOAD_AFTER=1000, **SOON)
        client, server = program.connect(), listener.accept()
        with tcp_blocked():
            until(lambda: client.send(1) or total("rtu"), "set-up", 30)
            fabric("device b 1 fatal")
            until(lambda: total("retry_exceeded"), "the client to notice", 30)
        server.receive(client.progress()[0])
        self.await_ports(client, server, "a 1", "b 1")

    def test_once_a_queue_pair_is_free(self):
        fabric("limit b qps 0")
        listener = self.start("b", **SOON).listen()
        client, server = self.start("a", **SOON).connect(), listener.accept()
        self.assertEqual(await_fallback(client), Reason.PEER_REFUSED)
        fabric("limit b qps none")
        self.await_ports(client, server, "a 1", "b 1")

    def test_many_connections_wait_for_the_sa_behind_one_query(self):
        count = 200
        fabric("sa down")
        program = self.start("a", SA_RETRY=0, **SOON)
        listener = self.start("b", **SOON).listen()
        pairs = [(program.connect(), listener.accept()) for _ in range(count)]
        for client, _ in pairs:
            self.assertEqual(await_fallback(client), Reason.SA_FAILED)
        enough = total("sa_timeouts") + 2
        until(lambda: total("sa_timeouts") >= enough, "further trials", 30)
        self.assert_on_kernel(*pairs[0])
        # Stopped, so that no query falls between the count and the repair.
        program.suspend()
        fabric("sa up")
        queries = total("sa_queries")
        program.signal(signal.SIGCONT)
        for ends in pairs:
            until(lambda: ping_pong(*ends) or ends[0].reason() == Reason.NONE, "offload", 30)
        self.assertLessEqual(total("sa_queries") - queries, 2)
        self.assertEqual(len(queue_pairs("qpn")), 2)
        self.await_ports(*pairs[-1], "a 1", "b 1")


main(Tests)
