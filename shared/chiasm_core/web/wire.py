"""How messages travel between services: MessagePack over HTTP, behind a secret and a check of the model."""

import hmac
import secrets
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import TypeVar

import msgspec
from fastapi import Request, Response

from chiasm_core.budget import Budget
from chiasm_core.errors import RequestError, Unauthorized, WrongModel
from chiasm_core.protocol.messages import PROTOCOL, ReplicaStatus
from chiasm_core.protocol.wire import MODEL_HEADER, SECRET_HEADER, identity
from chiasm_core.settings import Common
from chiasm_core.web.http import read_body
from chiasm_core.web.service import Service

T = TypeVar("T")


def reply(message: object) -> Response:
    return Response(msgspec.msgpack.encode(message), media_type="application/msgpack")


class Endpoint:
    """A replica's side of the wire: it answers /ready, and lets in only well-formed calls from a gateway."""

    def __init__(
        self,
        app: Service,
        settings: Common,
        fingerprint: str,
        dtype: str,
        adapters: Iterable[str] = (),
        other_bytes: int = 0,
        context: int | None = None,
        queue_capacity: int = 0,
    ) -> None:
        """`other_bytes` is the part of --max-queued-bytes that is not for messages."""
        self.settings = settings
        self.app = app
        instance = secrets.token_hex(8)
        self.status = ReplicaStatus(
            PROTOCOL, fingerprint, dtype, instance, list(adapters), context, queue_capacity
        )
        self.bytes = Budget(settings.max_queued_bytes - other_bytes, "bytes")
        app.get("/ready")(self.ready)

    async def ready(self, request: Request) -> ReplicaStatus:
        if MODEL_HEADER in request.headers:  # a gateway, which should learn now if it would be turned away
            self._check(request)
        self.app.check_health()
        return self.status

    @asynccontextmanager
    async def message(self, request: Request, kind: type[T]) -> AsyncIterator[T]:
        """The call's message. Its bytes count against the queue until the block is left."""
        self._check(request)
        self.app.check_health()
        limit, patience = self.settings.max_queued_bytes, self.settings.send_seconds
        with self.bytes.account() as charge:
            try:
                message = msgspec.msgpack.decode(
                    await read_body(request, limit, "--max-queued-bytes", charge, patience), type=kind
                )
            except (ValueError, RecursionError) as error:
                raise RequestError(f"Not a valid {kind.__name__} message: {error}") from error
            if getattr(message, "adapter", "") not in ("", *self.status.adapters):
                raise WrongModel("This replica lacks the adapter that the caller names.")
            yield message

    def _check(self, request: Request) -> None:
        shown = request.headers.get(SECRET_HEADER, "").encode()
        if self.settings.secret and not hmac.compare_digest(shown, self.settings.secret.encode()):
            raise Unauthorized("The caller's --secret is not this replica's.")
        if request.headers.get(MODEL_HEADER) != identity(self.status.fingerprint):
            raise WrongModel("This replica has another model or protocol version than the caller.")
