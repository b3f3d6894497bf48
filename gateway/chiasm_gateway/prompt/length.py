"""Refusing a prompt that is longer than the context."""

from collections.abc import Callable, Sequence

from chiasm_core.errors import RequestError
from chiasm_core.families.geometry import Layout

SLICE = 32_768


def too_long(tokens: int | str, context: int) -> RequestError:
    return RequestError(
        f"This model's maximum context length is {context} tokens (--max-model-len), but the prompt has "
        f"{tokens} and the answer needs at least one. Send less text, fewer images or a lower `detail`.",
        "messages",
        "context_length_exceeded",
    )


def refuse_early(
    text: str, layouts: Sequence[Layout], encode: Callable[[str], list[int]], context: int
) -> None:
    """Refuses a prompt that is surely too long, having read no more of its text than that takes."""
    least = sum(piece.count for layout in layouts for piece in layout.pieces)
    for start in range(0, len(text) if len(text) > SLICE else 0, SLICE):
        if least < context:
            least += max(0, len(encode(text[start : start + SLICE])) - 16)  # a cut may split a word
    if least >= context:
        raise too_long(f"at least {least}", context)
