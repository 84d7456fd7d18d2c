"""Sockets that pass to another program, and are offloaded there. All pass on plain Linux."""
import ctypes, errno, fcntl, itertools, os, select, signal, socket, subprocess, sys, termios, time
from harness import *

STDIO_ECHO = """import ctypes
libc, block = ctypes.CDLL(None), ctypes.create_string_buffer(4096)
stdin, stdout = (ctypes.c_void_p.in_dll(libc, name) for name in ("stdin", "stdout"))
size = 5
while size := libc.fread(block, 1, size, stdin):
    libc.fwrite(block, 1, size, stdout), libc.fflush(stdout)
    size = len(block)"""


def echoes_on_a_link(a, finish):
    assert read_exactly(a, 5) == b"early"
    warm(a, a)
    a.shutdown(socket.SHUT_WR)
    assert read_to_eof(a) == b""
    finish()


def served_by(start):
    """`start` gives a program the socket as its standard input and output, and returns its id."""
    for hands_on_the_client in (False, True):
        a, b = pair()[::-1 if hands_on_the_client else 1]
        a.send(b"early")
        pid = start(b.fileno())
        b.close()
        echoes_on_a_link(a, lambda: join(pid))


def exec_after_fork(fd, *words):
    return in_child(lambda: (os.dup2(fd, 0), os.dup2(fd, 1), os.execvp(words[0], words)))


@case()
def after_fork_and_exec():
    served_by(lambda fd: exec_after_fork(fd, "cat"))


@case()
def after_vfork_and_exec():
    kept = []
    served_by(lambda fd: kept.append(subprocess.Popen(["cat"], stdin=fd, stdout=fd)) or kept[-1].pid)


@case()
def after_posix_spawn():
    served_by(lambda fd: os.posix_spawnp("cat", ["cat"], os.environ,
                                         file_actions=[(os.POSIX_SPAWN_DUP2, fd, copy) for copy in (0, 1)]))


@case()
def through_a_shell_and_stdio():
    served_by(lambda fd: exec_after_fork(fd, "sh", "-c", 'exec "$0" -c "$1"', sys.executable, STDIO_ECHO))


@case()
def owner_itself_runs_exec():
    def become_cat(a):
        a.send(b"?")
        select.select([a], [], [])
        os.dup2(a.fileno(), 0), os.dup2(a.fileno(), 1)
        fails_with([errno.EACCES], lambda: os.execv("/etc/passwd", ["passwd"]))
        os.execvp("cat", ["cat"])
    pid, b = peer_in_child(become_cat)
    b.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    assert b.recv(1) == b"?"
    b.send(b"early")
    echoes_on_a_link(b, lambda: join(pid))


@case()
def output_that_stdio_flushes_at_exit_arrives():
    a, b = pair()
    pid = exec_after_fork(b.fileno(), "sh", "-c", "read -r line; exec seq 20000")
    b.close()
    a.send(b"go\n")
    assert read_to_eof(a).split() == [b"%d" % number for number in range(1, 20001)]
    join(pid)


@case()
def stream_of_the_programs_own_is_flushed_at_exit():
    def write_and_exit(a):
        libc.fdopen.restype = ctypes.c_void_p
        libc.fputs(b"buffered", ctypes.c_void_p(libc.fdopen(a.fileno(), b"w")))
        libc.exit(0)
    pid, b = peer_in_child(write_and_exit)
    assert read_to_ending(b) == (b"buffered", 0)
    join(pid)


@case()
def libc_replaces_a_standard_descriptor_that_is_a_socket():
    a, b = pair()

    def reopen():
        libc.freopen(b"/dev/null", b"w", ctypes.c_void_p.in_dll(libc, "stdout"))

    for replace in (reopen, lambda: os.login_tty(os.openpty()[1])):
        join(in_child(lambda: (os.dup2(b.fileno(), 1), os.write(1, b"socket"), replace(), os.write(1, b"elsewhere"))))
    b.close()
    assert read_to_eof(a) == b"socket" * 2


@case()
def helper_programs_move_nothing():
    a, b = pair()
    libc.popen.restype = ctypes.c_void_p
    for sock in (a, b):
        os.set_inheritable(sock.fileno(), True)
    a.send(b"unread")
    before = kernel_bytes()
    assert os.system("/bin/true; exit 3") == 3 << 8
    assert libc.pclose(ctypes.c_void_p(libc.popen(b'test -z "$_IBWSD_SOCKETS"', b"r"))) == 0
    assert subprocess.run(["sh", "-c", "env"], close_fds=False, stdout=subprocess.PIPE).stdout.count(b"_IBWSD") == 0
    fails_with([errno.ENOENT], lambda: os.posix_spawn("/nonexistent", ["nothing"], os.environ))
    assert read_exactly(b, 6) == b"unread"
    assert not PATIENCE or (bypasses_kernel(a, b) and kernel_bytes() - before < 2048)
    a.close()
    assert b.recv(1) == b""


