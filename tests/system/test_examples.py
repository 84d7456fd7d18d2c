"""The examples on kernel TCP. Other tests trust the client's verdict, so it is tested here."""
import json
import select
import signal
import socket
import unittest

from fixture import CHECK_LEAKS, ECHO_SERVERS, MIB, ScriptedServer, main
from support import workloads
from support.process import Process
from support.product import program
from support.workloads import Ends



def changed_at(position, change):
    """An echo in which the byte at `position` is replaced by change(byte)."""
    def reply(data, offset):
        at = position - offset
        if not 0 <= at < len(data):
            return data
        return data[:at] + change(data[at:at + 1]) + data[at + 1:]
    return reply


class Tests(unittest.TestCase):
    def assert_fails(self, command, status, complaint):
        with Process(command) as process:
            self.assertEqual(process.wait(), status, process.output)
            self.assertIn(complaint, process.output)

    def assert_client_finds(self, reply, complaint, *options):
        server = ScriptedServer(reply=reply)
        self.assert_fails([program("echo-client"), *server.options, "--bytes", MIB, *options],
                          1, complaint)

    def test_every_mode_and_family(self):
        for server in ECHO_SERVERS:
            for address in ("127.0.0.1", "::1"):
                for total, mode, size in ((0, "stream", 1), (32 * MIB + 1, "stream", 65521),
                                          (1000, "ping-pong", 7), (32 * MIB, "ping-pong", "32M")):
                    with self.subTest(server=server, address=address, mode=mode, size=size):
                        workloads.echo(Ends(CHECK_LEAKS, CHECK_LEAKS, address), total,
                                       "--mode", mode, "--size", size, server=server)

    def test_client_finds_a_damaged_byte(self):
        flip = changed_at(70001, lambda byte: bytes([byte[0] ^ 1]))
        self.assert_client_finds(flip, "wrong byte at offset 70001")

    def test_client_finds_a_lost_byte(self):
        self.assert_client_finds(changed_at(70001, lambda _: b""), "wrong byte at offset 70001")

    def test_client_finds_a_lost_tail(self):
        self.assert_client_finds(changed_at(MIB - 1, lambda _: b""),
                                 f"closed after echoing {MIB - 1} of {MIB} bytes")

    def test_client_finds_a_surplus_byte(self):
        self.assert_client_finds(changed_at(MIB - 1, lambda byte: byte * 2), "more bytes than")

    def test_client_gives_up_on_silence(self):
        self.assert_client_finds(lambda *_: b"", "timed out with 0 of 64 bytes",
                                 "--mode", "ping-pong", "--timeout", 0.1)

    def test_signal_ends_the_client_after_the_tail(self):
        for number in (signal.SIGINT, signal.SIGTERM):
            server = ScriptedServer()
            with Process([program("echo-client"), *server.options, "--json", "--duration", 0,
                          "--interval", 0.01]) as client:
                report = json.loads(client.expect(r'.*"bytes": [1-9].*')[0])
                client.signal(number)
                summary = workloads.echo_summary(client.finish())
            self.assertGreaterEqual(summary["bytes"], report["bytes"])
            self.assertEqual(summary["bytes"], server.bytes_received())
            percentiles = list(summary["round_trip_us"].values())
            self.assertEqual(percentiles, sorted(percentiles))

    def test_servers_hold_back_a_client_that_does_not_read(self):
        for name in ECHO_SERVERS:
            with self.subTest(name), Process([program(name), "--port", 0]) as server:
                address = "127.0.0.1", int(server.expect(r":(\d+)")[1])
                with socket.create_connection(address) as greedy:
                    sent = 0
                    while select.select([], [greedy], [], 0.2)[1]:
                        sent += greedy.send(bytes(MIB), socket.MSG_DONTWAIT)
                        self.assertLess(sent, 256 * MIB, "the server buffers without limit")
                    with socket.create_connection(address) as other:
                        other.sendall(b"x")
                        self.assertEqual(other.recv(1), b"x")
                    greedy.shutdown(socket.SHUT_WR)
                    self.assertEqual(greedy.makefile("rb").read(), bytes(sent))

    def test_bad_input_is_explained(self):
        for name, options, status, complaint in (
                ("echo-client", ["--size", "0"], 2, "--size takes"),
                ("echo-client", ["--bytes", "3X"], 2, "--bytes takes"),
                ("echo-client", ["--bytes", "99999999999G"], 2, "--bytes takes"),
                ("echo-client", ["--duration", "nan"], 2, "--duration takes"),
                ("echo-client", ["--mode", "burst"], 2, "--mode takes"),
                ("echo-client", ["stray"], 2, "unexpected argument"),
                ("echo-client", [], 1, "cannot connect to 127.0.0.1:7000: Connection refused"),
                ("echo-server", ["--port", "65536"], 2, "not in 0..65535"),
                ("echo-server-uv", ["--connections=-1"], 2, "cannot be negative")):
            with self.subTest(name=name, options=options):
                self.assert_fails([program(name), *options], status, complaint)


main(on_simulator=False)
