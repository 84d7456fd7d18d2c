"""See ../runtimes.py."""
import asyncio
import hashlib
import sys

PIECE = 1 << 16


async def echo(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(PIECE):
        writer.write(data)
        await writer.drain()
    writer.close()


async def serve(address: str, port: str) -> None:
    await (await asyncio.start_server(echo, address, port)).serve_forever()


async def exchange(address: str, port: str, path: str) -> None:
    reader, writer = await asyncio.open_connection(address, port)

    async def send() -> None:
        with open(path, "rb") as file:
            while data := file.read(PIECE):
                writer.write(data)
                await writer.drain()
        writer.write_eof()

    sending = asyncio.create_task(send())
    digest = hashlib.sha256()
    while data := await reader.read(PIECE):
        digest.update(data)
    await sending
    writer.close()
    print(digest.hexdigest())


async def connect(address: str, port: str, path: str, connections: str) -> None:
    await asyncio.gather(*(exchange(address, port, path) for _ in range(int(connections))))


asyncio.run((serve if sys.argv[1] == "server" else connect)(*sys.argv[2:]))
