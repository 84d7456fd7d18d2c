"""ibacm is never asked. The simulator's would not answer, and counts who connects."""
from fabric_fixture import FabricTest, await_armed, main, on_fabric
from support.process import Process
from support.product import ADDRESSES, fabric_status, program


class Tests(FabricTest):
    def check(self, ends):
        self.assert_on_rdma(*ends)
        with Process([program("ibwsd"), "doctor", ADDRESSES["b"]]) as doctor:
            doctor.expect("primary")
        self.assertEqual(fabric_status()["ibacm"]["connections"], 0)

    @on_fabric("--ibacm")
    def test_on_infiniband(self):
        ends = self.pair("--apm")
        await_armed(*ends)
        self.check(ends)

    @on_fabric("--ibacm", "--profile", "roce")
    def test_on_roce(self):
        self.check(self.pair())


main(Tests)
