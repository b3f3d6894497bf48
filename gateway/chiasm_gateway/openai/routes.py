"""The routes under /v1."""

import asyncio
import time
from contextlib import AsyncExitStack
from typing import Any

from fastapi import APIRouter, Request, Response

from chiasm_core.budget import Budget
from chiasm_core.errors import NotFound
from chiasm_core.http import Stream, read_body, while_connected
from chiasm_core.settings import Api
from chiasm_gateway import metrics
from chiasm_gateway.access import ApiKeys
from chiasm_gateway.openai.body import parse_body
from chiasm_gateway.openai.chat_reply import ChatReply
from chiasm_gateway.openai.chat_request import ChatRequest
from chiasm_gateway.pipeline import Pipeline

SCHEMAS = "#/components/schemas/"


def documented_body(kind: type) -> dict[str, Any]:
    """For the OpenAPI document. Routes read their own bodies, so that limits apply before parsing."""
    content = {"application/json": {"schema": {"$ref": SCHEMAS + kind.__name__}}}
    return {"requestBody": {"required": True, "content": content}}


def body_schemas() -> dict[str, Any]:
    schema = ChatRequest.model_json_schema(ref_template=SCHEMAS + "{model}")
    return {**schema.pop("$defs"), ChatRequest.__name__: schema}


def create_router(settings: Api, context: int) -> APIRouter:
    router, keys, started = APIRouter(prefix="/v1"), ApiKeys(settings.api_key), int(time.time())
    places = Budget(settings.max_requests, "requests", keys.tenants)
    memory = Budget(settings.max_queued_bytes, "bytes of requests", keys.tenants)
    metrics.REQUESTS.set_function(places.held.total)
    metrics.BYTES.set_function(memory.held.total)

    def tenant_of(request: Request) -> str:
        return keys.tenant(request.headers.get("authorization", ""))

    def describe(name: str) -> dict[str, Any]:
        if name not in settings.model_names:
            served = ", ".join(settings.model_names)
            raise NotFound(
                f"{name[:200]!r} is not served here. This server has {served}.", "model", "model_not_found"
            )
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "chiasm",
            "max_model_len": context,
        }

    @router.get("/models")
    async def list_models(request: Request) -> dict[str, Any]:
        tenant_of(request)
        return {"object": "list", "data": [describe(name) for name in settings.model_names]}

    @router.get("/models/{name:path}")
    async def get_model(request: Request, name: str) -> dict[str, Any]:
        tenant_of(request)
        return describe(name)

    @router.post("/chat/completions", openapi_extra=documented_body(ChatRequest))
    async def chat_completions(request: Request) -> Response:
        tenant = tenant_of(request)
        pipeline: Pipeline = request.state.pipeline
        async with AsyncExitStack() as held:
            held.enter_context(places.account(tenant))(1)
            draw = held.enter_context(memory.account(tenant))
            raw = await read_body(
                request, settings.max_body_bytes, "--max-body-bytes", draw, settings.send_seconds
            )
            body = await asyncio.to_thread(parse_body, raw, ChatRequest, settings)
            del raw
            name = describe(body.model or settings.model_names[0])["id"]
            answer = await while_connected(request.receive, pipeline.start(body.chat(), tenant, draw, held))
            reply = ChatReply(answer, name)
            if body.stream:
                events = reply.events(body.stream_options.include_usage)
                return Stream(events, "text/event-stream", settings.send_seconds, held.pop_all())
            return Response(
                await while_connected(request.receive, reply.whole()), media_type="application/json"
            )

    return router
