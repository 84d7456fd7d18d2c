"""io_uring. Only the sockets that a ring uses leave their link. Every case passes on plain Linux."""
import ctypes, errno, os, select, socket, struct, sys
from harness import *

rings = ctypes.CDLL(str(BUILD / "lib" / "libconformance-io_uring.so"))
rings.ring_open.restype = ctypes.c_void_p
SQPOLL, FIXED_FILE = 2, 1
POLL_ADD, CLOSE, FILES_UPDATE, SEND, RECV, EPOLL_CTL = 6, 19, 20, 26, 27, 29
ADD, DELETE, MODIFY = 1, 2, 3
BY_LIBURING, BY_SYSCALL = None, libc.syscall


class Ring:
    def __init__(self, way, flags=0):
        self.handle = ctypes.c_void_p(rings.ring_open(way, flags))
        if not self.handle:
            print("io_uring is forbidden here, so no program can use it")
            sys.exit()

    def add(self, opcode, fd, buffer=None, size=0, offset=0, flags=0, events=0):
        address = ctypes.addressof(buffer) if buffer is not None else 0
        request = struct.pack("=BBHiQQII32x", opcode, flags, 0, fd, offset, address, size, events)
        rings.ring_add(self.handle, request)

    def submit(self, *request, **more):
        self.add(*request, **more)
        rings.ring_submit(self.handle)

    def result(self):
        return rings.ring_result(self.handle)

    def run(self, *request, **more):
        self.submit(*request, **more)
        return self.result()

    def receive(self, fd, **more):
        room = ctypes.create_string_buffer(100)
        size = self.run(RECV, fd, room, len(room), **more)
        return room.raw[:size] if size >= 0 else size

    def epoll_ctl(self, poller, operation, sock, events=select.EPOLLIN):
        event = ctypes.create_string_buffer(struct.pack("=IQ", events, sock.fileno()), 16)
        return self.run(EPOLL_CTL, poller.fileno(), event, operation, sock.fileno())


def each_ring():
    return Ring(BY_LIBURING), Ring(BY_LIBURING, SQPOLL), Ring(BY_SYSCALL)


@case()
def rings_that_use_other_descriptors_leave_sockets_offloaded():
    before = pair()
    r, w = os.pipe()
    for ring in each_ring():
        ring.submit(POLL_ADD, r, events=select.POLLIN)
    warm(*before)
    return pair()


@case()
def only_the_socket_that_a_ring_uses_leaves_its_link():
    others = pair()
    for ring in each_ring():
        a, b = pair()
        a.send(b"unread")
        b.send(b"<")
        assert ring.run(SEND, b.fileno(), ctypes.create_string_buffer(b"-"), 1) == b.send(b">") == 1
        assert ring.receive(b.fileno()) == b"unread" and read_exactly(a, 3) == b"<->"
    return others


@case()
def ring_polls_a_socket_that_libc_reads():
    for ring in each_ring():
        a, b = pair()
        ring.submit(POLL_ADD, b.fileno(), events=select.POLLIN)
        a.send(b"late")
        assert ring.result() & select.POLLIN and b.recv(10) == b"late"


@case()
def ring_polls_an_epoll_set():
    for ring in each_ring():
        a, b = pair()
        poller = select.epoll()
        poller.register(b, select.EPOLLIN)
        ring.submit(POLL_ADD, poller.fileno(), events=select.POLLIN)
        a.send(b"late")
        assert ring.result() & select.POLLIN and poller.poll(0) == [(b.fileno(), select.EPOLLIN)]
        assert b.recv(10) == b"late"
    return a, b


@case()
def fixed_files():
    for ring in each_ring():
        (a, b), (c, d) = pair(), pair()
        a.send(b"first")
        c.send(b"second")
        assert rings.ring_fix_file(ring.handle, b.fileno()) == 0
        assert ring.receive(0, flags=FIXED_FILE) == b"first"
        assert ring.run(FILES_UPDATE, -1, ctypes.c_int(d.fileno()), 1) == 1
        assert ring.receive(0, flags=FIXED_FILE) == b"second"


@case()
def epoll_set_is_changed_through_a_ring():
    """As libuv does it. It learns that an entry is there from the error."""
    a, b = pair()
    for ring in each_ring():
        poller = select.epoll()
        assert ring.epoll_ctl(poller, MODIFY, b) == -errno.ENOENT
        assert ring.epoll_ctl(poller, ADD, b) == 0
        assert ring.epoll_ctl(poller, ADD, b) == -errno.EEXIST
        assert ring.epoll_ctl(poller, MODIFY, b, select.EPOLLEXCLUSIVE) == -errno.EINVAL
        later(0.02, lambda: a.send(b"x"))
        assert poller.poll(10) == [(b.fileno(), select.EPOLLIN)] and b.recv(1) == b"x"
        assert ring.epoll_ctl(poller, MODIFY, b, select.EPOLLOUT) == 0
        assert poller.poll(0) == [(b.fileno(), select.EPOLLOUT)]
        assert ring.epoll_ctl(poller, DELETE, b) == 0 and not poller.poll(0)
    return a, b


@case()
def changes_to_an_epoll_set_keep_their_order():
    a, b = pair()
    event = ctypes.create_string_buffer(struct.pack("=IQ", select.EPOLLOUT, b.fileno()), 16)
    for ring in each_ring():
        poller = select.epoll()
        for operation in (MODIFY, DELETE):
            ring.add(EPOLL_CTL, poller.fileno(), event, operation, b.fileno())
        ring.submit(EPOLL_CTL, poller.fileno(), event, ADD, b.fileno())
        assert [ring.result() for _ in range(3)] == [-errno.ENOENT, -errno.ENOENT, 0]
        assert poller.poll(0) == [(b.fileno(), select.EPOLLOUT)]
    return a, b


@case()
def ring_closes_a_socket():
    for ring in each_ring():
        a, b = pair()
        a.send(b"last")
        assert ring.run(CLOSE, a.detach()) == 0 and read_to_eof(b) == b"last"


@case()
def kernel_thread_that_has_had_no_request_leaves_sockets_offloaded():
    ring = Ring(BY_SYSCALL, SQPOLL)
    a, b = pair()
    a.send(b"unread")
    assert ring.receive(b.fileno()) == b"unread"


@case()
def kernel_thread_takes_requests_with_no_call():
    ring = Ring(BY_SYSCALL, SQPOLL)
    with listener() as server:
        a = socket.create_connection(server.getsockname())
        b, _ = server.accept()
    for _ in range(200):
        assert ring.run(0, -1) == 0 and not select.select([b], [], [], 0.001)[0]
        assert a.send(b"x") == b.send(b.recv(1)) == len(a.recv(1))
    a.send(b"unread")
    assert ring.receive(b.fileno()) == b"unread"


@case()
def kernel_thread_starts_beside_a_link():
    a, b = pair()
    a.send(b"unread")
    assert Ring(BY_SYSCALL, SQPOLL).receive(b.fileno()) == b"unread"


@case()
def inline_ring_polls_a_socket():
    a, b = pair()
    ring = Ring(unhooked_libc().syscall)
    ring.submit(POLL_ADD, b.fileno(), events=select.POLLIN)
    a.send(b"late")
    assert ring.result() & select.POLLIN and b.recv(10) == b"late"


@case()
def inline_ring_reads_the_bytes_or_an_error():
    a, b = pair()
    a.send(b"unread")
    assert Ring(unhooked_libc().syscall).receive(b.fileno()) in (b"unread", -errno.ECONNRESET)


main()
