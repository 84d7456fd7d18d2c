"""Cases for `ibwsd run --strict`, while the link is being set up. All pass on plain Linux."""
import errno, os, select, signal, socket, subprocess, time
from harness import *

DATA = os.urandom(100_000)


def arrives_past_the_kernel(send, receive):
    before = kernel_bytes()
    send()
    assert receive() == DATA
    assert kernel_bytes() - before < len(DATA) // 4 or not PATIENCE


@case()
def writable_socket_takes_a_write():
    with listener() as server, socket.socket() as a:
        a.setblocking(False)
        a.connect_ex(server.getsockname())
        await_event(a, select.POLLOUT)
        arrives_past_the_kernel(lambda: a.send(DATA), lambda: read_exactly(server.accept()[0], len(DATA)))


@case()
def closed_port_is_refused():
    with socket.socket() as unused, socket.socket() as a:
        unused.bind(("127.0.0.1", 0))
        a.setblocking(False)
        assert a.connect_ex(unused.getsockname()) == errno.EINPROGRESS
        await_event(a, select.POLLOUT)
        assert a.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.ECONNREFUSED


@case()
def connect_that_waits_for_room_in_the_backlog():
    with socket.create_server(("127.0.0.1", 0), backlog=0) as server, socket.socket() as a:
        first = socket.create_connection(server.getsockname())
        a.setblocking(False)
        assert a.connect_ex(server.getsockname()) == errno.EINPROGRESS
        assert events_of(a, select.POLLOUT, 0.1) == 0
        fails_with([errno.EAGAIN], lambda: a.send(b"x"))
        kept = server.accept()
        await_event(a, select.POLLOUT)
        arrives_past_the_kernel(lambda: a.send(DATA), lambda: read_exactly(server.accept()[0], len(DATA)))


@case()
def client_that_only_connects_and_closes():
    with listener() as server:
        for _ in range(10):
            a = socket.create_connection(server.getsockname())
            with server.accept()[0] as b:
                a.close()
                assert b.send(b"greeting") == 8
                assert read_to_ending(b) in ((b"", 0), (b"", errno.ECONNRESET))


@case()
def deferred_accept():
    with listener() as server:
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 300)
        a = socket.create_connection(server.getsockname())
        arrives_past_the_kernel(lambda: a.sendall(DATA), lambda: read_exactly(server.accept()[0], len(DATA)))


@case()
def fast_open_connect():
    with listener() as server, socket.socket() as a:
        a.setsockopt(socket.IPPROTO_TCP, 30, 1)  # TCP_FASTOPEN_CONNECT
        a.connect(server.getsockname())
        arrives_past_the_kernel(lambda: a.sendall(DATA), lambda: read_exactly(server.accept()[0], len(DATA)))


@case()
def early_shutdown():
    for request in (b"", b"request"):
        with listener() as server:
            a = socket.create_connection(server.getsockname())
            a.send(request)
            a.shutdown(socket.SHUT_WR)
            fails_with([errno.EPIPE], lambda: a.send(b"x"))
            b = server.accept()[0]
            assert read_to_eof(b) == request
            arrives_past_the_kernel(lambda: (b.sendall(DATA), b.close()), lambda: read_to_eof(a))


@case()
def close_before_the_server_has_accepted():
    with listener() as server:
        a = socket.create_connection(server.getsockname())
        arrives_past_the_kernel(lambda: (a.sendall(DATA), a.close()), lambda: read_to_eof(server.accept()[0]))


@case()
def listener_that_closes_before_accepting_resets():
    with listener() as server:
        a = socket.create_connection(server.getsockname())
        a.sendall(b"never read")
    await_event(a, select.POLLERR)
    assert read_to_ending(a) == (b"", errno.ECONNRESET)


@case()
def exit_right_after_a_write():
    with listener() as server:
        kept = []
        def client():
            kept.append(socket.create_connection(server.getsockname()))
            kept[0].sendall(DATA)
        arrives_past_the_kernel(lambda: kept.append(in_child(client)), lambda: read_to_eof(server.accept()[0]))
        join(kept[-1])


@case()
def shell_redirects_programs_to_a_new_connection():
    for line in ("exec 3<>{}; (echo a >&3); /bin/echo b >&3; true", "exec >{}; /bin/echo a; echo b"):
        with listener() as server:
            shell = subprocess.Popen(["bash", "-c", line.format(f"/dev/tcp/127.0.0.1/{server.getsockname()[1]}")])
            assert read_to_ending(server.accept()[0]) == (b"a\nb\n", 0)
            assert shell.wait() == 0


@case()
def new_program_uses_an_inherited_socket_late():
    a, b = pair()
    a.send(b"line\n")
    line = f"/bin/true; read -r line <&{b.fileno()}; echo $line >&{b.fileno()}"
    shell = subprocess.Popen(["sh", "-c", line], pass_fds=[b.fileno()])
    assert read_exactly(a, 5) == b"line\n"
    assert shell.wait() == 0


@case()
def next_holder_sends_before_it_reads_what_has_come():
    a, b = pair()
    a.sendall(DATA[:1000])
    await_event(b, select.POLLIN)

    def greet_and_read():
        b.sendall(DATA)
        assert read_exactly(b, 1000) == DATA[:1000]
    children = []
    arrives_past_the_kernel(lambda: children.append(in_child(greet_and_read)), lambda: read_exactly(a, len(DATA)))
    join(children[0])


@case()
def next_holder_sends_before_it_reads_what_a_stopped_owner_has_left():
    a, b = pair()
    owner = in_child(lambda: (echo_until_told(b), b.send(b"."), signal.pause()))
    warm(a, a)
    a.send(b"!")
    assert a.recv(1) == b"."
    unread = fill(a)
    stop(owner)
    b.sendall(b"first")
    assert read_exactly(a, 5) == b"first"
    assert read_exactly(b, unread) == b"x" * unread
    kill(owner)
    return a, b


@case()
def servers_socket_passes_on_while_the_client_makes_no_call():
    a, b = pair()
    b.set_inheritable(True)
    a.send(b"line\n")
    assert os.system(f"/bin/true; read -r line <&{b.fileno()}; echo $line >&{b.fileno()}") == 0
    assert read_exactly(a, 5) == b"line\n"


main()
