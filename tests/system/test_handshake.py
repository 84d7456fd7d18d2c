"""From the REQ to the RTU, and the listeners that a REQ can reach."""
import errno
import signal
import socket

from fabric_fixture import (FabricTest, await_fallback, await_offload, fabric, main, on_fabric,
                            ping_pong, total)
from fixture import descriptors
from public_api import Reason
from support.process import until
from support.product import ADDRESSES, fabric_status
from support.workloads import PORT


class Tests(FabricTest):
    def test_requests_wait_without_a_queue_pair(self):
        listener, program = self.start("b").listen(), self.start("a")
        clients = [program.connect() for _ in range(3)]
        until(lambda: total("req") >= len(clients), "the requests")
        status = fabric_status()
        self.assertEqual([qp for qp in status["qps"] if qp["host"] == "b"], [])
        self.assertEqual(status["totals"]["rep"], 0)
        for client in clients:
            server = listener.accept()
            await_offload(client, server)
        self.assertEqual(total("rep"), 1)
        self.assert_on_rdma(client, server)

    def check_lost(self, message, *options):
        fabric(f"cm drop {message} 1")
        self.assert_on_rdma(*self.pair(*options))
        self.assertGreaterEqual(total(message), 2)

    def test_lost_req(self):
        self.check_lost("req")

    def test_lost_rep(self):
        self.check_lost("rep", "--strict", "--apm")

    @on_fabric("--cm-timeout", "50")
    def test_lost_rep_that_the_kernel_sends_again(self):
        self.check_lost("rep")

    def test_lost_rep_and_rej(self):
        fabric("cm drop rej 1")
        self.check_lost("rep")

    def test_first_data_stands_for_the_rtu(self):
        fabric("cm drop rtu")
        client, server = self.pair("--strict", "--apm")
        self.assert_on_rdma(client, server)
        self.assertEqual(total("rej"), 0)

    def test_late_rtu_changes_nothing(self):
        fabric("cm hold rtu")
        client, server = self.pair("--strict")
        fabric("cm release rtu")
        self.assert_on_rdma(client, server)

    def test_proof_waits_for_a_slow_reader(self):
        listener = self.start("b").listen()
        fabric("cm hold req")
        client, server = self.start("a").connect(), listener.accept()
        with self.assert_errno(errno.EAGAIN):
            client.send(1 << 30, 1 << 15, socket.MSG_DONTWAIT)
        fabric("cm release req")
        until(lambda: total("rtu"), "the RTU")
        # Three lost requests are a clock that outlasts a contested proof's time.
        fabric("cm drop req 3")
        self.connect(client.program, listener)
        server.receive(client.progress()[0])
        await_offload(client, server)
        self.assert_on_rdma(client, server)

    def test_server_finds_out_that_its_unproven_link_is_dead(self):
        listener = self.start("b").listen()
        for fault in "cm hold req", "cm hold rep", "cm hold rtu", "cm drop dreq":
            fabric(fault)
        client = self.start("a", HOLD_DOWN="20ms", PKT_LIFE=-3).connect()
        server = listener.accept()
        # The CM listener stays with the parent, which knows nothing of the child's link.
        server.go_on_in_child()
        ping_pong(client, server)
        fabric("cm release req")
        until(lambda: ping_pong(client, server) or total("rep"), "the REP")
        for step in "loss a 1 out", "cm release rep":
            fabric(step)
        until(lambda: total("retry_exceeded"), "the client's link to break")
        # A lost request is a clock that outlasts the child's claim.
        for step in "cm drop req 1", "loss a 1 none", "cm release rtu":
            fabric(step)
        until(lambda: ping_pong(client, server) or client.reason() == server.reason() == Reason.NONE,
              "offload", 30)
        self.assert_on_rdma(client, server)

    def test_server_that_exits_after_its_rep_is_no_fault_of_the_path(self):
        listener = self.start("b").listen()
        fabric("cm hold rep")
        client, server = self.start("a").connect(), listener.accept()
        until(lambda: total("rep"), "the REP")
        client.program.suspend()
        fabric("cm release rep")
        server.fork(1000)
        server.begin("exit")
        until(lambda: total("rej"), "the server's kernel to withdraw the REP")
        client.program.signal(signal.SIGCONT)
        until(lambda: total("req") > 1, "another request, with no hold-down", 30)

    def test_plain_server_is_the_reason(self):
        listener = self.start_plain("b").listen()
        client, server = self.start("a").connect(), listener.accept()
        self.assertEqual(await_fallback(client), Reason.PLAIN_PEER)
        self.assert_on_kernel(client, server)
        self.assertEqual((total("req"), total("rej")), (1, 1))

    def test_address_off_the_fabric_is_the_reason(self):
        listener = self.start("b").listen("127.0.0.3")
        client, server = self.start("a").connect("127.0.0.3"), listener.accept()
        self.assertEqual(await_fallback(client), Reason.NO_ROUTE)
        self.assert_on_kernel(client, server)

    def check_reached(self, listener, *addresses):
        program = self.start("a")
        for address in addresses:
            with self.subTest(address):
                self.assert_on_rdma(*self.connect(program, listener, address))

    def test_wildcard_listener(self):
        self.check_reached(self.start("b").listen("0.0.0.0"), "127.0.0.2", "127.0.1.2")

    def test_dual_stack_listener(self):
        self.check_reached(self.start("a").listen("::", ipv6_only=False),
                           "::1", "127.0.0.1", "::ffff:127.0.0.1")

    def test_listener_on_a_mapped_address(self):
        self.check_reached(self.start("b").listen("::ffff:127.0.0.2"), "127.0.0.2")

    def test_ipv6_only_listener_beside_an_ipv4_one(self):
        ipv6 = self.start("a").listen("::", ipv6_only=True)
        self.check_reached(self.start("a").listen("0.0.0.0"), "127.0.0.1")
        self.check_reached(ipv6, "::1")

    def test_listener_on_a_port_of_the_kernels_choice(self):
        self.check_reached(self.start("b").listen(port=0), ADDRESSES["b"])

    def test_listener_closed_right_after_accept(self):
        fabric("cm hold req")
        listener = self.start("b").listen()
        client, server = self.start("a").connect(), listener.accept()
        listener.close()
        fabric("cm release req")
        await_offload(client, server)
        self.assert_on_rdma(client, server)
        server.close()
        until(lambda: PORT not in [entry["port"] for entry in fabric_status()["cm"]["listeners"]],
              "the CM listener to go", 30)

    def test_new_server_while_the_old_one_drains(self):
        program, old = self.start("a"), self.start("b").listen()
        draining = self.connect(program, old)
        old.close()
        self.assert_on_rdma(*self.connect(program, self.start("b").listen()))
        self.assert_on_rdma(*draining)

    def test_nothing_is_left_after_many_connections(self):
        def is_all_gone():
            status = fabric_status()
            # The server's CM listener, each process's rail listener, and one at host a's IP address.
            return not status["qps"] and status["cm"]["ids"] == len(status["cm"]["listeners"]) == 4

        def come_and_go(number):
            # Some are closed at each stage of set-up, and by each end first.
            ends = program.connect(), listener.accept()
            if number % 3 == 0:
                await_offload(*ends)
            ping_pong(*ends, number % 4, 100)
            for end in ends[::1 if number % 2 else -1]:
                end.close()

        program, listener = self.start("a", "--apm"), self.start("b", "--apm").listen()
        ends = self.connect(program, listener)
        self.assert_on_rdma(*ends)
        while_open = [descriptors(end.program) for end in ends]
        for end in ends:
            end.close()
        for number in range(150):
            come_and_go(number)
        until(is_all_gone, "the queue pairs and the identifiers to go", 30)
        self.assertEqual(fabric_status()["limits"]["a"]["memory"]["used"], 0)
        for end, count in zip(ends, while_open):
            until(lambda: descriptors(end.program) <= count, "the descriptors to go", 30)


main(Tests)
