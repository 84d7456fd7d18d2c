"""The kernel's own counters, which show whether traffic has left it."""
from collections.abc import Sequence

from hosts import Host
from support.network import loopback_bytes

LARGEST_SEGMENT = 65535
# It leaves out acknowledgements, and the keep-alive probes of offloaded connections.
DATA_SEGMENTS = "TcpExtTCPOrigDataSent"


def protocol_counters(host: Host) -> dict[str, int]:
    """By the names that nstat gives them, such as TcpInSegs."""
    rows = [row.split() for row in host.read("/proc/net/snmp", "/proc/net/netstat").splitlines()
            if row.startswith(("Tcp", "IpExt"))]
    return {names[0].rstrip(":") + name: int(value) for names, values in zip(rows[::2], rows[1::2])
            for name, value in zip(names[1:], values[1:])}


def data_segments(host: Host) -> int:
    return protocol_counters(host)[DATA_SEGMENTS]


class Witness:
    """Bounds the bytes that TCP carries from now on."""

    def __init__(self, hosts: Sequence[Host]) -> None:
        self._remote = [host for host in hosts if host.shell]
        self.restart()

    def restart(self) -> None:
        self._final: int | None = None
        self._before = self._bounds()

    def stop(self) -> None:
        self._final = self.kernel_bytes()

    def kernel_bytes(self) -> int:
        if self._final is not None:
            return self._final
        return min(now - before for now, before in zip(self._bounds(), self._before))

    def _bounds(self) -> tuple[int, int]:
        """TCP counts no bytes, and IP's count includes probes and Soft-RoCE. Each is too high."""
        if not self._remote:
            return data_segments(Host()) * LARGEST_SEGMENT, loopback_bytes()
        counters = [protocol_counters(host) for host in self._remote]
        return (sum(each[DATA_SEGMENTS] for each in counters) * LARGEST_SEGMENT,
                sum(each["IpExtInOctets"] for each in counters))
