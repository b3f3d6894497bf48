"""Whether a model thinks, and whether the answer to a prompt begins with a thought."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

THOUGHT_MARKERS = [("<think>", "</think>"), ("<|channel>", "<channel|>")]
LABELS = {"<|channel>": "thought\n"}  # what follows an opener, and is no part of the thought


@dataclass(frozen=True)
class ReasoningMarkers:
    opener: int
    closer: int
    label: str = ""


@dataclass(frozen=True)
class Reasoning:
    """One that an answer may begin with."""

    markers: ReasoningMarkers
    begun: bool  # by the prompt; otherwise the model may open it, or may not think


def find_reasoning_markers(added: Mapping[str, int], template: str) -> ReasoningMarkers | None:
    """A tokenizer may have the markers although its model does not think, so the template must know them."""
    for opener, closer in THOUGHT_MARKERS:
        if opener in added and closer in added and (opener in template or closer in template):
            return ReasoningMarkers(added[opener], added[closer], LABELS.get(opener, ""))
    return None


def reasoning_after(
    markers: ReasoningMarkers | None, prompt: Sequence[int], bytes_of: Callable[[int], bytes]
) -> Reasoning | None:
    """None if the model cannot think here. A template turns thinking off by writing an empty thought."""
    if not markers:
        return None
    after, label = b"", markers.label.strip().encode()
    for token in reversed(prompt):
        if token == markers.opener and after.strip() == label:
            return Reasoning(markers, begun=True)
        if token == markers.closer and not after.strip():
            return None
        after = bytes_of(token) + after.rstrip()
        if len(after.strip()) > len(label):
            break
    return Reasoning(markers, begun=False)
