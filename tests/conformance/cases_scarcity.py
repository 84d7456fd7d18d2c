"""Programs that are short of stack, descriptors or memory."""
import contextlib, ctypes, errno, functools, itertools, os, resource, select, signal, socket, sys
import threading
from harness import *

NO_MEMORY = str(BUILD / "lib" / "libconformance-no_memory.so")
SO_TIMESTAMPING = 37  # Only the kernel can serve it.


@case()
def coroutine_with_a_small_stack():
    size = ctypes.c_size_t(256 << 10 if SANITIZED else 8 << 10)
    with listener() as server:
        pid = in_child(lambda: native().echo_on_small_stack(server.getsockname()[1], size))
        b, _ = server.accept()
    warm(b, b)
    sender = later(0, lambda: b.sendall(bytes(8 << 20)))
    assert read_exactly(b, 8 << 20) == bytes(8 << 20)
    sender.join()
    b.close()
    join(pid)


@case()
def last_descriptors_are_left_for_the_program():
    server, a = listener(), socket.socket()
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.dup(2))
    for _ in range(2):
        os.close(taken.pop())
    a.connect(server.getsockname())
    b, _ = server.accept()
    for number in range(30):
        later(0.002, lambda: a.send(bytes([number])))
        assert b.recv(1) == bytes([number])
        os.close(os.dup(2))


@case(stays_offloaded=False)
def fork_with_no_descriptor_left():
    def then(a):
        gone, alive = os.pipe()
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with contextlib.suppress(OSError):
            while True:
                os.dup(2)
        child = in_child(lambda: (os.close(alive), os.read(gone, 1), a.sendall(b"child")))
        a.close()
        os.close(alive)
        join(child)
    pid, b = peer_in_child(then)
    assert read_to_ending(b) == (b"child", 0)
    join(pid)


@case(stays_offloaded=False)
def large_send_from_a_handler_inside_malloc():
    def then(a):
        native().send_much_on_signal(signal.SIGPIPE, a.fileno())
        native().raise_sigpipe_inside_malloc()
    pid, b = peer_in_child(then)
    assert read_to_ending(b) == (bytes(4 << 20), 0)
    join(pid)


def with_injector(**settings):
    """Runs a case with no_memory.c. An address-space limit would hit the simulated adapter too."""
    def wrap(body):
        @functools.wraps(body)
        def run():
            preload = os.environ.get("LD_PRELOAD", "")
            if NO_MEMORY not in preload:
                os.execve(sys.executable, [sys.executable, *sys.argv],
                          {**os.environ, **settings, "LD_PRELOAD": f"{preload} {NO_MEMORY}"})
            body()
        return run
    return wrap


def converse():
    """Set-up, waits of each kind, growing rings, a fork, a move with bytes unread, and the end."""
    with listener() as server:
        a = socket.create_connection(server.getsockname())
        b, _ = server.accept()
        a.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        b.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        poller = select.epoll()
        poller.register(b, select.EPOLLIN)
        for _ in range(20):
            if bypasses_kernel(a, b):
                break
            assert not poller.poll(0.002) and not select.select([a], [], [], 0)[0]
    data = os.urandom(1 << 20)
    sender = threading.Thread(target=a.sendall, args=(data,))
    sender.start()
    assert poller.poll(5) and read_exactly(b, len(data)) == data
    sender.join()
    join(in_child(lambda: None))
    a.sendall(data[:30_000])
    a.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPING, 1)
    a.close()
    got, ending = read_to_ending(b)
    assert (got, ending) == (data[:30_000], 0), (len(got), data.startswith(got), ending)


@case()
@with_injector(IBWSD_OFFLOAD_AFTER="0")
def memory_runs_out_at_each_of_the_librarys_mappings():
    injector = ctypes.CDLL(NO_MEMORY)
    for granted in itertools.count():
        def body():
            injector.refuse_mappings_after(ctypes.c_long(granted))
            converse()
            os._exit(0 if injector.has_refused_a_mapping() else 2)
        status = os.waitstatus_to_exitcode(os.waitpid(in_child(body), 0)[1])
        assert status in (0, 2), f"status {status} with {granted} mappings"
        if status == 2:
            # A sanitizer's allocator takes the place of the library's.
            assert granted > 20 or SANITIZED or not PATIENCE, "the injection found little to hit"
            return


@contextlib.contextmanager
def no_more_memory():
    injector = ctypes.CDLL(NO_MEMORY)
    injector.refuse_mappings_after(ctypes.c_long(0))
    yield
    injector.refuse_mappings_after(ctypes.c_long(sys.maxsize))


def assert_error_or_every_byte(sock, data):
    got, ending = read_to_ending(sock)
    assert got == data if ending == 0 else ending == errno.ECONNRESET and data.startswith(got)


@case(stays_offloaded=False)
@with_injector()
def no_memory_for_a_replay_gives_an_error_or_every_byte():
    data = os.urandom(1 << 20)
    writer, reader = socket.socketpair()

    def then(a):
        a.sendall(data)
        with no_more_memory():
            writer.send(b"x")
            writer.recv(1)
            a.close()
    pid, b = peer_in_child(then)
    reader.recv(1)
    # A reader that leaves the link asks for its unread bytes again.
    b.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPING, 1)
    reader.send(b"x")
    join(pid)
    assert_error_or_every_byte(b, data)


@case(stays_offloaded=False)
@with_injector()
def no_memory_for_unread_bytes_gives_an_error_or_every_byte():
    data = os.urandom(1 << 20)
    pid, b = peer_in_child(lambda a: (a.sendall(data), a.close()))
    with no_more_memory():
        join(pid)
        b.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPING, 1)
    assert_error_or_every_byte(b, data)


@case(stays_offloaded=False)
@with_injector()
def reader_that_cannot_grow_its_ring_takes_what_the_kernel_would():
    data = os.urandom(2 << 20)
    writer, reader = socket.socketpair()

    def then(a):
        a.sendall(data[:600_000])
        writer.send(b"x")
        writer.recv(1)
        a.sendall(data[600_000:])
        writer.send(b"x")
        writer.recv(1)
    pid, b = peer_in_child(then)
    reader.recv(1)
    with no_more_memory():
        reader.send(b"x")
        reader.recv(1)
    assert read_exactly(b, len(data)) == data
    reader.send(b"x")
    join(pid)


@case(stays_offloaded=False)
@with_injector()
def bytes_that_were_read_need_no_memory_for_a_replay():
    a, b = pair()
    # Unread bytes grow the ring, and the answer returns all of its credit.
    a.sendall(bytes(1 << 20))
    read_exactly(b, 1 << 20)
    b.send(b"x")
    a.recv(1)
    # This is too little of such a ring for the reader to return credit at once.
    for _ in range(20):
        a.sendall(bytes(10_000))
        read_exactly(b, 10_000)
    with no_more_memory():
        a.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPING, 1)
    a.sendall(b"rest")
    a.close()
    assert read_to_ending(b) == (b"rest", 0)


main()
