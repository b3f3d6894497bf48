"""Anthropic's Messages API and its token count."""

import asyncio
from functools import partial

from chiasm_gateway.admission import RequestContext
from chiasm_gateway.api.anthropic.reply import MessagesReply, error_of
from chiasm_gateway.api.anthropic.request import MessagesRequest
from chiasm_gateway.api.common.endpoint import Endpoint
from chiasm_gateway.api.common.replies import Json
from chiasm_gateway.serving.pipeline import Pipeline


async def messages(pipeline: Pipeline, body: MessagesRequest, ctx: RequestContext) -> MessagesReply:
    return MessagesReply(await pipeline.generate(await asyncio.to_thread(body.chat), ctx), body)


async def count_tokens(pipeline: Pipeline, body: MessagesRequest, ctx: RequestContext) -> Json:
    tokens, _ = await pipeline.tokenize(await asyncio.to_thread(body.chat), ctx)
    return {"input_tokens": len(tokens)}


anthropic_endpoint = partial(
    Endpoint,
    field_names={"reasoning_effort": "output_config.effort"},
    error_body=error_of,
    request_id_header="request-id",
)
ENDPOINTS = (
    anthropic_endpoint("/v1/messages", MessagesRequest, messages, "chat"),
    anthropic_endpoint("/v1/messages/count_tokens", MessagesRequest, count_tokens),
)
