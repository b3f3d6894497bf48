"""The model runner: it takes a step's chunks through the forward pass and the sampler."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from chiasm_core.protocol.messages import Token
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.context import AllReduce
from chiasm_decoder.model.shapes import ExpertsShape
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.runner.batch import PendingTokens, build_batch
from chiasm_decoder.runner.eager import EagerForward
from chiasm_decoder.runner.forward import ForwardPass, Logits
from chiasm_decoder.runner.fused import FusedForward, can_fuse
from chiasm_decoder.runner.graphs import GraphForward
from chiasm_decoder.runner.head_drafter import HeadDrafter
from chiasm_decoder.runner.input_batch import InputBatch
from chiasm_decoder.runner.pooler import pool
from chiasm_decoder.runner.rewind import StateRewinder
from chiasm_decoder.runner.sampling import device, host
from chiasm_decoder.scheduling.drafts import DraftCost
from chiasm_decoder.scheduling.scheduler import ModelRunnerOutput
from chiasm_decoder.scheduling.sequence import Chunk, Sequence

if TYPE_CHECKING:
    from chiasm_decoder.runner.sampling.grammar import Grammars

# Reading the weights, which every step does, costs about as much as computing this many tokens.
STEP_COST_IN_TOKENS = {"cpu": 6, "cuda": 64}
# While steps overlap, a rejected draft token also wastes the sequence's next step.
MIN_OVERLAPPED_CHANCE = 0.5
MIN_CHANCE_WITH_EXPERTS = 0.6  # a draft token reads experts of its own, which are most of a token's weights

LocalForward = EagerForward | FusedForward | GraphForward


def new_forward(model: TextModel, capacity: Capacity, all_reduce: AllReduce | None = None) -> LocalForward:
    """The fastest forward pass for the model's backend. It allocates the KV cache."""
    if model.backend.triton:
        return GraphForward(model, capacity, all_reduce)
    fused = model.backend.kernels and can_fuse(model)
    return (FusedForward if fused else EagerForward)(model, capacity, all_reduce)


def draft_cost(model: TextModel) -> DraftCost:
    has_experts = any(x.side_experts or isinstance(x.feed_forward, ExpertsShape) for x in model.shape.layers)
    step_tokens = STEP_COST_IN_TOKENS[model.backend.device.type]
    return DraftCost(step_tokens, MIN_CHANCE_WITH_EXPERTS * has_experts, MIN_OVERLAPPED_CHANCE)


@dataclass(slots=True)
class StepLogits:
    logits: Logits
    # Each chunk's first row to sample from. Its rows for prompt logprobs come just before.
    first_sampled: dict[Chunk, int]
    hidden: torch.Tensor | None = None  # for a draft head


@dataclass(slots=True)
class PendingOutput:
    """A launched step. Only `result` waits for the device."""

    tokens: PendingTokens | None
    result: Callable[[], ModelRunnerOutput]


