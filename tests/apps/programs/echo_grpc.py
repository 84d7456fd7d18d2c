"""See ../runtimes.py. The messages are plain bytes, so there is no .proto file."""
import hashlib
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

PIECE = 1 << 16


def serve(address: str, port: str) -> None:
    echo = grpc.stream_stream_rpc_method_handler(lambda messages, _: messages)
    server = grpc.server(ThreadPoolExecutor(8),
                         [grpc.method_handlers_generic_handler("test", {"Echo": echo})])
    server.add_insecure_port(f"{address}:{port}")
    server.start()
    server.wait_for_termination()


def open_channel(address: str, port: str) -> grpc.Channel:
    """Connects by an empty call, so that no two threads connect at once.

    gRPC 1.51 takes a lock between connect and its look at errno. The first lock that is contended
    opens a file that may be missing, and gRPC then reports ENOENT, also on plain TCP.
    """
    channel = grpc.insecure_channel(f"{address}:{port}", [("grpc.use_local_subchannel_pool", 1)])
    list(channel.stream_stream("/test/Echo")(iter(())))
    return channel


def exchange(channel: grpc.Channel, path: str) -> str:
    digest = hashlib.sha256()
    with channel, open(path, "rb") as file:
        for message in channel.stream_stream("/test/Echo")(iter(lambda: file.read(PIECE), b"")):
            digest.update(message)
    return digest.hexdigest()


def connect(address: str, port: str, path: str, connections: str) -> None:
    channels = [open_channel(address, port) for _ in range(int(connections))]
    with ThreadPoolExecutor(len(channels)) as pool:
        print(*pool.map(lambda channel: exchange(channel, path), channels))


(serve if sys.argv[1] == "server" else connect)(*sys.argv[2:])
