"""Sockets whose last user is killed or stopped while others hold them. All pass on plain Linux."""
import ctypes, errno, math, mmap, os, resource, select, signal, socket, struct, time
from harness import *


def owned_by_child(then=lambda b: None, meanwhile=lambda a: None):
    """Gives a, b and a child that has used b on a link, and has then run then(b)."""
    a, b = pair()
    done, say_done = os.pipe()

    def owner():
        a.close()
        echo_until_told(b)
        then(b)
        os.write(say_done, b".")
        signal.pause()
    pid = in_child(owner)
    warm(a, a)
    a.send(b"!")
    meanwhile(a)
    os.read(done, 1)
    return a, b, pid


def goes_on_after(fate):
    a, b, pid = owned_by_child(lambda b: (b.send(b"from the first, "), read_exactly(b, 4)),
                               lambda a: (await_event(a, select.POLLIN), a.send(b"read, unread")))
    fate(pid)
    a.send(b", and later")
    b.send(b"from the second")
    assert read_exactly(b, 19) == b", unread, and later"
    assert read_exactly(a, 31) == b"from the first, from the second"
    return a, b, pid


@case()
def holder_goes_on_after_the_owner_is_killed():
    return goes_on_after(kill)[:2]


@case(stays_offloaded=False)
def holder_goes_on_after_an_owner_that_was_alone_between_two_children():
    a, b = pair()
    done, say_done = os.pipe()
    part = 4000

    def owner():
        a.close()
        echo_until_told(b)
        b.send(b"a")
        for _ in range(3):
            join(in_child(lambda: None))
            b.sendall(read_exactly(b, part // 2) + read_exactly(b, part // 2))
        assert b.recv(1) == b"?"
        b.send(b"last")
        first = os.getpid()
        in_child(lambda: (os.kill(first, signal.SIGKILL), b.send(read_exactly(b, 6)), os.write(say_done, b".")))
        signal.pause()
    pid = in_child(owner)
    b.close()
    warm(a, a)
    a.send(b"!")
    assert a.recv(1) == b"a"
    before = kernel_bytes()
    a.sendall(data := os.urandom(3 * part))
    assert read_exactly(a, len(data)) == data
    assert kernel_bytes() - before < part or not PATIENCE
    a.send(b"?unread")
    assert read_exactly(a, 10) == b"lastunread"
    os.read(done, 1)
    os.waitpid(pid, 0)


@case(stays_offloaded=False)
def holder_goes_on_while_the_owner_is_stopped():
    kill(goes_on_after(stop)[2])


@case(stays_offloaded=False)
def call_that_must_not_block_does_not_wait_for_a_stopped_owner():
    a, b, pid = owned_by_child()
    stop(pid)
    fails_with([errno.EAGAIN], lambda: b.recv(1, socket.MSG_DONTWAIT))
    kill(pid)


@case()
def stopped_owner_goes_on_from_where_the_other_left_off():
    def resume(b):
        assert read_exactly(b, 1) == b"1"
        os.kill(os.getpid(), signal.SIGSTOP)
        assert read_exactly(b, 1) == b"3"
        b.send(b"c")
    a, b = pair()
    pid = in_child(lambda: (a.close(), echo_until_told(b), b.send(b"a"), resume(b)))
    warm(a, a)
    a.send(b"!")
    assert a.recv(1) == b"a"
    a.send(b"1234")
    os.waitpid(pid, os.WUNTRACED)
    assert b.recv(1) == b"2"
    b.send(b"b")
    os.kill(pid, signal.SIGCONT)
    join(pid)
    assert b.recv(1) == b"4" and read_exactly(a, 2) == b"bc"
    return a, b


def stop_owner_within_calls(most_steps):
    """An owner is stopped after that many instructions of a send and a read, and continued once
    another holder has used the socket. Gives the steps taken, and whether that holder had to wait."""
    seize, single_step, detach = 0x4206, 9, 17
    a, b = pair()
    shared = mmap.mmap(-1, 5)

    def owner():
        a.close()
        echo_until_told(b)
        b.send(b"ready")
        await_event(b, select.POLLIN)
        assert native().stop_then_send_and_read(b.fileno(), (ctypes.c_char * 5).from_buffer(shared))
    pid = in_child(owner)
    warm(a, a)
    a.send(b"!")
    assert read_exactly(a, 5) == b"ready"
    a.send(b"0123456789ab")
    os.waitpid(pid, os.WUNTRACED)
    checked(libc.ptrace(seize, pid, 0, 0))
    os.waitpid(pid, 0)
    steps = 0
    while steps < most_steps and not shared[4]:
        checked(libc.ptrace(single_step, pid, 0, 0))
        os.waitpid(pid, 0)
        steps += 1
    mine = bytearray()
    other = later(0, lambda: (b.send(b"mine"), mine.extend(b.recv(4, socket.MSG_WAITALL))))
    other.join(1 if ON_RDMA else 10)
    held_up = other.is_alive()
    checked(libc.ptrace(detach, pid, 0, 0))
    os.kill(pid, signal.SIGCONT)
    other.join()
    join(pid)
    assert sorted([shared[:4], mine]) == [b"0123", b"4567"] and read_exactly(b, 4) == b"89ab"
    b.close()
    assert read_to_eof(a) in (b"sentmine", b"minesent")
    return steps, held_up


@case(stays_offloaded=False, sanitized=False)
def owner_is_stopped_within_a_call():
    steps, _ = stop_owner_within_calls(math.inf)
    points = 3 if ON_RDMA else 6
    held_up = [stop_owner_within_calls(steps * (point + 0.5) / points)[1] for point in range(points)]
    # On RDMA the first send after a pause changes SO_LINGER, and a debugger may hold it within that system call.
    assert ON_RDMA or not any(held_up), held_up


@case(stays_offloaded=False)
def bytes_of_a_peer_that_has_closed_outlive_the_owner():
    data = os.urandom(50_000)
    for first_fate, last_fate in ((stop, lambda pid: None), (lambda pid: None, kill), (kill, lambda pid: None)):
        a, b, pid = owned_by_child()
        first_fate(pid)
        a.sendall(data)
        a.close()
        time.sleep(0.2)
        last_fate(pid)
        assert read_to_eof(b) == data
        if first_fate is stop:
            kill(pid)


@case(stays_offloaded=False)
def last_holder_ends_the_stream_without_having_used_it():
    a, b, pid = owned_by_child(lambda b: b.send(b"last"))
    assert read_exactly(a, 4) == b"last"
    kill(pid)
    assert not events_of(a, select.POLLIN, 0.3)
    b.close()
    assert read_to_ending(a) == (b"", 0)


@case()
def options_outlive_the_owner():
    def set_options(b):
        b.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 54321)
        b.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 7))
        b.send(b"x")
    a, b, pid = owned_by_child(set_options)
    assert a.recv(1) == b"x"
    kill(pid)
    assert b.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 54321
    assert b.getsockopt(socket.SOL_SOCKET, socket.SO_LINGER, 8) == struct.pack("ii", 1, 7)
    return a, b


@case(stays_offloaded=False)
def holder_that_can_open_no_descriptor_goes_on():
    a, b = pair()
    a.send(b"unread")

    def in_a_sandbox():
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
        b.sendall(read_exactly(b, 6))
    join(in_child(in_a_sandbox))
    assert read_exactly(a, 6) == b"unread"


@case()
def child_keeps_nothing_of_a_socket_that_it_has_closed():
    a, b = pair()
    a.send(b"unread")

    def look():
        a.close(), b.close()
        links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        held = [line for line in [*open("/proc/self/maps"), *links] if "ibwsd-link" in line or "ibwsd-owners" in line]
        assert not held, held
    join(in_child(look))
    assert read_exactly(b, 6) == b"unread"
    return a, b


main()
