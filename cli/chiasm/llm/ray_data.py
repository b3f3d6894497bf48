"""A stage for Ray Data's `map_batches`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from chiasm.llm.model import LLM, Conversation
from chiasm.llm.replies import Reply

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
        if taken := sorted(batch.keys() & {*COLUMNS, "error"}):
            raise ValueError(f"ChatStage adds the column {taken[0]}, which the dataset has. Rename that one.")
        rows = (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))
        replies = self.llm.chat(map(self.messages, rows), **self.fields)
        added = {
            name: [failed if reply.error else read(reply) for reply in replies]
            for name, (read, failed) in COLUMNS.items()
        }
        added["error"] = [str(reply.error or "") for reply in replies]
        return {**batch, **{name: as_column(values) for name, values in added.items()}}
