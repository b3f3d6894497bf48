"""Error responses, request bodies with limits, and streamed responses that notice a disconnect."""

import asyncio
import io
import logging
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, suppress
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from chiasm_core.errors import RequestError, TooLarge, error_body
from chiasm_core.tasks import Interrupted, unless
from chiasm_core.telemetry import note_refusal

log = logging.getLogger(__name__)


def error_response(error: RequestError, body: dict[str, Any] | None = None) -> Response:
    """The response for an error, in OpenAI's format unless `body` gives another API's."""
    note_refusal(error)
    headers = {"retry-after": "1"} if error.status in (429, 503) else {}
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"
    return JSONResponse(body or error_body(error), error.status, headers)


async def body_chunks(
    request: Request, check: Callable[[int], None], seconds: float
) -> AsyncGenerator[bytes, None]:
    """Yields the body as it arrives. `check` is given a lower bound on its size, and may raise."""
    declared, size = int(request.headers.get("content-length", 0)), 0
    check(declared)
    async with aclosing(request.stream()) as chunks:
        while True:
            try:
                async with asyncio.timeout(seconds):
                    chunk = await anext(chunks, None)
            except TimeoutError:
                raise HTTPException(408, f"The body stalled for {seconds:g} s (--send-seconds)") from None
            if chunk is None:
                return
            size += len(chunk)
            check(max(declared, size))
            yield chunk


async def read_body(
    request: Request, limit: int, flag: str, charge: Callable[[int], None], seconds: float
) -> bytes:
    """Reads the whole body, and refuses it as soon as it is known to be too large."""

    def check(size: int) -> None:
        if size > limit:
            raise TooLarge(f"The request has at least {size} bytes, and the limit is {limit} ({flag}).")

    body = io.BytesIO()  # joining a list of chunks would hold the body twice
    async for chunk in body_chunks(request, check, seconds):
        charge(len(chunk))
        body.write(chunk)
    return body.getvalue()


async def while_connected(receive: Receive, work: Awaitable[Any]) -> Any:
    """Runs `work`, and cancels it if the client leaves. The body must have been read."""
    try:
        return await unless(receive(), work)
    except Interrupted:
        raise ClientDisconnect from None


class Stream(Response):
    """A streamed response. It closes `held` when the chunks end, or the client disconnects or stalls."""

    def __init__(
        self,
        chunks: AsyncGenerator[bytes | memoryview, None],
        media_type: str,
        seconds: float,
        held: AsyncExitStack,
    ) -> None:
        self.held = held
        self.chunks = chunks
        self.seconds = seconds
        self.sending_since = math.inf
        self.status_code = 200
        self.media_type = media_type
        self.background = None
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def pump() -> None:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            async for chunk in self.chunks:
                self.sending_since = time.monotonic()
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                self.sending_since = math.inf
            await send({"type": "http.response.body"})

        async with self.held, aclosing(self.chunks):
            with suppress(ClientDisconnect):
                await while_connected(receive, unless(self._stalled(), pump()))

    async def _stalled(self) -> None:
        """Returns once one chunk has taken too long. A timer for each would cost more than sending it."""
        while (waited := max(0, time.monotonic() - self.sending_since)) < self.seconds:
            await asyncio.sleep(self.seconds - waited)
        log.info("Dropped a client that read nothing for %g s (--send-seconds).", self.seconds)
