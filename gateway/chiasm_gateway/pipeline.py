"""One request, from its messages to the pieces of its answer."""

import asyncio
import time
from dataclasses import replace

from chiasm_core.checkpoint import PARTS
from chiasm_core.errors import RequestError
from chiasm_core.keys import scope_key
from chiasm_core.messages import Encode, Generate, Span
from chiasm_core.settings import Api
from chiasm_core.telemetry import stage
from chiasm_gateway import metrics
from chiasm_gateway.answer import Answer
from chiasm_gateway.attachments import Attachments
from chiasm_gateway.clients.decoders import Decoders
from chiasm_gateway.clients.encoders import Encoders
from chiasm_gateway.conversation import Chat
from chiasm_gateway.gate import Ticket
from chiasm_gateway.grammar import Grammars
from chiasm_gateway.images.cutting import Cutting, Picture
from chiasm_gateway.model import Model
from chiasm_gateway.prompt.length import too_long
from chiasm_gateway.prompt.tool_turns import write_prompt
from chiasm_gateway.supply import Supply


class Pipeline:
    def __init__(
        self,
        model: Model,
        settings: Api,
        attachments: Attachments,
        cutting: Cutting,
        encoders: Encoders,
        decoders: Decoders,
    ) -> None:
        self.model = model
        self.settings = settings
        self.attachments = attachments
        self.grammars = Grammars(settings, model.prompter.calls)
        self.cutting = cutting
        self.encoders = encoders
        self.decoders = decoders

    async def start(self, chat: Chat, ticket: Ticket) -> Answer:
        """Returns at the first token, so whatever refuses a request does so before a header is sent.

        Every limit is checked before a pixel is decoded, and every image decoded before a tile is encoded.
        """
        model, tenant, held = self.model, ticket.tenant, ticket.held
        if unknown := [token for token in chat.sampling.logit_bias if not 0 <= token < model.vocabulary]:
            raise RequestError(
                f"token {unknown[0]} is not among the model's {model.vocabulary}.", "logit_bias"
            )
        grammar = await self.grammars.of(chat)
        tokens, pictures = await self.prompt(chat, ticket, model.context)
        if len(tokens) >= model.context:
            raise too_long(len(tokens), model.context)
        if not tokens:
            raise RequestError("the prompt is empty.", "messages")

        scope = scope_key(model.fingerprint, "" if self.settings.share_caches else tenant, chat.cache_salt)
        adapter, dtype = model.adapters.get(chat.model), await self.encoders.dtype() if pictures else ""
        for_tiles, for_text = (adapter.fingerprint if adapter and adapter.touches(x) else "" for x in PARTS)
        supply = Supply(Encode(scope, {}, tenant, for_tiles), dtype, self.cutting, self.encoders, ticket)
        with stage("cut"):
            await supply.find_manifests(pictures)
        sampling = replace(
            chat.sampling,
            max_tokens=min(chat.sampling.max_tokens, model.context - len(tokens)),
            stop_tokens=[] if chat.ignore_eos and not grammar else model.prompter.stop_tokens,
            grammar=grammar,
        )
        spans = self.spans(tokens, supply.manifests)
        request = Generate(scope, tokens, spans, sampling, tenant=tenant, adapter=for_text)
        waited_since = time.perf_counter()
        answer = Answer(chat, request, supply, self.decoders, model.prompter)
        held.push_async_callback(answer.close)
        await answer.begun()
        held.enter_context(
            metrics.generating(self.settings.model_names[0], waited_since, lambda: answer.usage)
        )
        return answer

    async def prompt(self, chat: Chat, ticket: Ticket, limit: int) -> tuple[list[int], list[Picture]]:
        """The prompt and its pictures, of which only the sizes are known. One far past `limit` is refused."""
        with stage("read"):
            messages, pictures = await self.attachments.read(chat, ticket.tenant, ticket.draw)
        with stage("tokenize"):
            tokens = await asyncio.to_thread(write_prompt, self.model.prompter, messages, chat.tools, limit)
        return tokens, pictures

    def spans(self, tokens: list[int], manifests: dict[Picture, list[str]]) -> list[Span]:
        """Gives each run of placeholders its rows."""
        places = [
            position for position, token in enumerate(tokens) if token == self.model.prompter.placeholder
        ]
        pieces = [
            (piece, keys[piece.tile])
            for picture, keys in manifests.items()
            for piece in picture.layout.pieces
        ]
        if len(places) != (rows := sum(piece.count for piece, _ in pieces)):
            raise RequestError(
                f"the prompt has {len(places)} image placeholders for {rows} rows.", "messages"
            )
        spans, used = [], 0
        for piece, tile in pieces:
            spans.append(
                Span(places[used], tile, piece.first_row, piece.count, self.model.geometry.bidirectional)
            )
            used += piece.count
        return spans
