"""OpenAI's /v1/embeddings, vLLM's /pooling and Cohere's /v2/embed."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
import pybase64
from pydantic import AliasChoices, Field

from chiasm_core.errors import RequestError
from chiasm_gateway.admission import RequestContext
from chiasm_gateway.api.common.endpoint import Endpoint
from chiasm_gateway.api.common.fields import at_most, refused
from chiasm_gateway.api.common.replies import Json
from chiasm_gateway.api.openai.chat_request import ChatMessage
from chiasm_gateway.api.search.inputs import Item, Items, PoolingFields, usage_fields
from chiasm_gateway.conversation import Ending, Input, Kind, Pooling
from chiasm_gateway.serving.pipeline import Pipeline
from chiasm_gateway.serving.pooling import PoolingRun
from chiasm_gateway.serving.tasks import require_task

# The values of Cohere's and Voyage's `input_type`, and of Jina's `task`.
KINDS: dict[str, Kind | None] = {
    **dict.fromkeys(["query", "search_query", "retrieval.query"], "query"),
    **dict.fromkeys(["document", "passage", "search_document", "retrieval.passage", "image"], "document"),
    **dict.fromkeys(["classification", "clustering", "text-matching", "embed", "token_embed", ""]),
}


def kind_of(name: str, where: str) -> Kind | None:
    if name not in KINDS:
        raise RequestError(f"{name[:40]!r} is none of {', '.join(filter(None, KINDS))}.", where)
    return KINDS[name]


def as_base64(values: np.ndarray, dtype: str = "<f4") -> str:
    return pybase64.b64encode_as_string(values.astype(dtype).tobytes())


class EmbeddingRequest(PoolingFields):
    input: Items = Field([])
    messages: Annotated[list[ChatMessage], at_most("max_messages", "messages")] = Field([])
    input_type: str = ""
    task: str = ""
    dimensions: int | None = Field(None, ge=1)
    encoding_format: Literal["float", "base64"] = Field(
        "float", validation_alias=AliasChoices("encoding_format", "embedding_type")
    )
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    return_multivector: Annotated[Any, refused("/pooling gives a vector for each token")] = None
    late_chunking: Annotated[Any, refused("this is not supported. Each input is embedded alone")] = None

    def inputs(self) -> list[Input]:
        if bool(self.input) == bool(self.messages):
            raise RequestError("send either `messages` or at least one input.", "input")
        kind = kind_of(self.input_type, "input_type") or kind_of(self.task, "task")
        if self.messages:
            return [Item.model_construct(messages=self.messages).input("messages", kind)]
        return [item.input(f"input[{n}]", kind) for n, item in enumerate(self.input)]

    def pooling(self) -> Pooling:
        endings: dict[bool | None, Ending] = {True: "new_turn", False: "closed"}
        ending = "open" if self.continue_final_message else endings.get(self.add_generation_prompt)
        return replace(super().pooling(), dimensions=self.dimensions, ending=ending)

    def encoded(self, values: np.ndarray) -> Any:
        if self.encoding_format == "float":
            return values.tolist()
        order = ">" if self.endianness == "big" else "<"
        return as_base64(values, order + ("f2" if self.embed_dtype == "float16" else "f4"))


async def list_vectors(
    pipeline: Pipeline,
    body: EmbeddingRequest,
    ctx: RequestContext,
    entry: Callable[[np.ndarray], Json],
    per_token: bool,
) -> Json:
    run = PoolingRun(pipeline, body.pooling(), ctx)
    pooled = await run.embed(await asyncio.to_thread(body.inputs), per_token)
    data = await asyncio.to_thread(lambda: [{"index": n, **entry(x)} for n, x in enumerate(pooled.values)])
    head = {"id": f"embd-{ctx.id}", "object": "list", "created": int(time.time()), "model": body.model}
    return head | {"data": data, "usage": usage_fields(pooled.usage)}


async def embeddings(pipeline: Pipeline, body: EmbeddingRequest, ctx: RequestContext) -> Json:
    """One vector for each input."""
    require_task(pipeline.model.task, "embed")
    if body.task == "token_embed":
        raise RequestError("/pooling gives a vector for each token.", "task")
    return await list_vectors(
        pipeline, body, ctx, lambda vector: {"object": "embedding", "embedding": body.encoded(vector)}, False
    )


async def pooling(pipeline: Pipeline, body: EmbeddingRequest, ctx: RequestContext) -> Json:
    """The model's own output for each input or, with `task: "token_embed"`, a vector for each token."""
    require_task(task := pipeline.model.task, "embed", "embed" if body.task == "embed" else "token_embed")

    def entry(values: np.ndarray) -> Json:
        return {"object": "pooling", "data": body.encoded(values), "shape": values.shape}

    return await list_vectors(pipeline, body, ctx, entry, per_token="token_embed" in (task, body.task))


