"""What the system tests share."""
import os
import socket
import threading
import unittest

from support.network import restart_isolated
from support.product import ADDRESSES, on_host, preloaded, simulator
from support.workloads import Ends

ECHO_SERVERS = ("echo-server", "echo-server-uv")
MIB = 1 << 20

# The examples do not leak, so a leak in them is the library's.
CHECK_LEAKS = ["env", "ASAN_OPTIONS=detect_leaks=1"]


def a_to_b(client=preloaded(), server=preloaded()):
    return Ends([*on_host("b"), *server], [*on_host("a"), *client], ADDRESSES["b"])


def descriptors(program):
    return len(os.listdir(f"/proc/{program.pid}/fd"))


class ScriptedServer:
    """A plain server for one connection, which answers each read with reply(data, offset)."""

    def __init__(self, address="127.0.0.1", reply=lambda data, offset: data):
        self._listener = socket.create_server((address, 0))
        self._reply = reply
        self._received = 0
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        self.options = ["--address", address, "--port", self._listener.getsockname()[1]]

    def bytes_received(self):
        self._thread.join()
        return self._received

    def _serve(self):
        with self._listener, self._listener.accept()[0] as peer:
            try:
                while data := peer.recv(MIB):
                    peer.sendall(self._reply(data, self._received))
                    self._received += len(data)
            except ConnectionError:
                pass  # A client that has found a fault hangs up; the test looks at its verdict.


def main(on_simulator):
    restart_isolated(simulator("run", "--") if on_simulator else [])
    unittest.main()
