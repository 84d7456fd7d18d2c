"""Programs under AddressSanitizer and valgrind. Every case passes on plain Linux."""
import os, subprocess
from harness import *

FOUND_AN_ERROR = 9
VALGRIND = ["valgrind", "-q", "--vgdb=no", f"--error-exitcode={FOUND_AN_ERROR}", "--leak-check=full",
            "--show-leak-kinds=definite", "--errors-for-leak-kinds=definite"]


def converse(program, *words, under=(), options=None):
    """Has native_echo.c echo off the kernel. Gives its exit status and its standard error."""
    env = {**os.environ, "LSAN_OPTIONS": f"detect_leaks=1:exitcode={FOUND_AN_ERROR}"}
    env["ASAN_OPTIONS"] = env["ASAN_OPTIONS"] if options is None else options
    with listener() as server:
        child = subprocess.Popen([*under, BUILD / "bin" / program, str(server.getsockname()[1]), *words],
                                 env=env, stderr=subprocess.PIPE, text=True)
        while not events_of(server, select.POLLIN, 0.1):
            assert child.poll() is None, child.stderr.read()
        with server.accept()[0] as sock:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            warm(sock, sock)
            block = b"m" * (1 << 20)
            sending = later(0, lambda: sock.sendall(block))
            assert read_exactly(sock, len(block)) == block
            sending.join()
    report = child.communicate()[1]
    return child.returncode, report


@case()
def address_sanitizer_reports_nothing():
    assert (outcome := converse("conformance-echo-asan")) == (0, ""), outcome


@case()
def address_sanitizer_needs_no_option():
    assert (outcome := converse("conformance-echo-asan", options="")) == (0, ""), outcome


@case()
def address_sanitizer_with_the_programs_own_defaults():
    assert (outcome := converse("conformance-echo-asan-options")) == (0, ""), outcome


@case()
def address_sanitizer_still_finds_an_overflow():
    status, report = converse("conformance-echo-asan", "overflow")
    assert status != 0 and "heap-buffer-overflow" in report, report


@case()
def valgrind_reports_nothing():
    assert (outcome := converse("conformance-echo", under=VALGRIND)) == (0, ""), outcome


@case()
def valgrind_still_finds_an_overflow():
    status, report = converse("conformance-echo", "overflow", under=VALGRIND)
    assert status == FOUND_AN_ERROR and "Invalid write of size 1" in report, report


main()
