"""An API operation that takes a JSON body and uses a model, described without reference to HTTP."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from chiasm_core.errors import RequestError, error_body
from chiasm_gateway.admission import RequestContext
from chiasm_gateway.api.common.body import escape_non_ascii, parse_body
from chiasm_gateway.api.common.generation import Generation
from chiasm_gateway.api.common.replies import Json
from chiasm_gateway.serving.gateway import Gateway
from chiasm_gateway.serving.pipeline import Pipeline
from chiasm_gateway.serving.tasks import WrongTask

INLINE_BODY_BYTES = 2**14  # parsing this much takes less time than handing it to a thread
ESCAPED_BODY_BYTES = 2**20
LARGE_BODY_BYTES = 2**24

Body = TypeVar("Body", bound=Any)  # a pydantic model that has a `model` field


class Reply(Protocol):
    """A generation that has its first token, in the format of one API."""

    async def whole(self) -> Json: ...

    def events(self) -> AsyncGenerator[bytes, None]:
        """The reply as server-sent events."""


@dataclass(frozen=True)
class Endpoint(Generic[Body]):
    path: str
    body: type[Body]
    handler: Callable[[Pipeline, Body, RequestContext], Awaitable[Reply | Json | list[Json]]]
    operation: str = ""  # the gen_ai.operation.name in metrics and traces, if the endpoint runs the model
    # The pipeline's errors name the fields of a chat completion. This maps those to the endpoint's own.
    field_names: Mapping[str, str] = field(default_factory=dict)
    error_body: Callable[[RequestError], Json] = error_body
    request_id_header: str = ""  # where this API's clients look for the id, if not in x-request-id

    async def handle(self, gateway: Gateway, body: Body, ctx: RequestContext) -> Any:
        """Runs the handler on the model that `body` names, with that model's sampling defaults."""
        name, pipeline = gateway.resolve(body.model)
        defaults = pipeline.model.generation_config.request_defaults if isinstance(body, Generation) else {}
        unset = {name: value for name, value in defaults.items() if name not in body.model_fields_set}
        body = body.model_copy(update=unset | {"model": name})
        with renamed_fields(self.field_names), nullcontext() if ctx.priority else ctx.live.waiting():
            try:
                return await self.handler(pipeline, body, ctx)
            except WrongTask as error:
                able = [name for name, each in gateway.pipelines.items() if each.model.task in error.needed]
                advice = f"Here {self.path} is served by {', '.join(able) or 'no model'}."
                raise WrongTask(f"{error.reason} {advice}", error.param) from None

    async def parse(self, gateway: Gateway, raw: bytes, ctx: RequestContext) -> Body:
        settings = gateway.settings
        if len(raw) <= INLINE_BODY_BYTES:
            return parse_body(raw, self.body, settings)
        async with gateway.admission.large_body_lock if len(raw) > LARGE_BODY_BYTES else nullcontext():
            if len(raw) > ESCAPED_BODY_BYTES:
                raw, non_ascii_bytes = await asyncio.to_thread(escape_non_ascii, raw, settings)
                ctx.charge(3 * non_ascii_bytes)  # once parsed, their characters may take four bytes each
            return await asyncio.to_thread(parse_body, raw, self.body, settings)


@contextmanager
def renamed_fields(field_names: Mapping[str, str]) -> Iterator[None]:
    """Replaces the `param` of a RequestError that is raised within the context."""
    try:
        yield
    except RequestError as error:
        if error.param and error.param in field_names:
            raise type(error)(error.reason, field_names[error.param], error.code) from None
        raise
