"""Lets a stream's tokens gather while steps come faster than all the streams can be written to.

A write costs the decoder, the gateway and the client several times what one more token in it does.
"""

import math
from dataclasses import replace
from itertools import islice

from chiasm_core.protocol.messages import GenerateOutput
from chiasm_decoder.scheduling.sequence import Sequence

WRITES_A_SECOND = 2000
LONGEST_ROUND = 0.05  # seconds in which every stream has its turn, however many there are


def merged(earlier: GenerateOutput, later: GenerateOutput) -> GenerateOutput:
    return replace(
        later,
        tokens=earlier.tokens + later.tokens,
        cached_tokens=earlier.cached_tokens or later.cached_tokens,
        needs_pixels=earlier.needs_pixels + later.needs_pixels,
        prompt=earlier.prompt or later.prompt,
    )


class Pacer:
    """Streams take turns, but an answer's first token and its end wait for none."""

    def __init__(self) -> None:
        self.urgent: list[tuple[Sequence, GenerateOutput]] = []
        self.held: dict[Sequence, GenerateOutput] = {}  # longest first
        self.last_taken = 0.0

    def add(self, sequence: Sequence, update: GenerateOutput) -> None:
        is_first = len(sequence.tokens) - sequence.prompt_length == len(update.tokens)
        if update.finish or is_first:
            earlier = self.held.pop(sequence, None)
            self.urgent.append((sequence, merged(earlier, update) if earlier else update))
        elif earlier := self.held.get(sequence):
            earlier.tokens.extend(update.tokens)
        else:
            self.held[sequence] = update

    def take(self, now: float, everything: bool = False) -> list[tuple[Sequence, GenerateOutput]]:
        """The updates that are due."""
        rate = max(WRITES_A_SECOND, len(self.held) / LONGEST_ROUND)
        turns = list(islice(self.held, None if everything else math.ceil(rate * (now - self.last_taken))))
        due = self.urgent + [(sequence, self.held.pop(sequence)) for sequence in turns]
        self.urgent, self.last_taken = [], now
        return due
