"""Calls that preloading alone does not catch. Every case passes on plain Linux."""
import contextlib, ctypes, fcntl, os, pathlib, select, socket, struct, subprocess, sys, tempfile
import termios, threading
from concurrent.futures import ThreadPoolExecutor
import seccomp
from harness import *
from support.process import until

INTERPOSER = str(BUILD / "lib" / "libconformance-interposer.so")
PLUGIN = str(BUILD / "lib" / "libconformance-plugin.so")


def libc_by_handle():
    return ctypes.CDLL("libc.so.6", use_errno=True)


def deeply_bound_plugin(binding=os.RTLD_NOW):
    # AddressSanitizer's own dlopen refuses this flag.
    load = libc_by_handle().dlopen
    load.restype = ctypes.c_void_p
    return ctypes.CDLL(PLUGIN, handle=load(PLUGIN.encode(), binding | os.RTLD_DEEPBIND))


def keeps_the_order(*writes):
    a, b = pair()
    before = kernel_bytes()
    for write in writes * 200:
        assert a.send(b"<") == write(a.fileno(), b"-", 1) == a.send(b">") == 1
        assert read_exactly(b, 3) == b"<->"
    assert not PATIENCE or kernel_bytes() - before < 2048
    return a, b


def waits_and_reads(read, *waits):
    a, b = pair()
    room = ctypes.create_string_buffer(8)
    for wait in waits:
        assert wait(b.fileno(), 0) == 0
        later(0.02, lambda: a.send(b"late"))
        assert wait(b.fileno(), 10) == 1
        assert read(b.fileno(), room, 8) == 4 and room.value == b"late"
    return a, b


def open_until_given(number, make):
    """`make` gives a list of new descriptors. Gives the list that has `number`."""
    while number not in (made := make()):
        assert min(made) >= 0
        for fd in {fd for fd in made if fd > number}:
            os.close(fd)
    return made


def file_gets_the_number(close, reopen=lambda path: os.open(path, os.O_WRONLY)):
    with tempfile.NamedTemporaryFile() as file:
        a, b = pair()
        number = a.detach()
        assert close(number) == 0
        open_until_given(number, lambda: [reopen(file.name)])
        assert os.write(number, b"for the file") == 12 and file.read() == b"for the file"
    sees_no_bytes(b)


def sees_no_bytes(peer):
    """An inline close may cost the connection a reset."""
    try:
        assert peer.recv(100) == b""
    except ConnectionResetError:
        pass


@case()
def deepbind_plugin_writes():
    plugin = deeply_bound_plugin()
    return keeps_the_order(plugin.plugin_write, plugin.plugin_send, plugin.plugin_write_by_alias,
                           plugin.plugin_write_by_next)


@case()
def deepbind_plugin_that_binds_lazily():
    return keeps_the_order(deeply_bound_plugin(os.RTLD_LAZY).plugin_write)


@case()
def deepbind_plugin_waits_and_reads():
    plugin = deeply_bound_plugin()
    return waits_and_reads(plugin.plugin_read, plugin.plugin_poll, plugin.plugin_select, plugin.plugin_epoll)


@case()
def deepbind_plugin_closes():
    plugin = deeply_bound_plugin()
    a, b = pair()
    a.send(b"last")
    assert plugin.plugin_close(a.detach()) == 0 and read_to_eof(b) == b"last"
    file_gets_the_number(plugin.plugin_close)


@case()
def handle_of_libc_writes():
    own = libc_by_handle()
    return keeps_the_order(own.write, own["__write"], lambda *call: own.send(*call, 0))


@case()
def handle_of_libc_waits_and_reads():
    own = libc_by_handle()

    def poll(fd, seconds):
        return own.poll(ctypes.create_string_buffer(struct.pack("ihh", fd, select.POLLIN, 0)), 1, seconds * 1000)
    return waits_and_reads(own.read, poll)


@case()
def handle_of_libc_closes():
    file_gets_the_number(libc_by_handle().close)


@case()
def handle_of_libc_makes_the_socket():
    with listener() as server:
        a = socket.socket(fileno=libc_by_handle().socket(socket.AF_INET, socket.SOCK_STREAM, 0))
        a.connect(server.getsockname())
        b, _ = server.accept()
        warm(a, b)
    return a, b


@case()
def handle_of_libc_gives_every_hook():
    preloads = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    for path in (path for path in preloads if path.endswith("libibwsd-preload.so")):
        ours, own = ctypes.CDLL(path), libc_by_handle()
        names = subprocess.check_output(["nm", "-D", "--defined-only", "-j", path], text=True).split()
        address = lambda function: ctypes.cast(function, ctypes.c_void_p).value
        missed = [name for name in names if hasattr(own, name) and address(own[name]) != address(ours[name])]
        assert "write" in names and not missed, missed


