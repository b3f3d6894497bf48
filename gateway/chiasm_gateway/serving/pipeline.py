"""The path of a request through the gateway: read its media, tokenize, preprocess, and call a decoder."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from copy import copy
from dataclasses import replace
from typing import Any

from chiasm_core.checkpoint import Part
from chiasm_core.errors import RequestError
from chiasm_core.families.geometry import Layout
from chiasm_core.families.text_only import NO_MEDIA
from chiasm_core.protocol.keys import scope_key
from chiasm_core.protocol.messages import EncodeRequest, GenerateRequest, Priority
from chiasm_core.settings import Api
from chiasm_core.tasks import together
from chiasm_core.telemetry import stage
from chiasm_gateway import metrics
from chiasm_gateway.admission import RequestContext
from chiasm_gateway.answer.choices import Answer
from chiasm_gateway.answer.parsers import parser_for
from chiasm_gateway.answer.validator import Validator
from chiasm_gateway.clients.decoders import Decoders
from chiasm_gateway.clients.encoders import Encoders
from chiasm_gateway.clients.sequences import Sequences
from chiasm_gateway.conversation import Chat, Message
from chiasm_gateway.media.attachments import Attachments
from chiasm_gateway.media.embeddings import count_embeddings
from chiasm_gateway.media.named import NamedMedia
from chiasm_gateway.media.preprocessing import PlannedImage, Preprocessor
from chiasm_gateway.media.tiles import RequestTiles
from chiasm_gateway.media.video.preprocessing import FramePreprocessor
from chiasm_gateway.prompt.kwargs import with_defaults
from chiasm_gateway.prompt.length import refuse_too_much_text, too_long
from chiasm_gateway.prompt.prompter import bare_tokens
from chiasm_gateway.serving.adapter_store import LoadedAdapter
from chiasm_gateway.serving.hints import hint_tokens
from chiasm_gateway.serving.image_window import next_window, windowed
from chiasm_gateway.serving.model import Model
from chiasm_gateway.serving.prefetch import Prefetcher
from chiasm_gateway.serving.response_store import ResponseStore
from chiasm_gateway.serving.sampling import (
    check_ids,
    prompt_logprobs_bytes,
    sampling_for,
    thinking_budget_for,
    with_length_limits,
)
from chiasm_gateway.serving.tasks import require_task
from chiasm_gateway.structured.grammar import GrammarCompiler, build_grammar
from chiasm_gateway.structured.reasoning import reasoning_after

MAX_COUNTED_TOKENS = 2**19  # or two contexts; tokenizing takes memory, so even a token count has a limit


class Pipeline:
    """Serves requests for one model, whichever API they came by."""

    def __init__(
        self,
        model: Model,
        settings: Api,
        named: NamedMedia,
        attachments: Attachments,
        preprocessor: Preprocessor,
        encoders: Encoders,
        decoders: Decoders,
        responses: ResponseStore,
    ) -> None:
        self.model = model
        self.name = settings.model_names[0]
        self.settings = settings
        self.named = named
        self.attachments = attachments
        self.grammars = GrammarCompiler(settings, model.prompter.tool_format)
        self.preprocessor = preprocessor
        self.frames = FramePreprocessor(preprocessor)
        self.encoders = encoders
        self.decoders = decoders
        self.responses = responses
        self.prefetcher = Prefetcher(self.generate)

    def with_adapter(self, adapter: LoadedAdapter) -> "Pipeline":
        """This pipeline for one live adapter, which its requests keep even if it is unloaded meanwhile."""
        twin = copy(self)
        twin.model = replace(self.model, adapters={adapter.name: adapter})
        twin.prefetcher = copy(self.prefetcher)
        twin.prefetcher.generate = twin.generate
        return twin

    @property
    def max_model_len(self) -> int:
        """The context that every ready decoder has room for."""
        return self.decoders.context(self.model.context)

    async def generate(self, chat: Chat, ctx: RequestContext) -> Answer:
        """Starts generation and returns at the first token, so that any error can still be an HTTP status.

        An image becomes tiles, the vision tower's inputs. A tile's key is a hash of its pixels, and an
        image's manifest lists its tiles' keys. The decoder is called first, with the tokens and the keys, and
        fetches the embeddings that its prefix cache does not cover. Only if no cache has them does it ask the
        gateway, through `needs_pixels`, to send the pixels to an encoder (see `Sequences._attempt`).

        Cheap checks come first: all limits before a pixel is decoded, and decoding before a tile is encoded.
        """
        model = self.model
        require_task(model.task, "generate")
        context = self.max_model_len
        sampling = await sampling_for(chat, model)
        compiled = await self.grammars.compile(chat)
        tokens, images = await self._prompt(chat, ctx, context)
        if len(tokens) + min(1, sampling.max_tokens) > context:
            raise too_long(len(tokens), context)
        if not tokens:
            raise RequestError("the prompt is empty.", "messages")
        ctx.charge(prompt_logprobs_bytes(chat, len(tokens)))
        markers = None if chat.bare else model.prompter.reasoning_markers  # completions are not parsed
        reasoning = reasoning_after(markers, tokens, model.prompter.bytes_of)
        grammar = build_grammar(chat, model.prompter.tool_format, compiled, reasoning)
        thinking_budget = thinking_budget_for(chat, model.prompter, tokens)

        read_hint = hint_tokens(chat, images, self.attachments.pdfs, model, ctx.tenant)
        work: list[Coroutine[Any, Any, Any]] = [self.find_tiles(chat, ctx, images, tokens), read_hint]
        tiles, hint = await together(work)
        sampling = replace(sampling, grammar=grammar, thinking_budget=thinking_budget)
        sampling = with_length_limits(sampling, model.generation_config, len(tokens), context)
        turn_ends = [index + 1 for index, token in enumerate(tokens) if token in model.prompter.stop_tokens]
        request = GenerateRequest(
            tiles.request.scope,
            tokens,
            spans=[],  # filled in for each attempt, since a failover can change the tiles' keys
            sampling=sampling,
            tenant=ctx.tenant,
            adapter=self.adapter(chat, "text"),
            turn_ends=turn_ends,
            prompt_logprobs=chat.prompt_logprobs,
            hint=hint,
        )
        waited_since = time.perf_counter()
        parsers = [
            parser_for(chat, model.prompter, compiled.arguments, reasoning) for _ in range(chat.choices)
        ]
        validator = Validator(self.grammars.sandbox, compiled.expected)
        sequences = Sequences(request, tiles, self.encoders, self.decoders)
        answer = Answer(chat, sequences, model.prompter, parsers, validator)
        ctx.held.push_async_callback(answer.close)
        await answer.wait_for_first_token()
        if chat.keep_images and ctx.priority == Priority.LIVE:
            ctx.held.callback(self._prefill_next_window, answer, ctx)
        ctx.held.enter_context(metrics.generating(self.name, waited_since, lambda: answer.usage))
        return answer

    def _prefill_next_window(self, answer: Answer, ctx: RequestContext) -> None:
        is_finished = answer.transcript and answer.transcript[-1].finish
        if is_finished and (following := next_window(answer.chat, answer.transcript)):
            self.prefetcher.start(following, ctx)

    async def tokenize(self, chat: Chat, ctx: RequestContext) -> tuple[list[int], list[PlannedImage]]:
        """The prompt's tokens and images, even if they exceed the context. No image is decoded."""
        limit = max(MAX_COUNTED_TOKENS, 2 * self.max_model_len)
        try:
            return await self._prompt(chat, ctx, limit)
        except RequestError as error:
            if error.code == "context_length_exceeded":
                raise too_long(f"at least {limit}", self.max_model_len) from None
            raise

    async def _prompt(
        self, chat: Chat, ctx: RequestContext, limit: int
    ) -> tuple[list[int], list[PlannedImage]]:
        """The prompt's tokens and its images, from their headers alone. Gives up far past `limit` tokens."""
        if chat.bare:
            with stage("tokenize"):
                tokens = await asyncio.to_thread(bare_tokens, chat.bare, self.model.prompter, limit)
            check_ids(tokens, self.model.vocabulary, "prompt")
            return tokens, []
        refuse_too_much_text(chat, limit)
        messages, images = await self.read_media(windowed(chat), ctx)
        with stage("tokenize"):
            options = with_defaults(chat.options, self.settings.default_chat_template_kwargs)
            tokens = await asyncio.to_thread(self.model.prompter.encode, messages, limit, chat.tools, options)
        return tokens, images

    async def preprocess(
        self, chat: Chat, ctx: RequestContext, check: Callable[[list[PlannedImage]], None]
    ) -> RequestTiles:
        """Preprocesses the images without a prompt. `check` may refuse them before any is decoded."""
        _, images = await self.read_media(chat, ctx)
        check(images)
        embeddings = sum(count_embeddings(image.layout) for image in images)
        tiles = await self._new_tiles(chat, ctx, images)
        with stage("cut"):
            await tiles.find_manifests(images, list(range(embeddings)))
        return tiles

    async def find_tiles(
        self, chat: Chat, ctx: RequestContext, images: list[PlannedImage], tokens: list[int]
    ) -> RequestTiles:
        """The tiles of a prompt's images. Only the images that no cache knows are decoded."""
        tiles = await self._new_tiles(chat, ctx, images)
        placeholders = self.model.prompter.placeholder, self.model.prompter.video_placeholder
        positions = [index for index, token in enumerate(tokens) if token in placeholders]
        with stage("cut"):  # image preprocessing: decoding, resizing and splitting into tiles
            await tiles.find_manifests(images, positions)
        return tiles

    async def read_media(
        self, chat: Chat, ctx: RequestContext
    ) -> tuple[list[Message[Layout]], list[PlannedImage]]:
        if chat.attachments and not self.model.takes_images:
            raise RequestError(NO_MEDIA, chat.attachments[0].where)
        with stage("read"):
            resolved = await self.named.resolve(chat, ctx.tenant, ctx.charge)
            geometry = await self.model.geometries.of(chat)
            messages, images = await self.attachments.read(resolved, geometry, ctx)
            if geometry is not self.model.geometry:
                self.model.geometries.check(images)
            if ctx.priority != Priority.IDLE:  # it repeats an older request, whose uuids may have moved on
                await self.named.keep(chat, images, ctx.tenant)
        return messages, images

    async def _new_tiles(self, chat: Chat, ctx: RequestContext, images: list[PlannedImage]) -> RequestTiles:
        cache_owner = "" if self.settings.share_caches else ctx.tenant
        scope = scope_key(self.model.fingerprint, cache_owner, chat.cache_salt)
        request = EncodeRequest(scope, {}, ctx.tenant, self.adapter(chat, "vision"))
        dtype = await self.encoders.dtype() if images else ""
        return RequestTiles(request, dtype, self.preprocessor, self.frames, ctx)

    def adapter(self, chat: Chat, part: Part) -> str:
        """The fingerprint of the request's adapter, if it changes that part of the model."""
        adapter = self.model.adapters.get(chat.model)
        return adapter.fingerprint if adapter and adapter.touches(part) else ""
