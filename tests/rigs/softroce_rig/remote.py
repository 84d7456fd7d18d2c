"""Carries commands to a guest's agent, whose file describes the messages."""
import contextlib
import itertools
import json
import os
import pathlib
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any

from support.process import Failure, require

DIRECTORY_VARIABLE = "SOFTROCE_DIR"


def _send(peer: socket.socket, **fields: object) -> None:
    peer.sendall(json.dumps(fields).encode() + b"\n")


def _messages(peer: socket.socket) -> Iterator[dict[str, Any]]:
    with contextlib.suppress(ConnectionError), peer.makefile() as lines:
        yield from (json.loads(line) for line in lines if line.endswith("\n"))


class Relay:
    """Shares a guest's one serial port among any number of callers of execute()."""

    def __init__(self, port: socket.socket, path: pathlib.Path) -> None:
        self._port = port
        self._sending = threading.Lock()
        self._callers: dict[int, socket.socket] = {}
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX)
        for loop in (self._accept, self._pass_replies):
            threading.Thread(target=loop, daemon=True).start()

    def _accept(self) -> None:
        for job in itertools.count():
            self._callers[job] = self._listener.accept()[0]
            threading.Thread(target=self._pass_requests, args=(job,), daemon=True).start()

    def _pass_requests(self, job: int) -> None:
        # A command does not outlive its caller.
        requests = itertools.chain(_messages(self._callers[job]), [{"signal": signal.SIGKILL}])
        with contextlib.suppress(OSError):
            for request in requests:
                with self._sending:
                    _send(self._port, job=job, **request)
        self._callers.pop(job).close()

    def _pass_replies(self) -> None:
        for reply in _messages(self._port):
            with contextlib.suppress(KeyError, OSError):
                _send(self._callers[reply["job"]], **reply)
        for caller in list(self._callers.values()):
            with contextlib.suppress(OSError):
                caller.shutdown(socket.SHUT_RDWR)


def execute(guest: str, command: list[str], env: dict[str, str], as_user: bool) -> int:
    """Stands in for the command: its output comes out here, and signals go to it."""
    directory = os.environ.get(DIRECTORY_VARIABLE)
    require(directory, "no guests are up: use this within `softroce up -- COMMAND`")
    with socket.socket(socket.AF_UNIX) as relay:
        try:
            relay.connect(f"{directory}/{guest}")
        except OSError as error:
            raise Failure(f"cannot reach guest {guest}: {error.strerror}") from error
        _send(relay, command=command, env=env, cwd=os.getcwd(), as_user=as_user)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda caught, _: _send(relay, signal=caught))
        for reply in _messages(relay):
            if "status" in reply:
                return reply["status"]
            stream = sys.stdout if reply["stream"] == 1 else sys.stderr
            stream.buffer.write(reply["output"].encode("latin-1"))
            stream.buffer.flush()
    raise Failure(f"guest {guest} has stopped")
