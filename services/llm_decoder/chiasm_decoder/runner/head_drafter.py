"""Drafts with a trained head, after each step's tokens are known.

An MTP layer's KV cache shares the model's block tables. Its entry at position p comes from the token at p and
the hidden state at p - 1, so a block depends on no later token, and prefix caching works as for any layer.
"""

from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.draft_heads import DraftHead, MtpHead
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.runner.batch import Batch, build_batch
from chiasm_decoder.runner.eager import EagerForward
from chiasm_decoder.runner.forward import Logits, batch_logits
from chiasm_decoder.runner.fused import FusedForward
from chiasm_decoder.runner.graphs import GraphForward
from chiasm_decoder.scheduling.prompt_lookup import AcceptanceRates
from chiasm_decoder.scheduling.sequence import Chunk, Sequence

INITIAL_RATE = 0.7
HEAD_COST = 0.25  # running the head for a token is taken to cost this fraction of a step


@dataclass(slots=True)
class HeadState:
    acceptance: AcceptanceRates = field(default_factory=lambda: AcceptanceRates((INITIAL_RATE,)))
    guess: list[int] = field(default_factory=list)  # the head's last, whether or not it was verified
    position: int = 0  # the end of the sequence's computed tokens
    hidden: Tensor | None = None  # [width] the model's, of the last of them


@dataclass(slots=True)
class Drafting:
    """One chunk of the step that has just run."""

    chunk: Chunk
    state: HeadState
    sampled: list[int]  # the accepted draft tokens and one more, or none in the middle of a prompt
    last_row: int  # of the step's hidden states: that of its last computed token that is kept
    length: int = 0  # of its next draft

    @property
    def end(self) -> int:
        """The position of the newly sampled token, which is the first that the model has not computed."""
        return self.chunk.end + max(0, len(self.sampled) - 1)


