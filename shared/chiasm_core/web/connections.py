"""Adds to uvicorn a timeout and a size limit for headers, and a log line when descriptors run out."""

import asyncio
import errno
import logging
import math
import os
import time
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

log = logging.getLogger(__name__)

HEADER_BYTES = 2**20
LOG_INTERVAL = 60


class Connection(HttpToolsProtocol):
    """Closes unless a request's headers are complete `seconds` after it opens, or after their first byte."""

    def __init__(self, *arguments: Any, seconds: float, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.seconds = seconds
        self.closing: asyncio.TimerHandle | None = None
        self.header_bytes: int | None = None  # while headers are being read

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_expecting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # Blank lines start the timeout too, and so does the rest of a body that has been refused.
        if not self.cycle or self.cycle.response_complete:
            self._expect_headers()
        super().data_received(data)
        if self.header_bytes is not None:
            self.header_bytes += len(data)
            if self.header_bytes > HEADER_BYTES:
                self.send_400_response(f"The request's headers have more than {HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        self.header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self.header_bytes = None
        self._stop_expecting()
        super().on_headers_complete()

    def _expect_headers(self) -> None:
        self.closing = self.closing or self.loop.call_later(self.seconds, self.transport.close)

    def _stop_expecting(self) -> None:
        if self.closing:
            self.closing.cancel()
            self.closing = None


class Server(uvicorn.Server):
    """Logs when no file descriptor is left, since uvloop then drops new connections in silence."""

    warned = -math.inf

    async def on_tick(self, counter: int) -> bool:
        try:
            os.close(os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE) and time.monotonic() - self.warned > LOG_INTERVAL:
                self.warned = time.monotonic()
                log.error(
                    "Out of file descriptors with %d connections open, so new ones are dropped. "
                    "Raise `ulimit -n`.",
                    len(self.server_state.connections),
                )
        return await super().on_tick(counter)
