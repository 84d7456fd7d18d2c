"""Connections that share a queue pair."""
import contextlib
import errno
import pathlib
import re
import signal
import socket

from fabric_fixture import (NEVER_TIMES_OUT, RECEIVE_QUEUE_DEPTH, FabricTest, await_offload, fabric,
                            fabric_bytes, main, on_fabric, ping_pong, queue_pairs, tcp_blocked, total)
from fixture import MIB, descriptors
from public_api import Reason
from support.process import until
from support.product import ADDRESSES, fabric_status
from support.workloads import PORT


def groups(pairs):
    return {client.query().group for client, _ in pairs}


class Tests(FabricTest):
    def many(self, count, *options, **settings):
        program = self.start("a", *options, **settings)
        listener = self.start("b", *options, **settings).listen()
        pairs = [(program.connect(), listener.accept()) for _ in range(count)]
        for ends in pairs:
            await_offload(*ends)
            ping_pong(*ends)
        return pairs

    def connect_in_new_threads(self, program, listener, count):
        pairs = []
        for _ in range(count):
            client = program.socket()
            client.connect_in_new_thread(ADDRESSES["b"], PORT)
            pairs.append((client, listener.accept()))
            await_offload(*pairs[-1])
        return pairs

    def assert_all_on_rdma(self, pairs):
        def received_by_tcp():
            return [end.bytes_received_by_tcp() for ends in pairs for end in ends]

        before = received_by_tcp()
        for ends in pairs:
            ping_pong(*ends, 2, 100)
        self.assertEqual(received_by_tcp(), before)

    def test_one_handshake_serves_all(self):
        pairs = self.many(100)
        self.assert_all_on_rdma(pairs)
        self.assertEqual((total("rep"), total("sa_queries"), len(queue_pairs("qpn"))), (1, 1, 2))
        self.assertEqual(len(groups(pairs) - {0}), 1)

    def test_group_outlives_its_last_stream(self):
        program, listener = self.start("a"), self.start("b").listen()
        for _ in range(10):
            ends = self.connect(program, listener)
            self.assert_on_rdma(*ends)
            for end in ends:
                end.close()
        self.assertEqual(total("qps_created"), 2)

    def test_each_peer_has_its_own_protection_domain(self):
        listener = self.start("b").listen()
        for _ in range(3):
            self.connect(self.start("a"), listener)
        self.assertEqual(len(set(queue_pairs("pd")[3:])), 3)

    def test_threads_get_a_few_groups(self):
        program, listener = self.start("a"), self.start("b").listen()
        pairs = self.connect_in_new_threads(program, listener, 9)
        self.assertEqual((len(groups(pairs)), len(queue_pairs("qpn"))), (4, 8))
        self.assert_all_on_rdma(pairs)

    def test_completion_queues_go_with_their_groups(self):
        program, server = self.start("a"), self.start("b")
        listener = server.listen()
        first = self.connect(program, listener)
        self.assert_on_rdma(*first)
        wchan = pathlib.Path(f"/proc/{server.pid}/wchan")

        def has_slept_in_poll():
            first[1].begin("receive", 1)
            place = until(lambda: re.search("poll|futex", wchan.read_text()), "a sleep", 30)[0]
            first[0].send(1)
            server.answer()
            return place == "poll"

        # A thread opens its eventfd when it first sleeps in poll. Spinning may have spared it that so far,
        # and it sleeps on a futex while the service thread has the completion queue.
        until(has_slept_in_poll, "a sleep in poll", 30)
        before = descriptors(server)
        for _ in range(2):
            pairs = self.connect_in_new_threads(program, listener, 4)
            self.assert_all_on_rdma(pairs)
            self.assertGreater(descriptors(server), before + len(pairs))
            for end in sum(pairs, ()):
                end.close()
            until(lambda: descriptors(server) <= before, "the completion channels to be closed", 30)
        self.assert_on_rdma(*first)

    def test_threads_do_not_wake_each_other(self):
        """There are more of them than groups, so some share the busy thread's."""
        def sleeps(tasks):
            return sum(int(re.search(r"\nvoluntary_ctxt_switches:\s*(\d+)", (task / "status").read_text())[1])
                       for task in tasks)

        rounds = 1000
        program, listener = self.start("a", POLL=0), self.start("b").listen()
        busy = self.connect(program, listener)
        idle = self.connect_in_new_threads(program, listener, 12)
        tasks = pathlib.Path(f"/proc/{program.pid}/task")
        earlier = set(tasks.iterdir())
        for client, _ in idle:
            client.start_receiving()
        readers = set(tasks.iterdir()) - earlier
        until(lambda: all(re.search("poll|futex", (task / "wchan").read_text()) for task in readers), "their sleep", 30)
        ping_pong(*busy, rounds)
        before = sleeps(readers), fabric_bytes()
        ping_pong(*busy, rounds)
        self.assertEqual(len(readers), len(idle))
        self.assertIn(busy[0].query().group, groups(idle))
        self.assertLess(sleeps(readers) - before[0], rounds / 10)
        self.assertGreaterEqual(fabric_bytes() - before[1], 2 * rounds)

    def test_stream_that_is_not_read_holds_up_no_other(self):
        (client, server), *others = self.many(3)
        with self.assert_errno(errno.EAGAIN):
            client.send(1 << 30, 1000, socket.MSG_DONTWAIT)
        for ends in others:
            self.assert_on_rdma(*ends)
        server.receive(client.progress()[0] - server.progress()[1])

    def test_streams_end_in_every_way_beside_a_busy_one(self):
        busy, closed, reset, forked = self.many(4)
        with self.traffic(*busy) as await_more:
            closed[0].close()
            with self.assertRaises(EOFError):
                closed[1].receive(1)
            reset[0].linger(0)
            reset[0].close()
            with self.assert_errno(errno.ECONNRESET):
                reset[1].receive(1)
            forked[1].fork(1)
            forked[0].ping(1, 1)
            await_more()
            self.assertEqual([end.query().counters.moves for end in busy], [1, 1])

    def test_stream_closes_while_the_stopped_peer_has_no_receives(self):
        self.check_close_without_receives()

    def test_strict_stream_closes_while_the_stopped_peer_has_no_receives(self):
        self.check_close_without_receives("--strict")

    def check_close_without_receives(self, *options):
        (talker, hearer), (closer, reader) = self.many(2, *options)
        reader.program.suspend()
        for _ in range(2 * RECEIVE_QUEUE_DEPTH):
            talker.send(1)
        closer.send(1000)
        closer.close()
        reader.program.signal(signal.SIGCONT)
        reader.receive(1000)
        with self.assertRaises(EOFError):
            reader.receive(1)
        hearer.receive(2 * RECEIVE_QUEUE_DEPTH)
        self.assert_on_rdma(talker, hearer)
        self.assertEqual(total("qps_created"), 2)

    def test_close_behind_a_bulk_stream_breaks_nothing(self):
        busy, (closer, reader) = self.many(2)
        with self.traffic(*busy):
            fabric("rate 100")
            closer.send(10)
            closer.close()
            reader.receive(10)
            with self.assertRaises(EOFError):
                reader.receive(1)
            fabric("rate none")
        self.assertEqual(total("qps_created"), 2)

    def test_new_server_is_reached_while_the_old_one_is_stopped(self):
        program, old = self.start("a"), self.start("b").listen()
        for end in *self.connect(program, old), old:
            end.close()
        until(lambda: PORT not in [entry["port"] for entry in fabric_status()["cm"]["listeners"]],
              "the CM listener to go", 30)
        old.program.suspend()
        new = self.start("b").listen()
        self.assert_on_rdma(*self.connect(program, new))
        old.program.signal(signal.SIGCONT)

    def test_further_connection_is_offloaded_by_its_second_request(self):
        self.check_further_connections_need_one_request()
        self.assertEqual(total("qps_created"), 2)

    def test_slow_accept_makes_no_further_group(self):
        program, listener = self.start("a"), self.start("b").listen()
        first = self.connect(program, listener)
        client = program.connect()
        # A lost request is a clock that outlasts the wait for the answer to a JOIN.
        fabric("cm drop req 1")
        self.connect(self.start("a"), listener.program.listen(port=0))
        second = client, listener.accept()
        await_offload(*second)
        self.assertEqual(len(groups([first, second])), 1)

    def check_fault_is_handled_once(self, *options):
        pairs = self.many(50, *options, **NEVER_TIMES_OUT)
        until(lambda: len(queue_pairs("qpn")) == (4 if options else 2), "the standby", 30)
        with tcp_blocked():
            fabric("port a 1 down")
            for ends in pairs:
                ping_pong(*ends, 1, 10_000)
        self.assert_all_on_rdma(pairs)
        # Both ends look for another rail, so each may have made a queue pair in vain.
        self.assertLessEqual(total("qps_created"), 6)
        self.await_ports(*pairs[0], "a 2", "b 2")

    @on_fabric("--profile", "split-port")
    def test_all_move_to_the_standby(self):
        self.check_fault_is_handled_once("--apm")

    @on_fabric("--profile", "roce")
    def test_all_move_to_the_second_rail(self):
        self.check_fault_is_handled_once()

    @on_fabric("--profile", "roce")
    def test_threads_that_post_to_one_queue_pair_move_with_every_byte(self):
        quiet, *busy = self.many(5, **NEVER_TIMES_OUT)
        self.assertEqual(len(groups([quiet, *busy])), 1)
        with contextlib.ExitStack() as stack:
            flows = [stack.enter_context(self.traffic(*ends)) for ends in busy]
            with tcp_blocked():
                fabric("port a 1 down")
                self.await_ports(*quiet, "a 2", "b 2")
                for await_more in flows:
                    await_more()

    @on_fabric("--profile", "split-port")
    def test_strict_connections_join_while_the_group_fails_back(self):
        settings = {"HOLD_DOWN": 20, **NEVER_TIMES_OUT}
        program = self.start("a", "--strict", **settings)
        listener = self.start("b", "--strict", **settings).listen()
        first = self.connect(program, listener)
        self.assert_on_rdma(*first)
        fabric("port a 1 down")
        self.await_ports(*first, "a 2", "b 2")
        fabric("port a 1 up")

        def join_another():
            ends = program.connect(), listener.accept()
            ping_pong(*ends, 2, 100)
            for end in ends:
                end.close()
            return first[0].query().active.device == b"sim0"

        until(join_another, "the failback", 30)
        self.await_ports(*first, "a 1", "b 1")

    def test_a_thousand_fit_into_the_usual_locked_memory(self):
        for host in "ab":
            fabric(f"limit {host} memory {8 * MIB}")
        pairs = self.many(1000)
        self.assert_all_on_rdma(pairs)
        self.assertEqual({end.reason() for ends in pairs for end in ends}, {Reason.NONE})
        self.assertEqual(total("limit_refusals"), 0)
        self.assertLess(fabric_status()["limits"]["a"]["memory"]["used"], 7 * MIB)


main(Tests)
