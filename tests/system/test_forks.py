"""A fork at any moment of set-up, at either end, must not cost the connection its link."""
import pathlib
import sys

from fabric_fixture import NEVER, FabricTest, main, without_device
from support.process import PATIENCE, Process, run
from support.product import ADDRESSES, on_host, preloaded

CONNECTIONS, SEED = 80, 1


class Tests(FabricTest):
    def check(self, client_host):
        def heir(role, host):
            # A hand-over that is taken for a fault of the path then stays on the kernel.
            return [*on_host(host), f"IBWSD_HOLD_DOWN={NEVER}", *preloaded(), sys.executable, "-S",
                    pathlib.Path(__file__).with_name("heirs.py"), role, ADDRESSES["b"],
                    CONNECTIONS, SEED]

        self.enterContext(Process(heir("server", "b"))).expect("listening")
        said = run(heir("client", client_host), 4 * PATIENCE)
        self.assertEqual(said.count("offloaded after"), CONNECTIONS, said)

    def test_on_rdma(self):
        self.check("a")

    @without_device
    def test_on_shared_memory(self):
        self.check("b")


main(Tests)
