"""N-gram speculative decoding: drafts the tokens that followed the sequence's last few the last time.

A draft token is accepted only if the sampler picks that very token, with the random number that it would
have used anyway. So speculation changes how many steps an output takes, and never the output.
"""

from bisect import bisect_right
from itertools import cycle, islice

NGRAM_LENGTHS = (2, 4, 8, 16)
INITIAL_RATES = (0.15, 0.4, 0.7, 0.9)  # of acceptance, for the token after a match of each length
LEARNING_RATE = 1 / 8


class NgramDrafter:
    """Drafts for one sequence. It learns acceptance rates from its whole guess, drafted or not."""

    def __init__(self) -> None:
        self.text = ""  # a character for each token, so that a look-up is one call of `rfind`
        self.rates = list(INITIAL_RATES)
        self.matched = 0  # the length of the n-gram that `guess` follows
        self.guess: list[int] = []

    def propose(self, known: list[int], sampled: list[int], most: int, min_chance: float) -> list[int]:
        """What may follow `known + sampled`, for as long as its chance of acceptance exceeds `min_chance`."""
        new = known[len(self.text) :] + sampled
        for index, (guessed, actual) in enumerate(zip(self.guess, new, strict=False)):
            level = self._level(index)
            self.rates[level] += LEARNING_RATE * ((guessed == actual) - self.rates[level])
            if guessed != actual:
                break
        self.text = text = self.text + "".join(map(chr, new))

        self.matched, after = 0, len(text) - 1
        for length in NGRAM_LENGTHS:
            if (found := text.rfind(text[-length:], 0, after)) < 0:
                break
            self.matched, after = length, found + length
        # A match close to the end is a loop, which may go round again.
        self.guess = list(islice(cycle(map(ord, text[after : after + most])), most)) if self.matched else []
        chance = 1.0
        for index in range(len(self.guess)):
            if (chance := chance * self.rates[self._level(index)]) <= min_chance:
                return self.guess[:index]
        return self.guess

    def _level(self, index: int) -> int:
        return bisect_right(NGRAM_LENGTHS, self.matched + index) - 1
