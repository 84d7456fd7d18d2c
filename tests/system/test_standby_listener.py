"""The process that has a port's CM listener is stopped, and the others get their links all the same."""
import signal

from fabric_fixture import FabricTest, main, ping_pong
from public_api import Reason
from support.process import until

STRICT = ("--strict",)


class Tests(FabricTest):
    def stop_parent(self, socket):
        socket.go_on_in_child()
        socket.program.suspend()
        self.addCleanup(socket.program.signal, signal.SIGCONT)

    def assert_gets_a_link(self, client, server):
        until(lambda: ping_pong(client, server) or client.reason() == server.reason() == Reason.NONE,
              "a link", 30)
        self.assert_on_rdma(client, server)

    def check_owner(self, *options):
        client, server = self.pair(*options)
        self.stop_parent(server)
        self.assert_gets_a_link(client, server)

    def check_new_connections(self, *options):
        listener = self.start("b", *options).listen()
        program = self.start("a", *options)
        # Its link group leads to the process that is then stopped.
        self.connect(program, listener)
        self.stop_parent(listener)
        for each in program, program, self.start("a", *options):
            self.assert_gets_a_link(each.connect(), listener.accept())
        listener.program.signal(signal.SIGCONT)
        # The client's group leads to the standby listener's holder, which hears of no redirect now.
        listener.go_on_in_child()
        self.assert_gets_a_link(program.connect(), listener.accept())

    def test_holder_goes_on_after_the_owner(self):
        self.check_owner()

    def test_strict_holder_goes_on_after_the_owner(self):
        self.check_owner(*STRICT)

    def test_worker_takes_new_connections(self):
        self.check_new_connections()

    def test_strict_worker_takes_new_connections(self):
        self.check_new_connections(*STRICT)


main(Tests)
