"""The `chiasm` command, and models in Python with no server. docs/python.md describes these names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from chiasm.llm.model import LLM
    from chiasm.llm.ray_data import ChatStage, EmbedStage, ScoreStage
    from chiasm.llm.replies import Delta, Reply
    from chiasm.llm.search import Embedding, Score
    from chiasm_core.errors import RequestError, SetupError
    from chiasm_decoder.local_ray import local_ray

__all__ = [
    "LLM",
    "ChatStage",
    "Delta",
    "EmbedStage",
    "Embedding",
    "Reply",
    "RequestError",
    "Score",
    "ScoreStage",
    "SetupError",
    "local_ray",
]

# Each is imported on first use, since the commands need none of them.
MODULES = {
    "LLM": "chiasm.llm.model",
    "ChatStage": "chiasm.llm.ray_data",
    "EmbedStage": "chiasm.llm.ray_data",
    "ScoreStage": "chiasm.llm.ray_data",
    "Embedding": "chiasm.llm.search",
    "Score": "chiasm.llm.search",
    "Delta": "chiasm.llm.replies",
    "Reply": "chiasm.llm.replies",
    "RequestError": "chiasm_core.errors",
    "SetupError": "chiasm_core.errors",
    "local_ray": "chiasm_decoder.local_ray",
}


def __getattr__(name: str) -> Any:
    if name not in MODULES:
        raise AttributeError(f"module 'chiasm' has no attribute {name!r}")
    return getattr(import_module(MODULES[name]), name)
