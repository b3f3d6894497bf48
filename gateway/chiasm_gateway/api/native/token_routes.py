"""/tokenize and /detokenize, which take vLLM's bodies and llama.cpp's."""

import asyncio
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from chiasm_core.errors import RequestError
from chiasm_gateway.api.common.body import parse_body
from chiasm_gateway.api.common.fields import Fields, at_most
from chiasm_gateway.api.common.intake import Intake, documented_body, pipeline_of, renamed
from chiasm_gateway.api.common.replies import as_json, spelling
from chiasm_gateway.api.openai.chat_request import ChatMessage, ChatRequest
from chiasm_gateway.conversation import BarePrompt, Chat
from chiasm_gateway.media.cutting import PlannedImage
from chiasm_gateway.media.video.planning import PlannedVideo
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


TOKEN_BODIES = (TokenizeRequest, DetokenizeRequest)


def cost_of(image: PlannedImage) -> dict[str, Any]:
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


def create_token_router(intake: Intake) -> APIRouter:
    router = APIRouter()

    @router.post("/tokenize", openapi_extra=documented_body(TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        """What a chat request or a bare prompt would cost. No image is decoded and nothing is run."""
        async with intake.gate.admit(request) as ticket:
            body, chat = await intake.read(request, ticket, TokenizeRequest, TokenizeRequest.chat)
            with renamed({"messages": "prompt"} if chat.bare else {}):
                tokens, images = await intake.count(request, ticket, chat)
            context, costs = intake.context(request), [cost_of(image) for image in images]
            cost = {
                "count": len(tokens),
                "max_model_len": context,
                "fits": len(tokens) < context,
                "tiles": sum(image["tiles"] for image in costs),
                "images": costs,
                "tokens": tokens,
            }
            if body.return_token_strs:
                prompter = pipeline_of(request).model.prompter
                cost["token_strs"] = await asyncio.to_thread(lambda: [spelling(prompter, t) for t in tokens])
            return as_json(cost)

    @router.post("/detokenize", openapi_extra=documented_body(DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        """The text of token ids, with control tokens spelled out."""
        model = pipeline_of(request).model

        def text_of(raw: bytes) -> str:
            body = parse_body(raw, DetokenizeRequest, intake.settings)
            intake.served(body.model)
            check_ids(body.tokens, model.vocabulary, "tokens")
            return model.prompter.detokenize(body.tokens)

        async with intake.gate.admit(request) as ticket:
            text = await intake.parsed(request, ticket, text_of)
            return as_json({"prompt": text, "content": text})  # vLLM's name, and llama.cpp's

    return router
