"""The path of an embedding or scoring request through the gateway. Each input or pair is one sequence."""

import asyncio
import time
from contextlib import aclosing
from dataclasses import dataclass, replace

import numpy as np

from chiasm_core.errors import RequestError, TooLarge, Unprocessable
from chiasm_core.protocol.messages import GenerateRequest, PoolingMethod, PoolingParams, SamplingParams
from chiasm_core.tasks import together
from chiasm_core.telemetry import RequestRecord, current, note_stage, stage
from chiasm_gateway import metrics
from chiasm_gateway.admission import RequestContext
from chiasm_gateway.clients.sequences import Sequences
from chiasm_gateway.conversation import Attachment, Input, Message, Pooling, Usage
from chiasm_gateway.media.tiles import IMAGES_AT_ONCE
from chiasm_gateway.prompt.length import refuse_too_much_text
from chiasm_gateway.serving.pipeline import Pipeline
from chiasm_gateway.serving.pooling_prompts import Prompt, PromptWriter, ReadInput
from chiasm_gateway.serving.tasks import require_task

# How many of one request's sequences are at the decoders at a time: enough to fill a step.
TEXTS_IN_FLIGHT, IMAGES_IN_FLIGHT = 128, 16
TOKEN_BYTES = 40  # of memory, for each token of a prompt
REPLY_VALUE_BYTES = 64  # of memory, for a vector's value as a Python float and then as JSON


@dataclass(frozen=True)
class Pooled:
    values: list[np.ndarray]  # each input's vector or [tokens, width] vectors, or each pair's score
    usage: Usage


def normalized(vectors: np.ndarray) -> np.ndarray:
    result: np.ndarray = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)
    return result


def max_sim(query: np.ndarray, document: np.ndarray) -> np.ndarray:
    """The sum of each query vector's best cosine with the document's. For one vector each, their cosine."""
    return np.asarray((normalized(query) @ normalized(document).T).max(1).sum())


