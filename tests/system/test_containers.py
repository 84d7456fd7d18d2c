"""Shared memory between containers that share only the runtime directory. There is no RDMA device."""
import contextlib
import ctypes
import fcntl
import os
import pathlib
import re
import signal
import socket
import struct
import sys
import time

from fabric_fixture import FabricTest, Program, main, ping_pong, without_device
from fixture import MIB
from public_api import Reason
from support.containers import NETWORKS, SERVICE_ADDRESS, Bridge
from support.process import Failure, Process, run, until
from support.product import preloaded
from support.workloads import PORT

HERE = pathlib.Path(__file__).parent
UNPRIVILEGED = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
LOGGING = ["env", "IBWSD_DBG_LEVEL=3", *preloaded()]
TCP_TIMESTAMP, TCP_SAVE_SYN, TCP_SAVED_SYN = 24, 27, 28


def process_in_container(nsenter):
    return int(pathlib.Path(f"/proc/{nsenter}/task/{nsenter}/children").read_text())


@contextlib.contextmanager
def service_thread_held(pid):
    """As on a host that is too busy to run it."""
    seize, interrupt, detach, any_thread = 0x4206, 0x4207, 17, 0x40000000
    thread = next(int(name.parent.name) for name in pathlib.Path(f"/proc/{pid}/task").glob("*/comm")
                  if name.read_text() == "ibwsd\n")
    ptrace = ctypes.CDLL(None).ptrace
    assert ptrace(seize, thread, 0, 0) == 0 and ptrace(interrupt, thread, 0, 0) == 0
    os.waitpid(thread, any_thread)
    yield
    if ptrace(detach, thread, 0, 0) != 0:
        os.waitpid(thread, any_thread)


def suspend_in_container(nsenter):
    """nsenter stops once all of its child's threads have, and passes SIGCONT on."""
    os.kill(process_in_container(nsenter), signal.SIGSTOP)
    os.waitid(os.P_PID, nsenter, os.WSTOPPED | os.WNOWAIT)


