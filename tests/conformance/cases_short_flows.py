"""Connections among many short ones, which have to earn their links. Every case passes on plain Linux."""
import ctypes, errno, os, select, signal, socket, tempfile
from harness import *


def connect_to(server):
    a = socket.create_connection(server.getsockname())
    b, _ = server.accept()
    for sock in (a, b):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return a, b


def pair_after_short_ones():
    """Non-blocking. Before it, some links end with too little carried to repay them."""
    for _ in range(12):
        for sock in pair():
            sock.close()
    with listener() as server:
        a, b = connect_to(server)
    for sock in (a, b):
        sock.setblocking(False)
    return a, b


@case()
def short_connections_stay_on_the_kernel():
    a, b = pair_after_short_ones()
    before = kernel_bytes()
    for _ in range(20):
        assert a.send(bytes(1000)) == 1000 and len(b.recv(1000)) == 1000
        assert not select.select([a, b], [], [], 0.005)[0]
    assert kernel_bytes() - before > 20 * 1000


@case()
def every_call_is_counted_until_the_link_is_earned():
    a, b = pair_after_short_ones()
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(b"abc")
        sends = (lambda: a.send(b"abc"), lambda: os.write(a.fileno(), b"abc"),
                 lambda: os.writev(a.fileno(), [b"a", b"bc"]),
                 lambda: os.sendfile(a.fileno(), file.fileno(), 0, 3))
        for send in sends * 3:
            assert send() == 3 and b.recv(1, socket.MSG_PEEK) == b.recv(1) == b"a"
            assert os.read(b.fileno(), 0) == b"" and os.read(b.fileno(), 1) == b"b"
            assert b.recvfrom(9) == (b"c", None)
            fails_with([errno.EAGAIN], lambda: b.recv(1))
    return a, b


@case()
def errors_and_signals_are_the_kernels():
    a, b = pair_after_short_ones()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    assert a.send(b"x") == 1 and b.recv(1) == b"x" and a.send(b"unread") == 6
    fails_with([errno.EFAULT], lambda: checked(libc.read(b.fileno(), ctypes.c_void_p(8), 1)))
    b.close()
    await_event(a, select.POLLERR)
    fails_with([errno.ECONNRESET], lambda: a.send(b"x"))
    fails_with([errno.EPIPE], lambda: a.send(b"x", socket.MSG_NOSIGNAL))
    assert not signal.sigpending()
    fails_with([errno.EPIPE], lambda: os.write(a.fileno(), b"x"))
    assert signal.sigpending() == {signal.SIGPIPE}


main()
