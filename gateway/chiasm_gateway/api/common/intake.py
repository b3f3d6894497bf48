"""What every route that uses the model does, from the request's bytes to the reply's headers."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

from fastapi import Request, Response
from pydantic import BaseModel

from chiasm_core.errors import NotFound, RequestError
from chiasm_core.settings import Api
from chiasm_core.web.http import Stream, read_body, while_connected
from chiasm_gateway.admission import Gate, Ticket
from chiasm_gateway.api.common.body import narrowed, parse_body
from chiasm_gateway.api.common.generation import Generation
from chiasm_gateway.api.common.replies import as_json
from chiasm_gateway.conversation import Chat
from chiasm_gateway.media.cutting import PlannedImage
from chiasm_gateway.prompt.length import too_long
from chiasm_gateway.serving.pipeline import Pipeline

Body = TypeVar("Body", bound=Generation)
Asked = TypeVar("Asked")

SCHEMAS = "#/components/schemas/"
SMALL_BODY, LARGE_BODY = 2**20, 2**24
COUNTED_TOKENS = 2**19  # or two contexts: tokenizing takes memory, so counting too has an end


def documented_body(kind: type[BaseModel]) -> dict[str, Any]:
    """For the OpenAPI document. Routes read their own bodies, so that limits apply before parsing."""
    content = {"application/json": {"schema": {"$ref": SCHEMAS + kind.__name__}}}
    return {"requestBody": {"required": True, "content": content}}


def body_schemas(*kinds: type[BaseModel]) -> dict[str, Any]:
    schemas: dict[str, Any] = {}
    for kind in kinds:
        schema = kind.model_json_schema(ref_template=SCHEMAS + "{model}")
        schemas |= {**schema.pop("$defs", {}), kind.__name__: schema}
    return schemas


def pipeline_of(request: Request) -> Pipeline:
    pipeline: Pipeline = request.state.pipeline
    return pipeline


@contextmanager
def renamed(params: Mapping[str, str]) -> Iterator[None]:
    """The pipeline's refusals name the fields of chat. This gives them a route's own names."""
    try:
        yield
    except RequestError as error:
        if error.param and error.param in params:
            raise type(error)(error.reason, params[error.param], error.code) from None
        raise


class Intake:
    def __init__(self, settings: Api, gate: Gate) -> None:
        self.settings = settings
        self.gate = gate
        self.large_bodies = asyncio.Lock()
        self.names = [*settings.model_names, *settings.lora]

    def served(self, name: str | None) -> str:
        if name and name not in self.names:
            known = ", ".join(self.names)
            raise NotFound(
                f"{name[:200]!r} is not served here. This server has {known}.", "model", "model_not_found"
            )
        return name or self.names[0]

    def context(self, request: Request) -> int:
        pipeline = pipeline_of(request)
        return pipeline.decoders.context(pipeline.model.context)

    async def parsed(self, request: Request, ticket: Ticket, parse: Callable[[bytes], Asked]) -> Asked:
        """What `parse` makes of the body. Parsing holds it several times over, so large ones queue."""
        limit, seconds = self.settings.max_body_bytes, self.settings.send_seconds
        raw = await read_body(request, limit, "--max-body-bytes", ticket.charge, seconds)
        async with self.large_bodies if len(raw) > LARGE_BODY else nullcontext():
            if len(raw) > SMALL_BODY:
                raw, wide = await asyncio.to_thread(narrowed, raw, self.settings)
                ticket.charge(3 * wide)
            return await asyncio.to_thread(parse, raw)

    async def read(
        self, request: Request, ticket: Ticket, kind: type[Body], meaning: Callable[[Body], Asked]
    ) -> tuple[Body, Asked]:
        """The body, with the model's name and defaults filled in, and what it asks for."""
        defaults = pipeline_of(request).model.generation_config.request_defaults

        def parse(raw: bytes) -> tuple[Body, Asked]:
            body = parse_body(raw, kind, self.settings)
            unset = {name: value for name, value in defaults.items() if name not in body.model_fields_set}
            body = body.model_copy(update=unset | {"model": self.served(body.model)})
            return body, meaning(body)

        return await self.parsed(request, ticket, parse)

    async def count(
        self, request: Request, ticket: Ticket, chat: Chat
    ) -> tuple[list[int], list[PlannedImage]]:
        """The prompt and its images, even past the context. No image is decoded and nothing is run."""
        context = self.context(request)
        limit = max(COUNTED_TOKENS, 2 * context)
        try:
            tokens, images = await while_connected(
                request.receive, pipeline_of(request).prompt(chat, ticket, limit)
            )
        except RequestError as error:
            if error.code == "context_length_exceeded":
                raise too_long(f"at least {limit}", context) from None
            raise
        return tokens, images

    def stream(self, ticket: Ticket, events: AsyncGenerator[bytes, None]) -> Response:
        return Stream(events, "text/event-stream", self.settings.send_seconds, ticket.held.pop_all())

    async def whole(self, request: Request, reply: Coroutine[Any, Any, object]) -> Response:
        return as_json(await while_connected(request.receive, reply))
