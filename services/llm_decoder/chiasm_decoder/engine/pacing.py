"""Batches each stream's tokens when steps come faster than all the streams can be written to.

A write costs the decoder, the gateway and the client several times what one more token in it does.
"""

import math
from dataclasses import replace
from itertools import islice

from chiasm_core.protocol.messages import GenerateOutput
from chiasm_decoder.scheduling.scheduler import Outputs
from chiasm_decoder.scheduling.sequence import Sequence

WRITES_PER_SECOND = 2000
MAX_ROUND_SECONDS = 0.05  # within which every stream is written to, however many there are


def merged(earlier: GenerateOutput, later: GenerateOutput) -> GenerateOutput:
    return replace(
        later,
        tokens=earlier.tokens + later.tokens,
        cached_tokens=earlier.cached_tokens or later.cached_tokens,
        needs_pixels=earlier.needs_pixels + later.needs_pixels,
        prompt=earlier.prompt or later.prompt,
        hint_accepted=earlier.hint_accepted + later.hint_accepted,
        hint_rejected=earlier.hint_rejected + later.hint_rejected,
    )


class Pacer:
    """Writes to the streams in turn. A sequence's first token and its finish are never held back."""

    def __init__(self) -> None:
        self.urgent: Outputs = []
        self.held: dict[Sequence, GenerateOutput] = {}  # the longest held first
        self.last_taken = 0.0

    def add(self, sequence: Sequence, output: GenerateOutput) -> None:
        is_first = len(sequence.tokens) - sequence.prompt_length == len(output.tokens)
        if output.finish or is_first:
            earlier = self.held.pop(sequence, None)
            self.urgent.append((sequence, merged(earlier, output) if earlier else output))
        elif earlier := self.held.get(sequence):
            earlier.tokens.extend(output.tokens)
            earlier.hint_accepted += output.hint_accepted
            earlier.hint_rejected += output.hint_rejected
        else:
            self.held[sequence] = output

    def take(self, now: float, everything: bool = False) -> Outputs:
        """Removes and returns the outputs that are due to be written."""
        rate = max(WRITES_PER_SECOND, len(self.held) / MAX_ROUND_SECONDS)
        turns = list(islice(self.held, None if everything else math.ceil(rate * (now - self.last_taken))))
        due = self.urgent + [(sequence, self.held.pop(sequence)) for sequence in turns]
        self.urgent, self.last_taken = [], now
        return due
