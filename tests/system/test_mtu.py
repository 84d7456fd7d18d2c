"""A queue pair's MTU is the smallest of both ports' and the route's, whichever end asks for it."""
from fabric_fixture import (FabricTest, await_armed, fabric, main, on_fabric, queue_pairs,
                            tcp_blocked, total)
from support.process import run


def roce(a, b):
    return on_fabric("--profile", "roce", "--mtu-a", a, "--mtu-b", b)


def limit_route(address, ip_mtu):
    run(["ip", "route", "add", "local", address, "dev", "lo", "table", "local",
         "src", "127.0.0.1", "mtu", ip_mtu])


class Tests(FabricTest):
    def assert_carried_at(self, mtu, ends):
        self.assert_on_rdma(*ends)
        self.assertEqual(queue_pairs("mtu"), [mtu] * 2)
        self.assertEqual([end.query().active.mtu for end in ends], [mtu] * 2)
        self.assertEqual(total("retry_exceeded"), 0)

    @roce("4096", "1024")
    def test_the_servers_port_is_smaller(self):
        self.assert_carried_at(1024, self.pair())

    @roce("512", "4096")
    def test_the_clients_port_is_smaller(self):
        self.assert_carried_at(512, self.pair())

    def check_second_rail(self, fault):
        ends = self.pair()
        self.assert_carried_at(4096, ends)
        with tcp_blocked():
            fabric(fault)
            self.await_ports(*ends, "a 2", "b 2")
            self.assert_carried_at(1024, ends)

    @roce("4096", "4096,1024")
    def test_the_client_asks_for_a_smaller_second_rail(self):
        self.check_second_rail("port a 1 down")

    @roce("4096,1024", "4096")
    def test_the_server_asks_for_a_smaller_second_rail(self):
        self.check_second_rail("port b 1 down")

    @roce("4096", "4096")
    def test_the_clients_ip_route_is_smaller(self):
        limit_route("127.0.0.2", 1500)
        self.assert_carried_at(1024, self.pair())

    @roce("4096", "4096")
    def test_the_servers_ip_route_has_no_room_for_the_headers(self):
        run(["ip", "route", "del", "local", "127.0.0.1", "table", "local"])
        limit_route("127.0.0.1", 4096)
        self.assert_carried_at(2048, self.pair())

    @on_fabric("--mtu-b", "1024,4096")
    def test_an_alternate_takes_the_primarys(self):
        ends = self.pair("--apm")
        await_armed(*ends)
        fabric("port a 1 down")
        self.assert_carried_at(1024, ends)

    @on_fabric("--mtu-b", "4096,1024")
    def test_a_smaller_alternate_gets_a_queue_pair_of_its_own(self):
        ends = self.pair("--apm")
        self.assert_on_rdma(*ends)
        self.assertNotIn(2, queue_pairs("alt_port"))
        fabric("port b 1 down")
        self.await_ports(*ends, "a 2", "b 2")
        self.assertEqual(total("retry_exceeded"), 0)


main(Tests)
