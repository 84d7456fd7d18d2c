"""What some processes and their connections take, by the kernel's accounts. All is in KiB."""
import mmap
import pathlib
import re
from collections.abc import Sequence


def _field(path: str, name: str) -> int:
    return sum(map(int, re.findall(rf"(?m)^{name}\s*(\d+)", pathlib.Path(path).read_text())))


def address_space(pid: int) -> int:
    return _field(f"/proc/{pid}/status", "VmSize:")


def tcp_memory() -> int:
    """Of the whole machine: Linux does not count it by network namespace."""
    return _field("/proc/net/sockstat", "TCP:.* mem") * mmap.PAGESIZE // 1024


def shared_memory() -> int:
    """Of the whole machine. Unlike a resident set, it has the pages that no process maps."""
    return _field("/proc/meminfo", "Shmem:")


def memory(pids: Sequence[int]) -> int:
    """The proportional sets, in which a shared page counts once, the page tables, and TCP's."""
    return tcp_memory() + sum(_field(f"/proc/{pid}/smaps_rollup", "Pss:")
                              + _field(f"/proc/{pid}/status", "VmPTE:") for pid in pids)
