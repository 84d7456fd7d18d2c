"""Stores values and reads them back on several connections. Prints the bytes that it compared."""
import concurrent.futures
import random
import socket
import sys

CONNECTIONS = 6
ROUNDS = 1500


def exercise(number: int) -> int:
    generator = random.Random(number)
    total = 0
    with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as server:
        replies = server.makefile("rb")
        for _ in range(ROUNDS):
            key = b"%d-%d" % (number, generator.randrange(20))
            value = generator.randbytes(generator.randrange(1 << generator.randrange(19)))
            server.sendall(b"set %s 0 0 %d\r\n%s\r\nget %s\r\n" % (key, len(value), value, key))
            expected = b"STORED\r\nVALUE %s 0 %d\r\n%s\r\nEND\r\n" % (key, len(value), value)
            if replies.read(len(expected)) != expected:
                sys.exit(f"a wrong reply for {key!r}")
            total += 2 * len(value)
    return total


with concurrent.futures.ThreadPoolExecutor(CONNECTIONS) as pool:
    print(sum(pool.map(exercise, range(CONNECTIONS))))
