"""Threads, their cancellation, and signal handlers. Every case passes on plain Linux."""
import itertools, select, signal, socket, struct, threading
from concurrent.futures import ThreadPoolExecutor
from harness import *


@case()
def cancelled_reader_and_pollers():
    a, b = pair()
    with select.epoll() as ep:
        ep.register(b, select.EPOLLIN)
        for call, waits_on in ((b"recv", b), (b"poll", b), (b"select", b), (b"epoll_wait", ep)):
            assert native().cancel_blocked(call, waits_on.fileno()), call
            later(0.01, lambda: a.send(b"x"))
            assert ep.poll(5) and b.recv(1) == b"x"
    b.close()
    assert a.recv(1) == b""


@case()
def cancelled_writer():
    a, b = pair()
    assert native().cancel_blocked(b"send", a.fileno())
    a.close()
    assert set(read_to_eof(b)) == {0}


@case()
def young_waits_end_as_old_ones_do():
    """A waiter polls, yields, naps and then sleeps. The delays fall into each of these."""
    signal.signal(signal.SIGALRM, lambda *_: None)
    for micros in 20, 200, 2000, 9900, 20000:
        a, b = pair()
        signal.setitimer(signal.ITIMER_REAL, micros / 1e6, 0.05)
        assert libc.read(b.fileno(), ctypes.create_string_buffer(1), 1) == -1
        assert ctypes.get_errno() == errno.EINTR
        signal.setitimer(signal.ITIMER_REAL, 0)
        a.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, micros))
        fails_with([errno.EAGAIN], lambda: a.recv(1))
        later(micros / 1e6, lambda: a.send(b"x"))
        assert b.recv(1) == b"x"
        later(micros / 1e6, lambda: b.shutdown(socket.SHUT_RD))
        assert b.recv(1) == b""


@case()
def cancelled_before_the_offload():
    with listener() as server, select.epoll() as ep:
        assert native().cancel_blocked(b"accept", server.fileno())
        a = socket.socket()
        ep.register(a, select.EPOLLIN | select.EPOLLET)
        ep.poll(0)
        assert native().cancel_blocked(b"epoll_wait", ep.fileno())
        a.connect(server.getsockname())
        b, _ = server.accept()
        assert native().cancel_blocked(b"recv", b.fileno())
        warm(a, b)
        assert ep.poll(0) == [] and not events_of(ep, select.POLLIN)
    return a, b


def assert_each_reported_once(ep):
    reported = [fd for fd, _ in ep.poll(0)]
    assert len(reported) == len(set(reported)), f"reported twice in one call: {sorted(reported)}"


def stay_writable_in(ep, pairs):
    for sock in itertools.chain(*pairs):
        ep.register(sock, select.EPOLLOUT)


@case()
def epoll_reports_once_while_sockets_move():
    def poll_through(step):
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(lambda: [step(*ends) for ends in pairs])
            while not running.done():
                assert_each_reported_once(ep)
            running.result()

    def return_to_kernel(a, b):
        a.send(b"u", socket.MSG_OOB)
        await_event(b, select.POLLPRI)

    with listener() as server, select.epoll() as ep:
        pairs = [(socket.create_connection(server.getsockname()), server.accept()[0])
                 for _ in range(40)]
        stay_writable_in(ep, pairs)
        poll_through(warm)
        poll_through(return_to_kernel)


@case()
def epoll_reports_once_to_each_of_two_threads():
    pairs = [pair() for _ in range(8)]
    with select.epoll() as ep, ThreadPoolExecutor(2) as pool:
        stay_writable_in(ep, pairs)
        list(pool.map(lambda _: [assert_each_reported_once(ep) for _ in range(20000)], range(2)))
    return pairs[0]


@case()
def pending_cancellation_waits_for_its_point():
    assert native().cancel_pending(-1)
    a, b = pair()
    assert native().cancel_pending(a.fileno()) and b.recv(1) == b"c"
    return a, b


@case()
def handler_sends_on_a_busy_socket():
    a, b = pair()
    native().send_on_signal(signal.SIGALRM, a.fileno())
    signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
    got = []
    while native().bytes_sent_by_handler() < 100:
        a.send(b"m")
        got.append(b.recv(1000))
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    signal.setitimer(signal.ITIMER_REAL, 0)
    a.shutdown(socket.SHUT_WR)
    everything = b"".join(got) + read_to_eof(b)
    assert everything.count(b"m") == len(got)
    assert everything.count(b"h") == native().bytes_sent_by_handler()


def exit_inside_malloc(closes):
    def then(a):
        a.sendall(b"e" * 100000)
        native().exit_from_handler_inside_malloc(a.fileno(), closes)
        assert False, "the handler did not run"
    pid, b = peer_in_child(then)
    join(pid)
    assert read_to_eof(b) == b"e" * 100000 + b"h"


@case()
def handler_exits_inside_malloc():
    exit_inside_malloc(closes=False)


@case()
def handler_closes_inside_malloc():
    exit_inside_malloc(closes=True)


@case()
def threads_make_their_first_sockets_at_once():
    start, pairs = threading.Barrier(8), []

    def connect():
        start.wait()
        with listener() as server:
            pairs.append((socket.create_connection(server.getsockname()), server.accept()[0]))
    threads = [threading.Thread(target=connect) for _ in range(8)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(pairs) == 8
    for ends in pairs:
        warm(*ends)


main()
