"""A socket program that does what a test tells it, and makes no call in between.

usage: puppet.py ORDERS_FD ANSWERS_FD
"""
import ctypes
import fcntl
import mmap
import os
import pickle
import random
import select
import signal
import socket
import struct
import subprocess
import sys
import termios
import threading
from collections.abc import Callable
from typing import Any

import public_api

# A prime, so that a lost or repeated block of any round size shows.
PERIOD = 65_521
PATTERN = memoryview(random.Random(0).randbytes(PERIOD) * 2)


def load_second_libc() -> ctypes.CDLL:
    """Its functions reach no preloaded library, which would add its links' bytes to TCP_INFO."""
    dlmopen = ctypes.CDLL(None).dlmopen
    dlmopen.restype = ctypes.c_void_p
    new_namespace = ctypes.c_long(-1)
    return ctypes.CDLL("libc.so.6", handle=dlmopen(new_namespace, b"libc.so.6", os.RTLD_NOW))


UNHOOKED_LIBC = load_second_libc()


class Socket:
    """Sends the pattern, and checks that the pattern is what it receives."""

    def __init__(self, own: socket.socket) -> None:
        self._socket = own
        self._sent = 0
        self._received = 0
        self._threads: list[threading.Thread] = []
        self._failures: list[Exception] = []
        self._flowing = False
        self._edges = 0

    def listen(self, address: str, port: int, backlog: int, ipv6_only: bool | None) -> None:
        if ipv6_only is not None:
            self._socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, ipv6_only)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._socket.bind((address, port))
        self._socket.listen(backlog)

    def bind(self, address: str) -> None:
        self._socket.bind((address, 0))

    def accept(self) -> int:
        return adopt(self._socket.accept()[0])

    def connect(self, address: str, port: int) -> None:
        self._socket.connect((address, port))

    def accept_and_pong(self) -> int:
        number = self.accept()
        sockets[number].pong(1, 1)
        return number

    def connect_and_ping(self, address: str, port: int) -> None:
        self.connect(address, port)
        self.ping(1, 1)

    def connect_in_new_thread(self, address: str, port: int) -> None:
        self._start(lambda: self.connect(address, port))
        self.join()

    def connect_without_blocking(self, address: str, port: int) -> tuple[int, int]:
        """Gives the errno of connect, and SO_ERROR once poll says that it has ended."""
        self._socket.setblocking(False)
        started = self._socket.connect_ex((address, port))
        poller = select.poll()
        poller.register(self._socket, select.POLLOUT)
        poller.poll()
        self._socket.setblocking(True)
        return started, self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)

    def port(self) -> int:
        return self._socket.getsockname()[1]

    def fileno(self) -> int:
        return self._socket.fileno()

    def rename_process(self, name: bytes) -> None:
        with open("/proc/self/comm", "wb") as comm:
            comm.write(name)

    def query(self) -> public_api.Info:
        return public_api.query(self._socket.fileno())

    def bytes_received_by_tcp(self) -> int:
        """The kernel's own count: tcpi_bytes_received."""
        info = ctypes.create_string_buffer(136)
        size = ctypes.c_uint32(len(info))
        if UNHOOKED_LIBC.getsockopt(self._socket.fileno(), socket.IPPROTO_TCP, socket.TCP_INFO, info,
                                    ctypes.byref(size)) != 0:
            raise OSError("the kernel gave no TCP_INFO")
        return int.from_bytes(info.raw[128:], sys.byteorder)

    def linger(self, seconds: int) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, seconds))

    def low_water(self, count: int) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, count)

    def become(self, user: int) -> None:
        os.setuid(user)

    def set_option(self, level: int, name: int, value: int) -> None:
        self._socket.setsockopt(level, name, value)

    def ask_for_sigio(self) -> None:
        fcntl.ioctl(self._socket, termios.FIOASYNC, struct.pack("i", 1))

    def get_option(self, level: int, name: int, size: int = 0) -> int | bytes:
        return self._socket.getsockopt(level, name, size)

    def set_owner(self) -> None:
        fcntl.fcntl(self._socket, fcntl.F_SETOWN, os.getpid())

    def change_root(self, path: str) -> None:
        os.chroot(path)

    def shut_down(self, how: int = socket.SHUT_WR) -> None:
        self._socket.shutdown(how)

    def is_readable(self, seconds: float | None = 0) -> bool:
        return bool(select.select([self._socket], [], [], seconds)[0])

    def watch_by_epoll(self) -> None:
        self._epoll = select.epoll()
        self._epoll.register(self._socket, select.EPOLLIN)

    def await_epoll(self) -> None:
        self._epoll.poll()

    def send_in_child(self, count: int, closes: bool = False) -> int:
        """Gives the id of a child that has sent the next bytes, and then holds the socket or has closed it."""
        done, say_done = os.pipe()
        if child := os.fork():
            os.close(say_done)
            os.read(done, 1)
            self._sent += count
            return child
        self.send(count)
        if closes:
            self.close()
        os.close(say_done)
        while True:
            signal.pause()

    def close_in_child(self, count: int, shuts_down: bool = False) -> None:
        """The child first sends the next bytes, and exits at once."""
        if child := os.fork():
            self._sent += count
            return self.await_child(child)
        self.send(count)
        if shuts_down:
            self.shut_down()
        self.close()
        os._exit(0)

    def peek_in_child(self) -> int:
        """Gives the id of a child that has the socket, waits for a byte in a blocking call, and then ends."""
        done, say_done = os.pipe()
        if child := os.fork():
            os.close(say_done)
            os.read(done, 1)
            return child
        self.is_readable()
        os.close(say_done)
        self._socket.recv(1, socket.MSG_PEEK)
        os._exit(0)

    def fork(self, rounds: int) -> int:
        """Gives the id of a child that answers so many bytes, and then holds the socket."""
        if child := os.fork():
            return child
        self.pong(rounds, 1)
        while True:
            signal.pause()

    def serve_in_child(self, size: int, option: tuple[int, int, int] | None = None) -> int:
        """Gives the id of a child that accepts, echoes one message, and exits without a close."""
        if child := os.fork():
            return child
        served = sockets[self.accept()]
        if option:
            served.set_option(*option)
        served.pong(1, size)
        served.discard(1, 1)
        os._exit(0)

    def await_child(self, child: int) -> None:
        os.waitpid(child, 0)

    def give_to_plain_program(self, *command: str) -> None:
        """It is the standard input and output of a program that does not run the library."""
        self._heir = subprocess.Popen(command, stdin=self._socket, stdout=self._socket, env={})

    def exec_in_child(self, path: str) -> None:
        """The same by fork and exec, and the parent closes its copy at once."""
        if os.fork() == 0:
            for standard in 0, 1:
                os.dup2(self._socket.fileno(), standard)
            os.execve(path, [path], {})
        self._socket.close()

    def exec_slowly(self, line: str) -> None:
        """Many threads have to end between the library's thread and the close of its descriptors."""
        for _ in range(1000):
            threading.Thread(target=threading.Event().wait).start()
        os.execve("/bin/sh", ["sh", "-c", line], {})

    def fail_to_exec(self) -> None:
        """Only the kernel finds the argument too long."""
        os.execve("/bin/true", ["true", "x" * (1 << 20)], {})

    def send_past_hooks(self) -> None:
        byte = bytes(PATTERN[self._sent % PERIOD:][:1])
        self._sent += UNHOOKED_LIBC.write(self._socket.fileno(), byte, 1)

    def go_on_in_child(self) -> None:
        """A child takes the further orders, and the parent only waits for it."""
        if os.fork():
            os.wait()
            os._exit(0)

    def exit(self) -> None:
        """Ends the process with the socket open."""
        os._exit(0)

    def close(self) -> None:
        self._socket.close()

    def send(self, count: int, piece: int = PERIOD, flags: int = 0) -> None:
        end = self._sent + count
        while self._sent < end:
            start = self._sent % PERIOD
            size = min(piece, end - self._sent)
            self._sent += self._socket.send(PATTERN[start:start + size], flags)

    def send_from_fresh_pages(self, rounds: int) -> None:
        """Each buffer is wiped as soon as it is sent, and the next has its address."""
        for _ in range(rounds):
            with mmap.mmap(-1, PERIOD, mmap.MAP_PRIVATE) as pages:
                pages[:] = PATTERN[self._sent % PERIOD:][:PERIOD]
                self._socket.sendall(pages)
                pages[:] = bytes(PERIOD)
            self._sent += PERIOD

    def send_zeroes(self, count: int) -> None:
        self._socket.sendall(bytes(count))

    def discard(self, piece: int, calls: int) -> None:
        while calls > 0 and self._socket.recv(piece):
            calls -= 1

    def start_counting_edges(self) -> None:
        """Returns after the first one for reading."""
        def count_on() -> None:
            while poller.poll():
                self._edges += 1

        poller = select.epoll()
        poller.register(self._socket, select.EPOLLIN | select.EPOLLET)
        self._edges = len(poller.poll())
        self._start(count_on)

    def edges(self) -> int:
        return self._edges

    def set_nonblocking(self) -> None:
        self._socket.setblocking(False)

    def set_timeout(self, seconds: float) -> None:
        """Python then polls before each call, and the socket does not block."""
        self._socket.settimeout(seconds)

    def receive(self, count: int, flags: int = 0) -> None:
        end = self._received + count
        while self._received < end:
            if not self._receive_some(end - self._received, flags):
                raise EOFError(f"the stream ended after {self._received} bytes")

    def ping(self, rounds: int, size: int) -> None:
        for _ in range(rounds):
            self.send(size)
            self.receive(size)

    def pong(self, rounds: int, size: int) -> None:
        for _ in range(rounds):
            self.receive(size)
            self.send(size)

    def start_sending(self, piece: int = PERIOD) -> None:
        """Sends in a thread until stop_sending(), and then shuts that direction down."""
        def send_on() -> None:
            while self._flowing:
                self.send(piece, piece)
            self._socket.shutdown(socket.SHUT_WR)

        self._flowing = True
        self._start(send_on)

    def stop_sending(self) -> None:
        self._flowing = False

    def start_receiving(self) -> None:
        """Receives in a thread until the stream ends."""
        def receive_on() -> None:
            while self._receive_some(PERIOD, 0):
                pass

        self._start(receive_on)

    def progress(self) -> tuple[int, int]:
        """The bytes sent and received. Raises what a thread has met."""
        if self._failures:
            raise self._failures[0]
        return self._sent, self._received

    def join(self) -> tuple[int, int]:
        for thread in self._threads:
            thread.join()
        return self.progress()

    def _receive_some(self, most: int, flags: int) -> int:
        data = self._socket.recv(min(most, PERIOD), flags)
        start = self._received % PERIOD
        if data != PATTERN[start:start + len(data)].tobytes():
            raise ValueError(f"wrong bytes among the {len(data)} from offset {self._received}")
        self._received += len(data)
        return len(data)

    def _start(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except Exception as failure:
                self._failures.append(failure)

        self._threads.append(threading.Thread(target=guarded, daemon=True))
        self._threads[-1].start()


sockets: list[Socket] = []


def adopt(own: socket.socket) -> int:
    sockets.append(Socket(own))
    return len(sockets) - 1


def make_completion_queue() -> None:
    verbs = ctypes.CDLL("libibverbs.so.1")
    verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
    verbs.ibv_open_device.restype = verbs.ibv_create_cq.restype = ctypes.c_void_p
    context = verbs.ibv_open_device(ctypes.c_void_p(verbs.ibv_get_device_list(None)[0]))
    if not verbs.ibv_create_cq(ctypes.c_void_p(context), 1, None, None, 0):
        raise OSError("ibv_create_cq failed")


def obey(number: int | None, name: str, arguments: tuple[Any, ...]) -> Any:
    if name == "make_completion_queue":
        return make_completion_queue()
    if number is None:
        return adopt(socket.socket(*arguments))
    return getattr(sockets[number], name)(*arguments)


def main() -> None:
    with open(int(sys.argv[1]), "rb") as orders, open(int(sys.argv[2]), "wb", 0) as answers:
        while orders.peek(1):
            try:
                answer = obey(*pickle.load(orders))
            except Exception as failure:
                answer = failure
            answers.write(pickle.dumps(answer))


if __name__ == "__main__":
    main()
