"""Connections among many short ones, which have to earn their links. Every case passes on plain Linux."""
import ctypes, errno, os, select, signal, socket, struct, subprocess, tempfile, threading, time
from harness import *


def connect_to(server):
    a = socket.create_connection(server.getsockname())
    b, _ = server.accept()
    for sock in (a, b):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return a, b


def end_links_early():
    """They have carried too little to repay them, so new connections are held back for 20 s."""
    for sock in [sock for _ in range(16) for sock in pair()]:
        sock.close()


def nonblocking_pair():
    with listener() as server:
        a, b = connect_to(server)
    for sock in (a, b):
        sock.setblocking(False)
    return a, b


def pair_after_short_ones():
    end_links_early()
    return nonblocking_pair()


def epoll_of(*entries):
    poller = select.epoll()
    for sock, events in entries:
        poller.register(sock, events)
    return poller


def pass_message(sender, receiver, poller, size=4096):
    """With only the calls of an event loop."""
    assert sender.send(b"m" * size) == size
    while size > 0:
        assert receiver.fileno() in dict(poller.poll(5))
        size -= len(receiver.recv(size))


def talk_until_offloaded(a, b, poller):
    """The set must report both sockets when they are readable."""
    def bypasses_kernel():
        before = kernel_bytes()
        for ends in ((a, b), (b, a)) * 4:
            pass_message(*ends, poller)
        return kernel_bytes() - before < 2048

    deadline = time.monotonic() + PATIENCE
    while not (offloaded := bypasses_kernel()) and time.monotonic() < deadline:
        pass
    warmed.append(offloaded)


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


@case()
def epoll_entries_follow_the_connection_to_its_link():
    a, b = pair_after_short_ones()
    left = epoll_of((a, select.EPOLLOUT))
    left.unregister(a)
    poller = epoll_of((a, select.EPOLLOUT), (b, select.EPOLLIN | select.EPOLLET))
    fails_with([errno.EEXIST], lambda: poller.register(a))
    poller.modify(a, select.EPOLLIN)
    talk_until_offloaded(a, b, poller)
    assert a.send(b"x") == b.send(b"y") == 1
    await_event(a, select.POLLIN)
    await_event(b, select.POLLIN)
    assert dict(poller.poll(0)) == {a.fileno(): select.EPOLLIN, b.fileno(): select.EPOLLIN}
    assert dict(poller.poll(0)) == {a.fileno(): select.EPOLLIN} and not left.poll(0)
    fails_with([errno.EEXIST], lambda: poller.register(a))
    poller.unregister(a)
    assert not poller.poll(0) and a.recv(1) + b.recv(1) == b"yx"
    return a, b


@case()
def rarer_calls_leave_the_connection_as_it_was():
    def pass_over_unix_socket(sock):
        first, second = socket.socketpair()
        socket.send_fds(first, [b"x"], [sock.fileno()])
        os.close(socket.recv_fds(second, 1, 1)[1][0])

    def add_to_second_set(sock):
        others.append(epoll_of((sock, select.EPOLLOUT | select.EPOLLONESHOT)))
        assert others[-1].poll(0) and not others[-1].poll(0)

    end_links_early()
    others = []
    for disturb in (lambda sock: os.close(os.dup(sock.fileno())), events_of, add_to_second_set,
                    lambda sock: join(in_child(lambda: None)), pass_over_unix_socket,
                    lambda sock: subprocess.run("true", check=True, pass_fds=[sock.fileno()]),
                    lambda sock: sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 9, 0))):
        a, b = nonblocking_pair()
        poller = epoll_of((a, select.EPOLLIN), (b, select.EPOLLIN))
        pass_message(a, b, poller, 10)
        assert b.send(b"unread") == 6
        disturb(a)
        disturb(b)
        assert poller.poll(5) == [(a.fileno(), select.EPOLLIN)] and a.recv(9) == b"unread"
        fails_with([errno.EAGAIN], lambda: b.recv(1))
        if disturb is pass_over_unix_socket:  # A sender cannot tell who else has the socket, so the kernel keeps it.
            pass_message(a, b, poller)
        else:
            talk_until_offloaded(a, b, poller)


@case()
def epoll_set_changes_its_number():
    a, b = pair_after_short_ones()
    first = epoll_of((a, select.EPOLLIN), (b, select.EPOLLIN))
    poller = select.epoll.fromfd(os.dup(first.fileno()))
    first.close()
    unrelated = select.epoll()
    talk_until_offloaded(a, b, poller)
    assert a.send(b"x") == 1 and poller.poll(5) and not unrelated.poll(0) and b.recv(1) == b"x"
    return a, b


@case()
def options_and_shutdown_outlast_the_wait_for_a_link():
    a, b = pair_after_short_ones()
    linger = struct.pack("ii", 1, 7)
    a.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    b.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 3)
    poller = epoll_of((a, select.EPOLLIN), (b, select.EPOLLIN))
    talk_until_offloaded(a, b, poller)
    assert a.getsockopt(socket.SOL_SOCKET, socket.SO_LINGER, 8) == linger
    assert a.send(b"xy") == 2 and not poller.poll(0.05)

    a, b = nonblocking_pair()
    poller = epoll_of((a, select.EPOLLIN))
    a.shutdown(socket.SHUT_WR)
    for _ in range(5000):
        pass_message(b, a, poller, 1)
    assert b.recv(1) == b""
    fails_with([errno.EPIPE], lambda: a.send(b"x"))


@case()
def calls_past_the_hooks_lose_nothing():
    a, b = pair_after_short_ones()
    poller = epoll_of((a, select.EPOLLIN), (b, select.EPOLLIN))
    for _ in range(3000):
        assert unhooked_libc().write(a.fileno(), b"x", 1) == 1
        assert poller.poll(5) and b.recv(9) == b"x"
        pass_message(b, a, poller, 1)

    a, b = nonblocking_pair()
    number = a.detach()
    assert unhooked_libc().close(number) == 0
    with tempfile.TemporaryFile(buffering=0) as file:
        assert unhooked_libc().dup2(file.fileno(), number) == number
        assert os.write(number, b"file") == 4 and os.pread(file.fileno(), 9, 0) == b"file"
    await_event(b, select.POLLIN)
    assert b.recv(1) == b""


@case()
def threads_go_on_while_another_forks():
    def serve_short_connections():
        with listener() as server, select.epoll() as poller:
            for _ in range(300):
                a, b = connect_to(server)
                with a, b:
                    for sock in (a, b):
                        sock.setblocking(False)
                        poller.register(sock, select.EPOLLIN)
                    for ends in ((a, b), (b, a)) * 3:
                        pass_message(*ends, poller, 100)
                    for sock in (a, b):
                        poller.unregister(sock)
        finished.append(True)

    end_links_early()
    finished = []
    threads = [threading.Thread(target=serve_short_connections) for _ in range(2)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        join(in_child(lambda: pass_message(*(ends := nonblocking_pair()), epoll_of((ends[1], select.EPOLLIN)))))
    assert len(finished) == 2


main()
