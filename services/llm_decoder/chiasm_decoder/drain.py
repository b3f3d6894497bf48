"""A worker pod's preStop hook, which returns once its replica's streams have ended.

Ray, sent SIGTERM, ends its replicas without asking Serve, which would have let them finish.
"""

import asyncio
import contextlib
import socket
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path


def address() -> str:
    return str(Path(tempfile.gettempdir(), "chiasm-drain"))


async def when_asked(finish: Callable[[], Awaitable[None]]) -> asyncio.Server:
    async def answer(_: asyncio.StreamReader, hook: asyncio.StreamWriter) -> None:
        with contextlib.closing(hook):
            await finish()

    return await asyncio.start_unix_server(answer, address())


def ask() -> None:
    with socket.socket(socket.AF_UNIX) as line, contextlib.suppress(FileNotFoundError, ConnectionError):
        line.connect(address())  # fails if the pod has no replica, and so nothing to wait for
        line.recv(1)


if __name__ == "__main__":
    ask()
