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


def exchange(address: str, port: str, path: str) -> str:
    digest = hashlib.sha256()
    own_connection = [("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(f"{address}:{port}", own_connection) as channel, \
            open(path, "rb") as file:
        for message in channel.stream_stream("/test/Echo")(iter(lambda: file.read(PIECE), b"")):
            digest.update(message)
    return digest.hexdigest()


def connect(address: str, port: str, path: str, connections: str) -> None:
    with ThreadPoolExecutor(int(connections)) as pool:
        print(*pool.map(lambda _: exchange(address, port, path), range(int(connections))))


(serve if sys.argv[1] == "server" else connect)(*sys.argv[2:])
