"""One request, from its messages to the pieces of its answer."""

import asyncio
import hashlib
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace

from chiasm_core.errors import RequestError, TooLarge
from chiasm_core.families.geometry import Layout
from chiasm_core.keys import scope_key
from chiasm_core.messages import Generate, Span
from chiasm_core.settings import Api
from chiasm_core.telemetry import stage
from chiasm_gateway import metrics
from chiasm_gateway.answer import Answer
from chiasm_gateway.clients.decoders import Decoders
from chiasm_gateway.clients.encoders import Encoders
from chiasm_gateway.conversation import Chat, ImageUrl, Message
from chiasm_gateway.images.cutting import Cutting, Picture
from chiasm_gateway.images.pictures import inspect
from chiasm_gateway.images.sources import Sources
from chiasm_gateway.model import Model
from chiasm_gateway.prompt.prompter import too_long
from chiasm_gateway.supply import Supply
from chiasm_gateway.tasks import together

Draw = Callable[[int], None]


class Pipeline:
    def __init__(
        self,
        model: Model,
        settings: Api,
        sources: Sources,
        cutting: Cutting,
        encoders: Encoders,
        decoders: Decoders,
    ) -> None:
        self.model = model
        self.settings = settings
        self.sources = sources
        self.cutting = cutting
        self.encoders = encoders
        self.decoders = decoders

    async def start(self, chat: Chat, tenant: str, draw: Draw, held: AsyncExitStack) -> Answer:
        """Returns at the first token, so whatever refuses a request does so before a header is sent.

        Every limit is checked before a pixel is decoded, and every image decoded before a tile is encoded.
        """
        model = self.model
        if unknown := [token for token in chat.sampling.logit_bias if not 0 <= token < model.vocabulary]:
            raise RequestError(
                f"token {unknown[0]} is not among the model's {model.vocabulary}.", "logit_bias"
            )
        with stage("read"):
            messages, pictures = await self.read_images(chat, draw)
        with stage("tokenize"):
            tokens = await asyncio.to_thread(model.prompter.encode, messages, model.context)
        if len(tokens) >= model.context:
            raise too_long(len(tokens), model.context)
        if not tokens:
            raise RequestError("the prompt is empty.", "messages")

        scope = scope_key(model.fingerprint, "" if self.settings.share_caches else tenant, chat.cache_salt)
        supply = Supply(
            scope, await self.encoders.dtype() if pictures else "", self.cutting, self.encoders, draw
        )
        with stage("cut"):
            await supply.find_manifests(pictures)
        sampling = replace(
            chat.sampling,
            max_tokens=min(chat.sampling.max_tokens, model.context - len(tokens)),
            stop_tokens=[] if chat.ignore_eos else model.prompter.stop_tokens,
        )
        request = Generate(scope, tokens, self.spans(tokens, supply.manifests), sampling)
        waited_since = time.perf_counter()
        answer = Answer(chat, request, supply, self.decoders, model.prompter)
        held.push_async_callback(answer.close)
        await answer.begun()
        held.enter_context(
            metrics.generating(self.settings.model_names[0], waited_since, lambda: answer.usage)
        )
        return answer

    async def read_images(self, chat: Chat, draw: Draw) -> tuple[list[Message[Layout]], list[Picture]]:
        """Reads each image's file and header, and puts its layout in its place."""
        settings, downloaded = self.settings, 0
        urls = [part for message in chat.messages for part in message.parts if isinstance(part, ImageUrl)]
        max_tiles = min(filter(None, (chat.max_tiles, settings.max_tiles)), default=None)

        def check_count(wheres: list[str]) -> None:
            if len(wheres) > settings.max_images:
                limit = f"the limit is {settings.max_images} (--max-images)"
                raise RequestError(
                    f"the request has {len(wheres)} images, and {limit}.", wheres[settings.max_images]
                )

        def plan(url: ImageUrl, data: bytes) -> list[Picture]:
            pages = inspect(data, url.where, settings.max_pixels, settings.max_images)
            digest = hashlib.sha256(data).hexdigest()
            layouts = [self.model.geometry.plan((p.width, p.height), url.detail, max_tiles) for p in pages]
            return [
                Picture(data, digest, p, url.where, layout) for p, layout in zip(pages, layouts, strict=True)
            ]

        async def read(url: ImageUrl) -> list[Picture]:
            def charge(size: int) -> None:
                nonlocal downloaded
                if (downloaded := downloaded + size) > settings.max_body_bytes:
                    limit = f"the limit is {settings.max_body_bytes} (--max-body-bytes)"
                    raise TooLarge(
                        f"the request's images have at least {downloaded} bytes, and {limit}.", url.where
                    )
                draw(size)

            return await asyncio.to_thread(plan, url, await self.sources.read(url.url, url.where, charge))

        check_count([url.where for url in urls])
        files = await together(map(read, urls))
        pictures = [picture for pages in files for picture in pages]
        check_count([picture.where for picture in pictures])
        layouts = ([picture.layout for picture in pages] for pages in files)
        messages = [
            Message(
                m.role,
                [item for part in m.parts for item in ([part] if isinstance(part, str) else next(layouts))],
            )
            for m in chat.messages
        ]
        return messages, pictures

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
