"""Options that need not cost a connection its link. Every case passes on plain Linux."""
import contextlib, fcntl, pathlib, select, socket, struct, termios, time
from harness import *

TCP = socket.IPPROTO_TCP
TCP_FASTOPEN_CONNECT, TCP_ULP, TCP_INQ = 30, 31, 36
SO_TIMESTAMPING, SO_PEEK_OFF, SO_ZEROCOPY, MSG_ZEROCOPY = 37, 42, 60, 0x4000000


def reported(count):
    return [(TCP, TCP_INQ, struct.pack("i", count))]


@case()
def tcp_inq_counts_the_unread_bytes():
    a, b = pair()
    a.send(b"0123456789")
    assert b.recvmsg(1, 64)[:3] == (b"0", [], 0)
    b.setsockopt(TCP, TCP_INQ, 1)
    assert b.recvmsg(3, 64)[:3] == (b"123", reported(6), 0)
    assert b.recvmsg(3, 64, socket.MSG_PEEK)[:2] == (b"456", reported(6))
    assert b.recvmsg(1)[:3] == (b"4", [], socket.MSG_CTRUNC)
    assert b.recvmsg(1, socket.CMSG_LEN(2))[:3] == (b"5", [(TCP, TCP_INQ, b"\4\0")], socket.MSG_CTRUNC)
    assert b.recvmsg(9, 64)[:2] == (b"6789", reported(0))
    return a, b


@case()
def tcp_inq_counts_the_end_as_a_byte():
    a, b = pair()
    b.setsockopt(TCP, TCP_INQ, 1)
    a.send(b"last")
    a.shutdown(socket.SHUT_WR)
    await_event(b, select.POLLRDHUP)
    assert b.recvmsg(3, 64)[:2] == (b"las", reported(2))
    assert b.recvmsg(9, 64)[:2] == (b"t", reported(1))
    assert b.recvmsg(9, 64)[:2] == (b"", reported(1))


@case()
def tcp_inq_comes_from_the_listener():
    with listener() as server:
        server.setsockopt(TCP, TCP_INQ, 1)
        a = socket.create_connection(server.getsockname())
        b, _ = server.accept()
        for _ in range(2):
            a.send(b"four")
            assert b.recvmsg(1, 64)[:2] == (b"f", reported(3)) and b.recv(3) == b"our"
            warm(a, b)
    return a, b


@case()
def options_that_turn_a_feature_off():
    a, b = pair()
    a.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPING, 0)
    fcntl.ioctl(a, termios.FIOASYNC, struct.pack("i", 0))
    with contextlib.suppress(OSError):  # TCP has it from Linux 6.9.
        a.setsockopt(socket.SOL_SOCKET, SO_PEEK_OFF, -1)
    return a, b


@case()
def kernel_tls_that_the_kernel_lacks():
    a, b = pair()
    try:
        a.setsockopt(TCP, TCP_ULP, b"tls")
    except OSError:
        return a, b
    assert a.send(b"plain") == 5 and b.recv(5) == b"plain"


@case()
def zerocopy_needs_the_kernel_only_when_it_is_used():
    a, b = pair()
    a.setsockopt(socket.SOL_SOCKET, SO_ZEROCOPY, 1)
    warm(a, b)
    assert a.send(b"<") == a.send(b">", MSG_ZEROCOPY) == 1 and read_exactly(b, 2) == b"<>"
    await_event(a, select.POLLERR)
    [(_, _, notice)] = a.recvmsg(0, 128, socket.MSG_ERRQUEUE)[1]
    assert struct.unpack_from("II", notice, 8) == (0, 0)


@case()
def fast_open():
    pathlib.Path("/proc/sys/net/ipv4/tcp_fastopen").write_text("3")
    with listener() as server:
        server.setsockopt(TCP, socket.TCP_FASTOPEN, 4)
        # The first connection fetches the cookie, and the second sends its bytes with the SYN.
        for _ in range(2):
            a = socket.socket()
            a.setsockopt(TCP, TCP_FASTOPEN_CONNECT, 1)
            a.connect(server.getsockname())
            a.sendall(b"early")
            b, _ = server.accept()
            assert b.recv(5) == b"early"
            warm(a, b)
    return a, b


@case()
def accepted_socket_has_its_listeners_peek_offset():
    with listener() as server:
        try:
            server.setsockopt(socket.SOL_SOCKET, SO_PEEK_OFF, 0)
        except OSError:  # TCP has it from Linux 6.9.
            return
        a = socket.create_connection(server.getsockname())
        b, _ = server.accept()
    for _ in range(200):
        a.send(b"ab")
        assert b.recv(1, socket.MSG_PEEK) + b.recv(1, socket.MSG_PEEK) == b.recv(2) == b"ab"
        time.sleep(0.001)


@case()
def listener_listens_again_on_a_new_port():
    with listener() as server, server.dup() as copy:
        server.shutdown(socket.SHUT_RD)
        server.listen()
        for either in (server, copy):
            a = socket.create_connection(server.getsockname())
            b, _ = either.accept()
            warm(a, b)
    return a, b


main()
