"""How bytes are posted, as the fabric counts it, and peers that take none."""
import collections
import signal

from fabric_fixture import (RECEIVE_QUEUE_DEPTH, FabricTest, fabric, main, ping_pong, queue_pairs,
                            total)
from fixture import MIB
from support.network import loopback_bytes
from support.process import until
from support.product import fabric_status
from support.workloads import PORT

ROUNDS = 320


def totals():
    return collections.Counter(fabric_status()["totals"])


class Tests(FabricTest):
    def quiet_pair(self, **settings):
        """Each end still sends its rail messages after it is offloaded."""
        def hosts_with_rail_listeners():
            return {entry["host"] for entry in fabric_status()["cm"]["listeners"] if entry["port"] != PORT}

        ends = self.pair(**settings)
        until(lambda: hosts_with_rail_listeners() == {"a", "b"}, "the rail listeners", 30)
        # A query waits for the service thread's task, which opens the listener and then sends.
        for end in ends:
            end.query()
        return ends

    def count(self, size, **settings):
        """The fabric's counts for the data of a ping-pong, without the zero-length sends."""
        def has_settled():
            counters = [end.query().counters for end in ends]
            now = totals()
            flushed = all(new.flushes > old.flushes for new, old in zip(counters, marks))
            return flushed and now == totals() and now

        ends = self.quiet_pair(**settings)
        before = totals()
        marks = [end.query().counters for end in ends]
        ping_pong(*ends, ROUNDS, size)
        used = until(has_settled, "the flush") - before
        empty = used["zero_length_sends"]
        self.assertEqual(used["sends"] - empty, 2 * ROUNDS)
        return used["inline_sends"], used["signalled_sends"] - empty, empty

    def check_signalling(self, every, **settings):
        _, signalled, empty = self.count(32, **settings)
        # A zero-length send is signalled, and the count to the Nth starts again after it.
        self.assertLessEqual(signalled, 2 * ROUNDS // every)
        self.assertGreaterEqual(signalled + empty, 2 * ROUNDS // every)

    def test_every_16th_send_is_signalled(self):
        self.check_signalling(16)

    def test_every_4th_send_is_signalled(self):
        self.check_signalling(4, SIGNAL_EVERY=4)

    def test_every_send_is_signalled(self):
        self.assertEqual(self.count(32, SIGNAL_EVERY=1)[1], 2 * ROUNDS)

    def test_small_sends_are_inline(self):
        self.assertEqual(self.count(64)[0], 2 * ROUNDS)

    def test_send_of_the_inline_limit(self):
        self.assertEqual(self.count(16, INLINE=16)[0], 2 * ROUNDS)

    def test_send_past_the_inline_limit(self):
        self.assertEqual(self.count(17, INLINE=16)[0], 0)

    def test_quiet_queue_is_flushed(self):
        client, _ = self.quiet_pair()
        before = totals()
        client.send(1)
        until(lambda: client.query().counters.flushes == 1, "the flush")
        used = totals() - before
        self.assertEqual((used["sends"], used["signalled_sends"], used["zero_length_sends"]),
                         (2, 1, 1))

    def check_delivered(self, client, server, kernel_before, groups=1):
        server.start_receiving()
        client.stop_sending()
        self.assertEqual(client.join()[0], server.join()[1])
        self.assertEqual((len(queue_pairs("qpn")), total("retry_exceeded"), total("rnr_waits")),
                         (2 * groups, 0, 0))
        self.assertLess(loopback_bytes() - kernel_before, 1000 * groups)

    def use_up_receives(self, client, is_enough):
        """One send for each call, since calls that follow each other closely are gathered."""
        def send_some():
            for _ in range(RECEIVE_QUEUE_DEPTH // 4):
                client.send(1)
            return is_enough()

        until(send_some, "enough sends")

    def test_stopped_peer_only_blocks(self):
        client, server = self.pair(PKT_LIFE=-4)
        before = loopback_bytes()
        server.program.suspend()
        self.use_up_receives(client, lambda: client.progress()[0] > 2 * RECEIVE_QUEUE_DEPTH)
        self.assertGreater(total("sends"), RECEIVE_QUEUE_DEPTH * 3 // 4)
        client.start_sending()
        # A lost request is a clock that outlasts a packet's retries, and the wait for a larger ring.
        fabric("cm drop req 1")
        self.connect(self.start("a"), self.start("b").listen(port=0))
        self.assertLess(client.progress()[0], 16 * MIB)
        server.program.signal(signal.SIGCONT)
        self.check_delivered(client, server, before, groups=2)

    def test_reader_that_does_not_call_in_only_blocks(self):
        client, server = self.pair()
        before = loopback_bytes()
        self.use_up_receives(client, lambda: total("sends") > 3 * RECEIVE_QUEUE_DEPTH)
        client.start_sending()
        until(lambda: client.progress()[0] > MIB, "the ring to grow")
        self.check_delivered(client, server, before)


main(Tests)
