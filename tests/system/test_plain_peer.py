"""One end has ibwsd and the other does not, on hosts that both have RDMA."""
import signal
import unittest

from fixture import CHECK_LEAKS, ECHO_SERVERS, MIB, ScriptedServer, a_to_b, main
from support import workloads
from support.events import EventLog
from support.process import Process, until
from support.product import ADDRESSES, preloaded, program


class Tests(unittest.TestCase):
    def test_plain_server_sees_only_the_programs_bytes(self):
        server = ScriptedServer(ADDRESSES["b"])
        with EventLog() as log, Process(
                [*CHECK_LEAKS, *log.prefix, *preloaded(), program("echo-client"), *server.options,
                 "--json", "--duration", 0, "--interval", 0.01]) as client:
            # The bytes of interest are those during the attempt to offload, and after it.
            log.wait_for("on the kernel", client)
            enough = workloads.echoed_so_far(client) + 32 * MIB
            until(lambda: client.require_running() or workloads.echoed_so_far(client) > enough,
                  "more echo")
            client.signal(signal.SIGINT)
            summary = workloads.echo_summary(client.finish())
        self.assertGreater(summary["bytes"], 0)
        self.assertEqual(server.bytes_received(), summary["bytes"])

    def test_plain_client_sees_only_the_programs_bytes(self):
        ends = a_to_b(client=[], server=[*CHECK_LEAKS, *preloaded()])
        for server in ECHO_SERVERS:
            with self.subTest(server):
                kernel_share = workloads.KernelShare()
                outcome = workloads.echo(ends, 256 * MIB, server=server)
                self.assertGreaterEqual(kernel_share.of(outcome.payload), 1)


main(on_simulator=True)
