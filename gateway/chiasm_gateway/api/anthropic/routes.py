"""/v1/messages and its count of tokens."""

from collections.abc import Awaitable, Callable
from functools import wraps

from fastapi import APIRouter, Request, Response

from chiasm_core.errors import RequestError
from chiasm_core.telemetry import current
from chiasm_core.web.http import error_response, while_connected
from chiasm_gateway.api.anthropic.reply import MessagesReply, error_of
from chiasm_gateway.api.anthropic.request import MessagesRequest
from chiasm_gateway.api.common.intake import Intake, documented_body, pipeline_of, renamed
from chiasm_gateway.api.common.replies import as_json

Route = Callable[[Request], Awaitable[Response]]

MESSAGES_BODIES = (MessagesRequest,)
PARAMS = {"reasoning_effort": "output_config.effort"}


def as_anthropic(route: Route) -> Route:
    """Gives a route this API's errors, and the header in which its clients look for the request's id."""

    @wraps(route)
    async def wrapped(request: Request) -> Response:
        try:
            with renamed(PARAMS):
                response = await route(request)
        except RequestError as error:
            response = error_response(error, error_of(error))
        if visit := current.get():
            response.headers["request-id"] = visit.id
        return response

    return wrapped


def create_messages_router(intake: Intake) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/messages", openapi_extra=documented_body(MessagesRequest))
    @as_anthropic
    async def messages(request: Request) -> Response:
        async with intake.gate.admit(request) as ticket:
            body, chat = await intake.read(request, ticket, MessagesRequest, MessagesRequest.chat)
            answer = await while_connected(request.receive, pipeline_of(request).start(chat, ticket))
            reply = MessagesReply(answer, body)
            if body.stream:
                return intake.stream(ticket, reply.events())
            return await intake.whole(request, reply.whole())

    @router.post("/v1/messages/count_tokens", openapi_extra=documented_body(MessagesRequest))
    @as_anthropic
    async def count_tokens(request: Request) -> Response:
        async with intake.gate.admit(request) as ticket:
            _, chat = await intake.read(request, ticket, MessagesRequest, MessagesRequest.chat)
            tokens, _ = await intake.count(request, ticket, chat)
            return as_json({"input_tokens": len(tokens)})

    return router