def with_interposer(arrange):
    preloads = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    # A sanitizer's runtime must stay first.
    first = [path for path in preloads if "libasan" in path]
    preloads = first + arrange([path for path in preloads if path not in first])
    subprocess.run([sys.executable, "-c", """if True:
        from harness import *
        own, calls = ctypes.CDLL("libc.so.6"), ctypes.c_int.in_dll(libc, "interposed_calls")
        r, w = os.pipe()
        before, room = calls.value, bytearray(2)
        assert os.write(w, b"1") == os.writev(w, [b"2"]) == 1 and os.readv(r, [room]) == 2
        assert room == b"12" and calls.value - before == 3
        a, b = pair()
        assert own.send(a.fileno(), b"x", 1, 0) == 1 and b.recv(1) == b"x"
        assert all(warmed) or not PATIENCE"""], check=True, env={**os.environ, "LD_PRELOAD": ":".join(preloads)})


@case()
def later_interposer_still_reaches_libc():
    with_interposer(lambda others: [*others, INTERPOSER])


@case()
def earlier_interposer_still_reaches_libc():
    with_interposer(lambda others: [INTERPOSER, *others])


@case()
def dlopen_still_knows_its_caller():
    assert deeply_bound_plugin().plugin_load(b"$ORIGIN/libconformance-native.so") == 1


def asynchronously(plugin, form, sock, data):
    return plugin.plugin_aio(form.encode(), sock.fileno(), data, len(data))


@case()
def aio_writes_in_order():
    plugin = ctypes.CDLL(PLUGIN)
    for form in ("write", "write64", "write by list"):
        a, b = pair()
        assert a.send(b"<") == asynchronously(plugin, form, a, b"-") == a.send(b">") == 1
        a.close()
        assert read_to_eof(b) == b"<->"


@case()
def aio_reads_the_unread_bytes():
    plugin = deeply_bound_plugin()
    for form in ("read", "read64", "read by list"):
        a, b = pair()
        a.send(b"unread")
        await_event(b, select.POLLIN)
        room = ctypes.create_string_buffer(6)
        assert asynchronously(plugin, form, b, room) == 6 and room.raw == b"unread"


@case()
def inline_close_and_then_a_file():
    libc.fopen.restype = ctypes.c_void_p
    for reopen in (lambda path: os.open(path, os.O_WRONLY),
                   lambda path: libc.openat(-100, path.encode(), os.O_WRONLY),
                   lambda path: libc.creat(path.encode(), 0o600),
                   lambda path: libc.fileno(ctypes.c_void_p(libc.fopen(path.encode(), b"w"))),
                   lambda path: ctypes.CDLL(PLUGIN).plugin_open_by_number(path.encode())):
        file_gets_the_number(unhooked_libc().close, reopen)


@case()
def inline_close_and_then_a_copy_of_a_pipe():
    r, w = os.pipe()
    left, right = socket.socketpair()

    def passed():
        socket.send_fds(left, [b"."], [w])
        return socket.recv_fds(right, 1, 1)[1][0]
    for copy in (lambda: os.dup(w), lambda: libc.dup(w), lambda: os.dup2(w, number), passed):
        a, b = pair()
        number = a.detach()
        unhooked_libc().close(number)
        open_until_given(number, lambda: [copy()])
        assert os.write(number, b"p") == 1 and select.select([r], [], [], 0)[0] and os.read(r, 1) == b"p"
        sees_no_bytes(b)


@case()
def inline_close_and_then_another_kind_of_descriptor():
    def datagram_socket():
        with socket.socket(type=socket.SOCK_DGRAM) as udp:
            udp.bind(("127.0.0.1", 0))
            udp.connect(udp.getsockname())
            return [udp.detach()] * 2
    for make in (os.pipe, lambda: [end.detach() for end in socket.socketpair()], datagram_socket,
                 lambda: [os.eventfd(0)] * 2):
        a, b = pair()
        number = a.detach()
        unhooked_libc().close(number)
        ends = open_until_given(number, make)
        assert os.write(ends[1], b"8 bytes.") == 8 and os.read(ends[0], 8) == b"8 bytes."
        sees_no_bytes(b)


@case()
def inline_close_and_then_another_connection():
    a, b = pair()
    number = a.detach()
    with listener() as server:
        unhooked_libc().close(number)
        open_until_given(number, lambda: [socket.socket().detach()])
        c = socket.socket(fileno=number)
        c.connect(server.getsockname())
        d, _ = server.accept()
        warm(c, d)
    sees_no_bytes(b)
    return c, d


