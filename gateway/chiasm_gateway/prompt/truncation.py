"""Shortens an embedding or reranking input. Only its text is cut, and never the template or an image."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace

from chiasm_core.families.geometry import Layout
from chiasm_gateway.conversation import Message, Side
from chiasm_gateway.prompt.prompter import Prompter

CHARACTERS_PER_TOKEN = 8  # a first guess, so that a long text need not be tokenized whole


def cut_text(text: str, limit: int, side: Side, prompter: Prompter) -> tuple[str, int]:
    """What is left of `text` within `limit` tokens, and its number of tokens. `side` is the end to cut."""
    size = CHARACTERS_PER_TOKEN * (limit + 8)
    while True:
        tokens = prompter.tokenize(text[:size] if side == "right" else text[-size:], False)
        if len(tokens) > limit:
            kept = tokens[:limit] if side == "right" else tokens[len(tokens) - limit :]
            return prompter.detokenize(kept).strip("\ufffd"), limit  # a cut may fall inside a character
        if size >= len(text):
            return text, len(tokens)
        size *= 2


def cut_message(
    message: Message[Layout], limit: int, side: Side, prompter: Prompter
) -> tuple[Message[Layout], int]:
    """The message with at most `limit` tokens of text in all its parts, and how many it has."""
    parts, left = list(message.parts), limit
    for index in range(len(parts))[:: 1 if side == "right" else -1]:
        if isinstance(text := parts[index], str):
            parts[index], count = cut_text(text, left, side, prompter)
            left -= count
    return replace(message, parts=parts), limit - left


def largest_cap(lengths: list[int], total: int) -> int:
    """The most that each length may be for their sum to be within `total`, and at least 0."""
    caps = range(1, max(lengths) + 1)
    return bisect_right(caps, total, key=lambda cap: sum(min(length, cap) for length in lengths))


def fit(
    messages: list[Message[Layout]],
    limit: int,
    side: Side,
    prompter: Prompter,
    encode: Callable[[list[Message[Layout]]], list[int]],
) -> list[int]:
    """The prompt's tokens, after cutting its longest texts until it has `limit` or no text is left to cut.

    The instruction is kept whole.
    """
    messages = list(messages)
    budgets = {index: limit for index, message in enumerate(messages) if message.role != "system"}
    while True:
        for index, budget in budgets.items():
            messages[index], budgets[index] = cut_message(messages[index], budget, side, prompter)
        if (excess := len(tokens := encode(messages)) - limit) <= 0 or not any(budgets.values()):
            return tokens
        cap = largest_cap(list(budgets.values()), sum(budgets.values()) - excess)
        budgets = {index: min(budget, cap) for index, budget in budgets.items()}
