"""The results of `LLM.embed`, `LLM.score` and `LLM.rerank`, and their inputs as JSON."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np

from chiasm.llm.messages import MEDIA, as_message, as_messages, as_part
from chiasm.llm.replies import Result


def is_one_input(value: Any) -> bool:
    """A list is many inputs, unless it is a conversation."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping) and "role" in value[0]
    return isinstance(value, (str, Mapping, *MEDIA))


def as_input(value: Any, where: str, limit: int) -> Any:
    """`limit` is the largest file to read, in bytes."""
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple) and is_one_input(value):
        return as_messages(value, limit)
    if isinstance(value, list | tuple):
        value = {"content": value}
    if not isinstance(value, Mapping) or "type" in value:
        return as_part(value, where, limit)
    if "content" in value:
        return as_message(value, where, limit)
    files = [{"type": kind, kind: value[kind]} for kind in ("video", "image") if value.get(kind) is not None]
    return as_message({"content": [*files, *filter(None, [value.get("text")])]}, where, limit)


class Embedding(Result):
    @property
    def vector(self) -> np.ndarray:
        """float32 [width], or [tokens, width] from a late-interaction model."""
        [entry] = self.raw["data"]
        return np.frombuffer(base64.b64decode(entry["data"]), "<f4").reshape(entry["shape"]).copy()


class Score(Result):
    @property
    def score(self) -> float:
        return float(self.raw["data"][0]["score"])
