"""Listeners that are shared, passed on, or outlive their rights. Every case passes on plain Linux."""
import errno, os, resource, select, signal, socket, sys, time
from harness import *

NOBODY = 65534
LOW = ("127.0.0.1", 80)


def drop_privileges():
    """Without real root the namespace has one user, and the calls only renew the credentials."""
    with open("/proc/self/uid_map") as users:
        other = NOBODY if int(users.read().split()[2]) > NOBODY else 0
    if other:
        os.initgroups("nobody", other)
        assert sorted(os.getgroups()) == sorted(os.getgrouplist("nobody", other))
    os.setgid(other)
    os.setuid(other)


def serve_one(server):
    with server.accept()[0] as sock:
        echo_until_told(sock)


def visit(address):
    with socket.create_connection(address) as a:
        warm(a, a)
        a.send(b"!")
        assert a.recv(1) == b""


def await_next_holder():
    """When a process that shares a listener ends, another opens its RDMA port in the background."""
    def mailbox_listens():
        with open("/proc/self/net/unix") as table:
            return any("@ibwsd-cm-listener" in row and int(row.split()[3], 16) for row in table)
    deadline = time.monotonic() + PATIENCE
    while ON_RDMA and not mailbox_listens():
        assert time.monotonic() < deadline, "no process took over"
        time.sleep(0.001)


class Gate:
    """Lets one process wait for another."""

    def __init__(self):
        self.reading, self.writing = os.pipe()

    def open(self):
        os.write(self.writing, b".")

    def wait(self):
        os.read(self.reading, 1)


@case()
def worker_with_a_passed_listener_forbids_threads():
    here, there = socket.socketpair()
    ready = Gate()

    def worker():
        fd = socket.recv_fds(there, 1, 1)[1][0]
        drop_privileges()
        resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))
        ready.open()
        serve_one(socket.socket(fileno=fd))
    pid = in_child(worker)
    with listener() as server:
        address = server.getsockname()
        socket.send_fds(here, [b"l"], [server.fileno()])
    ready.wait()
    visit(address)
    join(pid)


@case()
def listener_survives_exec():
    ready = Gate()
    with listener() as server:
        address = server.getsockname()
        for fd in (server.fileno(), ready.writing):
            os.set_inheritable(fd, True)
        pid = in_child(lambda: os.execv(sys.executable, [sys.executable, "-c", f"""if True:
            import harness, os, select, socket
            server = socket.socket(fileno={server.fileno()})
            ep = select.epoll()
            ep.register(server)
            os.write({ready.writing}, b".")
            ep.poll()
            harness.echo_until_told(server.accept()[0])"""]))
    ready.wait()
    visit(address)
    join(pid)


@case()
def worker_takes_over_from_a_listener_that_exits():
    listening, accepted, leave = Gate(), Gate(), Gate()
    address = ("127.0.0.1", 7000)

    def first():
        server = socket.create_server(address)

        def worker():
            socks = [server.accept()[0] for _ in range(2)]
            accepted.open()
            for sock in socks:
                echo_until_told(sock)
        in_child(worker)
        listening.open()
        leave.wait()
    pid = in_child(first)
    listening.wait()
    clients = [socket.create_connection(address) for _ in range(2)]
    accepted.wait()
    leave.open()
    join(pid)
    await_next_holder()
    for a in clients:
        warm(a, a)
        a.send(b"!")


@case()
def listener_daemonises():
    ready = Gate()
    address = ("127.0.0.1", 7000)

    def start():
        server = socket.create_server(address)
        parent_gone, parent_lives = os.pipe()
        if os.fork() == 0:
            os.close(parent_lives)
            os.read(parent_gone, 1)
            select.select([server], [], [], 0)
            ready.open()
            serve_one(server)
    join(in_child(start))
    ready.wait()
    visit(address)


@case()
def reuseport_group_outlives_its_first_member():
    address = ("127.0.0.1", 7000)
    ready = Gate()

    def member():
        server = socket.create_server(address, reuse_port=True)
        ready.open()
        while True:
            serve_one(server)
    members = []
    for _ in range(3):
        members.append(in_child(member))
        ready.wait()
    for pid in members:
        await_next_holder()
        for _ in range(4):
            visit(address)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


@case()
def low_port_then_privileges_dropped():
    ready = Gate()

    def server():
        listening = socket.create_server(LOW)
        drop_privileges()
        ready.open()
        serve_one(listening)
    pid = in_child(server)
    ready.wait()
    visit(LOW)
    join(pid)


@case()
def low_port_worker_outlives_its_privileged_master():
    dropped = Gate()

    def worker():
        drop_privileges()
        dropped.open()
        serve_one(server)
        serve_one(server)
    with socket.create_server(LOW) as server:
        pid = in_child(worker)
        dropped.wait()
    visit(LOW)
    visit(LOW)
    join(pid)


@case()
def low_port_master_outlives_a_worker():
    with socket.create_server(LOW) as server:
        join(in_child(drop_privileges))
        with socket.create_connection(LOW) as a, server.accept()[0] as b:
            warm(a, b)


@case()
def connection_outlives_the_privileges():
    with listener() as server:
        a = socket.create_connection(server.getsockname())
        b, _ = server.accept()
        warm(a, b)
        drop_privileges()
        warm(*pair())
    return a, b


@case()
def listener_in_epoll_before_bind():
    with socket.socket() as server, select.epoll() as ep:
        ep.register(server, select.EPOLLIN)
        server.bind(("127.0.0.1", 0))
        server.listen()
        assert ep.poll(0) == []
        a = socket.create_connection(server.getsockname())
        assert ep.poll(5) == [(server.fileno(), select.EPOLLIN)]
        b, _ = server.accept()
        warm(a, b)
    return a, b


@case()
def busy_connection_starves_no_accept():
    a, b = pair()
    a.send(b"x")
    await_event(b, select.POLLIN)
    with listener() as server, select.epoll() as ep:
        for sock in (b, server):
            ep.register(sock, select.EPOLLIN)
        for wait in (lambda: select.select([b.fileno(), server.fileno()], [], [])[0], lambda: dict(ep.poll(5, 1))):
            address = server.getsockname()
            pid = in_child(lambda: socket.create_connection(address).close())
            while server.fileno() not in wait():
                pass
            server.accept()[0].close()
            join(pid)
    assert b.recv(1) == b"x"
    return a, b


@case()
def shutdown_wakes_a_blocked_accept():
    with listener() as server:
        later(0.05, lambda: server.shutdown(socket.SHUT_RDWR))
        fails_with([errno.EINVAL], server.accept)
    return pair()


@case()
def listener_on_a_port_that_tcp_would_choose():
    """The first link takes RDMA ports for itself, which the simulator gives out from 32768 on."""
    first = pair("127.0.0.1")
    for port in set(range(32769, 32789, 2)) - {first[1].getsockname()[1]}:
        with socket.create_server(("127.0.0.1", port)) as server:
            with socket.create_connection(server.getsockname()) as a, server.accept()[0] as b:
                warm(a, b)
    return first


main()
