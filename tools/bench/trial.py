"""One contender's run of one test: what a workload is given."""
import functools
import itertools
from collections.abc import Callable, Sequence

from contenders import Contender
from hosts import End, Host
from support.workloads import PORT, Ends
from venue import Venue
from witness import Witness

# A port for each server, since sockperf cannot bind one that is in TIME_WAIT.
_PORTS = itertools.count(PORT)
_SPARE_SECONDS = 30


class Trial:
    def __init__(self, venue: Venue, contender: Contender, seconds: int, witness: Witness,
                 on_start: Callable[[End], object], teams: int = 1) -> None:
        self.venue = venue
        self.contender = contender
        self.seconds = seconds
        self.witness = witness
        self.teams = teams  # So many contenders have the CPUs in turns.
        self._on_start = on_start
        self._started: dict[str, list[End]] = {"server": [], "client": []}

    def ends(self, sharing: Sequence[int] = ()) -> Ends:
        """A new pair. Each end has its own CPU, unless both are `sharing` some."""
        cpus = [",".join(map(str, sharing or [own])) for own in self.venue.cpus]
        server, client = ([*prefix, *self.contender.launcher]
                          for prefix in self.venue.prefixes(cpus))
        return Ends(server, client, self.venue.address, next(_PORTS), self.seconds + _SPARE_SECONDS,
                    functools.partial(self._start, "server", self.venue.server),
                    functools.partial(self._start, "client", self.venue.client))

    def end_preparation(self) -> None:
        """The traffic and the CPU time so far will not count."""
        self.witness.restart()
        for started in self._started.values():
            started.clear()

    def cpu_seconds(self) -> dict[str, float]:
        return {f"{side}_cpu_s": sum(end.cpu_seconds or 0 for end in started)
                for side, started in self._started.items() if started}

    def _start(self, side: str, host: Host, command: Sequence[object]) -> End:
        end = End(host, command)
        self._started[side].append(end)
        self._on_start(end)
        return end
