"""Guesses a sequence's next tokens from what followed its last few before.

A guess is kept only if the sampler then picks that very token, with the draw that it would have made
anyway. So speculation changes how many steps an answer takes, and never the answer.
"""

from bisect import bisect_right
from dataclasses import replace
from itertools import cycle, islice
from weakref import WeakKeyDictionary

from chiasm_decoder.cache.manager import KVCacheManager
from chiasm_decoder.scheduling.sequence import Chunk, Sequence

LENGTHS = (2, 4, 8, 16)  # of the endings that are looked up
FIRST_ODDS = (0.15, 0.4, 0.7, 0.9)  # that the token after a match of each length comes again
LEARNING = 1 / 8
# A step costs about as much as this many rows, before its first row: the time to read the weights.
FREE_ROWS = {"cpu": 5, "cuda": 64}


class Guesser:
    """One sequence's guesses, and how they have fared. It learns from those that were not run, too."""

    def __init__(self) -> None:
        self.text = ""  # a character for each token, so that a look-up is one call of `rfind`
        self.odds = list(FIRST_ODDS)
        self.matched = 0
        self.guess: list[int] = []

    def draft(self, tokens: list[int], most: int, worthwhile: float) -> tuple[int, ...]:
        """The guesses whose chance of being kept is above `worthwhile`."""
        news = tokens[len(self.text) :]
        for index, (guessed, actual) in enumerate(zip(self.guess, news, strict=False)):
            self.odds[self._level(index)] += LEARNING * ((guessed == actual) - self.odds[self._level(index)])
            if guessed != actual:
                break
        self.text += "".join(map(chr, news))

        self.matched, after = 0, len(tokens) - 1
        for length in LENGTHS:
            if (found := self.text.rfind(self.text[-length:], 0, after)) < 0:
                break
            self.matched, after = length, found + length
        # A match close to the end is a loop, which may go round again.
        self.guess = list(islice(cycle(tokens[after : after + most]), most)) if self.matched else []
        chance = 1.0
        for index in range(len(self.guess)):
            if (chance := chance * self.odds[self._level(index)]) <= worthwhile:
                return tuple(self.guess[:index])
        return tuple(self.guess)

    def _level(self, index: int) -> int:
        return bisect_right(LENGTHS, self.matched + index) - 1


class Speculation:
    def __init__(self, cache: KVCacheManager, most: int, context: int, rows: int, device: str) -> None:
        self.cache = cache
        self.most = most
        self.context = context
        self.rows = rows  # that one step may sample from
        self.free_rows = FREE_ROWS[device]
        self.guessers: WeakKeyDictionary[Sequence, Guesser] = WeakKeyDictionary()

    def extend(self, chunks: list[Chunk]) -> list[Chunk]:
        """Adds drafts where they should give more tokens than their rows cost. It preempts nothing."""
        spare, worthwhile = self.rows - len(chunks), len(chunks) / (len(chunks) + self.free_rows)
        extended = []
        for chunk in chunks:
            sequence, draft = chunk.sequence, tuple[int, ...]()
            if sequence.num_new_tokens == 1:
                guesser = self.guessers.setdefault(sequence, Guesser())
                draft = guesser.draft(sequence.tokens, self.most, worthwhile)
                draft = draft[: max(0, min(spare, sequence.left(self.context) - 1))]
                while not self.cache.reserve(sequence, chunk.end + len(draft)):
                    draft = draft[:-1]
            spare -= len(draft)
            extended.append(replace(chunk, draft=draft))
        return extended
