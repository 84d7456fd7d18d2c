"""The ibwsd command, the public header and the preload's exports."""
import ctypes
import os
import re
import shlex
import subprocess
import tempfile

from fabric_fixture import FabricTest, main, total
from support.network import loopback_bytes
from support.process import Process, run
from support.product import BUILD, SOURCE, preloaded, program

PRELOAD = BUILD / "lib/libibwsd-preload.so"
TWO_CLIENTS = ["sh", "-c", '"$0" && "$0"', program("query-example")]


def ibwsd(arguments):
    return subprocess.run([program("ibwsd"), *shlex.split(arguments)], capture_output=True,
                          text=True)


class Tests(FabricTest):
    def test_c_program_with_the_preload(self):
        self.assertEqual(run([*preloaded(), program("query-example")]),
                         "offloaded on sim0 port 1, APM off")
        self.assertEqual(total("rtu"), 1)

    def test_commands_of_the_readme(self):
        def shell(line):
            return ["env", "-u", "LD_PRELOAD", "-u", "IBWSD_SHM", "-C", directory,
                    f"PATH={BUILD / 'bin'}:{os.environ['PATH']}", *shlex.split(line.rstrip("& "))]

        directory = self.enterContext(tempfile.TemporaryDirectory())
        lines = re.findall(r"(?m)^    (ibwsd [^#\n]*)", (SOURCE / "README.md").read_text())
        with Process(shell(lines[0])) as server:
            server.expect("Ready to accept")
            before = loopback_bytes()
            self.assertIn("requests per second", run(shell(lines[1])))
            # Its 100,000 requests and answers would each take a header of 52 bytes.
            self.assertLess(loopback_bytes() - before, 100_000 * 52)
            self.assertIn("redis-server", run(shell(lines[2])))

    def test_c_program_without_the_preload(self):
        result = subprocess.run([program("query-example")], capture_output=True, text=True)
        self.assertRegex(result.stderr, "^ibwsd_query: .* not connected")
        self.assertEqual(total("req"), 0)

    def test_bad_value_gives_one_warning(self):
        for setting, legal in (("IBWSD_QP_RETRY=8", "0 to 7"), ("IBWSD_PKT_LIFE=-32", "-31 to 31"),
                               ("IBWSD_USE_APM=maybe", "0 or 1"), ("IBWSD_CM_RETRY=3", "4 to 15"),
                               ("IBWSD_SA_TIMEOUT=5h", "1 to 60000 ms")):
            with self.subTest(setting):
                warning, *rest = run(["env", setting, *preloaded(), *TWO_CLIENTS]).splitlines()
                self.assertRegex(warning, f"warning: {setting} .*{legal}")
                self.assertEqual(rest, ["offloaded on sim0 port 1, APM off"] * 2)

    def test_bad_value_gives_one_warning_from_the_library(self):
        warning, *rest = run([*preloaded(), "env", "IBWSD_POLL=-1",
                              program("query-example")]).splitlines()
        self.assertRegex(warning, "warning: IBWSD_POLL=-1 .*0 to 1000000000.*default, 500")
        self.assertEqual(len(rest), 1)

    def test_env_md_is_current(self):
        self.assertEqual(ibwsd("env --markdown").stdout, (SOURCE / "env.md").read_text())

    def test_env_shows_the_values_in_force(self):
        lines = run(["env", "IBWSD_PKT_LIFE=-2", "IBWSD_QP_RETRY=9", program("ibwsd"), "env"])
        self.assertLessEqual({"IBWSD_PKT_LIFE=-2", "IBWSD_QP_RETRY=6"}, set(lines.splitlines()))

    def test_command_fails_with_a_message(self):
        for arguments, status, message in (
                ("", 2, "usage"), ("walk", 2, "walk"), ("run", 2, "no command"),
                ("run --apm --", 2, "no command"), ("run --fast -- true", 2, "fast"),
                ("env extra", 2, "extra"), ("env --html", 2, "html"),
                ("run -- ./no-such-program", 127, "no-such-program"), ("run -- /", 126, "denied")):
            with self.subTest(arguments):
                result = ibwsd(arguments)
                self.assertEqual((result.returncode, result.stdout), (status, ""))
                self.assertIn(message, result.stderr)

    def test_command_succeeds(self):
        for arguments, status, output in (
                ("--help", 0, "^usage"), ("--version", 0, r"^ibwsd \d"), ("run -h", 0, "--strict"),
                ("run -- sh -c 'exit 42'", 42, "^$"), ("run -- sh -c 'kill $$'", -15, "^$"),
                ("run echo --apm", 0, "^--apm$"),
                ("run --apm --strict -- printenv IBWSD_USE_APM IBWSD_NO_IPOIB", 0, "^1\n1$")):
            with self.subTest(arguments):
                result = ibwsd(arguments)
                self.assertEqual((result.returncode, result.stderr), (status, ""))
                self.assertRegex(result.stdout, output)

    def test_preload_exports_only_hooks_and_the_header(self):
        exports = set(run(["nm", "--dynamic", "--defined-only", "--format=just-symbols",
                           PRELOAD]).split())
        header = set(re.findall(r"(ibwsd_\w+)\(", (SOURCE / "include/ibwsd/ibwsd.h").read_text()))
        libc = ctypes.CDLL("libc.so.6")
        self.assertLessEqual({"connect", "read", "epoll_wait"}, exports)
        others = {"__asan_default_options", "pidfd_spawn", "pidfd_spawnp"}
        others |= {name for name in exports if name.startswith("io_uring_")}  # liburing's
        self.assertEqual({name for name in exports - others if not hasattr(libc, name)}, header)


main(Tests)
