"""Namespaces, processes that libc's fork did not make, and seccomp filters."""
import ctypes, errno, os, select, socket, subprocess, sys, termios
import seccomp
from harness import *

NEW_MOUNT, NEW_USER, NEW_PID, FILES, VFORK = 0x20000, 0x10000000, 0x20000000, 0x400, 0x4000
# What an echo server needs, and what a sanitizer's runtime or the simulator adds to that.
ECHO_CALLS = ("read write poll ppoll epoll_wait epoll_pwait socket connect close exit_group "
              "mmap munmap sigaltstack").split()


def both_ways_work(a, b):
    for source, target in ((a, b), (b, a)):
        source.sendall(b"still")
        assert read_exactly(target, 5) == b"still"


@case()
def new_user_and_mount_namespaces():
    a, b = pair()
    checked(libc.unshare(NEW_USER | NEW_MOUNT))
    checked(libc.setns(os.open("/proc/self/ns/mnt", os.O_RDONLY), 0))
    both_ways_work(a, b)
    for thread in os.listdir("/proc/self/task"):
        assert os.readlink(f"/proc/self/task/{thread}/ns/user") == os.readlink("/proc/self/ns/user")
    return a, b


@case(stays_offloaded=False)
def new_pid_namespace_after_tcp():
    a, b = pair()
    a.sendall(b"before")
    checked(libc.unshare(NEW_USER | NEW_PID))
    join(in_child(lambda: a.sendall(b" child %d" % os.getpid())))
    assert read_exactly(b, 14) == b"before child 1"
    both_ways_work(a, b)


@case(stays_offloaded=False)
def children_of_clone_use_the_socket():
    lib = native()
    for start in (lib.child_without_handlers,
                  *(lambda fd, how=how, flags=flags: how(fd, flags)
                    for how in (lib.child_by_system_call, lib.child_by_clone_function)
                    for flags in (0, NEW_PID, VFORK)),
                  lambda fd: lib.spawn_echo_by_clone(fd, VFORK),
                  lambda fd: lib.child_by_system_call(fd, FILES)):
        a, b = pair()
        a.sendall(b"parent, ")
        join(checked(start(a.fileno())))
        assert read_exactly(b, 13) == b"parent, child"
        both_ways_work(a, b)


@case(stays_offloaded=False)
def child_of_an_unseen_clone_loses_no_byte_in_silence():
    a, b = pair()
    a.sendall(b"1")
    child = unhooked_libc()._Fork()
    if child == 0:
        libc._exit(libc.send(a.fileno(), b"2", 1, 0) != 1)
    join(child)
    a.close()
    got, ending = read_to_ending(b)
    assert got == b"12" if ending == 0 else b"12".startswith(got), (got, ending)


def talk_to_sandbox(pid, b):
    b.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for number in range(30):
        assert not select.select([b], [], [], 0.001)[0]
        b.sendall(bytes([number]) * 100)
        assert read_exactly(b, 100) == bytes([number]) * 100
    b.shutdown(socket.SHUT_WR)
    assert read_to_ending(b) == (b"", 0)
    join(pid)


@case(stays_offloaded=False)
def filter_that_refuses_the_librarys_calls():
    for by_seccomp, verdict in ((0, seccomp.KILL), (1, seccomp.TRAP), (0, seccomp.ERRNO | errno.EPERM)):
        steps = seccomp.by_name(ECHO_CALLS, seccomp.ALLOW, verdict)

        def then(a):
            a.sendall(b"ready")
            native().echo_in_sandbox(a.fileno(), 0, steps, by_seccomp)
        pid, b = peer_in_child(then)
        assert read_exactly(b, 5) == b"ready"
        talk_to_sandbox(pid, b)


def sandbox_connects(steps):
    with listener() as server:
        port = server.getsockname()[1]
        pid = in_child(lambda: native().echo_in_sandbox(-1, port, steps, 0))
        return pid, server.accept()[0]


@case(stays_offloaded=False)
def connection_made_behind_a_refusing_filter():
    talk_to_sandbox(*sandbox_connects(seccomp.by_name([
        "memfd_create", "eventfd2", "clone", "clone3"], seccomp.KILL, seccomp.ALLOW)))