@case()
def inline_close_of_one_of_two_descriptors():
    a, b = pair()
    copy, number = a.dup(), a.detach()
    unhooked_libc().close(number)
    open_until_given(number, lambda: [os.open("/dev/null", os.O_WRONLY)])
    assert os.write(number, b"dropped") == 7 and copy.send(b"sent") == 4
    copy.close()
    assert read_to_eof(b) == b"sent"


def inline_waits(sock):
    """Ways to wait up to 20 s for input, by name. Each gives the count of ready descriptors."""
    inline, fd = unhooked_libc(), sock.fileno()

    def epoll():
        room = ctypes.create_string_buffer(struct.pack("=IQ", select.EPOLLIN, 0), 16)
        poller = inline.epoll_create1(0)
        assert inline.epoll_ctl(poller, 1, fd, room) == 0
        return lambda: inline.epoll_wait(poller, room, 1, 20_000)
    return {"poll": lambda: lambda: inline.poll((ctypes.c_int * 2)(fd, select.POLLIN), 1, 20_000),
            "select": lambda: lambda: inline.select(fd + 1, (ctypes.c_ulong * 16)(1 << fd), None, None,
                                                    (ctypes.c_long * 2)(20, 0)),
            "epoll": epoll}


def read_after(wait, sock):
    while True:
        assert wait() == 1
        with contextlib.suppress(BlockingIOError):
            return sock.recv(100, socket.MSG_DONTWAIT)


@case()
def inline_wait_sees_bytes_that_are_on_a_link():
    pairs = {name: pair() for name in ("poll", "select", "epoll")}
    with ThreadPoolExecutor(len(pairs)) as pool:
        reads = [pool.submit(read_after, inline_waits(b)[name](), b) for name, (_, b) in pairs.items()]
        for a, _ in pairs.values():
            a.send(b"late")
        assert [read.result() for read in reads] == [b"late"] * len(pairs)


@case()
def socket_that_an_inline_epoll_watches_stays_on_the_kernel():
    """As in Rust's async-io, which reads through libc and waits through rustix."""
    with listener() as server:
        a = socket.create_connection(server.getsockname())
        b, _ = server.accept()
    b.setblocking(False)
    wait = inline_waits(b)["epoll"]()
    for _ in range(100):
        before = kernel_bytes()
        later(0.001, lambda: a.send(b"x" * 100))
        assert read_after(wait, b) == b"x" * 100 and kernel_bytes() - before >= 100
        b.send(b"y")
        assert a.recv(1) == b"y"


@case()
def read_of_a_closed_pipe_is_not_taken_for_an_inline_read():
    """The thread still sleeps in a call on the number that the connection now has."""
    r, w = os.pipe()
    with listener() as server, ThreadPoolExecutor(1) as pool:
        thread = pool.submit(threading.get_native_id).result()
        pool.submit(os.read, r, 1)
        until(lambda: "pipe" in pathlib.Path(f"/proc/self/task/{thread}/wchan").read_text(), "the read")
        os.close(r)
        a = socket.socket(fileno=open_until_given(r, lambda: [socket.socket().detach()])[0])
        a.connect(server.getsockname())
        b, _ = server.accept()
        warm(a, b)
        b.send(b"unread")
        # The library looks at all its ignored connections together.
        inline_read_gives_the_bytes_or_an_error()
        os.close(w)
    assert a.recv(10) == b"unread"
    return a, b


@case()
def inline_read_gives_the_bytes_or_an_error():
    a, b = pair()
    room = ctypes.create_string_buffer(100)
    later(0.02, lambda: a.send(b"late"))
    size = unhooked_libc().read(b.fileno(), room, len(room))
    assert size == -1 or room.raw[:size] == b"late"


@case()
def waits_and_copies_through_syscall():
    def call(name, *arguments):
        words = (ctypes.c_long(it) if isinstance(it, int) else it for it in arguments)
        return checked(libc.syscall(ctypes.c_long(seccomp.numbers()[name]), *words))

    a, b = pair()
    copy = call("fcntl", a.fileno(), fcntl.F_DUPFD, 0)
    a.close()
    a = socket.socket(fileno=copy)
    data, count = ctypes.create_string_buffer(b"four", 4), ctypes.c_int()
    assert call("pwritev2", copy, (ctypes.c_size_t * 2)(ctypes.addressof(data), 4), 1, -1, -1, 0) == 4
    timeout = (ctypes.c_long * 2)(5, 0)
    assert call("ppoll", (ctypes.c_int * 2)(b.fileno(), select.POLLIN), 1, timeout, None, 8) == 1
    assert timeout[0] < 5
    readable = (ctypes.c_ulong * 16)(1 << b.fileno())
    assert call("pselect6", b.fileno() + 1, readable, None, None, timeout, None) == 1
    call("ioctl", b.fileno(), termios.FIONREAD, ctypes.byref(count))
    assert count.value == 4 and b.recv(5) == b"four"
    return a, b


main()
