"""Seccomp filters for the cases, by the names of system calls."""
import ctypes, functools, os, pathlib, re, struct, subprocess

KILL, TRAP, ERRNO, ALLOW = 0x80000000, 0x30000, 0x50000, 0x7FFF0000
LOAD, IF_EQUAL, RETURN = 0x20, 0x15, 0x06
MANUAL = pathlib.Path(__file__).resolve().parents[2] / "docs" / "install.md"


@functools.cache
def numbers():
    macros = subprocess.run(["cpp", "-dM", "-include", "sys/syscall.h", "/dev/null"],
                            env={"PATH": os.defpath}, capture_output=True, text=True).stdout
    return {name: int(number) for name, number in re.findall(r"__NR_(\w+) (\d+)", macros)}


def documented_calls():
    return re.search(r"## Seccomp.*?```text\n(.*?)```", MANUAL.read_text(), re.S)[1].split()


class Filter(ctypes.Structure):
    _fields_ = [("length", ctypes.c_ushort), ("steps", ctypes.c_char_p)]


def program(steps):
    return ctypes.byref(Filter(len(steps), b"".join(struct.pack("HBBI", *step) for step in steps)))


def by_name(names, verdict, otherwise):
    steps = [(LOAD, 0, 0, 0)]
    for name in names:
        if name in numbers():
            steps += [(IF_EQUAL, 0, 1, numbers()[name]), (RETURN, 0, 0, verdict)]
    return program([*steps, (RETURN, 0, 0, otherwise)])


def by_argument(name, index, value, verdict):
    """Allows everything else."""
    return program([(LOAD, 0, 0, 0), (IF_EQUAL, 0, 3, numbers()[name]), (LOAD, 0, 0, 16 + 8 * index),
                    (IF_EQUAL, 0, 1, value), (RETURN, 0, 0, verdict), (RETURN, 0, 0, ALLOW)])


def install(libc, steps):
    no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    assert libc.prctl(no_new_privileges, *map(ctypes.c_long, (1, 0, 0, 0))) == 0
    assert libc.prctl(set_seccomp, ctypes.c_long(filter_mode), steps) == 0
