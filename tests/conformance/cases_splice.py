"""splice between a socket and a pipe. Every case passes on plain Linux."""
import errno, fcntl, os, select, signal, socket, struct, tempfile, threading
from harness import *

NONBLOCK = os.SPLICE_F_NONBLOCK


def splice(source, target, count, flags=0, **offsets):
    source, target = (end if isinstance(end, int) else end.fileno() for end in (source, target))
    return os.splice(source, target, count, flags=flags, **offsets)


def expect_sigpipe(action):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    fails_with([errno.EPIPE], action)
    assert signal.sigpending() == {signal.SIGPIPE}


@case()
def proxy_moves_every_byte_off_the_kernel():
    (a, b), (c, d) = pair(), pair()
    r, w = os.pipe()
    fcntl.fcntl(w, fcntl.F_SETPIPE_SZ, 1 << 18)
    data = os.urandom(4 << 20)

    def forward():
        while size := splice(b, w, 1 << 20):
            while size:
                size -= splice(r, c, size, os.SPLICE_F_MOVE)
        c.shutdown(socket.SHUT_WR)
    before = kernel_bytes()
    threading.Thread(target=lambda: (a.sendall(data), a.shutdown(socket.SHUT_WR))).start()
    threading.Thread(target=forward).start()
    assert read_to_eof(d) == data
    assert not PATIENCE or kernel_bytes() - before < len(data) // 100


@case()
def splicing_from_the_first_byte_is_offloaded():
    r, w = os.pipe()

    def echo():
        while size := splice(b, w, 1 << 16):
            assert splice(r, b, size) == size
    with listener() as server:
        a = socket.create_connection(server.getsockname())
        b, _ = server.accept()
    b.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    echoing = threading.Thread(target=echo)
    echoing.start()
    warm(a, a)
    a.close()
    echoing.join()


@case()
def counts_are_short():
    a, b = pair()
    r, w = os.pipe()
    a.send(b"abcdef")
    assert splice(b, w, 0) == 0 and splice(b, w, 2) == 2 and splice(b, w, 100) == 4
    assert splice(r, b, 1) == 1 and splice(r, b, 100) == 5
    assert read_exactly(a, 6) == b"abcdef"
    return a, b


@case()
def full_pipe_loses_nothing():
    a, b = pair()
    r, w = os.pipe()
    fcntl.fcntl(w, fcntl.F_SETPIPE_SZ, 4096)
    data = os.urandom(100000)
    a.sendall(data)
    got = b""
    while len(got) < len(data):
        size = splice(b, w, len(data), NONBLOCK)
        fails_with([errno.EAGAIN], lambda: splice(b, w, len(data), NONBLOCK))
        got += os.read(r, size)
    assert got == data
    os.write(w, b"p")
    a.send(b"s")
    later(0.02, lambda: os.read(r, 1))
    assert splice(b, w, 10) == 1 and os.read(r, 10) == b"s"
    return a, b


@case()
def full_socket_loses_nothing():
    a, b = pair()
    r, w = os.pipe()
    a.setblocking(False)
    block = os.urandom(60000)
    sent = left = 0

    def send_on():
        nonlocal sent, left
        while True:
            left = left or os.write(w, block)
            size = splice(r, a, 1 << 20)
            sent, left = sent + size, left - size
    fails_with([errno.EAGAIN], send_on)
    assert read_exactly(b, sent) + os.read(r, left) == block * ((sent + left) // len(block))
    return a, b


@case()
def each_end_blocks_by_its_own_flag():
    a, b = pair()
    r, w = os.pipe()
    later(0.02, lambda: a.send(b"x"))
    assert splice(b, w, 10, NONBLOCK) == 1 and splice(r, b, 10) == 1
    fails_with([errno.EAGAIN], lambda: splice(r, b, 10, NONBLOCK))
    later(0.02, lambda: os.write(w, b"y"))
    assert splice(r, b, 10) == 1 and read_exactly(a, 2) == b"xy"
    os.set_blocking(r, False)
    fails_with([errno.EAGAIN], lambda: splice(r, b, 10))
    b.setblocking(False)
    fails_with([errno.EAGAIN], lambda: splice(b, w, 10))
    return a, b


@case()
def ends_give_zero():
    a, b = pair()
    r, w = os.pipe()
    a.shutdown(socket.SHUT_WR)
    assert splice(b, w, 10) == 0
    os.close(w)
    assert splice(r, b, 10) == 0


@case()
def pipe_without_a_reader():
    a, b = pair()
    r, w = os.pipe()
    os.close(r)
    a.send(b"kept")
    expect_sigpipe(lambda: splice(b, w, 10))
    assert read_exactly(b, 4) == b"kept"
    return a, b


@case()
def reset_behind_a_whole_number_of_pages_is_reported():
    a, b = pair()
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 1 << 20)
    b.send(b"unread")
    await_event(a, select.POLLIN)
    a.sendall(bytes(1 << 16))
    eventually(lambda: len(b.recv(1 << 17, socket.MSG_PEEK)) == 1 << 16, "the bytes did not arrive")
    a.close()
    await_event(b, select.POLLERR)
    assert splice(b, writing, 1 << 20) == 1 << 16
    fails_with([errno.ECONNRESET], lambda: splice(b, writing, 1 << 20))


