"""OpenAI's routes that use the model."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from chiasm_core.tasks import together
from chiasm_core.web.http import while_connected
from chiasm_gateway.api.common.intake import Intake, documented_body, pipeline_of, renamed
from chiasm_gateway.api.openai.chat_reply import ChatReply
from chiasm_gateway.api.openai.chat_request import ChatRequest
from chiasm_gateway.api.openai.completion_reply import CompletionReply
from chiasm_gateway.api.openai.completion_request import CompletionRequest
from chiasm_gateway.api.openai.responses_reply import ResponsesReply
from chiasm_gateway.api.openai.responses_request import ResponsesRequest

OPENAI_BODIES = (ChatRequest, CompletionRequest, ResponsesRequest)


def create_router(intake: Intake) -> APIRouter:
    router, gate, started = APIRouter(), intake.gate, int(time.time())

    def describe(request: Request, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "chiasm",
            "max_model_len": intake.context(request),
            "parent": intake.names[0] if name in intake.settings.lora else None,
        }

    @router.get("/v1/models")
    async def list_models(request: Request) -> dict[str, Any]:
        gate.tenant(request)
        return {"object": "list", "data": [describe(request, name) for name in intake.names]}

    @router.get("/v1/models/{name:path}")
    async def get_model(request: Request, name: str) -> dict[str, Any]:
        gate.tenant(request)
        return describe(request, intake.served(name))

    @router.post("/v1/chat/completions", openapi_extra=documented_body(ChatRequest))
    async def chat_completions(request: Request) -> Response:
        async with gate.admit(request) as ticket:
            body, chat = await intake.read(request, ticket, ChatRequest, ChatRequest.chat)
            answer = await while_connected(request.receive, pipeline_of(request).start(chat, ticket))
            reply = ChatReply(answer, chat.model, body.tile_map, body.include_reasoning)
            if body.stream:
                return intake.stream(ticket, reply.events(body.stream_options.include_usage))
            return await intake.whole(request, reply.whole())

    @router.post("/v1/completions", openapi_extra=documented_body(CompletionRequest))
    async def completions(request: Request) -> Response:
        async with gate.admit(request) as ticket:
            body, chats = await intake.read(request, ticket, CompletionRequest, CompletionRequest.chats)
            with renamed({"messages": "prompt"}):
                starts = together(pipeline_of(request).start(chat, ticket) for chat in chats)
                answers = await while_connected(request.receive, starts)
            reply = CompletionReply(answers, chats[0].model, body)
            if body.stream:
                return intake.stream(ticket, reply.events())
            return await intake.whole(request, reply.whole())

    @router.post("/v1/responses", openapi_extra=documented_body(ResponsesRequest))
    async def responses(request: Request) -> Response:
        async with gate.admit(request) as ticket:
            body, chat = await intake.read(request, ticket, ResponsesRequest, ResponsesRequest.chat)
            with renamed({"messages": "input", "reasoning_effort": "reasoning.effort"}):
                answer = await while_connected(request.receive, pipeline_of(request).start(chat, ticket))
            reply = ResponsesReply(answer, chat.model, body.echo(), body.toolbox)
            if body.stream:
                return intake.stream(ticket, reply.events())
            return await intake.whole(request, reply.whole())

    return router
