"""Stages for Ray Data's `map_batches`."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from chiasm.llm.model import LLM, Conversation
from chiasm.llm.replies import Reply, Result

# A failed row has "" or 0 and not None, so that every block has the same schema.
COLUMNS: dict[str, tuple[Callable[[Reply], Any], Any]] = {
    "answer": (lambda reply: reply.text, ""),
    "reasoning": (lambda reply: reply.reasoning, ""),
    "finish_reason": (lambda reply: reply.finish_reason, "error"),
    "prompt_tokens": (lambda reply: reply.usage["prompt_tokens"], 0),
    "completion_tokens": (lambda reply: reply.usage["completion_tokens"], 0),
}


def as_column(values: list[Any]) -> np.ndarray:
    """Strings become objects: NumPy would pad each to the longest, and Arrow end it at its first NUL."""
    return np.array(values, dtype=object if any(isinstance(value, str) for value in values) else None)


def rows_of(batch: Mapping[str, Any], stage: object, added: Collection[str]) -> Iterator[dict[str, Any]]:
    if taken := sorted(batch.keys() & {*added, "error"}):
        name = type(stage).__name__
        raise ValueError(f"{name} adds the column {taken[0]}, which the dataset has. Rename that one.")
    return (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


def error_column(results: Sequence[Result]) -> np.ndarray:
    return as_column([str(result.error or "") for result in results])


class ChatStage:
    def __init__(
        self,
        model: str,
        messages: Callable[[dict[str, Any]], Conversation],
        settings: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> None:
        """`messages` makes a row's conversation. `settings` are for `LLM`, and `fields` for its `chat`."""
        self.llm = LLM(model, **(settings or {}))
        self.messages = messages
        self.fields = fields

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        replies = self.llm.chat(map(self.messages, rows_of(batch, self, COLUMNS)), **self.fields)
        added = {
            name: as_column([failed if reply.error else read(reply) for reply in replies])
            for name, (read, failed) in COLUMNS.items()
        }
        return {**batch, **added, "error": error_column(replies)}


class EmbedStage:
    def __init__(
        self,
        model: str,
        input: Callable[[dict[str, Any]], Any],
        settings: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> None:
        """`input` makes a row's input. `settings` are for `LLM`, and `fields` for its `embed`."""
        self.llm = LLM(model, **(settings or {}))
        self.input = input
        self.fields = fields

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Vectors are lists, so that a failed row's empty one has the same Arrow type in every block."""
        found = self.llm.embed(map(self.input, rows_of(batch, self, ["embedding"])), **self.fields)
        vectors = np.fromiter(([] if each.error else each.vector.tolist() for each in found), object)
        return {**batch, "embedding": vectors, "error": error_column(found)}


class ScoreStage:
    def __init__(
        self,
        model: str,
        pair: Callable[[dict[str, Any]], tuple[Any, Any]],
        settings: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> None:
        """`pair` makes a row's query and document. `settings` are for `LLM`, and `fields` for its `score`."""
        self.llm = LLM(model, **(settings or {}))
        self.pair = pair
        self.fields = fields

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        found = self.llm.score(map(self.pair, rows_of(batch, self, ["score"])), **self.fields)
        scores = np.array([np.nan if each.error else each.score for each in found])
        return {**batch, "score": scores, "error": error_column(found)}
