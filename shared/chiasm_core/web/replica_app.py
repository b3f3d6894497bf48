"""Serves an encoder's or a decoder's methods over HTTP, to callers with the same secret and model."""

import hmac
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any, TypeVar

import msgspec
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from chiasm_core.budget import Budget
from chiasm_core.errors import Forbidden, RequestError, Unauthorized, WrongModel
from chiasm_core.protocol.messages import ReplicaStatus
from chiasm_core.protocol.wire import MODEL_HEADER, SECRET_HEADER, identity
from chiasm_core.settings import Common
from chiasm_core.web.http import Stream, error_response, read_body, while_connected
from chiasm_core.web.service import Service

T = TypeVar("T")
Chunks = AsyncGenerator[bytes | memoryview, None]


class ReplicaApp(Service):
    """Answers /ready with `status`. Each call is a POST whose body is one message in MessagePack."""

    def __init__(
        self,
        settings: Common,
        status: ReplicaStatus,
        operations: Mapping[str, str],
        reserved_bytes: int = 0,
        **options: Any,
    ) -> None:
        """`reserved_bytes` is the part of --max-queued-bytes that is not for messages."""
        super().__init__([settings.model], operations, **options)
        self.settings = settings
        self.status = status
        self.message_bytes = Budget(settings.max_queued_bytes - reserved_bytes, "bytes")
        self.get("/ready")(self._ready)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Only browsers send `Origin`. With no secret, any web page could otherwise use this replica."""
        if not self.settings.secret and b"origin" in dict(scope.get("headers", ())):
            refusal = Forbidden("This replica has no --secret, so it does not answer web pages.")
            return await error_response(refusal)(scope, receive, send)
        return await super().__call__(scope, receive, send)

    def add_call(self, path: str, kind: type[T], method: Callable[[T], Awaitable[object]]) -> None:
        """A call that is answered with one message, and is cancelled if the caller disconnects."""

        @self.post(path)
        async def call(request: Request) -> Response:
            async with self._message(request, kind) as message:
                answer = await while_connected(request.receive, method(message))
                return Response(msgspec.msgpack.encode(answer), media_type="application/msgpack")

    def add_stream(
        self, path: str, kind: type[T], method: Callable[[T], AbstractAsyncContextManager[Chunks]]
    ) -> None:
        """A call with a streamed answer. It can be refused with a status until its context is entered."""

        @self.post(path)
        async def stream(request: Request) -> Response:
            async with AsyncExitStack() as held:
                message = await held.enter_async_context(self._message(request, kind))
                chunks = await held.enter_async_context(method(message))
                return Stream(chunks, "application/octet-stream", self.settings.send_seconds, held.pop_all())

    async def _ready(self, request: Request) -> ReplicaStatus:
        if MODEL_HEADER in request.headers:  # a gateway, which should learn now if its calls would be refused
            self._check_caller(request)
        self.check_health()
        return self.status

    @asynccontextmanager
    async def _message(self, request: Request, kind: type[T]) -> AsyncIterator[T]:
        """Reads the call's message. Its bytes count against --max-queued-bytes until the context is left."""
        self._check_caller(request)
        self.check_health()
        limit, timeout = self.settings.max_queued_bytes, self.settings.send_seconds
        with self.message_bytes.account() as charge:
            try:
                message = msgspec.msgpack.decode(
                    await read_body(request, limit, "--max-queued-bytes", charge, timeout), type=kind
                )
            except (ValueError, RecursionError) as error:
                raise RequestError(f"Not a valid {kind.__name__} message: {error}") from error
            if getattr(message, "adapter", "") not in ("", *self.status.adapters):
                raise WrongModel("This replica lacks the adapter that the caller names.")
            yield message

    def _check_caller(self, request: Request) -> None:
        shown = request.headers.get(SECRET_HEADER, "").encode()
        if self.settings.secret and not hmac.compare_digest(shown, self.settings.secret.encode()):
            raise Unauthorized("The caller's --secret is not this replica's.")
        if request.headers.get(MODEL_HEADER) != identity(self.status.fingerprint):
            raise WrongModel("This replica has another model or protocol version than the caller.")
