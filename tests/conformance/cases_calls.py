"""The finer points of the calls on one connection. Every case passes on plain Linux."""
import array, ctypes, errno, fcntl, os, select, signal, socket, struct, tempfile, termios, threading, time
from harness import *


@case()
def a_megabyte_fits_before_the_peer_reads():
    a, b = pair()
    data = os.urandom(1 << 20)
    a.sendall(data)
    b.sendall(data)
    assert read_exactly(b, len(data)) == data == read_exactly(a, len(data))
    return a, b


@case()
def close_with_a_full_buffer_loses_nothing():
    a, b = pair()
    sent = fill(a)
    a.close()
    assert read_to_eof(b) == b"x" * sent


@case()
def burst_arrives_though_the_sender_never_calls_again():
    a, b = pair()
    message = ctypes.create_string_buffer(b"m")
    parts = (ctypes.c_size_t * 2)(ctypes.addressof(message), 1)
    headers = (ctypes.c_size_t * 8 * 1000)(*[(0, 0, ctypes.addressof(parts), 1)] * 1000)
    got = []
    reader = threading.Thread(target=lambda: got.append(b.recv(1000, socket.MSG_WAITALL)))
    reader.start()
    assert libc.sendmmsg(a.fileno(), headers, 1000, 0) == 1000
    reader.join()
    assert got == [b"m" * 1000]
    return a, b


@case()
def write_after_the_peer_closed():
    a, b = pair()
    b.close()
    await_event(a, select.POLLRDHUP)
    assert events_of(a) == EVERY_EVENT and a.send(b"x") == 1
    await_event(a, select.POLLERR)
    assert a.recv(1) == b""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    fails_with([errno.EPIPE], lambda: a.send(b"x", socket.MSG_NOSIGNAL))
    assert not signal.sigpending()
    fails_with([errno.EPIPE], lambda: a.send(b"x"))
    assert signal.sigpending() == {signal.SIGPIPE} and events_of(a) == EVERY_EVENT | select.POLLHUP


@case()
def zero_linger_resets_after_the_data():
    a, b = pair()
    a.send(b"last")
    await_event(b, select.POLLIN)
    a.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    a.close()
    await_event(b, select.POLLERR)
    assert b.recv(10) == b"last"
    assert b.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.ECONNRESET
    assert b.recv(1) == b""
    fails_with([errno.ENOTCONN], lambda: b.shutdown(socket.SHUT_WR))


@case()
def shutdown_wakes_a_blocked_reader_and_writer():
    a, b = pair()
    later(0.1, lambda: a.shutdown(socket.SHUT_RD))
    assert a.recv(1) == b""
    fill(a)
    later(0.1, lambda: a.shutdown(socket.SHUT_WR))
    fails_with([errno.EPIPE], lambda: a.sendall(b"x" * (16 << 20)))


@case()
def close_leaves_a_blocked_reader_its_socket():
    a, b = pair()
    fd = b.detach()
    later(0.2, lambda: (os.close(fd), a.send(b"late")))
    assert os.read(fd, 4) == b"late" and a.recv(1) == b""


@case()
def send_timeout_gives_a_count_then_eagain():
    a, b = pair()
    a.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, 100000))
    sent = []

    def write_on():
        while True:
            sent.append(os.write(a.fileno(), b"t" * (16 << 20)))
    fails_with([errno.EAGAIN], write_on)
    assert 0 < sent[0] < 16 << 20 and read_exactly(b, sum(sent)) == b"t" * sum(sent)
    return a, b


@case()
def restarted_read_and_interrupted_poll():
    a, b = pair()
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.siginterrupt(signal.SIGALRM, False)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    later(0.3, lambda: a.send(b"r"))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    assert libc.read(b.fileno(), ctypes.create_string_buffer(1), 1) == 1
    entry = ctypes.create_string_buffer(struct.pack("ihh", b.fileno(), select.POLLIN, 0))
    assert libc.poll(entry, 1, 5000) == -1 and ctypes.get_errno() == errno.EINTR
    signal.setitimer(signal.ITIMER_REAL, 0)
    return a, b