class ModelRunner:
    """It reads sequences and never changes one, so a step that fails here can be run again."""

    def __init__(
        self, model: TextModel, capacity: Capacity, forward: ForwardPass, grammars: "Grammars | None"
    ) -> None:
        self.model = model
        self.forward = forward
        eager = forward.eager if isinstance(forward, GraphForward) else forward
        self.rewinder = eager.rewinder if isinstance(eager, EagerForward) else None
        self.draft_cost = draft_cost(model)
        self.head_drafter: HeadDrafter | None = None
        if capacity.draft_head:
            assert model.draft_head and isinstance(forward, LocalForward)
            self.head_drafter = HeadDrafter(forward, model, model.draft_head, capacity)
        self.input_batch = InputBatch(capacity.max_sequences, model.shape.vocabulary, grammars)
        # Whether a step is launched before the last one's output is read: vLLM's async scheduling.
        # A draft head has to know which tokens were accepted first.
        self.overlaps = model.backend.triton and not capacity.draft_head

    def execute_model(self, chunks: list[Chunk], in_flight: PendingOutput | None) -> StepLogits:
        """Launches the forward pass, which takes the tokens of the step in flight on the device."""
        first_sampled, row = {}, 0
        for chunk in chunks:
            first_sampled[chunk] = row = row + len(chunk.scored)
            row += 1 + len(chunk.draft) if chunk.samples else 0
        batch = build_batch(self.model, chunks, in_flight.tokens if in_flight else None)
        if self.head_drafter:
            logits, hidden = self.head_drafter.run_target(batch)
            return StepLogits(logits, first_sampled, hidden)
        return StepLogits(self.forward(batch), first_sampled)

    def sample_tokens(self, chunks: list[Chunk], step: StepLogits) -> PendingOutput:
        """Launches the sampler. Grammars and penalties need each sequence's earlier tokens on the host."""
        pending = self._launch_sampler(chunks, step)
        if self.overlaps or not (self.rewinder or self.head_drafter):
            return pending
        output = pending.result()
        if self.rewinder:
            self._rewind_states(self.rewinder, chunks, output)
        if self.head_drafter and step.hidden is not None:
            sampled = {chunk: [token.id for token in output.tokens.get(chunk, ())] for chunk in chunks}
            min_chance = self.draft_cost.min_chance(len(chunks))
            output.drafts = self.head_drafter.propose(sampled, step.hidden, step.first_sampled, min_chance)
        return PendingOutput(None, lambda: output)

    def _launch_sampler(self, chunks: list[Chunk], step: StepLogits) -> PendingOutput:
        output, logits = ModelRunnerOutput(), step.logits
        if self.model.pooling:
            pooled = pool(chunks, logits, step.first_sampled)
            return PendingOutput(None, lambda: ModelRunnerOutput(pooled=pooled()))
        sampling: list[Chunk] = []
        rows: list[int] = []
        sequences: list[Sequence] = []
        drafts: list[tuple[int, ...]] = []
        for chunk in chunks:
            sequence, first = chunk.sequence, step.first_sampled[chunk]
            if scored := chunk.scored:
                following, top = (
                    sequence.tokens[scored.start + 1 : scored.stop + 1],
                    sequence.request.prompt_logprobs,
                )
                output.prompt_logprobs[chunk] = device.score(
                    logits[first - len(scored) : first], following, top or 0
                )
            if chunk.samples:
                sampling.append(chunk)
                rows.append(first)
                sequences.append(sequence)
                drafts.append(())
                for _ in chunk.draft:
                    rows.append(rows[-1] + 1)
                    sequences.append(sequence)
                    drafts.append(chunk.draft[: rows[-1] - first])
        if not sampling:
            # Without this wait, the host would launch a long prompt's every chunk at once. It would then wait
            # for them all at the last, for so long that the watchdog would see a stall.
            done = (
                device.download(logits.new_empty(1, dtype=torch.uint8))
                if isinstance(logits, torch.Tensor)
                else lambda: None
            )

            def when_done() -> ModelRunnerOutput:
                done()
                return output

            return PendingOutput(None, when_done)
        if isinstance(logits, torch.Tensor):
            upload = self.model.backend.upload
            # Indexing by the list itself would wait for the device.
            logits = logits if len(rows) == len(logits) else logits[upload(np.array(rows))]
            metadata = self.input_batch.sampling_metadata(sequences, drafts, upload)
            ids, wait = device.sample_batch(logits, metadata, upload)
        else:
            metadata = self.input_batch.sampling_metadata(sequences, drafts, torch.from_numpy)
            ids, wait = host.sample_batch(logits, rows, metadata)
        last_index = dict(zip(sequences, range(len(rows)), strict=True))
        return PendingOutput(PendingTokens(ids, last_index), lambda: self._verify(sampling, wait(), output))

    def _verify(
        self, chunks: list[Chunk], samples: list[Token | Exception], output: ModelRunnerOutput
    ) -> ModelRunnerOutput:
        """Keeps each chunk's samples up to the first that differs from its draft."""
        first = 0
        for chunk in chunks:
            last = first
            for drafted in chunk.draft:
                if getattr(samples[last], "id", None) != drafted:
                    break
                last += 1
            tokens: list[Any] = samples[first : last + 1]
            if isinstance(tokens[-1], Exception):
                output.errors[chunk] = tokens.pop()
            output.tokens[chunk], first = tokens, first + 1 + len(chunk.draft)
        return output

    def _rewind_states(self, rewinder: StateRewinder, chunks: list[Chunk], output: ModelRunnerOutput) -> None:
        """Takes the rejected draft tokens out of the recurrent states that the step wrote."""
        kept, first = {}, 0
        for chunk in chunks:
            count = len(output.tokens.get(chunk, ()))
            if (
                0 < count <= len(chunk.draft)
                and first + count <= rewinder.size
                and chunk not in output.errors
            ):
                kept[chunk] = range(first, first + count)
            first += chunk.end - chunk.start + len(chunk.draft)
        if kept:
            rewinder.rewind(kept)
            output.rewound.update(kept)
