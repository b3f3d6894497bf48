"""/tokenize and /detokenize, which take vLLM's bodies and llama.cpp's."""

import asyncio
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from chiasm_core.errors import RequestError
from chiasm_gateway.admission import RequestContext
from chiasm_gateway.api.common.endpoint import Endpoint, renamed_fields
from chiasm_gateway.api.common.fields import Fields, at_most
from chiasm_gateway.api.common.replies import Json, spelling
from chiasm_gateway.api.openai.chat_request import ChatMessage, ChatRequest
from chiasm_gateway.conversation import BarePrompt, Chat
from chiasm_gateway.media.preprocessing import PlannedImage
from chiasm_gateway.media.video.planning import PlannedVideo
from chiasm_gateway.serving.pipeline import Pipeline
from chiasm_gateway.serving.sampling import check_ids


class TokenizeRequest(ChatRequest):
    messages: Annotated[list[ChatMessage], at_most("max_messages", "messages")] = Field([])
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    # llama.cpp's names
    content: str | None = None
    add_special: bool = False

    def chat(self) -> Chat:
        if [bool(self.messages), self.prompt is not None, self.content is not None].count(True) != 1:
            raise RequestError("send either at least one message or a `prompt`.", "messages")
        if self.prompt is not None:
            return replace(super().chat(), bare=BarePrompt(self.prompt, self.add_special_tokens is not False))
        if self.content is not None:
            return replace(super().chat(), bare=BarePrompt(self.content, self.add_special))
        if self.add_special_tokens:
            raise RequestError("this is for a `prompt`. The chat template writes them.", "add_special_tokens")
        return super().chat()


class DetokenizeRequest(Fields):
    model: str | None = None
    tokens: list[int]


def cost_of(image: PlannedImage) -> Json:
    cost = {
        "param": image.where,
        "page": image.page.index + 1,
        "width": image.page.width,
        "height": image.page.height,
        "tiles": len(image.layout.tiles),
        "tokens": sum(piece.count for piece in image.layout.pieces),
    }
    if isinstance(image, PlannedVideo):
        cost |= {"frames": len(image.frames), "duration": image.clip.duration}
    return cost


async def tokenize(pipeline: Pipeline, body: TokenizeRequest, ctx: RequestContext) -> Json:
    """The tokens and tiles that a chat request or a prompt would take. The model does not run."""
    chat = await asyncio.to_thread(body.chat)
    with renamed_fields({"messages": "prompt"} if chat.bare else {}):
        tokens, images = await pipeline.tokenize(chat, ctx)
    costs = [cost_of(image) for image in images]
    reply = {
        "count": len(tokens),
        "max_model_len": pipeline.max_model_len,
        "fits": len(tokens) < pipeline.max_model_len,
        "tiles": sum(image["tiles"] for image in costs),
        "images": costs,
        "tokens": tokens,
    }
    if body.return_token_strs:
        prompter = pipeline.model.prompter
        reply["token_strs"] = await asyncio.to_thread(lambda: [spelling(prompter, t) for t in tokens])
    return reply


async def detokenize(pipeline: Pipeline, body: DetokenizeRequest, _: RequestContext) -> Json:
    """The text of token ids, with special tokens spelled out."""
    check_ids(body.tokens, pipeline.model.vocabulary, "tokens")
    text = await asyncio.to_thread(pipeline.model.prompter.detokenize, body.tokens)
    return {"prompt": text, "content": text}  # vLLM's name for it, and llama.cpp's


ENDPOINTS = (
    Endpoint("/tokenize", TokenizeRequest, tokenize),
    Endpoint("/detokenize", DetokenizeRequest, detokenize),
)