class PoolingRun:
    """Serves one request. Every input is read and checked before any image is decoded."""

    def __init__(self, pipeline: Pipeline, request: Pooling, ctx: RequestContext) -> None:
        require_task(pipeline.model.task, "embed", "token_embed", "score")
        assert pipeline.model.pooling
        self.pipeline = pipeline
        self.config = pipeline.model.pooling
        self.width = self.config.projection or len(self.config.score_tokens) or pipeline.model.hidden_width
        self.request = request
        self.ctx = ctx
        self.writer = PromptWriter(pipeline.model, self.config, request, pipeline.max_model_len)
        self.preprocessing = asyncio.Semaphore(IMAGES_AT_ONCE)
        self.usages: list[Usage] = []

    async def embed(self, inputs: list[Input], per_token: bool = False) -> Pooled:
        dimensions, normalize = self.request.dimensions, self.request.activation
        if dimensions and dimensions > self.width:
            raise RequestError(f"this model's vectors have only {self.width} dimensions.", "dimensions")
        prompts = await self._prompts([[each] for each in await self._read(inputs)])
        outputs = await self._run(prompts, "all" if per_token else self.config.method, REPLY_VALUE_BYTES)
        vectors = [(rows if per_token else rows[0])[..., :dimensions] for rows in outputs]
        if self.config.normalize if normalize is None else normalize:
            vectors = await asyncio.to_thread(lambda: [*map(normalized, vectors)])
        return Pooled(vectors, self._usage())

    async def score(self, inputs: list[Input], pairs: list[tuple[int, int]]) -> Pooled:
        """Each pair indexes a query and a document in `inputs`, which an embedder embeds only once."""
        read = await self._read(inputs)
        if self.config.task != "score":
            rows = await self._run(await self._prompts([[each] for each in read]), self.config.method)
            scores = await asyncio.to_thread(lambda: [max_sim(rows[q], rows[d]) for q, d in pairs])
            return Pooled(scores, self._usage())
        outputs = await self._run(await self._prompts([[read[q], read[d]] for q, d in pairs]), "last")
        logits = np.array([true - sum(false) for [[true, *false]] in outputs], np.float64)
        scores = list(logits if self.request.activation is False else np.exp(-np.logaddexp(0, -logits)))
        return Pooled(scores, self._usage())

    async def _read(self, inputs: list[Input]) -> list[ReadInput]:
        """Reads all inputs' files as one conversation's, so that the limits apply to the whole request."""
        chat = replace(self.request.chat, messages=[message for x in inputs for message in x.messages])
        refuse_too_much_text(chat, self.pipeline.max_model_len)
        messages, images = await self.pipeline.read_media(chat, self.ctx)
        remaining, read = iter(messages), []
        for each in inputs:
            own = {part.where for part in attachments(each.messages)}
            own_images = [image for image in images if image.where in own]
            read.append(ReadInput(each, [next(remaining) for _ in each.messages], own_images))
        return read

    async def _prompts(self, groups: list[list[ReadInput]]) -> list[Prompt]:
        prompts = []
        with stage("tokenize"):
            for group in groups:
                prompts.append(await asyncio.to_thread(self.writer.write, group))
                self._charge(TOKEN_BYTES * len(prompts[-1].tokens), TOKEN_BYTES * self.writer.total_tokens)
        return prompts

    def _charge(self, size: int, total: int) -> None:
        if total > (limit := int(self.pipeline.settings.max_queued_bytes)):
            raise TooLarge(
                f"These inputs and their vectors need at least {total} bytes of memory, and the limit is "
                f"{limit} (--max-queued-bytes). Send fewer at a time."
            )
        self.ctx.charge(size)

    async def _run(
        self, prompts: list[Prompt], method: PoolingMethod, value_bytes: int = 4
    ) -> list[np.ndarray]:
        """Each prompt's [rows, width] output: a row for each token with `all`, and otherwise one."""
        size = value_bytes * self.width * (self.writer.total_tokens if method == "all" else len(prompts))
        self._charge(size, size)
        name, record = self.pipeline.settings.model_names[0], current.get() or RequestRecord("")
        self.ctx.held.callback(lambda: metrics.count_usage(name, record, self._usage()))
        has_images, started = any(prompt.images for prompt in prompts), time.perf_counter()
        slots = asyncio.Semaphore(IMAGES_IN_FLIGHT if has_images else TEXTS_IN_FLIGHT)

        async def run(prompt: Prompt) -> np.ndarray:
            async with slots:
                return await self._sequence(prompt, method, is_first=prompt is prompts[0])

        outputs = await together(map(run, prompts))
        note_stage("prefill", time.perf_counter() - started)
        return outputs

    async def _sequence(self, prompt: Prompt, method: PoolingMethod, is_first: bool) -> np.ndarray:
        pipeline, chat = self.pipeline, self.request.chat
        async with self.preprocessing:
            tiles = await pipeline.find_tiles(chat, self.ctx, prompt.images, prompt.tokens)
        request = GenerateRequest(
            tiles.request.scope,
            prompt.tokens,
            spans=[],
            sampling=SamplingParams(max_tokens=0),
            tenant=self.ctx.tenant,
            adapter=pipeline.adapter(chat, "text"),
            pooling=PoolingParams(method, self.config.bidirectional),
        )
        sequences = Sequences(request, tiles, pipeline.encoders, pipeline.decoders)
        sequences.admitted = not is_first  # a full queue refuses a new request, and not the rest of one
        self.ctx.held.push_async_callback(sequences.close)
        async with aclosing(sequences.outputs(0)) as outputs:
            [output] = [output async for output in outputs]
        counts = len(tiles.encoded), sum(map(len, tiles.manifests.values()))
        self.usages.append(Usage(1, len(prompt.tokens), output.cached_tokens, 0, 0, *counts))
        rows = np.frombuffer(output.pooled, "<f4").reshape(-1, self.width)
        if not np.isfinite(rows).all():
            raise Unprocessable("the model's output is not finite. Try another --dtype.", prompt.where)
        return rows

    def _usage(self) -> Usage:
        return Usage(**{name: sum(getattr(x, name) for x in self.usages) for name in Usage.__annotations__})


def attachments(messages: list[Message[Attachment]]) -> list[Attachment]:
    return [part for message in messages for part in message.parts if isinstance(part, Attachment)]
