"""Plays a container that has the runtime directory, and neither end of a client's connection.

usage: false_server.py claim|claim-timestamp|claim-timestamps|decoys|offer|linger|linger-on-host|flood|
                       linger-in-exec CLIENT_PORT
"""
import contextlib
import fcntl
import os
import pathlib
import re
import resource
import signal
import socket
import struct
import sys
import time

DIRECTORY = "/run/ibwsd"
VERSION = 16
QUERY, ANSWER, DECLINE, OFFER, CHANNEL = range(5)
MESSAGE = struct.Struct("<4sBBIHBB32s16s16s")
TIMESTAMP_CLAIMS, TIMESTAMP_ADVERTISEMENTS = 65536 << 46, (65536 + 256) << 46
POINT = bytes.fromhex("e2f2ae0a6abc4e71a884a961c500515f58e30b6aa582dd8db6a65945e08d2d76")  # Of ristretto255.
FLOCK = struct.Struct("hhqqi4x")


def lock_request(command: int, kind: int, start: int, length: int) -> tuple[int, ...]:
    directory = os.open(DIRECTORY, os.O_RDONLY)
    return FLOCK.unpack(fcntl.fcntl(directory, command, FLOCK.pack(kind, 0, start, length, 0)))


def sealed_memory() -> int:
    memory = os.memfd_create("false", os.MFD_ALLOW_SEALING)
    os.ftruncate(memory, 1 << 20)
    fcntl.fcntl(memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    return memory


def call(port: int) -> socket.socket:
    name = lock_request(fcntl.F_GETLK, fcntl.F_WRLCK, port << 46, 1 << 46)[3]
    line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    line.connect(f"{DIRECTORY}/shm-{name}")
    return line


def await_hang_up(line: socket.socket) -> None:
    with contextlib.suppress(ConnectionResetError):
        while line.recv(MESSAGE.size):
            pass


def offer(port: int) -> None:
    """Finds the timestamp's public byte, and then follows the protocol as often as it may."""
    line = call(port)
    answers = byte = 0
    for link in range(1, 300):
        line.send(MESSAGE.pack(b"IWSD", VERSION, QUERY, link, port, byte, 0, POINT, b"", b""))
        _, _, step, *_, confirmation, _ = MESSAGE.unpack(line.recv(MESSAGE.size))
        if step == ANSWER:
            answers += 1
            message = MESSAGE.pack(b"IWSD", VERSION, CHANNEL, link, 0, 0, 0, b"", confirmation, b"")
            socket.send_fds(line, [message], [sealed_memory()])
            await_hang_up(line)
            line = call(port)
        elif answers == 0:
            byte += 1
    print(answers, "answers", flush=True)


def claim(port: int) -> None:
    lock_request(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, port << 46, 1)
    print("claimed", flush=True)


def timestamp_advertisement() -> tuple[int, int]:
    """The start and the length of the only one."""
    return lock_request(fcntl.F_GETLK, fcntl.F_WRLCK, TIMESTAMP_ADVERTISEMENTS, 0)[2:4]


def claim_timestamp(_port: int) -> None:
    low_byte = timestamp_advertisement()[0] >> 25 & 0xff
    lock_request(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, TIMESTAMP_CLAIMS + (low_byte << 46), 1)
    print("claimed", flush=True)


def claim_timestamps(_port: int) -> None:
    for low_byte in range(256):
        lock_request(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, TIMESTAMP_CLAIMS + (low_byte << 46), 1)
    print("claimed", flush=True)


def decoys(port: int) -> None:
    """Advertises the client's timestamp for lower ports, and answers with another mark."""
    name = 2 if os.path.exists(f"{DIRECTORY}/shm-1") else 1
    lock_request(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, name, 1)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(f"{DIRECTORY}/shm-{name}")
    listener.listen()
    inode = os.stat(f"{DIRECTORY}/shm-{name}").st_ino & 0xffffffff
    start, length = timestamp_advertisement()
    for decoy in range(1, 5):
        lock_request(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, decoy << 46 | inode << 14, name)
        lock_request(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, start + (decoy - port << 9), length)
    print("advertised", flush=True)
    line = listener.accept()[0]
    while message := line.recv(MESSAGE.size):
        _, _, step, link, decoy, _, _, share, _, _ = MESSAGE.unpack(message)
        if step == QUERY:
            print("guess for port", decoy, flush=True)
            line.send(MESSAGE.pack(b"IWSD", VERSION, ANSWER, link, 0, 0, 0, share, b"", b""))


def lingering_socket() -> int:
    """Its last close waits for an hour, since its peer, which stays open, never reads."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        sender = socket.create_connection(listener.getsockname())
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32 << 10)
        listener.accept()[0].detach()
    sender.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while True:
            sender.send(bytes(1 << 20))
    sender.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 3600))
    return sender.detach()


def close_without_lingering(fd: int) -> None:
    """A signal ends the wait, if the close is the last."""
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    os.close(fd)
    signal.setitimer(signal.ITIMER_REAL, 0)


def pass_lingering_socket(line: socket.socket, message: bytes, after: int = 0) -> None:
    """It comes after so many harmless descriptors."""
    lingering = lingering_socket()
    socket.send_fds(line, [message], [*[sealed_memory()] * after, lingering])
    os.close(lingering)


def linger(port: int) -> None:
    """The client must be stopped meanwhile, so that the last close of each socket is its own."""
    lines = [call(port) for _ in range(20)]
    pass_lingering_socket(lines[0], bytes([VERSION]))
    for line, step in (lines[1], OFFER), (lines[5], CHANNEL):
        pass_lingering_socket(line, MESSAGE.pack(b"IWSD", VERSION, step, 1, 0, 0, 0, b"", b"", b""))
    pass_lingering_socket(lines[2], b"truncated", after=8)
    for line, first in (lines[3], b"nonsense"), (lines[4], b""):
        line.send(first)
        pass_lingering_socket(line, b"")
    pass_lingering_socket(lines[-1], b"from a caller too many")
    print("passed", flush=True)
    for line in *lines[:6], lines[-1]:
        await_hang_up(line)
    print("hung up", flush=True)


def flood(port: int) -> None:
    """Keeps passing lingering sockets, for as long as the client takes calls."""
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    print("flooding", flush=True)
    with contextlib.suppress(OSError):
        while True:
            lingering = lingering_socket()
            with contextlib.suppress(BrokenPipeError, ConnectionResetError), call(port) as line:
                socket.send_fds(line, [b""], [lingering])
            close_without_lingering(lingering)
            time.sleep(0.001)


def host_listener() -> str | None:
    found = re.search(r"@(ibwsd-shm-listener\S+)", pathlib.Path("/proc/net/unix").read_text())
    return found and "\0" + found[1]


def call_on_host() -> socket.socket:
    line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    line.connect(host_listener())
    return line


def linger_on_host(_port: int) -> None:
    """The same from the client's own network namespace, where any user can call it."""
    lines = [call_on_host() for _ in range(4)]
    pass_lingering_socket(lines[0], b"nonsense")
    pass_lingering_socket(lines[1], bytes([VERSION]), after=1)
    pass_lingering_socket(lines[2], bytes([VERSION]), after=8)
    socket.send_fds(lines[3], [bytes([VERSION])], [sealed_memory()])
    for _ in range(2):
        pass_lingering_socket(lines[3], b"\0")
    print("passed", flush=True)
    for line in lines:
        await_hang_up(line)
    print("hung up", flush=True)


def linger_in_exec(_port: int) -> None:
    """Gets a channel, and passes lingering sockets once the client has stopped reading for its exec."""
    # A client that kept this socket would let its maker undo any filter on it.
    with call_on_host() as line:
        shared, _ = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        socket.send_fds(line, [bytes([VERSION])], [sealed_memory(), shared.fileno()])
        await_hang_up(line)
    line = call_on_host()
    socket.send_fds(line, [bytes([VERSION])], [sealed_memory()])
    listener = host_listener()
    print("greeted", flush=True)
    with contextlib.suppress(ConnectionRefusedError):
        while True:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
                probe.connect(listener)
            time.sleep(0.01)
    with contextlib.suppress(OSError):
        while True:
            time.sleep(0.01)
            lingering = lingering_socket()
            socket.send_fds(line, [b"\0"], [lingering])
            close_without_lingering(lingering)


ROLES = {"claim": claim, "claim-timestamp": claim_timestamp, "claim-timestamps": claim_timestamps,
         "decoys": decoys, "offer": offer, "linger": linger, "linger-on-host": linger_on_host,
         "flood": flood, "linger-in-exec": linger_in_exec}
ROLES[sys.argv[1]](int(sys.argv[2]))
signal.pause()