@case()
def helper_program_uses_an_inherited_socket_between_two_uses():
    a, b = pair()
    b.set_inheritable(True)
    a.send(b"one\ntwo\n")
    b.send(b"<")
    assert os.system(f"read -r line <&{b.fileno()}; printf $line >&{b.fileno()}") == 0
    b.send(b">")
    assert read_exactly(a, 5) == b"<one>" and read_exactly(b, 4) == b"two\n"
    return a, b


def start_with(sock, steps):
    """Runs Python's `steps` in a new program, which has the socket at its own number, `fd`."""
    script = f"from harness import *\nimport subprocess\nfd = {sock.fileno()}\n{steps}"
    sock.set_inheritable(True)
    return os.posix_spawn(sys.executable, [sys.executable, "-c", script], os.environ)


def echoed_after(steps):
    a, b = pair()
    a.send(b"early")
    pid = start_with(b, steps)
    b.close()
    echoes_on_a_link(a, lambda: join(pid))


COPY = "lambda: any(os.write(fd, data) < 0 for data in iter(lambda: os.read(fd, 4096), b''))"


@case()
def inherited_socket_is_first_used_by_a_child_of_fork():
    echoed_after(f"join(in_child(lambda: None))\njoin(in_child({COPY}))")


@case()
def inherited_socket_is_first_used_by_a_child_of_vfork():
    echoed_after("subprocess.run(['cat'], stdin=fd, stdout=fd, check=True)")


@case()
def inherited_socket_is_first_used_by_dup():
    echoed_after(f"fd, first = os.dup(fd), fd\nos.close(first)\n({COPY})()")


@case()
def inherited_socket_is_first_used_by_a_wait():
    for wait in ("select.select([fd], [], [])[0]", "(p := select.poll()).register(fd, select.POLLIN) or p.poll()",
                 "(e := select.epoll()).register(fd, select.EPOLLIN) or e.poll()"):
        echoed_after(f"import select\nassert {wait}\n({COPY})()")


@case()
def inherited_socket_is_first_used_by_stdio():
    a, b = pair()
    a.send(b"line\n")
    pid = start_with(b, "libc.fdopen.restype = ctypes.c_void_p\nline = ctypes.create_string_buffer(9)\n"
                        "libc.fgets(line, 9, ctypes.c_void_p(libc.fdopen(fd, b'r')))\n"
                        "import time; time.sleep(0.01)\n"
                        "libc.fputs(line, ctypes.c_void_p(libc.fdopen(fd, b'w')))\nlibc.exit(0)")
    b.close()
    assert read_to_ending(a) == (b"line\n", 0)
    join(pid)


@case()
def inherited_socket_is_first_used_by_several_threads_at_once():
    a, b = pair()
    join(start_with(b, "import threading\nready = threading.Barrier(8)\nfor _ in range(8):\n"
                       "  threading.Thread(target=lambda: (ready.wait(), os.write(fd, b'x'))).start()"))
    b.close()
    assert read_to_ending(a) == (b"x" * 8, 0)


@case()
def unused_inherited_socket_is_closed():
    for close in ("os.close(fd)", "os.closerange(3, 999)", "os.dup2(0, fd)"):
        a, b = pair()
        a.send(b"unread")
        join(start_with(b, close))
        assert read_exactly(b, 6) == b"unread"
        b.close()
        assert read_to_ending(a) == (b"", 0)


@case()
def bytes_sent_before_exec_outlive_a_program_that_never_uses_the_socket():
    data = os.urandom(100_000)

    def send_and_exec(a):
        a.sendall(data)
        a.set_inheritable(True)
        os.execv("/bin/sh", ["sh", "-c", "/bin/true; exec /bin/true"])
    pid, b = peer_in_child(send_and_exec)
    assert read_to_ending(b) == (data, 0)
    join(pid)


@case()
def inherited_socket_is_first_used_after_a_failed_exec():
    echoed_after(f"fails_with([errno.EACCES], lambda: os.execv('/etc/passwd', ['passwd']))\n"
                 f"fail_to_exec()\n({COPY})()")


@case()
def parent_closes_while_its_child_searches_for_the_program():
    for inheritable in (False, True) * 4:
        a, b = pair()
        a.send(b"early")
        b.set_inheritable(inheritable)
        searching, told = os.pipe()

        def search_and_echo():
            os.close(told), a.close()
            while not select.select([searching], [], [], 0)[0]:
                fails_with([errno.ENOENT], lambda: os.execv("/nonexistent", ["nothing"]))
            b.sendall(read_exactly(b, 5))
        pid = in_child(search_and_echo)
        time.sleep(0.02)
        b.close()
        os.close(told)
        assert read_to_ending(a) == (b"early", 0)
        join(pid)