class HeadDrafter:
    def __init__(
        self,
        forward: EagerForward | FusedForward | GraphForward,
        target: TextModel,
        head: DraftHead,
        capacity: Capacity,
    ) -> None:
        self.target_forward = forward
        self.target = target
        self.head = head
        self.speculate = capacity.speculate
        self.has_cache = isinstance(head, MtpHead)  # so it needs the hidden state of every token
        self.states: dict[Sequence, HeadState] = {}
        caches = (forward.eager if isinstance(forward, GraphForward) else forward).caches
        self.forward = EagerForward(head.model, capacity, caches=caches[len(target.layers) :])

    def run_target(self, batch: Batch) -> tuple[Logits, Tensor]:
        """The model's forward pass. Returns its logits, and the hidden states for `propose`."""
        if not self.has_cache:
            hidden = self.target_forward.run(batch)
            return batch_logits(self.target, batch, hidden), hidden
        every_token = np.arange(len(batch.embeddings), dtype=np.int32)
        hidden = self.target_forward.run(replace(batch, logits_indices=every_token))
        return batch_logits(
            self.target, batch, hidden[self.target.backend.upload(batch.logits_indices)]
        ), hidden

    def propose(
        self,
        sampled: dict[Chunk, list[int]],
        hidden: Tensor,
        first_sampled: dict[Chunk, int],
        min_chance: float,
    ) -> dict[Chunk, list[int]]:
        """The draft to follow each chunk's `sampled` tokens. It must have all the step's chunks, in order."""
        rows = first_sampled  # of `hidden`, for each chunk's last token before its draft
        if self.has_cache:
            ends = accumulate(chunk.end - chunk.start + len(chunk.draft) for chunk in sampled)
            rows = {chunk: end - len(chunk.draft) - 1 for chunk, end in zip(sampled, ends, strict=True)}
        self.states = {each: state for each, state in self.states.items() if each.status == "running"}
        work = [
            Drafting(chunk, self.states.get(chunk.sequence) or HeadState(), ids, rows[chunk] + len(ids[1:]))
            for chunk, ids in sampled.items()
            if ids or self.has_cache
        ]
        if not work:
            return {}
        planned = {each.chunk: self._plan(each, min_chance + HEAD_COST) for each in work}
        work.sort(key=lambda each: -each.length)  # so those that go on drafting are always the first few
        last_hidden = hidden[self._upload([each.last_row for each in work])]
        guesses = self._guess(work, hidden, last_hidden)
        for each, guess, own in zip(work, guesses, last_hidden, strict=True):
            each.state.guess, each.state.position, each.state.hidden = guess, each.end, own
            self.states[each.chunk.sequence] = each.state
        return {each.chunk: each.state.guess[: planned[each.chunk]] for each in work}

    def _plan(self, each: Drafting, min_chance: float) -> int:
        """The draft length that pays. One token is guessed even if none does, to keep measuring the head."""
        state, sequence = each.state, each.chunk.sequence
        for guessed, actual in zip(state.guess, each.sampled, strict=False):
            state.acceptance.record(0, guessed == actual)
            if guessed != actual:
                break
        planned, _ = state.acceptance.plan((0,), self.speculate, min_chance)
        room = sequence.max_length - each.end - 1
        if self.has_cache:
            room = min(room, BLOCK_TOKENS * len(sequence.allocation.block_tables[0]) - each.end)
        each.length = max(0, min(room, max(1, planned))) if each.sampled else 0
        return planned

    def _guess(self, work: list[Drafting], hidden: Tensor, last_hidden: Tensor) -> list[list[int]]:
        """Runs the head once for each draft token, and waits for the device only at the end."""
        columns = [self._upload([each.sampled[-1] for each in work if each.length])]
        chained = last_hidden
        for depth in range(max(self.has_cache, work[0].length)):
            active = [each for each in work if each.length > depth]
            if self.has_cache and not depth:
                batch = self._catch_up_batch(work, hidden)
            else:
                batch = self._next_batch(active, depth, columns[-1][: len(active)], chained[: len(active)])
            output = self.forward.run(batch)
            if active:
                logits, chained = self.head.outputs(output)
                columns.append(logits.argmax(1))
        tokens = [column.tolist() for column in columns[1:]]
        return [[column[row] for column in tokens[: each.length]] for row, each in enumerate(work)]

    def _catch_up_batch(self, work: list[Drafting], hidden: Tensor) -> Batch:
        """The tokens that the step computed and kept, and then the sampled one, for the MTP layer."""
        chunks, before, sources = [], [], list[int]()
        unknown = hidden.new_zeros(hidden.shape[1])  # the hidden state before a prefix cache hit is not kept
        for index, each in enumerate(work):
            chunk, state = each.chunk, each.state
            following = tuple(each.sampled if each.length else each.sampled[:-1])
            chunks.append(Chunk(chunk.sequence, chunk.start, chunk.end, following))
            is_known = state.hidden is not None and state.position == chunk.start
            before.append(state.hidden if is_known else unknown)
            first = each.last_row + 1 - (each.end - chunk.start)
            sources += len(hidden) + index, *range(first, each.last_row + bool(each.length))
        batch = build_batch(self.target, chunks)
        previous = torch.cat([hidden, torch.stack(before)])[self._upload(sources)]  # type: ignore[arg-type]
        last = batch.query_starts[1 : 1 + sum(each.length > 0 for each in work)] - 1
        return replace(self._for_head(batch, batch.embeddings, previous), logits_indices=last)

    def _next_batch(self, active: list[Drafting], depth: int, tokens: Tensor, hidden: Tensor) -> Batch:
        """One token for each sequence. An assistant writes no keys, so it stays at one position."""
        starts = [each.end + (depth if self.has_cache else -1) for each in active]
        chunks = [Chunk(x.chunk.sequence, n, n + 1) for x, n in zip(active, starts, strict=True)]
        batch = build_batch(self.target, chunks)
        positions = batch.positions if self.has_cache else batch.positions + 1
        batch = replace(batch, positions=positions, logits_indices=np.arange(len(active), dtype=np.int32))
        return self._for_head(batch, self.target.embed(tokens), hidden)

    def _for_head(self, batch: Batch, embeddings: Tensor, hidden: Tensor) -> Batch:
        attention = batch.attention
        if self.has_cache:  # no hidden state comes before a sequence's first token, so the others skip it
            attention = [replace(x, key_starts=(x.key_ends > 1).astype(np.int32)) for x in attention]
        inputs = self.head.inputs(embeddings, hidden)
        return replace(batch, embeddings=inputs, deepstack=None, attention=attention)

    def _upload(self, values: list[int]) -> Tensor:
        return self.target.backend.upload(np.array(values, np.int64))
