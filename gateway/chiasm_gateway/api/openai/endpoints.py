"""OpenAI's chat completions, completions and responses."""

import asyncio
from functools import partial

from chiasm_core.protocol.messages import Priority
from chiasm_core.tasks import together
from chiasm_gateway.admission import RequestContext
from chiasm_gateway.api.common.endpoint import Endpoint
from chiasm_gateway.api.openai.chat_reply import ChatReply
from chiasm_gateway.api.openai.chat_request import ChatRequest
from chiasm_gateway.api.openai.completion_reply import CompletionReply
from chiasm_gateway.api.openai.completion_request import CompletionRequest
from chiasm_gateway.api.openai.responses_reply import ResponsesReply
from chiasm_gateway.api.openai.responses_request import ResponsesRequest
from chiasm_gateway.api.openai.stored_responses import load_conversation, save
from chiasm_gateway.serving.pipeline import Pipeline


async def chat_completions(pipeline: Pipeline, body: ChatRequest, ctx: RequestContext) -> ChatReply:
    return ChatReply(await pipeline.generate(await asyncio.to_thread(body.chat), ctx), body)


async def completions(pipeline: Pipeline, body: CompletionRequest, ctx: RequestContext) -> CompletionReply:
    chats = await asyncio.to_thread(body.chats)
    return CompletionReply(await together(pipeline.generate(chat, ctx) for chat in chats), body)


async def responses(pipeline: Pipeline, body: ResponsesRequest, ctx: RequestContext) -> ResponsesReply:
    store = pipeline.responses
    conversation = await load_conversation(store, body, ctx)
    chat = await asyncio.to_thread(body.chat, conversation.history, conversation.input)
    answer = await pipeline.generate(chat, ctx)
    # By default a batch's responses are not stored, since they would evict the conversations of live agents.
    is_wanted = ctx.priority == Priority.LIVE if body.store is None else body.store
    saver = partial(save, store, ctx.tenant, conversation, list(answer.tiles.manifests))
    return ResponsesReply(answer, body, saver if is_wanted and store.settings.store_responses else None)


CHAT_COMPLETIONS = Endpoint("/v1/chat/completions", ChatRequest, chat_completions, "chat")
ENDPOINTS = (
    CHAT_COMPLETIONS,
    Endpoint("/v1/completions", CompletionRequest, completions, "text_completion", {"messages": "prompt"}),
    Endpoint(
        "/v1/responses",
        ResponsesRequest,
        responses,
        "chat",
        {"messages": "input", "reasoning_effort": "reasoning.effort"},
    ),
)