@case()
def masked_waits_take_a_pending_signal():
    a, b = pair()
    handled = []
    signal.signal(signal.SIGUSR1, lambda *_: handled.append(True))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    none = ctypes.create_string_buffer(128)
    entry = ctypes.create_string_buffer(struct.pack("ihh", b.fileno(), select.POLLIN, 0))
    with select.epoll() as ep:
        ep.register(b, select.EPOLLIN)
        for count, wait in enumerate((lambda: libc.ppoll(entry, 1, None, none),
                                      lambda: libc.epoll_pwait(ep.fileno(), none, 1, -1, none))):
            signal.raise_signal(signal.SIGUSR1)
            assert wait() == -1 and ctypes.get_errno() == errno.EINTR
            assert signal.SIGUSR1 in signal.pthread_sigmask(signal.SIG_BLOCK, [])
            assert len(handled) == count + 1
    return a, b


@case()
def masked_waits_see_bytes():
    a, b = pair()
    none, event = ctypes.create_string_buffer(128), ctypes.create_string_buffer(16)
    entry = ctypes.create_string_buffer(struct.pack("ihh", b.fileno(), select.POLLIN, 0))
    with select.epoll() as ep:
        ep.register(b, select.EPOLLIN)
        for wait in (lambda: libc.ppoll(entry, 1, None, none),
                     lambda: libc.pselect(64, (ctypes.c_uint64 * 16)(1 << b.fileno()), None, None, None, none),
                     lambda: libc.epoll_pwait(ep.fileno(), event, 1, -1, none)):
            later(0.01, lambda: a.send(b"x"))
            assert wait() == 1 and b.recv(1, socket.MSG_DONTWAIT) == b"x"
    return a, b


@case()
def select_as_a_sleep():
    a, b = pair()
    a.send(b"x")
    for count in (0, b.fileno() + 1):
        left, start = (ctypes.c_long * 2)(0, 20000), time.monotonic()
        assert libc.select(count, None, None, None, left) == 0
        assert time.monotonic() - start >= 0.02 and list(left) == [0, 0]
    assert b.recv(1) == b"x"
    return a, b


@case()
def several_messages_in_one_call():
    a, b = pair()

    def headers_for(buffers):
        parts = (ctypes.c_size_t * 2 * len(buffers))(*[(ctypes.addressof(one), len(one)) for one in buffers])
        return parts, (ctypes.c_size_t * 8 * len(buffers))(*[(0, 0, ctypes.addressof(part), 1) for part in parts])
    sent = [ctypes.create_string_buffer(text, len(text)) for text in (b"ab", b"cde")]
    got = [ctypes.create_string_buffer(4) for _ in range(3)]
    (_, out), (__, into) = headers_for(sent), headers_for(got)
    assert libc.sendmmsg(a.fileno(), out, 2, 0) == 2 and [header[7] for header in out] == [2, 3]
    assert b.recv(5, socket.MSG_PEEK | socket.MSG_WAITALL) == b"abcde"
    wait_for_one = 0x10000
    assert libc.recvmmsg(b.fileno(), into, 3, wait_for_one, None) == 2
    assert [one.raw[:header[7]] for one, header in zip(got, into)] == [b"abcd", b"e", b""]
    return a, b


@case()
def recvmmsg_with_a_bad_timeout_takes_nothing():
    a, b = pair()
    room = ctypes.create_string_buffer(8)
    part = (ctypes.c_size_t * 2)(ctypes.addressof(room), len(room))
    header = (ctypes.c_size_t * 8)(0, 0, ctypes.addressof(part), 1)
    a.send(b"kept")
    for timeout in ((0, 10**9), (0, -1), (-1, 0)):
        assert libc.recvmmsg(b.fileno(), header, 1, 0, (ctypes.c_long * 2)(*timeout)) == -1
        assert ctypes.get_errno() == errno.EINVAL
    assert libc.recvmmsg(b.fileno(), header, 1, 0, (ctypes.c_long * 2)(10, 0)) == 1 and room.value == b"kept"
    return a, b


