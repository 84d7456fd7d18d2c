"""The yardstick does what it says, by the simulator's counters."""
import unittest

from fixture import CHECK_LEAKS, a_to_b, main
from support import workloads
from support.product import fabric_status

ENDS = a_to_b(CHECK_LEAKS, CHECK_LEAKS)


class Tests(unittest.TestCase):
    def totals_after(self, size, figure, *options):
        outcome = workloads.bare_verbs(ENDS, size, 0.3, figure, *options)
        status = fabric_status()
        self.assertGreaterEqual(status["hosts"]["a"]["1"]["bytes_sent"], outcome.payload)
        self.assertEqual(status["totals"]["rnr_waits"], 0)
        return status["totals"]

    def test_ping_pong_is_inline_and_seldom_signalled(self):
        totals = self.totals_after(64, "median_half_round_trip_us")
        self.assertEqual(totals["inline_sends"], totals["sends"])
        self.assertLessEqual(totals["signalled_sends"], totals["sends"] / 64)

    def test_stream_can_signal_every_send(self):
        totals = self.totals_after(128 * 1024, "gigabits_per_second", "--mode", "stream",
                                   "--signal-every-send")
        self.assertEqual(totals["signalled_sends"], totals["sends"])


main(on_simulator=True)
