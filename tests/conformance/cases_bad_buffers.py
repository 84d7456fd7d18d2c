"""A bad address gives EFAULT, costs no byte, and leaves the program's own faults as they were."""
import ctypes, errno, mmap, os, resource, select, signal, socket, tempfile, threading
from ctypes import byref, c_size_t, c_void_p
from harness import *

PAGE = mmap.PAGESIZE
SIZES = (1, 7, 100, 1000, 50_000, 1 << 20)
libc.mmap.restype = c_void_p


def pages(size, protection, fd=-1):
    flags = mmap.MAP_SHARED if fd >= 0 else mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    return c_void_p(libc.mmap(None, c_size_t(size), protection, flags, fd, c_size_t(0)))


def unreadable():
    return pages(max(SIZES), 0)


def truncated():
    with tempfile.TemporaryFile() as file:
        return pages(max(SIZES), mmap.PROT_READ | mmap.PROT_WRITE, file.fileno())


def faults(call, *arguments):
    fails_with([errno.EFAULT], lambda: checked(call(*arguments)))


def each_send_faults(sock, bad):
    for size in SIZES:
        faults(libc.send, sock.fileno(), bad, c_size_t(size), 0)
        faults(libc.writev, sock.fileno(), (c_size_t * 2)(bad.value, size), 1)


@case()
def send_from_a_bad_buffer():
    a, b = pair()
    for bad in (unreadable(), truncated()):
        a.sendall(b"before ")
        each_send_faults(a, bad)
        a.sendall(b"after")
        assert read_exactly(b, 12) == b"before after"
    return a, b


@case()
def bad_send_within_a_burst():
    a, b = pair()
    bad = unreadable()
    for _ in range(2000):
        a.send(b"ok")
        faults(libc.send, a.fileno(), bad, c_size_t(2), 0)
    assert read_exactly(b, 4000) == b"ok" * 2000
    return a, b


@case()
def send_that_runs_into_a_bad_page_sends_what_it_reports():
    a, b = pair()
    good = 200 * PAGE
    start = pages(2 * good, mmap.PROT_READ | mmap.PROT_WRITE)
    ctypes.memset(start, ord("g"), good)
    checked(libc.mprotect(c_void_p(start.value + good), c_size_t(good), 0))
    got = []
    reader = threading.Thread(target=lambda: got.append(read_to_eof(b)))
    reader.start()
    sent = checked(libc.send(a.fileno(), start, c_size_t(2 * good), 0))
    a.shutdown(socket.SHUT_WR)
    reader.join()
    assert 0 < sent <= good and got == [b"g" * sent], (sent, len(got[0]))


@case()
def read_into_a_bad_buffer_keeps_the_bytes():
    a, b = pair()
    for bad in (unreadable(), truncated(), pages(max(SIZES), mmap.PROT_READ)):
        for size in SIZES[:-1]:
            data = os.urandom(size)
            later(0.002, lambda: a.sendall(data))
            for flags in (0, socket.MSG_PEEK, socket.MSG_WAITALL):
                faults(libc.recv, b.fileno(), bad, c_size_t(size), flags)
            faults(libc.readv, b.fileno(), (c_size_t * 2)(bad.value, size), 1)
            assert read_exactly(b, size) == data
    return a, b


@case(stays_offloaded=False)
def read_into_a_bad_buffer_after_a_move():
    a, b = pair()
    a.sendall(b"kept")
    a.setsockopt(socket.SOL_SOCKET, 37, 1)  # SO_TIMESTAMPING, which only the kernel can serve.
    faults(libc.recv, b.fileno(), unreadable(), c_size_t(4), 0)
    assert read_exactly(b, 4) == b"kept"


@case()
def bad_addresses_of_structures():
    a, b = pair()
    a.sendall(b"x")
    await_event(b, select.POLLIN)
    bad, fd, size = unreadable(), b.fileno(), ctypes.c_int(4)
    poller = select.epoll()
    poller.register(b, select.EPOLLIN)
    for call in (libc.readv, libc.writev):
        faults(call, fd, bad, 1)
    for call in (libc.recvmsg, libc.sendmsg):
        faults(call, fd, bad, 0)
        faults(call, fd, (c_size_t * 7)(0, 0, bad.value, 1), 0)
    faults(libc.recvmmsg, fd, bad, 1, 0, None)
    faults(libc.sendmmsg, fd, bad, 1, 0)
    faults(libc.poll, bad, 1, 0)
    faults(libc.select, fd + 1, bad, None, None, None)
    faults(libc.epoll_wait, poller.fileno(), bad, 1, 1000)
    faults(libc.epoll_ctl, poller.fileno(), 3, fd, bad)
    faults(libc.getsockopt, fd, socket.SOL_SOCKET, socket.SO_LINGER, bad, byref(size))
    faults(libc.getsockopt, fd, socket.SOL_SOCKET, socket.SO_ERROR, byref(size), bad)
    faults(libc.setsockopt, fd, socket.SOL_SOCKET, socket.SO_LINGER, bad, 8)
    with tempfile.TemporaryFile() as file:
        faults(libc.sendfile, fd, file.fileno(), bad, c_size_t(1))
    with listener() as server, socket.create_connection(server.getsockname()):
        faults(libc.accept, server.fileno(), bad, byref(size))
    assert poller.poll(1) == [(fd, select.EPOLLIN)] and b.recv(2) == b"x"
    return a, b


@case()
def thread_that_blocks_every_signal():
    a, b = pair()
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    for bad in (unreadable(), truncated()):
        each_send_faults(a, bad)
    masks = []
    later(0, lambda: masks.append(signal.pthread_sigmask(signal.SIG_BLOCK, []))).join()
    assert signal.SIGBUS in masks[0]
    each_send_faults(a, truncated())
    os.kill(os.getpid(), signal.SIGBUS)
    assert signal.sigtimedwait([signal.SIGBUS], 5).si_signo == signal.SIGBUS
    assert {signal.SIGSEGV, signal.SIGBUS} <= signal.pthread_sigmask(signal.SIG_BLOCK, [])
    return a, b


@case()
def own_handler_gets_only_its_own_faults():
    a, b = pair()
    assert native().faults_seen_by_own_handler(a.fileno(), unreadable()) == 1
    return a, b


@case()
def mask_that_a_jump_restores():
    a, b = pair()
    assert native().send_fails_after_jump(a.fileno(), unreadable())
    return a, b


@case()
def bad_call_from_a_handler_on_the_alternate_stack():
    a, b = pair()
    a.sendall(b"x")
    assert native().handler_on_alternate_stack_survives(b.fileno(), unreadable())


@case()
def own_fault_still_kills():
    def crash(number, cause):
        def body():
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.signal(number, signal.SIG_DFL)
            a, _ = pair()
            each_send_faults(a, unreadable())
            action = (c_size_t * 19)()
            assert libc.sigaction(number, None, action) == 0 and action[0] == signal.SIG_DFL
            cause()
        assert os.WTERMSIG(os.waitpid(in_child(body), 0)[1]) == number

    crash(signal.SIGSEGV, lambda: ctypes.string_at(unreadable(), 1))
    crash(signal.SIGBUS, lambda: ctypes.string_at(truncated(), 1))
    crash(signal.SIGSEGV, lambda: signal.raise_signal(signal.SIGSEGV))


main()
