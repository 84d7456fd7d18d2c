"""A server most of whose connections are short, and the operator's view of it."""
from fabric_fixture import FabricTest, main, ping_pong
from monitoring import process_shown
from support.process import until
from support.workloads import PORT


class Tests(FabricTest):
    def setUp(self):
        self.listener = self.start("b").listen()
        self.eager = self.start("a", OFFLOAD_SHORT=1)
        # So many links that end unused hold new connections back for 20 s.
        ends = [end for _ in range(24) for end in self.connect(self.eager, self.listener)]
        for end in ends:
            end.close()

    def shown(self):
        return process_shown(self.listener.program.pid)

    def test_connection_that_is_held_back_is_shown_and_counted(self):
        before = self.shown()["totals"]
        client = self.start_plain("a").connect()
        server = self.listener.accept()
        server.set_nonblocking()
        for _ in range(20):
            server.send(100)
        [row] = self.shown()["connections"]
        self.assertEqual(row["reason"], "no_request")
        self.assertRegex(row["local"], f":{PORT}$")
        self.assertRegex(row["peer"], f":{client.port()}$")
        server.close()
        after = self.shown()
        self.assertEqual(after["connections"], [])
        self.assertEqual(after["totals"]["bytes_sent"]["kernel"] - before["bytes_sent"]["kernel"], 2000)

    def test_bytes_count_once_when_the_hold_ends(self):
        before = self.shown()["totals"]["bytes_sent"]["kernel"]
        client = self.start_plain("a").connect()
        server = self.listener.accept()
        server.set_nonblocking()
        for _ in range(40):
            server.send(100)
            if server.progress()[0] == 2000:
                server.query()
        client.receive(4000)
        server.close()
        self.assertEqual(self.shown()["totals"]["bytes_sent"]["kernel"] - before, 4000)

    def test_request_is_answered_though_the_server_makes_no_call(self):
        for client_program in self.eager, self.start("a", "--strict"):
            client, server = client_program.connect(), self.listener.accept()
            until(lambda: client.send(1) or client.query().send_link != 0, "offload", 30)
            server.receive(client.progress()[0])
            ping_pong(client, server)
            self.assert_on_rdma(client, server)


main(Tests)