@case()
def corked_bytes_arrive_in_order():
    a, b = pair()
    a.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
    a.send(b"1")
    assert a.getsockopt(socket.IPPROTO_TCP, socket.TCP_CORK) == 1
    a.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)
    a.send(b"2", socket.MSG_MORE)
    a.send(b"3")
    assert read_exactly(b, 3) == b"123"
    a.send(b"4", socket.MSG_MORE)
    a.close()
    assert read_to_eof(b) == b"4"


@case()
def output_queue_empties():
    a, b = pair()

    def queued():
        return struct.unpack("i", fcntl.ioctl(a, termios.TIOCOUTQ, bytes(4)))[0]
    a.sendall(b"q" * 100000)
    assert 0 <= queued() <= 100000 and read_exactly(b, 100000) == b"q" * 100000
    while queued() > 0:
        time.sleep(0.001)
    return a, b


@case()
def lingering_close_delivers():
    a, b = pair()
    a.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 5))
    a.sendall(b"l" * 20000)
    a.close()
    assert read_to_eof(b) == b"l" * 20000


@case()
def refused_connect_shows_in_so_error():
    a, b = pair()
    with socket.socket() as unheard, socket.socket() as client:
        unheard.bind(("127.0.0.1", 0))
        client.setblocking(False)
        assert client.connect_ex(unheard.getsockname()) == errno.EINPROGRESS
        assert select.select([b], [client], [], 5)[:2] == ([], [client])
        assert [client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) for _ in range(2)] == [errno.ECONNREFUSED, 0]
    return a, b


@case()
def wait_all_stops_at_the_end():
    a, b = pair()
    a.send(b"ab")
    later(0.1, lambda: a.shutdown(socket.SHUT_WR))
    assert b.recv(5, socket.MSG_PEEK | socket.MSG_WAITALL) == b"ab"
    assert b.recv(5, socket.MSG_WAITALL) == b"ab" and b.recv(5) == b""


@case()
def low_water_mark():
    a, b = pair()
    b.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 4)
    a.send(b"12")
    assert events_of(b, select.POLLIN, 0.1) == 0
    later(0.1, lambda: a.send(b"3456"))
    assert b.recv(10) == b"123456"
    b.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
    return a, b


@case()
def truncating_read_and_long_vectors():
    a, b = pair()
    assert os.writev(a.fileno(), [b"%03d" % i for i in range(1000)]) == 3000
    assert len(b.recv(3000, socket.MSG_PEEK | socket.MSG_WAITALL)) == 3000
    assert libc.recv(b.fileno(), None, 2997, socket.MSG_TRUNC) == 2997
    assert b.recvmsg(10) == (b"999", [], 0, None)
    assert libc.write(a.fileno(), None, 1) == -1 and ctypes.get_errno() == errno.EFAULT
    fails_with([errno.EINVAL], lambda: os.writev(a.fileno(), [b"x"] * 1025))
    assert a.send(b"") == 0 and os.read(b.fileno(), 0) == b""
    return a, b


@case()
def large_sendfile_moves_the_position():
    a, b = pair()
    data = os.urandom(8 << 20)
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(data)
        file.seek(5)
        a.setblocking(False)
        got = bytearray()
        while len(got) < len(data) - 5:
            got += read_exactly(b, os.sendfile(a.fileno(), file.fileno(), None, len(data)))
            assert file.tell() == 5 + len(got)
            await_event(a, select.POLLOUT)
    assert got == data[5:]
    return a, b


@case()
def nonblocking_flag_is_shared_by_copies():
    a, b = pair()
    copy = fcntl.fcntl(b, fcntl.F_DUPFD, 100)
    fcntl.fcntl(copy, fcntl.F_SETFL, os.O_NONBLOCK)
    fails_with([errno.EAGAIN], lambda: os.read(b.fileno(), 1))
    fcntl.ioctl(b, termios.FIONBIO, array.array("i", [0]))
    later(0.1, lambda: a.send(b"x"))
    assert os.read(copy, 1) == b"x"
    return a, b