@case(stays_offloaded=False)
def one_shot_entries_outlast_a_refusing_filter():
    a, b = pair()
    poller = select.epoll()
    for sock in (a, b):
        poller.register(sock, select.EPOLLOUT | select.EPOLLONESHOT)
    assert len(poller.poll(1)) == 2
    poller.modify(b, select.EPOLLIN | select.EPOLLONESHOT)
    refuse_memory_files()
    a.sendall(b"x")
    assert poller.poll(5) == [(b.fileno(), select.EPOLLIN)] and poller.poll(0) == []


def refuse_memory_files():
    seccomp.install(libc, seccomp.by_name(["memfd_create"], seccomp.KILL, seccomp.ALLOW))


@case(stays_offloaded=False)
def childs_filter_leaves_its_parents_bytes_alone():
    pid, b = peer_in_child(lambda a: a.sendall(b"unread"))
    join(pid)
    join(in_child(refuse_memory_files))
    assert read_to_ending(b) == (b"unread", 0)


@case(stays_offloaded=False)
def filter_outlasts_exec():
    refuse_memory_files()
    program = [sys.executable, "-c", "import socket; server = socket.create_server(('127.0.0.1', 0)); "
                                     "socket.create_connection(server.getsockname()).send(b'x')"]
    subprocess.run(program, check=True)
    join(os.posix_spawn(program[0], program, {**os.environ}))


@case()
def capabilities_are_dropped_and_taken_back():
    """libc aborts if setgid succeeds in one thread and fails in another."""
    a, b = pair()
    header, held, none = (ctypes.c_uint32 * 2)(0x20080522, 0), *((ctypes.c_uint32 * 6)() for _ in "12")
    checked(libc.capget(header, held))
    none[1], none[4] = held[1], held[4]
    checked(libc.capset(header, none))
    fails_with([errno.EPERM, errno.EINVAL], lambda: os.setgid(os.getgid() + 1))
    checked(libc.capset(header, held))
    both_ways_work(a, b)


@case()
def filter_that_allows_them_keeps_the_offload():
    a, b = pair()
    seccomp.install(libc, seccomp.by_name(["mount", "ptrace"], seccomp.KILL, seccomp.ALLOW))
    seccomp.install(libc, seccomp.by_name(["clone3"], seccomp.ERRNO | errno.ENOSYS, seccomp.ALLOW))
    seccomp.install(libc, seccomp.by_argument("ioctl", 1, termios.TIOCSTI, seccomp.KILL))
    seccomp.install(libc, seccomp.by_argument("socket", 0, socket.AF_PACKET, seccomp.KILL))
    pair()
    return a, b


@case()
def documented_calls_are_enough():
    # The simulator's and the sanitizers' own.
    others = (["getegid"] if ON_RDMA else []) + (["sigaltstack", "sched_getaffinity"] if SANITIZED else [])
    pid, b = sandbox_connects(seccomp.by_name([*seccomp.documented_calls(), *others],
                                              seccomp.ALLOW, seccomp.KILL))
    warm(b, b)
    talk_to_sandbox(pid, b)


@case()
def affinity_setting_under_an_inherited_filter():
    def run_inside(verdict):
        steps = seccomp.by_name(["sched_setaffinity"], verdict, seccomp.ALLOW)
        mask = hex(1 << min(os.sched_getaffinity(0)))
        subprocess.run([sys.executable, __file__, "filter_that_allows_them_keeps_the_offload"],
                       env={**os.environ, "IBWSD_POLL_THREAD_AFFINITY_MASK": mask}, check=True,
                       preexec_fn=lambda: seccomp.install(unhooked_libc(), steps))
    run_inside(seccomp.KILL)
    run_inside(seccomp.ALLOW)


@case(stays_offloaded=False)
def no_link_without_random_numbers():
    seccomp.install(unhooked_libc(),
                    seccomp.by_name(["getrandom"], seccomp.ERRNO | errno.ENOSYS, seccomp.ALLOW))
    with listener() as server:
        a = socket.create_connection(server.getsockname())
        b, _ = server.accept()
        for sock in (a, b):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(30):
            assert not bypasses_kernel(a, b) and not select.select([a, b], [], [], 0.01)[0]


main()
