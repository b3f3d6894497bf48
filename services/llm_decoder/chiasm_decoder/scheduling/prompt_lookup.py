"""N-gram speculation (prompt lookup): finds a sequence's last tokens in a text, and drafts what follows them.

The texts are the sequence itself and its request's *hint*, such as a prediction or a PDF's text layer.
A look-up costs the same however long they are.
"""

from contextlib import suppress
from typing import TypeVar

import numpy as np

Ids = TypeVar("Ids", int, np.ndarray)

# A match's level by its length in tokens. Acceptance rates are learned for each level.
LEVELS = (0, 1, 2, 3, 4, 4, 5, 5, 5, 5, 5, 5, 6)
LONGEST_MATCH = len(LEVELS) - 1
CONTEXT_RATES = (0, 0.05, 0.15, 0.3, 0.45, 0.7, 0.9)  # the chance that the next token matches too, at first
HINT_RATES = (0.05, 0.3, 0.6, 0.75, 0.85, 0.9, 0.95)
INITIAL_WEIGHT, MAX_WEIGHT = 1, 64  # how many tokens a rate stands for at first, and at most
NEARBY_TOKENS = 48  # how far after its latest match a text is searched for a single token


def ngram_hashes(first: Ids, second: Ids, third: Ids, last: Ids, size: int) -> tuple[Ids, Ids]:
    """The hash table's slots for the last two of four tokens, and for all four."""
    pair = third * 1_000_003 + last
    return pair % size, (pair * 31 + first * 8_191_001 + second * 524_309 + 1) % size


class AcceptanceRates:
    """Moving averages of how often a draft token is accepted, if those before it were."""

    def __init__(self, initial: tuple[float, ...]) -> None:
        self.rates = list(initial)
        self.weights = [INITIAL_WEIGHT] * len(initial)

    def record(self, level: int, accepted: bool) -> None:
        self.weights[level] = min(self.weights[level] + 1, MAX_WEIGHT)
        self.rates[level] += (accepted - self.rates[level]) / self.weights[level]

    def plan(self, levels: tuple[int, ...], most: int, min_chance: float) -> tuple[int, float]:
        """How many draft tokens each have more than `min_chance`, and how many of them should be accepted.

        `levels` are those of the draft's tokens, and the last stands for any further ones.
        """
        chance, expected = 1.0, 0.0
        for index in range(most):
            chance *= self.rates[levels[min(index, len(levels) - 1)]]
            if chance <= min_chance:
                return index, expected
            expected += chance
        return most, expected


class DraftSource:
    """A text to draft from, and the position in it that the sequence seems to have reached."""

    def __init__(self, text: list[int], rates: tuple[float, ...]) -> None:
        self.text = text
        self.acceptance = AcceptanceRates(rates)
        self.cursor = 0  # the position of the token that should come next
        self.matched = 0  # how many tokens before the cursor equal the sequence's last ones
        # A hash table from n-grams to the position after one of their occurrences. Collisions overwrite.
        self.table = np.zeros(0, np.int32)
        self.num_indexed = 0

    def follow(self, tokens: list[int], num_seen: int) -> None:
        """Learns from the tokens after `num_seen`, whether or not they were drafted, and moves the cursor."""
        for position in range(num_seen, len(tokens)):
            is_right = self.cursor < len(self.text) and self.text[self.cursor] == tokens[position]
            self.acceptance.record(LEVELS[self.matched], is_right)
            if not is_right:
                self.matched = 0
                break
            self.cursor, self.matched = self.cursor + 1, min(self.matched + 1, LONGEST_MATCH)
        if self.matched < LONGEST_MATCH:
            for position in self._candidates(tokens):
                if (matched := self._match_length(tokens, position)) > self.matched:
                    self.cursor, self.matched = position, matched

    def guess(self, length: int, loops: bool) -> list[int]:
        """The tokens from the cursor on. With `loops`, the end of the text leads back to the cursor."""
        tokens = self.text[self.cursor : self.cursor + length]
        return (tokens * length)[:length] if loops and len(tokens) < length else tokens

    def _candidates(self, tokens: list[int]) -> list[int]:
        """Positions that may follow the last tokens. Of equally long matches, the first listed is taken."""
        self._update_table()
        pair, four = ngram_hashes(*[0, 0, 0, *tokens[-4:]][-4:], len(self.table))  # type: ignore[call-arg]
        found = [self.table.item(four), self.table.item(pair)]
        with suppress(ValueError):
            end = min(self.cursor + NEARBY_TOKENS, len(self.text) - 1)
            found.insert(0, self.text.index(tokens[-1], max(0, self.cursor - 1), end) + 1)
        return found

    def _match_length(self, tokens: list[int], position: int) -> int:
        length, most = 0, min(LONGEST_MATCH, position, len(tokens))
        while length < most and self.text[position - 1 - length] == tokens[-1 - length]:
            length += 1
        return length

    def _update_table(self) -> None:
        """Adds the n-grams that some token follows. The table doubles when the text outgrows it."""
        end = len(self.text) - 1
        if 2 * end >= len(self.table):
            self.table, self.num_indexed = np.zeros(4 * end + 1021, np.int32), 0
        if (start := self.num_indexed) < end:
            ids = np.array([0] * (3 - start) + self.text[max(0, start - 3) : end])
            for slots in ngram_hashes(ids[:-3], ids[1:-2], ids[2:-1], ids[3:], len(self.table)):
                self.table[slots] = np.arange(start + 1, end + 1)
            self.num_indexed = end


class PromptLookup:
    """Drafts for one sequence, whose growing list of tokens it shares."""

    def __init__(self, tokens: list[int], prompt_length: int, hint: list[int]) -> None:
        self.tokens = tokens
        self.num_seen = prompt_length
        self.context = DraftSource(tokens, CONTEXT_RATES)
        self.hint = DraftSource(hint, HINT_RATES) if hint else None

    def propose(self, most: int, min_chance: float) -> tuple[list[int], bool]:
        """What may follow, while its chance exceeds `min_chance`, and whether that is from the hint."""
        draft, from_hint, best = list[int](), False, 0.0
        for source in filter(None, (self.hint, self.context)):
            source.follow(self.tokens, self.num_seen)
            length, expected = source.acceptance.plan(LEVELS[source.matched :], most, min_chance)
            if expected > best and (guess := source.guess(length, loops=source is self.context)):
                from_hint = source is self.hint or (from_hint and guess[: len(draft)] == draft)
                draft, best = guess, expected
        self.num_seen = len(self.tokens)
        return draft, from_hint