@case()
def inherited_socket_passes_unused_through_two_programs():
    echoed_after("os.execvp('sh', ['sh', '-c', f'bash -c \"exec cat <&{fd} >&{fd}\"; true'])")


@case(stays_offloaded=False)
def unused_inherited_socket_reaches_a_plain_program():
    a, b = pair()
    a.send(b"unread")
    join(start_with(b, "os.execve('/bin/sh', ['sh', '-c', f'/usr/bin/head -c 6 <&{fd} >&{fd}'], {})"))
    assert read_exactly(a, 6) == b"unread"


@case()
def number_of_an_unused_inherited_socket_names_another_file():
    a, b = pair()
    join(start_with(b, "r, w = os.pipe()\nunhooked_libc().dup2(r, fd)\nos.write(w, b'pipe')\n"
                       "assert os.read(fd, 4) == b'pipe'"))
    return a, b


@case(stays_offloaded=False)
def program_that_never_uses_a_socket_ends_it_as_its_last_holder():
    for unread, ending in ((b"", 0), (b"unread", errno.ECONNRESET)):
        a, b = pair()
        go, say_go = os.pipe()
        os.set_inheritable(go, True)
        a.send(unread)
        b.set_inheritable(True)
        pid = os.posix_spawn("/bin/sh", ["sh", "-c", f"read -r word < /dev/fd/{go}"], os.environ)
        b.close()
        assert not events_of(a, select.POLLIN)
        os.write(say_go, b"\n")
        join(pid)
        assert read_to_ending(a) == (b"", ending)


def pass_on_twice(sock):
    """The library may take it for inheritable from then on."""
    sock.set_inheritable(True)
    for _ in range(2):
        subprocess.run(["/bin/true"], close_fds=False, cwd="/", check=True)


def calls_that_set_close_on_exec(fd):
    """Each is a function's name, and its arguments after `fd`."""
    close_range_cloexec = 4
    return ("fcntl", fcntl.F_SETFD, fcntl.FD_CLOEXEC), ("ioctl", termios.FIOCLEX), ("close_range", fd, close_range_cloexec)


@case()
def socket_that_was_inheritable_is_kept_from_a_child():
    a, b = pair()
    pass_on_twice(b)
    fd = b.fileno()
    calls = [*calls_that_set_close_on_exec(fd), ("close",)]
    for library, (name, *arguments), environment in itertools.product((libc, unhooked_libc()), calls, (os.environ, {})):
        def start_shell():
            checked(library[name](fd, *arguments))
            os.execve("/bin/sh", ["sh", "-c", f"test ! -S /dev/fd/{fd}"], environment)
        a.send(b"unread")
        before = kernel_bytes()
        join(in_child(start_shell))
        assert read_exactly(b, 6) == b"unread"
        assert not PATIENCE or (bypasses_kernel(a, b) and kernel_bytes() - before < 2048)


@case()
def socket_that_was_inheritable_ends_while_a_program_without_it_runs():
    data = os.urandom(100_000)
    for library, own_exec in itertools.product((libc, unhooked_libc()), (False, True)):
        go, say_go = os.pipe()
        os.set_inheritable(go, True)
        words = ["/bin/sh", "-c", f"read -r word < /dev/fd/{go}"]

        def send_and_start(a):
            pass_on_twice(a)
            checked(library.ioctl(a.fileno(), termios.FIOCLEX))
            a.sendall(data)
            if own_exec:
                os.execv(words[0], words)
            with subprocess.Popen(words, close_fds=False, cwd="/"):
                a.close()
        pid, b = peer_in_child(send_and_start)
        assert read_to_ending(b) == (data, 0)
        os.write(say_go, b"\n")
        join(pid)


@case()
def program_is_told_of_no_socket_that_libc_has_kept_from_it():
    def is_told():
        return b"_IBWSD_SOCKETS" in subprocess.check_output(["/bin/cat", "/proc/self/environ"], close_fds=False, cwd="/")

    a, b = pair()
    fd = b.fileno()
    for name, *arguments in calls_that_set_close_on_exec(fd):
        pass_on_twice(b)
        assert is_told() or not PATIENCE
        checked(libc[name](fd, *arguments))
        assert not is_told()
    for _ in range(2):
        subprocess.run(["/bin/true"], pass_fds=[fd], check=True)
    assert not is_told()
    return a, b


@case(sanitized=False)
def unused_inherited_sockets_take_next_to_no_memory():
    def page_faults():
        return os.wait4(os.posix_spawn("/bin/true", ["true"], os.environ), 0)[2].ru_minflt

    a, b = pair()
    b.set_inheritable(True)
    with_one = page_faults()
    with listener() as server:
        more = [sock for _ in range(200)
                for sock in (socket.create_connection(server.getsockname()), server.accept()[0])]
    for sock in more:
        sock.set_inheritable(True)
    assert page_faults() - with_one < len(more) // 8


