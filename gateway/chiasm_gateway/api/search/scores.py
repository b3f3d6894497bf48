"""/v1/rerank, which is Cohere's /v2/rerank too, and vLLM's /score."""

import asyncio
import time
from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, Field

from chiasm_core.errors import RequestError
from chiasm_gateway.admission import RequestContext
from chiasm_gateway.api.common.endpoint import Endpoint
from chiasm_gateway.api.common.replies import Json
from chiasm_gateway.api.search.inputs import Item, Items, PoolingFields, usage_fields
from chiasm_gateway.conversation import Input, Kind
from chiasm_gateway.serving.pipeline import Pipeline
from chiasm_gateway.serving.pooling import Pooled, PoolingRun


class PairFields(PoolingFields):
    documents: Items = Field(
        min_length=1, validation_alias=AliasChoices("documents", "items", "text_2", "data_2")
    )
    max_tokens_per_query: int = Field(0, ge=0)
    max_tokens_per_doc: int = Field(0, ge=0)

    def side(self, item: Item, where: str, kind: Kind) -> Input:
        if item.tokens or item.messages:
            raise RequestError(f"a {kind} is a string or content parts, not token ids or messages.", where)
        limit = self.max_tokens_per_query if kind == "query" else self.max_tokens_per_doc
        return replace(item.input(where, kind), max_tokens=limit, instructed=kind == "query")

    async def scores(self, pipeline: Pipeline, queries: dict[str, Item], ctx: RequestContext) -> Pooled:
        """Pairs one query with every document, or each query with its own. `queries` are by field name."""
        run, count = PoolingRun(pipeline, self.pooling(), ctx), len(self.documents)
        if len(queries) not in (1, count):
            reason = f"send one query, or one for each of the {count} documents, and not {len(queries)}."
            raise RequestError(reason, "queries")

        def inputs() -> list[Input]:
            documents = [self.side(x, f"documents[{n}]", "document") for n, x in enumerate(self.documents)]
            return [*(self.side(item, where, "query") for where, item in queries.items()), *documents]

        pairs = [(n % len(queries), len(queries) + n) for n in range(count)]
        return await run.score(await asyncio.to_thread(inputs), pairs)


class RerankRequest(PairFields):
    query: Item
    top_n: int = Field(0, ge=0, validation_alias=AliasChoices("top_n", "top_k"))
    return_documents: bool = True


class ScoreRequest(PairFields):
    queries: Items = Field(
        min_length=1, validation_alias=AliasChoices("queries", "query", "text_1", "data_1")
    )


def echoed(document: Item) -> Json:
    if document.text is not None and not (document.image or document.video):
        return {"text": document.text}
    given = document.model_dump(exclude_unset=True)
    return {"multi_modal": given.get("content", given)}


async def rerank(pipeline: Pipeline, body: RerankRequest, ctx: RequestContext) -> Json:
    """The documents in order of their relevance to the query, the best first."""
    pooled = await body.scores(pipeline, {"query": body.query}, ctx)
    scores = [*map(float, pooled.values)]
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": echoed(body.documents[index])} if body.return_documents else {})
        for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
    ]
    return {
        "id": f"rerank-{ctx.id}",
        "model": body.model,
        "results": results,
        "usage": usage_fields(pooled.usage),
    }


async def score(pipeline: Pipeline, body: ScoreRequest, ctx: RequestContext) -> Json:
    """A score for each pair of a query and a document: a reranker's, a cosine, or MaxSim."""
    pooled = await body.scores(pipeline, {f"queries[{n}]": x for n, x in enumerate(body.queries)}, ctx)
    data = [{"index": n, "object": "score", "score": float(value)} for n, value in enumerate(pooled.values)]
    head = {"id": f"score-{ctx.id}", "object": "list", "created": int(time.time()), "model": body.model}
    return head | {"data": data, "usage": usage_fields(pooled.usage)}


SCORE = Endpoint("/score", ScoreRequest, score, "rerank")
ENDPOINTS: tuple[Endpoint[Any], ...] = (
    *(Endpoint(path, RerankRequest, rerank, "rerank") for path in ("/rerank", "/v1/rerank", "/v2/rerank")),
    SCORE,
    replace(SCORE, path="/v1/score"),
)
