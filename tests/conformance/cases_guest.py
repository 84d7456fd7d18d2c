"""Programs that bring libraries of their own, or use no TCP. Every case passes on plain Linux."""
import ctypes, os, select, socket, struct, subprocess, sys
from harness import *

JEMALLOC = "libjemalloc.so.2"


def mapped_files():
    with open("/proc/self/maps") as table:
        return {row.split()[-1] for row in table}


def with_jemalloc(arrange):
    preloads = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    # A sanitizer's runtime must stay first.
    first = [path for path in preloads if "libasan" in path]
    preloads = first + arrange([path for path in preloads if path not in first])
    subprocess.run([sys.executable, "-c", """if True:
        from harness import *
        assert libc.mallctl
        a, b = pair()
        a.send(b"x")
        join(in_child(lambda: b.send(b.recv(1))))
        assert a.recv(1) == b"x"
        warm(a, b)
        assert all(warmed) or not PATIENCE"""], check=True,
        env={**os.environ, "LD_PRELOAD": ":".join(preloads), "MALLOC_CONF": "background_thread:true"})


@case()
def jemalloc_preloaded_first():
    with_jemalloc(lambda others: [JEMALLOC, *others])


@case()
def jemalloc_preloaded_last():
    with_jemalloc(lambda others: [*others, JEMALLOC])


@case()
def own_libuv_and_libstdcxx():
    ctypes.CDLL("libstdc++.so.6", ctypes.RTLD_GLOBAL)
    uv = ctypes.CDLL("libuv.so.1", ctypes.RTLD_GLOBAL)
    a, b = pair()
    poll_handle, readable = 8, 1
    loop = ctypes.create_string_buffer(uv.uv_loop_size())
    handle = ctypes.create_string_buffer(uv.uv_handle_size(poll_handle))
    got = []

    @ctypes.CFUNCTYPE(None)
    def on_readable():
        got.append(b.recv(1))
        uv.uv_poll_stop(handle)
    assert uv.uv_loop_init(loop) == uv.uv_poll_init_socket(loop, handle, b.fileno()) == 0
    assert uv.uv_poll_start(handle, readable, on_readable) == 0
    later(0.02, lambda: a.send(b"u"))
    assert uv.uv_run(loop, 0) == 0 and got == [b"u"]
    preloaded = [path for path in mapped_files() if path.endswith("libibwsd-preload.so")]
    assert preloaded or not PATIENCE
    for library in preloaded:
        names = [row.split()[-1] for row in subprocess.check_output(["nm", "-D", "--defined-only", library]).splitlines()]
        names = [name for name in names if name != b"__cxa_at_quick_exit"]  # It is libc's, and a hook.
        assert b"recv" in names and not [name for name in names if name.startswith((b"_Z", b"__cxa", b"uv_"))]
    return a, b


@case(sanitized=False)
def c_program_gets_no_other_library():
    def libraries(preload):
        table = subprocess.check_output(["cat", "/proc/self/maps"], env={**os.environ, "LD_PRELOAD": preload}, text=True)
        return {row.rpartition("/")[2] for row in table.splitlines() if ".so" in row}
    preloads = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    ours = ":".join(path for path in preloads if path.endswith("libibwsd-preload.so"))
    assert libraries(ours) - libraries("") <= {"libibwsd-preload.so"}


def unwind_a_blocked_recv(program, how, unwinder=""):
    """With native_unwinding.cpp."""
    env = {**os.environ, "LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')}:{unwinder}"}
    with listener("127.0.0.1") as server:
        child = subprocess.Popen([BUILD / "bin" / program, str(server.getsockname()[1]), how], env=env,
                                 stderr=subprocess.PIPE)
        with server.accept()[0] as sock:
            warm(sock, sock)
            sock.send(b"!")
            assert sock.recv(1) == b"u"
            warm(sock, sock)
            sock.send(b"!")
    assert (child.communicate()[1], child.returncode) == (b"", 0)


@case(sanitized=False)
def cancellation_runs_the_programs_destructors():
    unwind_a_blocked_recv("conformance-unwinding", "cancel")


@case(sanitized=False)
def handler_throws_out_of_recv():
    unwind_a_blocked_recv("conformance-unwinding", "throw")


@case(sanitized=False)
def handler_throws_by_a_static_unwinder():
    unwind_a_blocked_recv("conformance-unwinding-static", "throw")


@case(sanitized=False)
def handler_throws_by_llvms_unwinder():
    unwind_a_blocked_recv("conformance-unwinding", "throw", "libunwind.so.1")


def resolves_by_own_rdma(cm, channel):
    """Whether the program's own identifier gets its own event. With no device it has no channel."""
    tcp_ports, address_resolved = 0x106, 0
    own, event = ctypes.c_void_p(), ctypes.POINTER(ctypes.c_size_t)()
    address = struct.pack("H2x4s8x", socket.AF_INET, socket.inet_aton("127.0.0.1"))
    return (cm.rdma_create_id(channel, ctypes.byref(own), None, tcp_ports) == 0
            and cm.rdma_resolve_addr(own, address, address, 2000) == 0
            and cm.rdma_get_cm_event(channel, ctypes.byref(event)) == 0
            and (event[0], event[2]) == (own.value, address_resolved)
            and cm.rdma_ack_cm_event(event) == cm.rdma_destroy_id(own) == 0)


def open_own_rdma():
    cm = ctypes.CDLL("librdmacm.so.1", ctypes.RTLD_GLOBAL)
    cm.rdma_create_event_channel.restype = ctypes.c_void_p
    return cm, ctypes.c_void_p(cm.rdma_create_event_channel())


@case()
def own_rdma_before_the_first_socket():
    own = open_own_rdma()
    assert not ON_RDMA or resolves_by_own_rdma(*own)
    a, b = pair()
    assert not ON_RDMA or resolves_by_own_rdma(*own)
    return a, b


@case()
def own_rdma_after_the_first_socket():
    a, b = pair()
    cm, channel = open_own_rdma()
    if ON_RDMA:
        assert resolves_by_own_rdma(cm, channel)
        cm.rdma_destroy_event_channel(channel)
    warm(*pair())
    return a, b


@case()
def no_thread_and_no_device_without_tcp():
    before = len(os.listdir("/proc/self/fd"))
    with socket.socket(type=socket.SOCK_DGRAM) as udp, socket.socket(socket.AF_UNIX) as local, select.epoll() as ep:
        udp.bind(("127.0.0.1", 0))
        udp.connect(udp.getsockname())
        local.bind("")
        local.listen()
        for sock in (udp, local):
            ep.register(sock, select.EPOLLIN)
        udp.send(b"x")
        assert ep.poll(5) and select.select([udp], [], [])[0] and udp.recv(1) == b"x"
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(local.getsockname())
            local.accept()[0].close()
        os.setuid(os.getuid())
        subprocess.run(["true"], check=True)
        assert len(os.listdir("/proc/self/fd")) == before + 3
    assert len(os.listdir("/proc/self/task")) == 1
    assert not [path for path in mapped_files() if "librdmacm" in path]


@case()
def address_appears_after_the_start():
    subprocess.run(["ip", "address", "del", "::1/128", "dev", "lo"], check=True)
    with socket.create_server(("::", 0), family=socket.AF_INET6) as server:
        pair()
        subprocess.run(["ip", "address", "add", "::1/128", "dev", "lo", "nodad"], check=True)
        a = socket.create_connection(("::1", server.getsockname()[1]))
        b, _ = server.accept()
        warm(a, b)
    return a, b


main()