@case()
def socket_is_offloaded_again_once_a_plain_program_has_gone():
    a, b = pair()
    b.set_inheritable(True)
    line = f"printf plain >&{b.fileno()}"
    for start in (lambda: subprocess.run(["/bin/sh", "-c", line], env={}, close_fds=False, cwd="/"),
                  lambda: join(os.posix_spawn("/bin/sh", ["sh", "-c", line], {})),
                  lambda: os.system(f"env -i /bin/sh -c '{line}'")):
        start()
        assert read_exactly(a, 5) == b"plain"
        warm(a, b)


@case()
def socket_stays_on_the_kernel_while_a_plain_programs_orphan_holds_it():
    a, b = pair()
    go, say_go = os.pipe()
    line = f"(read -r word <&{go}; /usr/bin/head -c 5 <&{b.fileno()} >&{b.fileno()}) &"
    subprocess.run(["/bin/sh", "-c", line], env={}, pass_fds=[go, b.fileno()])
    for _ in range(50):
        assert not bypasses_kernel(a, b)
        time.sleep(0.01)
    os.write(say_go, b"\n")
    a.send(b"hello")
    assert read_exactly(a, 5) == b"hello"
    return a, b


@case(stays_offloaded=False)
def vfork_child_starts_a_plain_program_with_a_peer_that_is_stopped():
    pid, b = peer_in_child(lambda a: (a.send(b"unread"), time.sleep(60)))
    await_event(b, select.POLLIN)
    stop(pid)
    assert subprocess.run(["/usr/bin/head", "-c", "6"], stdin=b, stdout=subprocess.PIPE, env={}).stdout == b"unread"
    kill(pid)


@case(sanitized=False)
def vfork_child_shares_its_parents_memory():
    a, b = pair()
    assert native().errno_of_failed_exec_after_vfork(b.fileno()) == errno.ENOENT
    return a, b


def shell(line, sock):
    return subprocess.run(["bash", "-c", line], stdin=sock, stdout=subprocess.PIPE, check=True).stdout


@case(stays_offloaded=False)
def shell_keeps_its_own_descriptors_and_environment():
    a, b = pair()
    line = "env | grep -c ^_IBWSD_S; exec 0</dev/null 3< <(echo three) 5< <(echo five); sh -c 'cat <&3; cat <&5'"
    assert shell(line, b) == b"0\nthree\nfive\n"


@case(stays_offloaded=False)
def shell_reads_on_after_a_plain_child_when_the_peer_has_closed():
    a, b = pair()
    a.sendall(b"one\ntwo\n")
    a.close()
    await_event(b, select.POLLRDHUP)
    assert shell("env -i /bin/true; cat", b) == b"one\ntwo\n"


@case(stays_offloaded=False)
def limit_on_file_size_loses_no_byte():
    a, b = pair()
    a.sendall(bytes(100_000))
    a.close()
    assert shell("ulimit -f 0; wc -c | cat", b) == b"100000\n"


@case(stays_offloaded=False)
def blocking_mode_is_shared_with_a_new_program():
    a, b = pair()
    subprocess.run([sys.executable, "-c", "import os; os.set_blocking(0, False)"], stdin=b, check=True)
    fails_with([errno.EAGAIN], lambda: os.read(b.fileno(), 1))


@case(stays_offloaded=False)
def inherited_epoll_set_reports_an_inherited_socket():
    a, b = pair()
    with select.epoll() as events:
        events.register(b, select.EPOLLIN)
        a.send(b"x")
        wait = f"import select; assert select.epoll.fromfd({events.fileno()}).poll() == [({b.fileno()}, 1)]"
        subprocess.run([sys.executable, "-c", wait], pass_fds=[events.fileno(), b.fileno()], check=True)


@case(stays_offloaded=False)
def last_holder_exits_after_exec_with_a_peer_that_is_stopped():
    data = os.urandom(1 << 20)
    go, say_go = os.pipe()

    def read(b):
        b.send(b"!")
        assert read_to_ending(b) == (data, 0)

    with listener() as server:
        reader = in_child(lambda: (lambda b: (warm(b, b), read(b)))(server.accept()[0]))

        def write():
            a = socket.create_connection(server.getsockname())
            echo_until_told(a)
            os.write(say_go, b".")
            os.read(stopped, 1)
            a.sendall(data)
            a.set_inheritable(True)
            os.execv("/bin/true", ["true"])

        stopped, say_stopped = os.pipe()
        writer = in_child(write)
    os.read(go, 1)
    stop(reader)
    os.write(say_stopped, b".")
    join(writer)
    os.kill(reader, signal.SIGCONT)
    join(reader)


main()
