"""Decides which sequences verify draft tokens in a step, and how many.

A draft token is accepted only if the sampler picks that very token, with the random number that it would
have used anyway. So speculation changes how many steps an output takes, and never the output.
"""

import math
from dataclasses import dataclass

from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.cache.manager import KVCacheManager
from chiasm_decoder.scheduling.prompt_lookup import PromptLookup
from chiasm_decoder.scheduling.sequence import Chunk, Sequence

# Sequences that had no draft in the last step take turns at so many look-ups, fewer where few drafts pay.
LOOKUPS_PER_STEP = 12
# While steps overlap, a recurrent sequence sits out the step after a draft, so a shorter one gains nothing.
MIN_OVERLAPPED_RECURRENT_DRAFT = 3
# A recurrent state is cached only if a step ends at a block's edge, so no draft crosses a multiple of this.
SNAPSHOT_TOKENS = 64


@dataclass(frozen=True)
class DraftCost:
    """What a draft token costs, and so the chance of acceptance at which it begins to pay."""

    step_tokens: float = 6  # reading the weights, which every step does, costs as much as so many tokens
    least_chance: float = 0  # at any batch size
    least_overlapped_chance: float = 0

    def min_chance(self, batch_size: int) -> float:
        """An accepted token saves its own computation and its sequence's share of reading the weights."""
        return max(self.least_chance, batch_size / (batch_size + self.step_tokens))


class DraftPlanner:
    def __init__(self, cache: KVCacheManager, capacity: Capacity, cost: DraftCost) -> None:
        self.cache = cache
        self.capacity = capacity
        self.cost = cost
        self.turn = 0
        self.drafted: set[Sequence] = set()  # in the last step

    def add_drafts(self, chunks: list[Chunk]) -> None:
        """Adds draft tokens to the decoding chunks, as far as there is room without preempting."""
        capacity, drafted, self.drafted = self.capacity, self.drafted, set()
        if not (chunks and capacity.speculate):
            return
        spare, min_chance = capacity.max_samples - len(chunks), self.cost.min_chance(len(chunks))
        lookups = max(2, LOOKUPS_PER_STEP * (1 - min_chance))
        self.turn, stride = self.turn + 1, math.ceil(len(chunks) / lookups)
        candidates = chunks if capacity.draft_head else chunks[self.turn % stride :: stride]
        if drafted and len(candidates) < len(chunks):
            candidates = [*dict.fromkeys([each for each in chunks if each.sequence in drafted] + candidates)]
        for chunk in candidates:
            sequence = chunk.sequence
            if spare > 0 and chunk.samples and chunk.start >= sequence.prompt_length:
                self._add_draft(chunk, min(capacity.speculate, spare), min_chance)
                spare -= len(chunk.draft)
            if capacity.draft_head and chunk.samples:  # the head caches keys and values for its next draft
                end = min(chunk.end + len(chunk.draft) + capacity.speculate, sequence.max_length)
                self.cache.allocate(sequence.allocation, end)

    def _add_draft(self, chunk: Chunk, most: int, min_chance: float) -> None:
        sequence, is_recurrent = chunk.sequence, self.cache.states is not None
        most = min(most, sequence.max_length - chunk.end - 1)
        if is_recurrent:
            most = min(most, -chunk.end % SNAPSHOT_TOKENS)
        if most <= 0 or sequence.num_new_tokens > 1:
            return
        if not sequence.lookup:
            sequence.lookup = PromptLookup(sequence.tokens, sequence.prompt_length, sequence.request.hint)
        if pending := sequence.num_pending_tokens:  # the draft begins after the tokens of the step in flight
            min_chance = max(min_chance, self.cost.least_overlapped_chance)
        guess, from_hint = sequence.lookup.propose(pending + most, min_chance)
        if len(sequence.head_draft) > len(guess):
            guess, from_hint = sequence.head_draft, False
        draft = guess[pending : pending + most]
        if pending and is_recurrent and len(draft) < MIN_OVERLAPPED_RECURRENT_DRAFT:
            return
        while draft and not self.cache.allocate(sequence.allocation, chunk.end + len(draft)):
            draft.pop()
        if draft:
            chunk.draft, chunk.from_hint = tuple(draft), from_hint
            self.drafted.add(sequence)
