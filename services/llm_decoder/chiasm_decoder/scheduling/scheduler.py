"""The scheduler: it plans each step, and applies the step's output to the sequences.

There are no prefill and decode phases. A step has one token for each decoding sequence, and a budget of
prompt tokens. The engine calls `schedule`, then `advance` once the step is launched, and then `update`.

Unlike in vLLM, decode tokens do not count against the budget, and the scheduler never runs the vision tower:
embeddings arrive through `add_embeddings`, and a chunk ends before the first that is missing. To *score* a
prompt token is to compute its log-probability, for `prompt_logprobs`.
"""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_core.protocol.messages import Finish, GenerateOutput, Priority, Token
from chiasm_decoder.cache.blocks import blocks_for
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.cache.manager import Demand, KVCacheManager
from chiasm_decoder.scheduling.drafts import DraftCost, DraftPlanner
from chiasm_decoder.scheduling.policy import FairPolicy, are_independent
from chiasm_decoder.scheduling.sequence import Chunk, Sequence

if TYPE_CHECKING:
    from torch import Tensor

# While more embeddings are on their way, a shorter chunk is not worth reading the weights for.
MIN_EARLY_CHUNK = 256
EARLY_START_HEADROOM = 0.5  # of slots and blocks, kept from sequences that still wait for embeddings
# A step may score this many prompt tokens, or one for each slot. Each needs its own logits.
MAX_SCORED_TOKENS = 64
LONG_PREFILL_STEPS = 8  # a prefill that needs more whole budgets than this is long
LONG_PREFILL_SHARE = 3 / 8  # of the budget, for long prefills while others run, so that steps stay short
BACKGROUND_SHARE = 1 / 4  # of the budget, for background prefills: a live request waits for the step to end

Outputs = list[tuple[Sequence, GenerateOutput]]


@dataclass(slots=True)
class SchedulerOutput:
    chunks: list[Chunk] = field(default_factory=list)
    # Finished unserved: their cached prefix was evicted, and they lack the embeddings to compute it again.
    evicted: list[Sequence] = field(default_factory=list)
    preempted: bool = False

    @property
    def empty(self) -> bool:
        return not (self.chunks or self.evicted or self.preempted)


@dataclass(slots=True)
class ModelRunnerOutput:
    tokens: dict[Chunk, list[Token]] = field(default_factory=dict)  # the accepted draft tokens, and one more
    prompt_logprobs: dict[Chunk, list[Token]] = field(default_factory=dict)
    drafts: dict[Chunk, list[int]] = field(default_factory=dict)  # a trained head's, to follow `tokens`
    rewound: set[Chunk] = field(default_factory=set)  # their recurrent states leave out the rejected tokens
    pooled: dict[Chunk, np.ndarray] = field(default_factory=dict)  # float32 [rows, width]
    errors: dict[Chunk, Exception] = field(default_factory=dict)


