"""A server and a client that hold connections, and take each step when they are told to."""
import contextlib
import itertools
import json
import os
import pathlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from contenders import Link
from hosts import Host
from support.process import PATIENCE, Process, require
from trial import Trial
from witness import data_segments

PUPPET = pathlib.Path(__file__).with_name("puppet.py")
OFFLOAD_PATIENCE = 30


class Partner:
    """Commands one puppet.py."""

    def __init__(self, start: Callable[..., Process], stack: contextlib.ExitStack) -> None:
        reading, writing = os.pipe()
        stack.callback(os.close, reading)
        self._commands = stack.enter_context(open(writing, "wb", buffering=0))
        # These connections carry too little to earn a link.
        self._process = stack.enter_context(start(
            "env", "IBWSD_OFFLOAD_SHORT=1", sys.executable, PUPPET,
            f"/proc/{os.getpid()}/fd/{reading}"))
        self._numbers = itertools.count()
        self.pid: int = self.do("pid")

    def begin(self, *command: object) -> Callable[[], Any]:
        """Gives a function that waits for the result."""
        self._commands.write(f"{json.dumps(command)}\n".encode())
        pattern = rf"result {next(self._numbers)}: (.*)"
        return lambda: json.loads(self._process.expect(pattern, PATIENCE)[1])

    def do(self, *command: object) -> Any:
        return self.begin(*command)()

    def dismiss(self) -> None:
        self._commands.close()
        self._process.finish()


class Couple:
    def __init__(self, trial: Trial, stack: contextlib.ExitStack) -> None:
        ends = trial.ends()
        self._trial = trial
        self._place = (ends.address, ends.port)
        self._listens = False
        self.server = Partner(ends.start_server, stack)
        self.client = Partner(ends.start_client, stack)
        self.pids = (self.server.pid, self.client.pid)

    def both(self, *command: object) -> None:
        for partner in (self.server, self.client):
            partner.do(*command)

    def connect(self, count: int) -> None:
        """Adds connections, and sweeps all until TCP carries no data. The witness starts then."""
        if not self._listens:
            self.server.do("listen", *self._place)
            self._listens = True
        accepted = self.server.begin("accept", count)
        self.client.do("connect", count, *self._place)
        accepted()
        deadline = time.monotonic() + OFFLOAD_PATIENCE
        while self._sweep_crosses_kernel() and self._trial.contender.link is not Link.KERNEL:
            require(time.monotonic() < deadline, "not offloaded: connections stay on the kernel; "
                    "IBWSD_DBG_LEVEL=3 with IBWSD_LOG_FILE shows why")
        self._trial.witness.restart()

    def while_echoing(self, *command: object) -> Any:
        """Gives the result of the client's command."""
        echoed = self.server.begin("echo")
        result = self.client.do(*command)
        echoed()
        return result

    def _sweep_crosses_kernel(self) -> bool:
        before = data_segments(Host())
        self.while_echoing("ping")
        return data_segments(Host()) > before


@contextlib.contextmanager
def couple_for(trial: Trial) -> Iterator[Couple]:
    with contextlib.ExitStack() as stack:
        couple = Couple(trial, stack)
        yield couple
        # Each connection's close crosses the kernel.
        trial.witness.stop()
        couple.client.dismiss()
        couple.server.dismiss()
