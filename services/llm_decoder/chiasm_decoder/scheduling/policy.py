"""The scheduling policy: who starts first, who is preempted, and whose prefill gets the token budget.

A sequence's *share* is the number of running slots that its tenant holds, and then that its request holds.
Small shares start first and large ones are preempted first. That alone could starve a sequence, so one that
has lost a whole KV cache's worth of tokens to others is *starved*: it then outranks all that arrived later.

Those rules hold among sequences of one priority. A sequence always outranks one of a less urgent priority.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count

from chiasm_core.fairness import RoundRobin
from chiasm_core.protocol.messages import Priority
from chiasm_decoder.scheduling.sequence import Sequence

MAX_SKIPPED_TURNS = 3  # of its tenant's turns in a row, that the oldest prefill leaves to shorter ones


@dataclass(slots=True)
class History:
    """What the policy remembers of one sequence."""

    arrival: int
    # The tokens of the sequences that started while it was the oldest waiting, and its own when preempted.
    lost_tokens: int = 0
    prefill_tokens: int = 0  # that it had to compute when it last started
    skipped_turns: int = 0  # in a row, at which it was its tenant's oldest prefill and got no budget


def shares_among(running: list[Sequence]) -> Callable[[Sequence], tuple[int, int]]:
    tenants = Counter(each.request.tenant for each in running)
    requests = Counter(each.request.request_id or each for each in running)
    return lambda each: (tenants[each.request.tenant], requests.get(each.request.request_id or each, 0))


def are_independent(sequences: list[Sequence]) -> bool:
    """Whether starting one leaves the others' order alone: they have one tenant, and a request each."""
    requests = {each.request.request_id or each for each in sequences}
    return len(requests) == len(sequences) and len({each.request.tenant for each in sequences}) <= 1


def with_priority(priority: Priority, sequences: list[Sequence]) -> list[Sequence]:
    return [each for each in sequences if each.priority == priority]


class FairPolicy:
    """It only ranks sequences, and changes none. `running` lists are in the order in which they started."""

    def __init__(self, cache_tokens: int) -> None:
        self.cache_tokens = cache_tokens
        self.history: dict[Sequence, History] = {}
        self.background: set[Sequence] = set()
        self.arrivals = count()
        self.turns = RoundRobin()

    def add(self, sequence: Sequence) -> None:
        self.history[sequence] = History(next(self.arrivals))
        if sequence.priority != Priority.LIVE:
            self.background.add(sequence)

    def remove(self, sequence: Sequence) -> bool:
        """Returns False if the sequence was never added, or has been removed already."""
        self.background.discard(sequence)
        return self.history.pop(sequence, None) is not None

    def priority_cutoff(self) -> Priority:
        """The least urgent priority that may run in the next step. Only that one has prompts to compute."""
        if not self.background:
            return Priority.LIVE
        if any(each.priority == Priority.LIVE and each.is_prefilling for each in self.history):
            return Priority.LIVE
        return max(Priority.BATCH, min(each.priority for each in self.history))

    def arrival(self, sequence: Sequence) -> int:
        return self.history[sequence].arrival

    def is_starved(self, sequence: Sequence) -> bool:
        return self.history[sequence].lost_tokens >= self.cache_tokens

    def admission_order(self, candidates: list[Sequence], running: list[Sequence]) -> list[Sequence]:
        """The smallest share goes first, and then the oldest. The oldest of all leads if it is starved."""
        oldest, *others = ordered = sorted(candidates, key=self.arrival)
        share = shares_among(with_priority(oldest.priority, running) if self.background else running)
        return [oldest, *sorted(others, key=share)] if self.is_starved(oldest) else sorted(ordered, key=share)

    def victim_for_blocks(self, running: list[Sequence]) -> Sequence:
        """Who is preempted when a running sequence needs a block: the youngest of the largest share."""
        running = with_priority(max(each.priority for each in running), running)
        if unstarved := [each for each in running if not self.is_starved(each)]:
            return max(reversed(unstarved), key=shares_among(running))
        return max(running, key=self.arrival)

    def victims_for(self, newcomer: Sequence, running: list[Sequence]) -> Iterator[Sequence]:
        """The running sequences that may be preempted so that a waiting one can start, in order."""
        yield from (each for each in reversed(running) if each.priority > newcomer.priority)
        running = with_priority(newcomer.priority, running)
        while victim := self._larger_share(newcomer, running) or self._overtaker(newcomer, running):
            yield victim
            running.remove(victim)

    def _larger_share(self, newcomer: Sequence, running: list[Sequence]) -> Sequence | None:
        """One whose tenant, or else whose request in the same tenant, holds at least two slots more."""
        share, tenant = shares_among(running), newcomer.request.tenant
        tenant_slots, request_slots = share(newcomer)
        youngest_first = [each for each in reversed(running) if not self.is_starved(each)]
        rivals = [each for each in youngest_first if share(each)[0] > tenant_slots + 1] or [
            each
            for each in youngest_first
            if each.request.tenant == tenant and share(each)[1] > request_slots + 1
        ]
        victim = max(rivals, key=share, default=None)
        if not (victim and victim.request.request_id):
            return victim
        # The furthest choice of that request: if the same one always gave way, it would finish alone.
        choices = (each for each in rivals if each.request.request_id == victim.request.request_id)
        return max(choices, key=lambda each: len(each.tokens) - each.prompt_length)

    def _overtaker(self, newcomer: Sequence, running: list[Sequence]) -> Sequence | None:
        """For a starved newcomer, the latest arrival, if that came after it."""
        latest = max([newcomer, *running], key=self.arrival) if self.is_starved(newcomer) else newcomer
        return None if latest is newcomer else latest

    def is_prefill_overdue(self, sequence: Sequence) -> bool:
        return self.history[sequence].skipped_turns >= MAX_SKIPPED_TURNS

    def prefill_order(self, work: Mapping[Sequence, int]) -> list[Sequence]:
        """Tenants take turns to go first. Within a tenant, the prefill with the least `work` goes first."""

        def rank(each: Sequence) -> tuple[int, bool, int]:
            return self.turns.last_served(each.request.tenant), not self.is_prefill_overdue(each), work[each]

        return sorted(work, key=rank)

    def record_turn(self, prefills: list[Sequence], served: list[Sequence]) -> None:
        """`prefills` are oldest first, and `served` are in the order in which they got their chunks."""
        self.turns.mark_served(tenant := served[0].request.tenant)
        self.history[next(each for each in prefills if each.request.tenant == tenant)].skipped_turns += 1
        for sequence in served:
            self.history[sequence].skipped_turns = 0