class Tests(FabricTest):
    def setUp(self):
        self.bridge = self.enterContext(Bridge())
        self.client_box = self.bridge.container()

    def program(self, box=None, plain=False):
        """Without a container it runs on the host."""
        place = box.enter if box else ["env", f"IBWSD_RUNTIME_DIR={self.bridge.directory}"]
        return self.enterContext(Program([*place, *([] if plain else LOGGING)]))

    def script(self, box, name, *arguments, library=()):
        return self.enterContext(Process([*box.enter, *library, sys.executable, HERE / name, *arguments]))

    def listener_in_container(self, network=NETWORKS[0]):
        self.server_box = self.bridge.container(network)
        return self.program(self.server_box).listen("0.0.0.0")

    def connection(self, listener, address=None, program=None, port=PORT):
        program = program or self.program(self.client_box)
        return program.connect(address or self.server_box.address, port), listener.accept()

    def keep_talking_until(self, client, server, probe, what):
        try:
            until(lambda: ping_pong(client, server) or probe(), what, 30)
        except Failure as failure:
            self.fail(f"{failure}; the logs end:\n{client.program.output[-2000:]}\n"
                      f"{server.program.output[-2000:]}")

    def assert_gets_offloaded(self, client, server):
        self.keep_talking_until(client, server,
                                lambda: client.reason() == server.reason() == Reason.NONE, "offload")
        before = self.server_box.interface_bytes()
        ping_pong(client, server, 1, MIB)
        self.assertLess(self.server_box.interface_bytes() - before, MIB / 100)

    def assert_only_tcp_carries(self, client, server):
        """The kernel's counts show that no token has been written either."""
        ping_pong(client, server, 1, MIB)
        for end in client, server:
            self.assertEqual(end.bytes_received_by_tcp(), end.progress()[1])

    def socket_files(self):
        return list(self.bridge.directory.glob("shm-*"))

    def has_claim(self):
        layout = struct.Struct("hhqqi")
        claims_of_ports = layout.pack(fcntl.F_WRLCK, os.SEEK_SET, 1 << 46, 0xffff << 46, 0)
        directory = os.open(self.bridge.directory, os.O_RDONLY)
        self.addCleanup(os.close, directory)
        return layout.unpack(fcntl.fcntl(directory, fcntl.F_OFD_GETLK, claims_of_ports))[0] != fcntl.F_UNLCK

    def await_advertisement(self, client):
        """The client's socket is made first, and no server looks at that until a claim names it."""
        until(lambda: client.send(1) or self.has_claim(), "an advertisement", 30)
        client.query()  # This waits for the service thread, which makes the claim after the file.

    def advertised_client(self):
        """A connection whose server has not made a call since it accepted."""
        client, server = self.connection(self.listener_in_container())
        self.await_advertisement(client)
        return client, server

    def require_timestamp_offset_per_connection(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            with (socket.create_connection(listener.getsockname()) as first,
                  socket.create_connection(listener.getsockname()) as second):
                earlier, later = (end.getsockopt(socket.IPPROTO_TCP, TCP_TIMESTAMP)
                                  for end in (first, second))
        if (later - earlier) % 2**32 < 10_000:
            self.skipTest("this kernel gives all connections between two addresses one timestamp offset")

    def share_timestamp_offsets(self):
        for box in self.client_box, self.server_box:
            run([*box.enter, "sh", "-c", "echo 2 > /proc/sys/net/ipv4/tcp_timestamps"])

    def client_with_changed_port(self):
        """As advertised_client, behind masquerading to ports that no client has."""
        self.require_timestamp_offset_per_connection()
        self.bridge.masquerade("to :1024-2047")
        client, server = self.connection(self.listener_in_container(NETWORKS[1]))
        self.await_advertisement(client)
        return client, server

    def check_redis(self, address, port):
        requests, size = 40_000, 1024
        client = [*self.client_box.enter, *UNPRIVILEGED, *preloaded()]
        where = ["-h", address, "-p", port]
        with Process([*self.server_box.enter, *UNPRIVILEGED, *preloaded(), "redis-server", "--port",
                      PORT, "--save", "", "--protected-mode", "no"]) as server:
            server.expect("Ready to accept connections")
            run([*client, "redis-benchmark", *where, "-q", "-c", 2, "-n", requests, "-d", size,
                 "-t", "lpush"])
            self.assertEqual(run([*client, "redis-cli", *where, "llen", "mylist"]), str(requests))
        for box in self.client_box, self.server_box:
            self.assertLess(box.interface_bytes(), 0.05 * requests * size)

    @without_device
    def test_redis(self):
        self.server_box = self.bridge.container()
        self.check_redis(self.server_box.address, PORT)

    @without_device
    def test_redis_through_dnat(self):
        self.server_box = self.bridge.container(NETWORKS[1])
        self.bridge.forward(SERVICE_ADDRESS, 80, self.server_box, PORT)
        self.check_redis(SERVICE_ADDRESS, 80)

    @without_device
    def test_redis_through_dnat_and_masquerading(self):
        self.server_box = self.bridge.container()
        self.bridge.forward(SERVICE_ADDRESS, 80, self.server_box, PORT)
        self.bridge.masquerade()
        self.check_redis(SERVICE_ADDRESS, 80)

    @without_device
    def test_host_and_published_port(self):
        listener, host, own_address = self.listener_in_container(), self.program(), f"{NETWORKS[0]}.1"
        self.bridge.forward(own_address, 80, self.server_box, PORT)
        self.assert_gets_offloaded(*self.connection(listener, program=host))
        self.assert_gets_offloaded(*self.connection(listener, own_address, host, 80))
        self.assert_gets_offloaded(*self.connection(host.listen(own_address), own_address, listener.program))

    @without_device
    def test_two_users_on_ipv6(self):
        if pathlib.Path("/proc/self/uid_map").read_text().split()[2] == "1":
            self.skipTest("only root has two users to give")
        self.server_box = self.bridge.container()
        listener = self.program(self.server_box).listen("::", ipv6_only=False)
        listener.become(65534)
        program = self.program(self.client_box)
        program.socket().become(65533)
        for address in self.server_box.ipv6_address, f"::ffff:{self.server_box.address}":
            self.assert_gets_offloaded(*self.connection(listener, address, program))

    @without_device
    def test_program_keeps_its_ttl_and_its_saved_syn(self):
        listener = self.listener_in_container()
        listener.set_option(socket.IPPROTO_TCP, TCP_SAVE_SYN, 1)
        program = self.program(self.client_box)
        client, server = self.connection(listener, program=program)
        self.keep_talking_until(client, server, self.socket_files, "an advertisement")
        ping_pong(client, server)
        self.assertGreater(server.get_option(socket.IPPROTO_TCP, TCP_SAVED_SYN, 120)[8], 64)
        self.assertEqual(client.get_option(socket.IPPROTO_IP, socket.IP_TTL), 64)
        chosen = program.socket()
        chosen.set_option(socket.IPPROTO_IP, socket.IP_TTL, 5)
        chosen.connect(self.server_box.address, PORT)
        self.assertEqual(listener.accept().get_option(socket.IPPROTO_TCP, TCP_SAVED_SYN, 120)[8], 5)

    @without_device
    def test_proxy_is_not_bypassed(self):
        listener, proxy_box = self.listener_in_container(), self.bridge.container()
        for library in [], LOGGING:
            proxy = self.script(proxy_box, "counting_proxy.py", PORT, self.server_box.address,
                                library=library)
            proxy.expect("listening")
            client, server = self.connection(listener, proxy_box.address)
            # Under the library the proxy is a peer too, whose two connections claim one port.
            self.keep_talking_until(client, server, lambda: "shared memory" in proxy.output
                                    if library else self.socket_files(), "set-up")
            ping_pong(client, server, 200, 1000)
            total = sum(client.progress())
            client.close()
            self.assertRegex(proxy.finish(), rf"relayed {total}\b")

    @without_device
    def test_false_server_gets_no_token_written(self):
        self.listener_in_container()
        listener = self.program(self.server_box, plain=True).listen("0.0.0.0", PORT + 1)
        client, server = self.connection(listener, port=PORT + 1)
        self.await_advertisement(client)
        stranger = self.script(self.bridge.container(), "false_server.py", "offer", client.port())
        self.assertEqual(stranger.expect(r"(\d+) answers")[1], "8")
        client.program.expect("(?s)(does not know the connection's SYN.*){8}")
        server.receive(client.progress()[0])
        self.assert_only_tcp_carries(client, server)

    def pass_lingering_descriptors(self, client, box, role):
        port, entered = client.port(), client.program.pid
        suspend_in_container(entered)
        stranger = self.script(box, "false_server.py", role, port)
        stranger.expect("passed")
        os.kill(entered, signal.SIGCONT)
        stranger.expect("hung up")

    @without_device
    def test_lingering_descriptors_do_not_stall_the_client(self):
        client, server = self.advertised_client()
        self.pass_lingering_descriptors(client, self.bridge.container(), "linger")
        server.receive(client.progress()[0])
        self.assert_gets_offloaded(client, server)

    @without_device
    def test_lingering_descriptors_from_its_own_host_do_not_stall_the_client(self):
        self.server_box = self.client_box
        listener = self.program(self.server_box).listen("0.0.0.0")
        client, server = self.connection(listener)
        self.assert_gets_offloaded(client, server)
        self.pass_lingering_descriptors(client, self.client_box, "linger-on-host")
        self.assert_gets_offloaded(*self.connection(listener, program=client.program))

    @without_device
    def test_lingering_descriptors_do_not_stall_the_clients_exec(self):
        client, _ = self.advertised_client()
        self.script(self.bridge.container(), "false_server.py", "flood", client.port()).expect("flooding")
        client.begin("exec_slowly", "echo the new program runs >&2")
        client.program.expect("the new program runs")

    @without_device
    def test_exec_waits_for_a_late_service_thread_to_discard_lingering_descriptors(self):
        client, _ = self.advertised_client()
        port = client.port()
        with service_thread_held(process_in_container(client.program.pid)):
            self.script(self.bridge.container(), "false_server.py", "linger", port).expect("passed")
            client.begin("exec_slowly", "echo the new program runs >&2")
            time.sleep(2)
        client.program.expect("the new program runs")

    @without_device
    def test_server_that_has_a_channel_does_not_stall_the_clients_exec(self):
        self.server_box = self.client_box
        client, server = self.connection(self.program(self.server_box).listen("0.0.0.0"))
        self.assert_gets_offloaded(client, server)
        stranger = self.script(self.client_box, "false_server.py", "linger-in-exec", client.port())
        stranger.expect("greeted")
        client.begin("exec_slowly", "echo the new program runs >&2")
        client.program.expect("the new program runs")

    @without_device
    def test_process_that_can_make_no_timer_leaves_the_directory_alone(self):
        listener = self.listener_in_container()
        program = self.enterContext(Program([*self.client_box.enter, "prlimit", "--sigpending=0", *LOGGING]))
        client, server = self.connection(listener, program=program)
        self.keep_talking_until(client, server, lambda: "needs a timer" in program.output, "a refusal")
        self.assertEqual(self.socket_files(), [])
        self.assert_only_tcp_carries(client, server)

    @without_device
    def test_rival_claim_keeps_the_connection_on_the_kernel(self):
        client, server = self.advertised_client()
        with self.script(self.bridge.container(), "false_server.py", "claim", client.port()) as rival:
            rival.expect("claimed")
            server.receive(client.progress()[0])
            self.keep_talking_until(client, server, lambda: re.search(
                "another process claims|opening a socket", client.program.output + server.program.output),
                "a refusal")
            self.assert_only_tcp_carries(client, server)
        self.assert_gets_offloaded(client, server)

    @without_device
    def test_offloaded_connection_has_no_claim_left(self):
        """If its owner were stopped now, a claim would keep the next owner on the kernel."""
        client, server = self.advertised_client()
        server.receive(client.progress()[0])
        deadline = time.monotonic() + 30
        # A pause between the looks would hide a claim that ends late.
        while not client.reason() == server.reason() == Reason.NONE:
            self.assertLess(time.monotonic(), deadline, "no offload")
            ping_pong(client, server, 1)
        self.assertFalse(self.has_claim())
        self.assert_gets_offloaded(client, server)

    @without_device
    def test_replaced_socket_is_not_called(self):
        client, server = self.advertised_client()
        # At its next look the client would make a new socket, which the server could call.
        suspend_in_container(client.program.pid)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as other:
            other.bind(str(self.bridge.directory / "other"))
            other.listen()
            other.setblocking(False)
            path = self.socket_files()[0]
            original = path.rename(self.bridge.directory / "original")
            for replace in os.symlink, os.link:
                replace(self.bridge.directory / "other" if replace is os.link else "other", path)
                complaint = "the client's socket" if replace is os.link else "memory: a socket"
                until(lambda: server.send(1) or complaint in server.program.output, "a refusal", 30)
                path.unlink()
            self.assertRaises(BlockingIOError, other.accept)
        original.unlink()
        client.program.signal(signal.SIGCONT)
        client.receive(server.progress()[0])
        server.receive(client.progress()[0])
        self.assert_gets_offloaded(client, server)

    @without_device
    def test_redis_through_masquerading_to_a_random_port(self):
        self.require_timestamp_offset_per_connection()
        self.server_box = self.bridge.container()
        self.bridge.forward(SERVICE_ADDRESS, 80, self.server_box, PORT)
        self.bridge.masquerade("fully-random")
        self.check_redis(SERVICE_ADDRESS, 80)

    @without_device
    def test_changed_port_among_false_advertisements(self):
        client, server = self.client_with_changed_port()
        with self.script(self.bridge.container(), "false_server.py", "decoys", client.port()) as decoys:
            decoys.expect("advertised")
            server.receive(client.progress()[0])
            self.assert_gets_offloaded(client, server)
            guesses = re.findall(r"guess for port (\d+)", decoys.output)
        self.assertTrue(guesses)
        self.assertCountEqual(guesses, set(guesses))

    @without_device
    def test_rival_claim_to_the_timestamp_keeps_a_changed_port_on_the_kernel(self):
        """A process that relayed the set-up could give each end another port, but no other timestamp."""
        client, server = self.client_with_changed_port()
        with self.script(self.bridge.container(), "false_server.py", "claim-timestamp",
                         client.port()) as rival:
            rival.expect("claimed")
            server.receive(client.progress()[0])
            self.keep_talking_until(client, server,
                                    lambda: "another process claims" in client.program.output, "a refusal")
            self.assert_only_tcp_carries(client, server)
        self.assert_gets_offloaded(client, server)

    @without_device
    def test_timestamp_is_claimed_if_connections_share_timestamps(self):
        listener = self.listener_in_container()
        self.share_timestamp_offsets()
        with self.script(self.bridge.container(), "false_server.py", "claim-timestamps", 0) as rival:
            rival.expect("claimed")
            client, server = self.connection(listener)
            self.keep_talking_until(client, server,
                                    lambda: "another process claims" in client.program.output, "a refusal")
            self.assert_only_tcp_carries(client, server)
        self.assert_gets_offloaded(client, server)

    @without_device
    def test_burst_of_processes_that_share_timestamps(self):
        listener = self.listener_in_container()
        self.share_timestamp_offsets()
        clients = [self.program(self.client_box).socket() for _ in range(8)]
        for client in clients:
            client.connect(self.server_box.address, PORT)
        for ends in [(client, listener.accept()) for client in clients]:
            self.assert_gets_offloaded(*ends)

    @without_device
    def test_client_writes_no_token_before_its_server_has(self):
        """A server whose socket has an owner for SIGURG cannot be asked to go first."""
        client, server = self.advertised_client()
        server.set_owner()
        server.receive(client.progress()[0])
        self.keep_talking_until(client, server, lambda: server.reason() == Reason.PROOF_FAILED, "a refusal")
        self.assert_only_tcp_carries(client, server)

    @without_device
    def test_changed_port_stays_on_the_kernel_if_connections_share_timestamps(self):
        listener = self.listener_in_container(NETWORKS[1])
        self.bridge.masquerade("to :1024-2047")
        self.share_timestamp_offsets()
        client, server = self.connection(listener)
        self.keep_talking_until(client, server, self.socket_files, "an advertisement")
        ping_pong(client, server, 500)
        self.assert_only_tcp_carries(client, server)

    @without_device
    def test_killed_container_loses_nothing_and_leaves_nothing(self):
        listener = self.listener_in_container()
        unused = self.bridge.directory / "shm-1"
        unused.touch()
        client, server = self.connection(listener)
        self.assert_gets_offloaded(client, server)
        self.assertFalse(unused.exists())
        self.assertEqual(len(self.socket_files()), 1)
        client.send(MIB)
        self.client_box.__exit__()
        server.receive(MIB)
        self.assertRaises(EOFError, server.receive, 1)
        until(lambda: not self.socket_files(), "the socket's removal", 30)

    @without_device
    def test_chroot_closes_the_directory(self):
        program = self.program()

        def open_files():
            return [os.readlink(fd) for fd in pathlib.Path(f"/proc/{program.pid}/fd").iterdir()]

        listener = program.listen("0.0.0.0")
        self.assertIn(str(self.bridge.directory), open_files())
        listener.change_root(str(HERE))
        self.assertNotIn(str(self.bridge.directory), open_files())


main(Tests)
