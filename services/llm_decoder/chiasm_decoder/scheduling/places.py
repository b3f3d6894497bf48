"""Which sequences run and which wait: admission and preemption."""

import math
from collections import deque
from dataclasses import dataclass, field

from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_decoder.cache.manager import KVCacheManager
from chiasm_decoder.scheduling.sequence import Sequence
from chiasm_decoder.scheduling.shares import Shares

# Of the places and the blocks, kept from sequences whose later tiles have yet to come.
KEPT_FOR_READY = 0.5


@dataclass
class Admission:
    """One step's."""

    unplanned: list[Sequence]  # running, with no chunk in this step yet. Those admitted join them.
    missing_rows: list[Sequence] = field(default_factory=list)
    # Prompts whose blocks others wait to share, with the fewest tokens that any of those has to compute.
    awaited: dict[Sequence, int] = field(default_factory=dict)
    # Once a sequence has found too few blocks, these bound the tokens of each that passes it, and of all.
    longest: float = math.inf
    spare: float = math.inf


class Places:
    def __init__(self, cache: KVCacheManager, size: int) -> None:
        self.cache = cache
        self.size = size
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0

    def remove(self, sequence: Sequence) -> None:
        self.cache.release(sequence)
        for place in (self.running, self.waiting):
            if sequence in place:
                place.remove(sequence)

    def make_room(self, sequence: Sequence, end: int) -> bool:
        """Preempts the heaviest sequences until its tokens fit. If it is the heaviest itself, it waits."""
        while not self.cache.reserve(sequence, end):
            victim = Shares(self.running).heaviest()
            if victim is None or victim is sequence:
                return False
            self._preempt(victim)
        return True

    def admit(self, admission: Admission) -> None:
        """Starts those that there is room for: of the smallest share first, and then the oldest."""
        ready = (sequence for sequence in self.waiting if sequence.rows or not sequence.incoming)
        ranks = {sequence: rank for rank, sequence in enumerate(ready)}
        candidates = list(ranks)
        while candidates:
            shares = Shares(self.running)
            candidates.sort(key=lambda each: (shares.of(each), ranks[each]), reverse=True)
            while candidates:
                sequence = candidates.pop()
                if len(self.running) >= self.size and not shares.victim_for(sequence):
                    candidates = [each for each in candidates if each.tenant != sequence.tenant]
                elif self._try_to_start(sequence, admission):
                    break

    def _try_to_start(self, sequence: Sequence, admission: Admission) -> bool:
        if len(sequence.tokens) > min(admission.longest, admission.spare):
            return False
        if sequence.incoming and not self._may_start_early(sequence, admission):
            return False
        keys = sequence.reusable_keys
        cached = self.cache.match(keys)
        for other in admission.unplanned:
            if self.cache.will_extend(other, keys, cached):
                work = len(sequence.tokens) - cached * BLOCK_TOKENS
                admission.awaited[other] = min(work, admission.awaited.get(other, work))
                return False
        if not sequence.can_get_rows_from(cached * BLOCK_TOKENS):
            self.waiting.remove(sequence)
            admission.missing_rows.append(sequence)
            return False
        self.cache.adopt(sequence, cached)
        # Without room for its whole prompt it would only be preempted, its work wasted.
        victims = self._victims(sequence, self.cache.shortfall([*admission.unplanned, sequence]))
        if victims is None:
            self.cache.release(sequence)
            self._keep_room_for(sequence, admission)
            return False
        for victim in victims:
            self._preempt(victim)
        admission.unplanned = [*(each for each in admission.unplanned if each.tables), sequence]
        admission.spare -= len(sequence.tokens)
        self._start(sequence)
        return True

    def _may_start_early(self, sequence: Sequence, admission: Admission) -> bool:
        """It would hold its place and blocks while it waits for an encoder, so there must be plenty."""
        has_place = len(self.running) + 1 <= (1 - KEPT_FOR_READY) * self.size
        return has_place and self.cache.shortfall([*admission.unplanned, sequence], KEPT_FOR_READY) <= 0

    def _victims(self, newcomer: Sequence, blocks: float) -> list[Sequence] | None:
        """Those that must go to give it a place and so many blocks. None if that would not be fair."""
        shares, victims = Shares(self.running), []
        while blocks > 0 or len(shares.running) >= self.size:
            if not (victim := shares.victim_for(newcomer)):
                return None
            shares.remove(victim)
            victims.append(victim)
            blocks -= self.cache.own_blocks(victim)
        return victims

    def _keep_room_for(self, blocked: Sequence, admission: Admission) -> None:
        """Ones of half its length may pass it, while together they leave it room once the rest have ended."""
        admission.longest = len(blocked.tokens) // 2
        passing = sum(len(each.tokens) for each in self.running if each.prompt_length <= admission.longest)
        admission.spare = min(admission.spare, self.cache.tokens - len(blocked.tokens) - passing)

    def _start(self, sequence: Sequence) -> None:
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.num_computed_tokens, sequence.prompt_length)
        sequence.prefill_tokens = sequence.num_new_tokens
        self.waiting.remove(sequence)
        self.running.append(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        """Its full blocks stay published, so unless they are evicted it loses only its last few tokens."""
        self.running.remove(sequence)
        self.cache.release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1
