"""Sockets that pass to another program by SCM_RIGHTS, and are offloaded there. All pass on plain Linux."""
import os, select, socket, subprocess, sys, time
from harness import *

RECEIVE = """import os, socket, sys
line = socket.socket(fileno=0)
receive = lambda: socket.socket(fileno=socket.recv_fds(line, 1, 1)[1][0])
def echo(sock):
    while (data := sock.recv(65536)) not in (b"", b"!"): sock.sendall(data)
    line.send(b".")
"""
RECEIVE_AS_ANOTHER_USER = "os.geteuid() == 0 and os.seteuid(65534); sock = receive(); os.seteuid(os.getuid())"
ECHO = "echo(receive())"
ECHO_AND_REST = "sock = receive(); echo(sock); line.recv(1)"


class Worker:
    def __init__(self, script, *sockets, **options):
        self.line, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen([sys.executable, "-c", RECEIVE + script], stdin=theirs, **options)
        for sock in sockets:
            socket.send_fds(self.line, [b"."], [sock.fileno()])

    def stop_echoing(self, peer):
        peer.send(b"!")
        assert self.line.recv(1) == b"."

    def finish(self):
        self.line.shutdown(socket.SHUT_WR)
        assert self.process.wait() == 0


def both_ways():
    yield pair()
    yield pair()[::-1]


def passes_bytes(source, sink):
    source.sendall(b"some bytes")
    assert read_exactly(sink, 10) == b"some bytes"


def ends_with(a, worker):
    warm(a, a)
    a.shutdown(socket.SHUT_WR)
    assert read_to_eof(a) == b""
    worker.finish()


@case()
def sender_closes_its_copy():
    for a, b in both_ways():
        a.send(b"early")
        worker = Worker(ECHO, b)
        b.close()
        assert read_exactly(a, 5) == b"early"
        ends_with(a, worker)


@case()
def sender_keeps_its_copy_and_ends_the_stream():
    for a, b in both_ways():
        a.send(b"early")
        worker = Worker(ECHO, b)
        assert read_exactly(a, 5) == b"early"
        warm(a, a)
        a.shutdown(socket.SHUT_WR)
        worker.finish()
        assert not events_of(a, select.POLLIN)
        assert b.recv(1) == b""
        passes_bytes(b, a)
        b.close()
        assert a.recv(1) == b""


@case()
def sender_closes_when_the_receiver_has_a_link():
    for a, b in both_ways():
        worker = Worker(ECHO, b)
        warm(a, a)
        time.sleep(0.1)
        b.close()
        ends_with(a, worker)


@case()
def sender_goes_on_with_the_bytes_that_the_receiver_left_unread():
    for fate in (lambda pid: None), stop, kill:
        for a, b in both_ways():
            worker = Worker(ECHO_AND_REST, b)
            warm(a, a)
            worker.stop_echoing(a)
            a.sendall(b"unread")
            fate(worker.process.pid)
            assert read_exactly(b, 6) == b"unread"
            warm(a, b)
            worker.process.kill()
            worker.process.wait()
            passes_bytes(a, b)


@case()
def sender_passes_it_again_when_the_receiver_is_killed():
    a, b = pair()
    # If each kill counted as a fault of the path, the hold-down would outgrow the patience.
    for _ in range(6):
        worker = Worker(ECHO_AND_REST, b)
        warm(a, a)
        worker.stop_echoing(a)
        worker.process.kill()
        worker.process.wait()
    return a, b


@case()
def sender_and_receiver_take_turns():
    a, b = pair()
    worker = Worker(ECHO, b)
    for _ in range(100):
        passes_bytes(a, a)
        passes_bytes(b, a)
        time.sleep(0.002)
    b.close()
    passes_bytes(a, a)
    a.shutdown(socket.SHUT_WR)
    assert read_to_eof(a) == b""
    worker.finish()


def stays_right_for_a_while(a):
    for _ in range(50):
        passes_bytes(a, a)
        time.sleep(0.005)


@case(stays_offloaded=False)
def sender_that_waits_hears_of_the_peers_bytes():
    a, b = pair()
    got = []
    reader = later(0, lambda: got.append(b.recv(5)))
    worker = Worker("sock = receive()\nwhile line.recv(1): sock.send(bytes(4096))", b)
    for _ in range(50):
        worker.line.send(b".")
        assert read_exactly(a, 4096) == bytes(4096)
        time.sleep(0.005)
    a.send(b"hello")
    reader.join()
    assert got == [b"hello"]
    worker.finish()


@case(stays_offloaded=False)
def receiver_gets_the_same_socket_twice():
    a, b = pair()
    worker = Worker("one, two = receive(), receive()\n"
                    "while data := one.recv(65536): two.sendall(data); one, two = two, one", b, b)
    stays_right_for_a_while(a)
    passes_bytes(b, a)
    a.close()
    worker.finish()


@case()
def receiver_without_the_library_keeps_the_others_on_the_kernel():
    a, b = pair()
    plain = Worker("sock = receive(); line.recv(1); sock.send(b'plain')", b, env={})
    worker = Worker(ECHO, b)
    stays_right_for_a_while(a)
    b.close()
    stays_right_for_a_while(a)
    plain.finish()
    assert read_exactly(a, 5) == b"plain"
    a.close()
    worker.finish()


@case()
def receiver_of_another_user_gets_a_link_once_the_sender_has_closed():
    a, b = pair()
    worker = Worker(f"{RECEIVE_AS_ANOTHER_USER}; echo(sock)", b)
    stays_right_for_a_while(a)
    passes_bytes(b, a)
    b.close()
    ends_with(a, worker)


@case(stays_offloaded=False)
def receiver_that_enters_a_sandbox_still_counts():
    a, b = pair()
    # To make the filter starts a child, which would keep the ticket by itself.
    worker = Worker(f"sys.path.append({os.path.dirname(__file__)!r}); import ctypes, seccomp\n"
                    "steps = seccomp.by_name(['memfd_create'], seccomp.KILL, seccomp.ALLOW)\n"
                    f"{RECEIVE_AS_ANOTHER_USER}; seccomp.install(ctypes.CDLL(None), steps)\n"
                    "line.send(b'.'); line.recv(1); echo(sock)", b)
    assert worker.line.recv(1) == b"."
    for _ in range(50):
        assert not bypasses_kernel(a, b)
        time.sleep(0.005)
    worker.line.send(b".")
    passes_bytes(a, a)
    a.close()
    worker.finish()


@case()
def receiver_hands_it_to_a_new_program():
    a, b = pair()
    worker = Worker("sock = receive(); [os.dup2(sock.fileno(), fd) for fd in (0, 1)]; os.execvp('cat', ['cat'])", b)
    warm(a, a)
    passes_bytes(b, a)
    b.close()
    ends_with(a, worker)


main()
