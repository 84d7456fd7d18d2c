"""A private loopback, and its counter: a witness outside the product."""
import os
import sys
from collections.abc import Sequence

_ENTERED = "ISOLATED_SCRIPT"


def isolated(command: Sequence[object]) -> list[str]:
    """The command, in a new network namespace. Without root that takes a user namespace too."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", "--net", *as_root, "sh", "-c", 'ip link set lo up && exec "$@"', "-",
            *map(str, command)]


def restart_isolated(wrapper: Sequence[object] = ()) -> None:
    """Starts this script over, in a new network namespace and under `wrapper`. Returns there."""
    if os.environ.pop(_ENTERED, None):
        return
    command = isolated([*wrapper, sys.executable, *sys.orig_argv[1:]])
    os.execvpe(command[0], command, {**os.environ, _ENTERED: "1"})


def loopback_bytes() -> int:
    """Bytes that have crossed this network namespace's loopback."""
    with open("/proc/self/net/dev") as table:
        rows = (row.split(":") for row in table)
        return next(int(row[1].split()[0]) for row in rows if row[0].strip() == "lo")
