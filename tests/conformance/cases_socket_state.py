"""What Linux tells of a socket's queues and state, and what it holds back. All pass on plain Linux."""
import fcntl, select, socket, struct, termios, time, types
from harness import *

TCP = socket.IPPROTO_TCP
ESTABLISHED, FIN_WAIT2, CLOSE, CLOSE_WAIT = 1, 5, 7, 8


def output_queue(sock):
    return struct.unpack("i", fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))[0]


def info(sock):
    raw = sock.getsockopt(TCP, socket.TCP_INFO, 232)
    idle_sending, _, idle_receiving = struct.unpack_from("3I", raw, 44)
    acked, received = struct.unpack_from("2Q", raw, 120)
    return dict(state=raw[0], idle_sending=idle_sending, idle_receiving=idle_receiving, acked=acked,
                received=received)


def is_held(sock, send, longest):
    """Whether what `send` sent has not arrived. A thread that was kept off the CPU cannot tell."""
    start = time.monotonic()
    send()
    return not events_of(sock, select.POLLIN) or time.monotonic() - start > longest


@case()
def cork_holds_short_writes_until_it_is_cleared():
    a, b = pair()
    for option, value in ((socket.TCP_CORK, 0), (socket.TCP_NODELAY, 1)):
        a.setsockopt(TCP, socket.TCP_CORK, 1)
        assert is_held(b, lambda: (a.send(b"head"), a.send(b"body")), 0.15)
        a.setsockopt(TCP, option, value)
        assert output_queue(a) == 0 or not PATIENCE, "the bytes are still held"
        assert read_exactly(b, 8) == b"headbody"
    a.setsockopt(TCP, socket.TCP_CORK, 0)
    return a, b


@case()
def msg_more_holds_a_write_until_the_next():
    a, b = pair()
    assert is_held(b, lambda: a.send(b"head", socket.MSG_MORE), 0.03)
    a.send(b"body")
    assert read_exactly(b, 8) == b"headbody"
    return a, b


@case()
def held_bytes_go_by_themselves():
    a, b = pair()
    a.send(b"more", socket.MSG_MORE)
    assert read_exactly(b, 4) == b"more"
    a.setsockopt(TCP, socket.TCP_CORK, 1)
    a.send(b"cork")
    assert read_exactly(b, 4) == b"cork"


@case()
def cork_that_was_set_before_the_link_counts():
    with listener() as server:
        a = socket.create_connection(server.getsockname())
        b = server.accept()[0]
    b.setsockopt(TCP, socket.TCP_NODELAY, 1)
    a.setsockopt(TCP, socket.TCP_CORK, 1)

    def send_and_push(data):
        a.sendall(data)
        a.setsockopt(TCP, socket.TCP_NODELAY, 1)
    warm(types.SimpleNamespace(sendall=send_and_push, recv=a.recv), b)
    assert is_held(b, lambda: a.send(b"y"), 0.15)


@case(stays_offloaded=False)
def held_bytes_outlive_their_process():
    for end in (lambda sock: sock.close(), lambda sock: None):
        pid, b = peer_in_child(lambda a: (a.setsockopt(TCP, socket.TCP_CORK, 1), a.send(b"last"), end(a)))
        assert read_to_eof(b) == b"last"
        join(pid)


@case()
def output_queue_shows_a_backlog_and_drains():
    a, b = pair()
    sent = fill(a)
    assert 0 < output_queue(a) <= sent
    read_exactly(b, sent)
    eventually(lambda: output_queue(a) == 0, "the queue never emptied")
    a.sendall(bytes(20000))
    eventually(lambda: output_queue(a) == 0, "bytes that the peer has room for were counted")
    read_exactly(b, 20000)
    return a, b


@case()
def tcp_info_follows_the_endings():
    def reset(sock):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        sock.close()

    for end, state in ((socket.socket.close, CLOSE_WAIT), (reset, CLOSE)):
        a, b = pair()
        assert info(a)["state"] == ESTABLISHED
        end(b)
        await_event(a, select.POLLRDHUP)
        assert info(a)["state"] == state
    a, b = pair()
    b.shutdown(socket.SHUT_WR)
    await_event(a, select.POLLRDHUP)
    assert info(a)["state"] == CLOSE_WAIT
    eventually(lambda: info(b)["state"] == FIN_WAIT2, "the shutdown does not show")
    a.shutdown(socket.SHUT_WR)
    eventually(lambda: info(a)["state"] == info(b)["state"] == CLOSE, "the end does not show")


@case(stays_offloaded=False)
def tcp_info_counts_each_byte_once_across_a_move():
    a, b = pair()
    time.sleep(0.1)
    acked, received = info(a)["acked"], info(b)["received"]
    assert acked - 1 == received or not PATIENCE  # The SYN counts as a byte.
    a.sendall(bytes(30000))
    read_exactly(b, 10000)
    for moved in (False, True):
        if moved:
            b.setsockopt(socket.SOL_SOCKET, 42, 0)  # Only the kernel has SO_PEEK_OFF.
            read_exactly(b, 20000)
        eventually(lambda: (info(a)["acked"] - acked, info(b)["received"] - received) == (30000, 30000),
                   f"wrong counts {'after' if moved else 'before'} the move")


@case()
def tcp_info_tells_how_long_each_direction_has_been_idle():
    a, b = pair()
    time.sleep(2.5)
    start = time.monotonic()
    a.send(b"x")
    b.recv(1)
    sender, receiver = info(a), info(b)
    most = (time.monotonic() - start) * 1000 + 20
    assert sender["idle_sending"] < most and receiver["idle_receiving"] < most
    assert sender["idle_receiving"] > 1000 and receiver["idle_sending"] > 1000
    return a, b


@case()
def tcp_info_fits_the_callers_buffer():
    a, b = pair()
    assert a.getsockopt(TCP, socket.TCP_INFO, 1) == bytes([ESTABLISHED])
    with socket.socket() as plain:
        assert len(a.getsockopt(TCP, socket.TCP_INFO, 1024)) == len(plain.getsockopt(TCP, socket.TCP_INFO, 1024))
    return a, b


@case()
def kernel_descriptor_that_was_ready_first_is_reported_first():
    (a, b), (left, right) = pair(), socket.socketpair()
    with select.epoll() as waiting:
        for reader in (b, right):
            waiting.register(reader, select.EPOLLIN)
        for _ in range(3):
            assert waiting.poll(0) == []
            for writer in (left, a):
                writer.send(b"x")
                time.sleep(0.02)
            await_event(b, select.POLLIN)
            assert [fd for fd, _ in waiting.poll(1)] == [right.fileno(), b.fileno()]
            b.recv(1), right.recv(1)
    return a, b


@case()
def outer_epoll_set_is_quiet_once_the_inner_one_is_drained():
    a, b = pair()
    with select.epoll() as outer, select.epoll() as inner:
        inner.register(b, select.EPOLLIN)
        outer.register(inner, select.EPOLLIN)
        for _ in range(3):
            a.send(b"x")
            assert outer.poll(5) == [(inner.fileno(), select.EPOLLIN)]
            assert inner.poll(0) == [(b.fileno(), select.EPOLLIN)] and b.recv(1) == b"x"
            assert outer.poll(0) == []
    return a, b


main()