@case()
def socket_that_is_shut_or_reset():
    a, b = pair()
    r, w = os.pipe()
    os.write(w, b"kept")
    a.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    a.close()
    fails_with([errno.ECONNRESET], lambda: splice(b, w, 10))
    expect_sigpipe(lambda: splice(r, b, 10))
    assert os.read(r, 10) == b"kept"


@case()
def wrong_arguments():
    a, b = pair()
    r, w = os.pipe()
    a.send(b"kept")
    fails_with([errno.EBADF], lambda: splice(b, r, 10))
    fails_with([errno.EBADF], lambda: splice(w, b, 10))
    fails_with([errno.EBADF], lambda: splice(b, 999, 10))
    fails_with([errno.ESPIPE], lambda: splice(b, w, 10, offset_dst=0))
    fails_with([errno.EINVAL], lambda: splice(b, a, 10))
    with tempfile.TemporaryFile() as file:
        fails_with([errno.EINVAL], lambda: splice(b, file, 10))
    assert read_exactly(b, 4) == b"kept"
    return a, b


def shares_a_pipe(a, b, *rivals):
    """Each word that is written to a pipe must reach b through a, or one of the rivals, once."""
    r, w = os.pipe()
    count, per_write, taken = 200000, 100, []

    def feed():
        for first in range(0, count, per_write):
            os.write(w, struct.pack(f"{per_write}Q", *range(first, first + per_write)))
        os.close(w)
    threads = [threading.Thread(target=feed), threading.Thread(target=send_until_the_end, args=(r, a)),
               *(threading.Thread(target=lambda rival=rival: taken.append(rival(r))) for rival in rivals)]
    for thread in threads:
        thread.start()
    taken.append(read_to_eof(b))
    for thread in threads:
        thread.join()
    everything = b"".join(taken)
    assert sorted(struct.unpack(f"{len(everything) // 8}Q", everything)) == list(range(count))


def send_until_the_end(pipe, sock):
    # A piece is far smaller than the room that POLLOUT stands for, so no word is split.
    while select.select([], [sock], []) and splice(pipe, sock, 800):
        pass
    sock.shutdown(socket.SHUT_WR)


def read_until_the_end(pipe):
    return b"".join(iter(lambda: os.read(pipe, 80), b""))


@case()
def pipe_that_another_thread_reads():
    a, b = pair()
    before = kernel_bytes()
    shares_a_pipe(a, b, read_until_the_end)
    assert not PATIENCE or kernel_bytes() - before < 4096


@case()
def pipe_that_another_thread_splices():
    (a, b), (c, d) = pair(), pair()

    def through_the_other_pair(pipe):
        later(0, lambda: send_until_the_end(pipe, c))
        return read_to_eof(d)
    shares_a_pipe(a, b, through_the_other_pair)


@case()
def shared_pipe_from_the_first_byte():
    for blocks in (True, False):
        with listener() as server:
            a = socket.create_connection(server.getsockname())
            a.setblocking(blocks)
            shares_a_pipe(a, server.accept()[0], read_until_the_end)


@case()
def bytes_stay_in_the_pipe_while_the_socket_is_full():
    a, b = pair()
    r, w = os.pipe()
    a.setblocking(False)
    a.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, 50000))
    written = sent = 0

    def send_on():
        nonlocal written, sent
        while True:
            written += os.write(w, bytes(60000)) if written == sent else 0
            sent += splice(r, a, 1 << 20)
    fails_with([errno.EAGAIN], send_on)
    a.setblocking(True)
    fails_with([errno.EAGAIN], send_on)
    a.close()
    assert len(read_to_eof(b)) == sent and len(os.read(r, 1 << 20)) == written - sent


def splices_into_a_small_window():
    data = os.urandom(1 << 20)
    r, w = os.pipe()
    with listener() as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        a = socket.create_connection(server.getsockname())
        b, _ = server.accept()

    def forward():
        while splice(r, a, 1 << 20):
            pass
        a.close()
    later(0, lambda: (os.write(w, data), os.close(w)))
    later(0, forward)
    assert read_to_eof(b) == data


@case()
def socket_takes_less_than_it_seems_to_have_room_for():
    """No socket option shows the limit that this namespace sets. In some rounds the move to a link
    comes while bytes wait for the kernel."""
    with open("/proc/sys/net/ipv4/tcp_notsent_lowat", "w") as setting:
        setting.write("1024")
    for _ in range(20):
        splices_into_a_small_window()


@case()
def pipe_of_packets():
    a, b = pair()
    r, w = os.pipe2(os.O_DIRECT)
    for packet in (b"one ", b"two ", b"three"):
        os.write(w, packet)
    assert splice(r, a, 100) == 13 and read_exactly(b, 13) == b"one two three"
    return a, b


main()