COHERE_TYPES: dict[str, Callable[[np.ndarray], Any]] = {
    "float": np.ndarray.tolist,
    "base64": as_base64,
    "ubinary": lambda vector: np.packbits(vector >= 0).tolist(),
    "binary": lambda vector: (np.packbits(vector >= 0).astype(int) - 128).tolist(),
}


class CohereEmbedRequest(PoolingFields):
    texts: Annotated[list[str], at_most("max_messages", "inputs")] = Field([])
    images: Annotated[list[str], at_most("max_images", "images")] = Field([])
    inputs: Items = Field([])
    input_type: str = ""
    # Cohere's int8 and uint8 need ranges from a calibration, which no checkpoint has.
    embedding_types: list[Literal["float", "base64", "binary", "ubinary"]] = Field([])
    output_dimension: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)

    def all_inputs(self) -> list[Input]:
        given = {
            "texts": [Item.model_validate(text) for text in self.texts],
            "images": [Item(image=[url]) for url in self.images],
            "inputs": self.inputs,
        }
        if sum(map(bool, given.values())) != 1:
            raise RequestError("send exactly one of `texts`, `images` and `inputs`.", "texts")
        kind = kind_of(self.input_type, "input_type")
        return [item.input(f"{name}[{n}]", kind) for name in given for n, item in enumerate(given[name])]

    def pooling(self) -> Pooling:
        request = replace(super().pooling(), dimensions=self.output_dimension)
        if not self.max_tokens:
            return request
        side = None if self.truncate == "NONE" else request.truncation_side or "right"
        return replace(request, max_tokens=self.max_tokens, truncation_side=side)


async def cohere_embed(pipeline: Pipeline, body: CohereEmbedRequest, ctx: RequestContext) -> Json:
    """One vector for each input, in each of `embedding_types`."""
    require_task(pipeline.model.task, "embed")
    pooled = await PoolingRun(pipeline, body.pooling(), ctx).embed(await asyncio.to_thread(body.all_inputs))
    types = dict.fromkeys(body.embedding_types or ["float"])
    by_type = await asyncio.to_thread(lambda: {x: [*map(COHERE_TYPES[x], pooled.values)] for x in types})
    return {
        "id": f"embd-{ctx.id}",
        "response_type": "embeddings_by_type",
        "embeddings": by_type,
        "texts": body.texts,
        "meta": {
            "api_version": {"version": "2"},
            "billed_units": {"input_tokens": pooled.usage.prompt_tokens},
        },
    }


POOLING = Endpoint("/pooling", EmbeddingRequest, pooling, "embeddings")
ENDPOINTS: tuple[Endpoint[Any], ...] = (
    Endpoint("/v1/embeddings", EmbeddingRequest, embeddings, "embeddings"),
    POOLING,
    Endpoint("/v2/embed", CohereEmbedRequest, cohere_embed, "embeddings", {"dimensions": "output_dimension"}),
)
