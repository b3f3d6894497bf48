"""Finds a model's reasoning markers, and whether a prompt leaves the model inside a reasoning block."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

# Opener, closer, and the label that follows the opener.
MARKER_SPELLINGS = [
    ("<think>", "</think>", ""),
    ("<|channel>", "<channel|>", "thought\n"),
    ("[THINK]", "[/THINK]", ""),
]


@dataclass(frozen=True)
class ReasoningMarkers:
    opener: int
    closer: int
    label: str = ""  # follows the opener, and is left out of the reasoning
    # Whether the opener starts reasoning anywhere in an answer. Qwen's is also a word that answers quote.
    reopens: bool = False


@dataclass(frozen=True)
class Reasoning:
    """The state of reasoning at the end of a prompt."""

    markers: ReasoningMarkers
    begun: bool  # the prompt opened the block; otherwise the model may open one
    disabled: bool = False  # the prompt turned thinking off, which a model may disregard


def find_reasoning_markers(added: Mapping[str, int], template: str | None) -> ReasoningMarkers | None:
    """Tokenizers of models that do not reason have the markers too, so a chat template must mention them."""
    for opener, closer, label in MARKER_SPELLINGS:
        if opener in added and closer in added and (not template or opener in template or closer in template):
            return ReasoningMarkers(added[opener], added[closer], label, reopens=opener != "<think>")
    return None


def reasoning_after(
    markers: ReasoningMarkers | None, prompt: Sequence[int], bytes_of: Callable[[int], bytes]
) -> Reasoning | None:
    """Returns None if no reasoning can follow. A template turns thinking off by writing an empty block."""
    if not markers:
        return None
    after, label = b"", markers.label.strip().encode()
    for token in reversed(prompt):
        if token == markers.opener and after.strip() == label:
            return Reasoning(markers, begun=True)
        if token == markers.closer and not after.strip():
            return Reasoning(markers, begun=False, disabled=True) if markers.reopens else None
        after = bytes_of(token) + after.rstrip()
        if len(after.strip()) > len(label):
            break
    return Reasoning(markers, begun=False)
