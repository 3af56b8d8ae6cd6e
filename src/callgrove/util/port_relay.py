"""Let a sandbox that has no network reach a few of the host's ports, and nothing else.

A short program inside opens the listening sockets, and hands them to us. No helper stays running.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path

HANDOVER = """
import array, os, socket, sys
listeners = [socket.socket() for port in sys.argv[2:]]
for listener, port in zip(listeners, sys.argv[2:]):
    listener.bind(("127.0.0.1", int(port)))
    listener.listen(128)
host = socket.socket(socket.AF_UNIX)
host.connect(sys.argv[1])
numbers = array.array("i", [listener.fileno() for listener in listeners])
host.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, numbers)])
"""
"""Its arguments are our address and the ports. It suits the old Pythons of benchmarks' images."""
MOST_PORTS = 64
_MOST_CONNECTIONS = 128
"""A sandbox must not use up the files that this process may open."""


@asynccontextmanager
async def relayed(
    address: Path, hand_over: Callable[[Path], Awaitable[None]]
) -> AsyncIterator[None]:
    """`hand_over` runs `HANDOVER` inside, where `address` can be seen too."""
    with socket.create_server(str(address), family=socket.AF_UNIX) as door:
        address.chmod(0o666)  # A container may have a user of its own.
        await hand_over(address)
        door.setblocking(False)
        with door.accept()[0] as visit:
            numbers = socket.recv_fds(visit, 1, MOST_PORTS + 1)[1]
    address.unlink()
    connections: set[asyncio.StreamWriter] = set()
    async with AsyncExitStack() as stack:
        for listener in (socket.socket(fileno=number) for number in numbers):
            relay = partial(_relay, listener.getsockname()[1], connections)
            stack.enter_context(closing(await asyncio.start_server(relay, sock=listener)))
        try:
            yield
        finally:
            for connection in connections:
                connection.transport.abort()


async def _relay(
    port: int,
    connections: set[asyncio.StreamWriter],
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    connections.add(writer)
    with suppress(OSError, asyncio.CancelledError), closing(writer):
        if len(connections) <= _MOST_CONNECTIONS:
            answers, requests = await asyncio.open_connection("127.0.0.1", port)
            with closing(requests):
                await asyncio.gather(_copy(reader, requests), _copy(answers, writer))
    connections.discard(writer)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
    with suppress(OSError):
        writer.write_eof()