@case()
def timeouts_read_back_as_set():
    a, b = pair()
    for level, name, value in ((socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
                               (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1234),
                               (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)):
        a.setsockopt(level, name, value)
        assert a.getsockopt(level, name) == value
    return a, b


@case()
def edge_triggered_writer():
    a, b = pair()
    with select.epoll() as ep:
        ep.register(a, select.EPOLLOUT | select.EPOLLET)
        assert ep.poll(1) == [(a.fileno(), select.EPOLLOUT)] and ep.poll(0.05) == []
        sent = fill(a)
        a.setblocking(False)
        ep.poll(0)
        assert len(read_exactly(b, sent)) == sent
        assert ep.poll(5) == [(a.fileno(), select.EPOLLOUT)]
    return a, b


@case()
def epoll_errors_and_removal():
    a, b = pair()
    with select.epoll() as ep:
        fails_with([errno.ENOENT], lambda: ep.modify(b, select.EPOLLIN))
        ep.register(b, select.EPOLLIN | select.EPOLLONESHOT)
        fails_with([errno.EEXIST], lambda: ep.register(b, select.EPOLLIN))
        a.send(b"x")
        assert len(ep.poll(2)) == 1 and ep.poll(0) == []
        ep.modify(b, select.EPOLLIN)
        assert len(ep.poll(0)) == 1
        b.close()
        assert ep.poll(0) == []


@case()
def epoll_changed_by_another_thread():
    a, b = pair()
    a.send(b"x")
    with select.epoll() as ep:
        later(0.1, lambda: ep.register(b, select.EPOLLIN))
        assert ep.poll(5) == [(b.fileno(), select.EPOLLIN)]
    assert b.recv(1) == b"x"
    return a, b


@case()
def epoll_inside_poll_and_epoll():
    a, b = pair()
    with select.epoll() as inner, select.epoll() as outer:
        inner.register(b, select.EPOLLIN)
        outer.register(inner, select.EPOLLIN)
        for wait in (lambda seconds: events_of(inner, select.POLLIN, seconds), outer.poll):
            assert inner.poll(0) == [] and not wait(0.05)
            later(0.05, lambda: a.send(b"x"))
            assert wait(5) and inner.poll(0) == [(b.fileno(), select.EPOLLIN)]
            assert b.recv(1) == b"x"
    return a, b


@case()
def busy_connection_starves_no_pipe():
    a, b = pair()
    r, w = os.pipe()
    a.send(b"x")
    await_event(b, select.POLLIN)
    os.write(w, b"p")
    assert set(select.select([b, r], [], [], 0)[0]) == {b, r}
    with select.epoll() as ep:
        ep.register(b, select.EPOLLIN)
        ep.register(r, select.EPOLLIN)
        assert {ep.poll(0, 1)[0][0] for _ in range(8)} == {b.fileno(), r}
    assert b.recv(1) == b"x"
    return a, b


@case()
def many_threads_on_one_socket():
    a, b = pair()
    counts = []

    def write():
        for _ in range(2000):
            a.sendall(b"w" * 100)
    writers = [threading.Thread(target=write) for _ in range(4)]
    readers = [threading.Thread(target=lambda: counts.append(len(read_to_eof(b)))) for _ in range(4)]
    [thread.start() for thread in writers + readers]
    [thread.join() for thread in writers]
    a.shutdown(socket.SHUT_WR)
    [thread.join() for thread in readers]
    assert sum(counts) == 4 * 2000 * 100


@case()
def many_connections_at_once():
    pairs = [pair() for _ in range(100)]
    with select.epoll() as ep:
        for a, b in pairs:
            ep.register(b, select.EPOLLIN | select.EPOLLONESHOT)
            for _ in range(50):
                a.send(b"%04d" % b.fileno())
        waiting = {b.fileno(): b for _, b in pairs}
        while waiting:
            for fd, _ in ep.poll(5) or [(None, None)]:
                assert read_exactly(waiting.pop(fd), 200) == b"%04d" % fd * 50
    return pairs[-1]


@case()
def connections_closed_during_set_up():
    with listener() as server:
        for rounds in range(0, 300, 3):
            a = socket.create_connection(server.getsockname())
            b, _ = server.accept()
            time.sleep(0.002)
            for _ in range(rounds):
                a.send(b"q")
                assert b.recv(1) == b"q"
            writer, reader = (a, b) if rounds % 2 else (b, a)
            writer.sendall(b"z" * 50000)
            writer.close()
            assert read_to_eof(reader) == b"z" * 50000
            reader.close()


main()
