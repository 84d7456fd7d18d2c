"""Both ends have ibwsd, and no RDMA device reaches their addresses."""
import unittest

from fixture import CHECK_LEAKS, ECHO_SERVERS, MIB, main
from support import workloads
from support.product import preloaded


class Tests(unittest.TestCase):
    def test_echo_runs_on_the_kernel(self):
        for server in ECHO_SERVERS:
            for address, options in (("127.0.0.1", []), ("::1", ["--apm"])):
                with self.subTest(server=server, address=address):
                    launcher = [*CHECK_LEAKS, "IBWSD_SHM=0", *preloaded(*options)]
                    kernel_share = workloads.KernelShare()
                    outcome = workloads.echo(workloads.Ends(launcher, launcher, address),
                                             128 * MIB, server=server)
                    self.assertGreaterEqual(kernel_share.of(outcome.payload), 1)


main(on_simulator=False)
