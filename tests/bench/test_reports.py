"""What scripts/bench makes of its figures: ratios, verdicts, tables, JSON and the chart."""
import json
import pathlib
import sys
import tempfile
import unittest
from xml.etree import ElementTree

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[2] / "tools/bench"))

import chart
import tables
from catalogue import TESTS
from contenders import CONTENDERS, Link
from goals import GOALS, verdicts
from results import FIGURE, SAME_HOST, SIMULATED, Results, Run, Stall
from support.process import Failure

SVG = "{http://www.w3.org/2000/svg}"


def runs(test, contender, *figures, **details):
    """One for each round. None is a failure."""
    label = SIMULATED if CONTENDERS[contender].link is Link.RDMA else SAME_HOST
    return [Run(number, test, contender, label, error="it broke") if figure is None else
            Run(number, test, contender, label, {FIGURE: figure, **details})
            for number, figure in enumerate(figures)]


def results_of(*lists):
    return Results("a <small> machine", "scripts/bench", "Medians.",
                   {name: test.unit for name, test in TESTS.items()}, sum(lists, []))


def against_tcp(test, ours, theirs):
    return results_of(runs(test, "ibwsd-shm", *ours), runs(test, "tcp", *theirs))


class Tests(unittest.TestCase):
    def test_ratios_stay_within_a_round(self):
        # The ratio of the medians would be 4.
        results = against_tcp("bulk", [2, 8, 30], [1, 4, 2])
        self.assertEqual(results.ratio("bulk", "ibwsd-shm", "tcp"), 2)
        results = against_tcp("bulk", [None, 8], [1, 4])
        self.assertEqual(results.ratio("bulk", "ibwsd-shm", "tcp"), 2)
        self.assertIsNone(results.ratio("bulk", "ibwsd", "tcp"))

    def test_verdicts_at_the_bounds(self):
        for test, ours, theirs, met in (
                ("bulk", 40, 10, True), ("bulk", 39, 10, False),
                ("latency", 1, 30, True), ("latency", 1, 29, False),
                ("start", 1099, 100, True), ("start", 1100, 100, False)):
            with self.subTest(test=test, ours=ours, theirs=theirs):
                judged = verdicts(against_tcp(test, [ours], [theirs]))
                self.assertEqual([verdict.met for verdict in judged], [met])

    def test_a_failed_run_misses_its_goal(self):
        for ours in ([None], [100, None]):
            results = against_tcp("bulk", ours, [1, 1])
            self.assertEqual([verdict.met for verdict in verdicts(results)], [False])
            self.assertIn("MISSED (a run failed)", tables.report(results))
            self.assertFalse(results.all_passed)

    def test_a_goal_without_its_peer_is_not_judged(self):
        self.assertEqual(verdicts(results_of(runs("bulk", "ibwsd-shm", 1, None))), [])

    def test_a_whole_run_judges_every_goal(self):
        names = ("second_on_kernel_percent",
                 "setup_mib", "added_ns", "idle_own_kib_each", "idle_kib_each",
                 "idle_cpu_percent", "epoll_ns")
        results = results_of(*(runs(name, contender, value, **dict.fromkeys(names, value))
                               for name, test in TESTS.items()
                               for value, contender in enumerate(test.contenders, 1)))
        self.assertEqual([len(verdict.rounds) for verdict in verdicts(results)], [1] * len(GOALS))

    def test_the_sweep_compares_each_size_with_itself(self):
        report = tables.report(results_of(
            runs("size-64k", "ibwsd", 1), runs("size-64k", "ibwsd-no-read", 2),
            runs("size-16m", "ibwsd", 12), runs("size-16m", "ibwsd-no-read", 4)))
        self.assertRegex(report, r"64 KiB: ibwsd +simulated .* 0\.500\n")
        self.assertRegex(report, r"16 MiB: ibwsd +simulated .* 3\.000\n")

    def test_json_keeps_everything_and_refuses_other_files(self):
        results = against_tcp("bulk", [50, 60], [10, 10])
        results.stalls.append(Stall("apm", "APM", 1000, 3, 1.5, 2.5))
        with tempfile.NamedTemporaryFile() as file:
            path = pathlib.Path(file.name)
            path.write_text(results.as_json(verdicts(results)))
            self.assertEqual(Results.load(path), results)
            [goal] = json.loads(path.read_text())["goals"]
            self.assertEqual((goal["rounds"], goal["met"], goal["label"]),
                             ([5, 6], True, SAME_HOST))
            for text in ("", "3", "{}", '{"runs": [{}], "stalls": []}'):
                path.write_text(text)
                self.assertRaises(Failure, Results.load, path)

    def test_the_chart_shows_gains_and_losses(self):
        results = against_tcp("latency", [0.5], [10])
        results.runs += against_tcp("short", [9], [10]).runs
        picture = ElementTree.fromstring(chart.draw(results))
        self.assertEqual([bar.get("fill") for bar in picture.iter(f"{SVG}rect")],
                         [chart.GAIN, chart.LOSS])
        self.assertLess({"20×", "0.90×", "a <small> machine"},
                        {text.text for text in picture.iter(f"{SVG}text")})

    def test_the_chart_never_holds_a_simulation_against_the_kernel(self):
        results = results_of(runs("bulk", "ibwsd", 5), runs("bulk", "tcp", 1))
        self.assertRaises(Failure, chart.draw, results)
        results.runs += runs("bulk", "rsocket", 2)
        self.assertIn("times as fast as rsocket (simulated)", chart.draw(results))


if __name__ == "__main__":
    unittest.main()
