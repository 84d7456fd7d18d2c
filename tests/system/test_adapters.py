"""Locked memory, devices that cannot work, and the calls that are slow on an adapter."""
import signal
import socket

from fabric_fixture import (RECEIVE_QUEUE_DEPTH, FabricTest, await_armed, await_fallback,
                            await_offload, bound_by_memlock, calls, fabric, fabric_bytes, main,
                            on_fabric, ping_pong, total)
from fixture import MIB
from public_api import Reason
from support.process import until
from support.product import ADDRESSES
from support.workloads import PORT

CONNECTX_6 = ("--model", "connectx-6-ib")


class Tests(FabricTest):
    @on_fabric(*CONNECTX_6, under=bound_by_memlock(8192))
    def test_a_thousand_fit_into_the_usual_locked_memory(self) -> None:
        program, listener = self.start("a", "--apm"), self.start("b", "--apm").listen()
        pairs = [(program.connect(), listener.accept()) for _ in range(1000)]
        for ends in pairs:
            await_offload(*ends)
        sends, extended, carried = total("sends"), total("extended_sends"), fabric_bytes()
        for ends in pairs:
            ping_pong(*ends, 1, 100)
        self.assertGreaterEqual(fabric_bytes() - carried, 200 * len(pairs))
        self.assertGreaterEqual(total("sends") - sends, 2 * len(pairs))
        # A write that meets another thread's post joins a list, which takes the classic verb.
        self.assertGreater(total("extended_sends") - extended, len(pairs))
        self.assertEqual({end.reason() for ends in pairs for end in ends}, {Reason.NONE})
        self.assertEqual(calls("pins_refused"), 0)

    @on_fabric(*CONNECTX_6, under=bound_by_memlock(2048))
    def test_root_without_the_capability_pins_no_large_buffer(self) -> None:
        client, server = self.pair(READ_FROM=16384)
        # The rings then stay far below the limit.
        client.set_option(socket.SOL_SOCKET, socket.SO_SNDBUF, 32768)
        server.set_option(socket.SOL_SOCKET, socket.SO_RCVBUF, 32768)
        server.begin("discard", 4 * MIB, 1_000_000)
        for _ in range(4):
            client.send_zeroes(4 * MIB)
        self.assertEqual((client.reason(), calls("pins_refused")), (Reason.NONE, 0))

    @on_fabric(*CONNECTX_6, under=bound_by_memlock(256))
    def test_low_limit_gives_small_rings(self) -> None:
        ends = self.pair()
        ping_pong(*ends, 2, 100)
        self.assertEqual((ends[0].reason(), calls("pins_refused")), (Reason.NONE, 0))

    def check_reason_is_final(self, words: str) -> None:
        listener = self.start("b").listen()
        program = self.start("a", HOLD_DOWN="1ms", DBG_LEVEL=3)
        client, server = program.connect(), listener.accept()
        self.assertEqual(await_fallback(client), Reason.NO_DEVICE)
        program.expect(words)
        attempts = total("sa_queries"), calls("pins_refused")
        for _ in range(200):
            ping_pong(client, server)
            self.assertEqual(client.reason(), Reason.NO_DEVICE)
        self.assertEqual((total("sa_queries"), calls("pins_refused")), attempts)

    @on_fabric(*CONNECTX_6, under=bound_by_memlock(64))
    def test_hopeless_limit_is_final(self) -> None:
        self.check_reason_is_final("ulimit -l of 64 KiB is too low")

    @on_fabric("--model", "bnxt-re", "--no-qps")
    def test_device_without_queue_pairs_is_final(self) -> None:
        self.check_reason_is_final("sim0 makes no RC queue pair")

    @on_fabric("--model", "bnxt-re", "--mtu-a", "4096", "--mtu-b", "1024")
    def test_driver_that_checks_the_mtu(self) -> None:
        self.assert_on_rdma(*self.pair())

    @on_fabric("--model", "connectx-3")
    def test_ports_are_queried_once_for_each_event(self) -> None:
        program, listener = self.start("a", "--apm"), self.start("b", "--apm").listen()
        first = self.connect(program, listener)
        await_armed(*first)
        queries = calls("port_queries")
        for _ in range(4):
            client = program.socket()
            client.connect_in_new_thread(ADDRESSES["b"], PORT)
            await_offload(client, listener.accept())
        self.assertEqual(calls("port_queries"), queries)
        fabric("port a 1 down")
        until(lambda: total("path_migrations") == total("qps_created"), "the migrations", 30)
        self.assertEqual(calls("port_queries"), queries + 2)
        self.assertEqual(calls("fork_queries"), 2)
        self.assertGreater(len(calls("cqs_by_vector")), 1)

    @on_fabric(*CONNECTX_6)
    def test_queues_are_emptied_before_they_are_armed(self) -> None:
        ends = self.pair(POLL=0)
        armings, late = calls("cq_armings"), calls("late_cq_armings")
        until(lambda: ping_pong(*ends, 100) or calls("cq_armings") > armings + 400, "sleeps")
        # A message may arrive between the poll and the arming.
        self.assertLess(calls("late_cq_armings") - late, (calls("cq_armings") - armings) / 2)
        self.assertEqual(calls("relaxed_registrations"), calls("registrations"))

    @on_fabric(*CONNECTX_6)
    def test_waiting_messages_share_a_doorbell(self) -> None:
        program, listener = self.start("a"), self.start("b").listen(backlog=64)
        talker, hearer = self.connect(program, listener)
        listener.program.suspend()
        for _ in range(RECEIVE_QUEUE_DEPTH):
            talker.send(1)
        # Their JOINs wait for the peer's receives.
        clients = [program.connect() for _ in range(32)]
        until(lambda: all(end.reason() == Reason.SETTING_UP for end in clients), "set-up")
        shared = total("sends") - total("doorbells")
        listener.program.signal(signal.SIGCONT)
        await_offload(*[listener.accept() for _ in clients], *clients)
        hearer.receive(RECEIVE_QUEUE_DEPTH)
        self.assertGreaterEqual(total("sends") - total("doorbells") - shared, len(clients) / 2)


main(Tests)
