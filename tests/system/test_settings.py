"""Each setting has its effect."""
import os
import pathlib

from fabric_fixture import (FabricTest, await_fallback, await_offload, fabric, main, on_fabric,
                            ping_pong, queue_pairs, total)
from public_api import Reason
from support.process import until
from support.product import fabric_status


def main_thread(program):
    """Its state, and the clock ticks that it has run for."""
    fields = pathlib.Path(f"/proc/{program.pid}/task/{program.pid}/stat").read_text().split()
    return fields[2], int(fields[13]) + int(fields[14])


class Tests(FabricTest):
    def check_queue_pairs(self, key, name, cases):
        for port, (value, expected) in enumerate(cases.items(), 7001):
            with self.subTest(value):
                listener = self.start("b", **{name: value}).listen(port=port)
                ends = self.connect(self.start("a", **{name: value}), listener)
                pids = [end.program.pid for end in ends]
                self.assertEqual([qp[key] for qp in fabric_status()["qps"] if qp["pid"] in pids],
                                 [expected] * 2)

    def test_qp_retry(self):
        self.check_queue_pairs("retry_count", "QP_RETRY", {"": 6, 0: 0, 7: 7})

    def test_pkt_life_is_signed_and_clamped(self):
        self.check_queue_pairs("ack_timeout", "PKT_LIFE", {"": 14, -3: 11, "+2": 16, 31: 31, -31: 1})

    def test_sa_retry_and_timeout(self):
        fabric("sa down")
        self.start("b").listen()
        patient = self.start("a", SA_RETRY=0, SA_TIMEOUT="60s").connect()
        # Its three queries together outlast the default time-out.
        hasty = self.start("a", SA_RETRY=2, SA_TIMEOUT=200).connect()
        self.assertEqual(await_fallback(hasty), Reason.SA_FAILED)
        self.assertEqual(patient.reason(), Reason.SETTING_UP)
        self.assertEqual((total("sa_queries"), len(fabric_status()["sa"]["log"])), (4, 3))

    def test_offload_after(self):
        listener = self.start("b").listen()
        young = self.start("a", OFFLOAD_AFTER="3600s").connect(), listener.accept()
        silent = self.start("a", OFFLOAD_AFTER=1).connect(), listener.accept()
        self.assert_on_kernel(*young)
        self.assertEqual([young[0].reason(), silent[0].reason()], [Reason.TOO_YOUNG] * 2)
        self.assertEqual(total("sa_queries"), 0)
        until(lambda: ping_pong(*silent) or total("req") == 1, "a request")
        await_offload(*silent)
        self.assert_on_rdma(*silent)

    def test_poll(self):
        sleeper, spinner = self.connect(self.start("a", POLL=0),
                                        self.start("b", POLL=1_000_000_000).listen())
        ticks = [main_thread(end.program)[1] for end in (sleeper, spinner)]
        for end in sleeper, spinner:
            end.begin("receive", 1)
        until(lambda: main_thread(spinner.program)[1] > ticks[1] + 20, "the spinning", 30)
        until(lambda: main_thread(sleeper.program)[0] == "S", "the sleep", 30)
        self.assertLess(main_thread(sleeper.program)[1], ticks[0] + 10)

    def test_poll_0_is_woken_for_every_message(self):
        client, server = self.pair(POLL=0)
        ping_pong(client, server, 2000, 8)
        self.assert_on_rdma(client, server)

    def test_affinity_mask(self):
        allowed = os.sched_getaffinity(0)
        for port, cpu in enumerate({min(allowed), max(allowed)}, 7001):
            server = self.start("b", POLL_THREAD_AFFINITY_MASK=hex(1 << cpu))
            self.connect(self.start("a"), server.listen(port=port))
            cpus = {(task / "comm").read_text().strip(): os.sched_getaffinity(int(task.name))
                    for task in pathlib.Path(f"/proc/{server.pid}/task").iterdir()}
            self.assertEqual(cpus["ibwsd"], {cpu})
            self.assertEqual(os.sched_getaffinity(server.pid), allowed)

    def check_mtu(self, expected):
        client, server = self.pair("--apm")
        self.assertEqual(queue_pairs("mtu"), [expected] * 2)
        self.assertEqual(queue_pairs("alt_port"), [2, 2])
        self.assertEqual(client.query().active.mtu, expected)

    def test_mtu_is_the_paths(self):
        self.check_mtu(2048)

    @on_fabric("--part-id", "0x5a44")
    def test_mtu_is_capped_on_tavor(self):
        self.check_mtu(1024)


main(Tests)