class Scheduler:
    def __init__(
        self, cache: KVCacheManager, capacity: Capacity, draft_cost: DraftCost | None = None
    ) -> None:
        self.cache = cache
        self.capacity = capacity
        self.drafts = DraftPlanner(cache, capacity, draft_cost or DraftCost())
        self.policy = FairPolicy(cache.num_tokens)
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []  # in the order in which they started
        # Admission matches prefixes, so it runs only after an event that could let a sequence start.
        self.may_admit = False
        self.cutoff = Priority.LIVE  # sequences of a less urgent priority sit out the step
        # A scored token counts as this many tokens of the budget, which bounds a step's logits.
        self.scoring_cost = -(-capacity.step_tokens // max(MAX_SCORED_TOKENS, capacity.max_sequences))
        self.preemptions = self.computed_tokens = self.draft_tokens = self.accepted_tokens = 0

    def add(self, sequence: Sequence) -> None:
        sequence.max_length = min(sequence.max_length, self.capacity.context)
        self.policy.add(sequence)
        self.waiting.append(sequence)
        sequence.status, self.may_admit = "waiting", True

    def add_embeddings(self, sequence: Sequence, tile: str, embeddings: "Tensor") -> None:
        if sequence.status != "finished":
            sequence.embeddings.add(tile, embeddings)
            sequence.embeddings.free_before(sequence.num_computed_tokens)
            self.may_admit = True

    def finish(self, sequence: Sequence) -> None:
        """Takes a sequence out and frees what it holds. It may have finished already, or never been added."""
        if self.policy.remove(sequence):
            (self.running if sequence.status == "running" else self.waiting).remove(sequence)
            self.cache.free(sequence.allocation)
        sequence.embeddings.tiles.clear()
        sequence.status, sequence.num_computed_tokens, self.may_admit = "finished", 0, True

    def schedule(self) -> SchedulerOutput:
        """Gives each decoding sequence its token, starts what there is room for, and divides the budget."""
        output, prefills, preemptions = SchedulerOutput(), [], self.preemptions
        self._update_cutoff()
        for sequence in list(self.running):
            if sequence.status != "running" or sequence.priority > self.cutoff:  # just preempted, or paused
                continue
            if sequence.num_new_tokens == 1 and (chunk := self._schedule_one_token(sequence)):
                output.chunks.append(chunk)
            elif not sequence.num_pending_tokens:
                prefills.append(sequence)
        awaited: dict[Sequence, int] = {}
        if self.may_admit and self.waiting and self.preemptions == preemptions:
            awaited = self._admit(prefills, output)
        if prefills := prefills and [each for each in prefills if each.status == "running"]:
            output.chunks += self._schedule_prefills(prefills, awaited, len(output.chunks))
        if self.preemptions > preemptions:
            output.preempted = True
            output.chunks = [chunk for chunk in output.chunks if chunk.sequence.status == "running"]
        self.drafts.add_drafts(output.chunks)
        return output

    def still_valid(self, chunks: list[Chunk]) -> list[Chunk]:
        """Leaves out the chunks whose sequence has since finished, or had its draft rejected."""
        return [
            chunk
            for chunk in chunks
            if chunk.sequence.status == "running" and chunk.start == chunk.sequence.num_computed_tokens
        ]

    def advance(self, chunks: list[Chunk]) -> None:
        """Records a launched step, so that the next can be scheduled before this one's output is known."""
        for chunk in chunks:
            if chunk.samples:
                chunk.sequence.num_pending_tokens = 1 + len(chunk.draft)
            if not chunk.draft:
                self._commit(chunk, chunk.end)

    def update(self, output: ModelRunnerOutput) -> Outputs:
        """Applies a step's output to its sequences, and returns what their clients should be sent."""
        outputs = []
        for chunk, scores in output.prompt_logprobs.items():
            if chunk.sequence.prompt_logprobs is not None:
                chunk.sequence.prompt_logprobs += scores
        for chunk, draft in output.drafts.items():
            chunk.sequence.head_draft = draft
        for chunk, tokens in output.tokens.items():
            sequence = chunk.sequence
            sequence.num_pending_tokens = 0
            if tokens and sequence.status != "finished":
                outputs.append((sequence, sent := self._append(chunk, tokens)))
                if chunk.draft:
                    self._commit_draft(
                        chunk, sent, chunk in output.rewound and len(sent.tokens) == len(tokens)
                    )
                if sent.finish:
                    self.finish(sequence)
        for chunk, vectors in output.pooled.items():
            if chunk.sequence.status != "finished" and (pooled := self._add_pooled(chunk, vectors)):
                outputs.append((chunk.sequence, pooled))
        for chunk, error in output.errors.items():
            if chunk.sequence.status != "finished":
                self.finish(chunk.sequence)
                grammar = chunk.sequence.grammar
                message = (grammar and grammar.error) or f"{type(error).__name__}: {error}"
                outputs.append((chunk.sequence, GenerateOutput(finish="error", error=message)))
        return outputs

    def _append(self, chunk: Chunk, sampled: list[Token]) -> GenerateOutput:
        """Appends the sampled tokens, up to the first that ends the sequence."""
        sequence, tokens = chunk.sequence, []
        left, grammar = sequence.max_length - len(sequence.tokens), sequence.grammar
        finish: Finish | None = "length" if left <= 0 else None  # a prompt that is only scored
        for token in sampled:
            if finish:
                break
            tokens.append(token)
            sequence.append(token.id)
            is_stop = token.id in sequence.sampling.stop_tokens
            if grammar and not is_stop:
                grammar.accept(token.id)
                is_stop = grammar.is_complete
            finish = "stop" if is_stop else "length" if len(tokens) == left else None
        output = GenerateOutput(tokens, sequence.cached_tokens or 0, finish)
        if sequence.prompt_logprobs is not None:
            output.prompt, sequence.prompt_logprobs = sequence.prompt_logprobs, None
        return output

    def _commit_draft(self, chunk: Chunk, sent: GenerateOutput, is_rewound: bool) -> None:
        """Commits a chunk up to its last accepted draft token."""
        accepted = len(sent.tokens) - 1
        self.draft_tokens += len(chunk.draft)
        self.accepted_tokens += accepted
        if chunk.from_hint:
            sent.hint_accepted, sent.hint_rejected = accepted, len(chunk.draft) - accepted
        # A recurrent state that has read a rejected token is dropped, and the next step redoes the rest.
        is_usable = is_rewound or accepted == len(chunk.draft) or not self.cache.states
        if is_usable and chunk.sequence.status == "running":
            self._commit(chunk, chunk.end + accepted)

    def _add_pooled(self, chunk: Chunk, vectors: np.ndarray) -> GenerateOutput | None:
        """Keeps a chunk's vectors, which survive a preemption. The prompt's last finishes the sequence."""
        sequence, pooling = chunk.sequence, chunk.sequence.request.pooling
        sequence.pooled.append(vectors)
        sequence.next_pooled = chunk.scored.stop
        if sequence.unscored:
            return None
        self.finish(sequence)
        rows, sequence.pooled = np.concatenate(sequence.pooled), []
        rows = rows.sum(0) if pooling and pooling.method == "mean" else rows
        return GenerateOutput([], sequence.cached_tokens or 0, "stop", pooled=rows.tobytes())

    def _commit(self, chunk: Chunk, end: int) -> None:
        """Counts the tokens before `end` as computed, caches their full blocks, and frees used embeddings."""
        sequence = chunk.sequence
        self.cache.commit(sequence.allocation, chunk.start, end, sequence.prompt_length)
        sequence.num_computed_tokens = end
        if self.cache.has_windows and chunk.start < sequence.prompt_length:
            self.may_admit = True  # the blocks behind its window are free again
        self.computed_tokens += end - chunk.start
        if sequence.embeddings.tiles:
            sequence.embeddings.free_before(end)

    def _update_cutoff(self) -> None:
        if (cutoff := self.policy.priority_cutoff()) != self.cutoff:
            self.cutoff, self.may_admit = cutoff, True
            # A cache fill starts again later, since the request that interrupts it may compute its prompt.
            for sequence in [each for each in self.running if each.priority == Priority.IDLE]:
                self._requeue(sequence)

    def _schedule_one_token(self, sequence: Sequence) -> Chunk | None:
        """Schedules a decode token, or a prompt's last token.

        With a step in flight, this assumes that its whole draft is accepted. See `still_valid`.
        """
        pending, allocation = sequence.num_pending_tokens, sequence.allocation
        end = len(sequence.tokens) + pending
        if end <= sequence.prompt_length:
            return self._schedule_prefill(sequence, self.scoring_cost, False)
        # A recurrent state that has read a draft cannot be built on until the draft is verified.
        if end >= sequence.max_length or (pending > 1 and self.cache.states):
            return None
        has_room = end <= BLOCK_TOKENS * len(allocation.block_tables[0]) and not self.cache.states
        if not (has_room or self._allocate(sequence, end)):
            return None
        return Chunk(sequence, end - 1, end, (), allocation.state, allocation.next_state)

    def _schedule_prefills(
        self, prefills: list[Sequence], awaited: dict[Sequence, int], num_decodes: int
    ) -> list[Chunk]:
        """Divides the budget. A prefill whose prefix a shorter prompt waits for is as urgent as that one."""
        policy, step_tokens = self.policy, self.capacity.step_tokens

        def is_long(sequence: Sequence) -> bool:
            return policy.history[sequence].prefill_tokens > LONG_PREFILL_STEPS * step_tokens

        share = 1 if self.cutoff == Priority.LIVE else BACKGROUND_SHARE
        budget = long_budget = whole_budget = max(int(share * step_tokens), self.scoring_cost)
        active = (each for each in self.running if each.priority <= self.cutoff)
        if not all(is_long(each) or each.embeddings.incoming for each in active):
            long_budget = max(int(LONG_PREFILL_SHARE * step_tokens), num_decodes, self.scoring_cost)
        work = {each: min(each.num_new_tokens, awaited.get(each, each.num_new_tokens)) for each in prefills}
        chunks: list[Chunk] = []
        for sequence in policy.prefill_order(work):
            throttled = (
                is_long(sequence) and awaited.get(sequence, math.inf) > LONG_PREFILL_STEPS * step_tokens
            )
            limit = long_budget if throttled and not policy.is_prefill_overdue(sequence) else budget
            if chunk := self._schedule_prefill(sequence, min(budget, limit), budget == whole_budget):
                chunks.append(chunk)
                # Single tokens are free of charge, so that they never starve a prompt.
                cost = (chunk.end - chunk.start) * self._token_cost(sequence) * (sequence.num_new_tokens > 1)
                budget -= cost
                long_budget -= cost if throttled else 0
            if budget <= 0:
                break
        if chunks:
            policy.record_turn(prefills, [chunk.sequence for chunk in chunks])
        return chunks

    def _schedule_prefill(self, sequence: Sequence, budget: int, may_exceed: bool) -> Chunk | None:
        """The longest chunk within `budget`. `may_exceed` lets it finish a bidirectional image beyond it."""
        start, embeddings, allocation = sequence.num_computed_tokens, sequence.embeddings, sequence.allocation
        end = start + min(sequence.num_new_tokens, budget // self._token_cost(sequence))
        if self.cache.states:
            end = min(end, self.cache.states.next_snapshot(allocation, start) or end)
        if missing := embeddings.missing(start, end):
            end = missing[0].position
            if missing[0].tile in embeddings.incoming and end - start < MIN_EARLY_CHUNK:
                return None
        for span in embeddings.spans_within(end - 1, end):
            if span.bidirectional and start < end < span.end:  # its tokens must attend to each other
                end = span.end if may_exceed and span.position <= start else span.position
        if sequence.bidirectional and end < sequence.prompt_length:
            if not may_exceed or embeddings.missing(start, sequence.prompt_length):
                return None
            end = sequence.prompt_length
        if end <= start or not self._allocate(sequence, end):
            return None
        scored = range(max(start, sequence.unscored.start), min(end, sequence.unscored.stop))
        return Chunk(sequence, start, end, (), allocation.state, allocation.next_state, scored)

    def _token_cost(self, sequence: Sequence) -> int:
        return self.scoring_cost if sequence.unscored and not sequence.request.pooling else 1

    def _allocate(self, sequence: Sequence, end: int) -> bool:
        """Preempts others until the tokens up to `end` fit. If the victim would be itself, it waits."""
        while sequence.status == "running":
            if self.cache.allocate(sequence.allocation, end):
                return True
            victim = self.policy.victim_for_blocks(self.running)
            # Alone, it can lack pages only because its blocks are scattered, which a new start mends.
            if victim is sequence and not (self.capacity.pages and len(self.running) == 1):
                break
            self._preempt(victim)
        return False

    def _admit(self, prefills: list[Sequence], output: SchedulerOutput) -> dict[Sequence, int]:
        """Starts waiting sequences, in the policy's order, and adds them to `prefills`.

        Returns the prefills whose prefix others wait to share, each with the least work of any of those.
        """
        awaited: dict[Sequence, int] = {}
        # Once a sequence is blocked for lack of blocks, these bound each that overtakes it, and all together.
        max_length = spare_tokens = math.inf
        ready = [
            each
            for each in self.waiting
            if each.priority <= self.cutoff and (each.embeddings.tiles or not each.embeddings.incoming)
        ]
        ready.sort(key=self.policy.arrival)
        candidates, full_tenants, self.may_admit = list(ready), set(), False
        has_shares = not are_independent(ready)
        upcoming = self._upcoming_blocks(prefills)
        while candidates:
            ordered = iter(self.policy.admission_order(candidates, self.running))
            for sequence in ordered:
                length, tenant = len(sequence.tokens), sequence.request.tenant
                if tenant in full_tenants or length > min(max_length, spare_tokens):
                    continue
                preemptions = self.preemptions
                if self._is_full() and not any(self.policy.victims_for(sequence, self.running)):
                    full_tenants |= set() if self.policy.is_starved(sequence) else {tenant}
                elif producer := self._prefix_producer(sequence, upcoming):
                    work = length - producer.num_computed_tokens
                    awaited[producer], self.may_admit = min(work, awaited.get(producer, work)), True
                elif sequence.embeddings.incoming and not self._may_start_early(sequence, prefills):
                    continue
                elif self._start(sequence, prefills):
                    if (oldest := ready[0]) is not sequence:
                        self.policy.history[oldest].lost_tokens += length
                    ready.remove(sequence)
                    prefills[:] = [*(each for each in prefills if each.status == "running"), sequence]
                    upcoming = [pair for pair in upcoming if pair[0].status == "running"]
                    upcoming += self._upcoming_blocks([sequence])
                    spare_tokens -= length
                    if has_shares or oldest is not sequence or self.preemptions > preemptions:
                        break  # the ranks may have changed, so the rest are ordered anew
                elif sequence.status == "finished":
                    ready.remove(sequence)
                    output.evicted.append(sequence)
                else:  # short prompts may overtake it, but must leave it room once the longer ones have ended
                    max_length = length // 2
                    short = sum(len(each.tokens) for each in self.running if each.prompt_length <= max_length)
                    spare_tokens = min(spare_tokens, self.cache.num_tokens - length - short)
            candidates = list(ordered)
        return awaited

    def _is_full(self, leaving: int = 0) -> bool:
        return len(self.running) - leaving >= self.capacity.max_sequences

    def _upcoming_blocks(self, prefills: list[Sequence]) -> list[tuple[Sequence, int]]:
        """Each prefill that is about to add to the prefix cache, with the index of that block."""
        indices = (self.cache.next_to_cache(each.allocation, each.num_computed_tokens) for each in prefills)
        return [(each, index) for each, index in zip(prefills, indices, strict=True) if index is not None]

    def _prefix_producer(self, sequence: Sequence, upcoming: list[tuple[Sequence, int]]) -> Sequence | None:
        """A prefill that is computing this sequence's prefix. Keys are chained, so comparing one tells."""
        keys, reusable = sequence.allocation.keys, sequence.num_reusable_blocks
        for other, index in upcoming:
            if index < reusable and keys[index] == other.allocation.keys[index]:
                return None if self.policy.is_starved(sequence) else other
        return None

    def _may_start_early(self, sequence: Sequence, prefills: list[Sequence]) -> bool:
        """It would hold a slot and blocks while it waits for an encoder, so there must be plenty of both."""
        num_running = sum(each.priority <= sequence.priority for each in self.running)
        has_slot = num_running + 1 <= (1 - EARLY_START_HEADROOM) * self.capacity.max_sequences
        return has_slot and self._has_room(sequence, prefills, [], EARLY_START_HEADROOM)

    def _has_room(
        self, newcomer: Sequence, prefills: list[Sequence], victims: list[Sequence], headroom: float = 0
    ) -> bool:
        """Whether the caches can hold every started prompt, its states, and its reserved output."""
        reserved, step_tokens = self.capacity.reserved_output, self.capacity.step_tokens
        growing = self.running if reserved or self.cache.states else prefills
        demands = [
            Demand(
                each.allocation,
                max(len(each.tokens), min(len(each.tokens) + reserved, each.max_length)),
                min(each.num_new_tokens, step_tokens),
            )
            for each in (*growing, newcomer)
            if each not in victims
        ]
        return self.cache.has_room(demands, [each.allocation for each in victims], headroom)

    def _start(self, sequence: Sequence, prefills: list[Sequence]) -> bool:
        """Starts a sequence after its cached prefix, if its whole prompt fits, if need be by preempting."""
        allocation, embeddings = sequence.allocation, sequence.embeddings
        keys = allocation.keys[: sequence.num_reusable_blocks]
        hit = self.cache.match(keys)
        if not embeddings.will_cover(hit * BLOCK_TOKENS, sequence.prompt_length):
            self.finish(sequence)
            return False
        boundaries = [*embeddings.tile_ends.values(), *sequence.request.turn_ends, sequence.prompt_length - 1]
        self.cache.adopt(allocation, keys, hit, boundaries)
        victims: list[Sequence] = []
        preemptible = self.policy.victims_for(sequence, self.running)
        while self._is_full(len(victims)) or not self._has_room(sequence, prefills, victims):
            if not (victim := next(preemptible, None)):
                self.cache.free(allocation)
                if self.running or not (hit and self.capacity.pages):
                    return False
                self.cache.forget(keys)  # its prefix is scattered over pages that other pools need
                return self._start(sequence, prefills)
            victims.append(victim)
        for victim in victims:
            self._preempt(victim)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        sequence.status, sequence.num_computed_tokens, self.may_admit = "running", hit * BLOCK_TOKENS, True
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.num_computed_tokens, sequence.prompt_length)
        self.policy.history[sequence].prefill_tokens = sequence.num_new_tokens
        return True

    def _unshared_blocks(self, sequence: Sequence) -> int:
        return blocks_for(len(sequence.tokens)) - self.cache.num_shared_blocks(sequence.allocation)

    def _preempt(self, sequence: Sequence) -> None:
        """Its full blocks stay cached, so unless they are evicted it recomputes only its last few tokens."""
        self.policy.history[sequence].lost_tokens += BLOCK_TOKENS * max(1, self._unshared_blocks(sequence))
        self.preemptions += 1
        self._requeue(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        self.cache.free(sequence.allocation)
        self.running.remove(sequence)
        self.waiting.append(sequence)
        sequence.status, sequence.num_computed_tokens, self.may_admit = "waiting", 0, True
