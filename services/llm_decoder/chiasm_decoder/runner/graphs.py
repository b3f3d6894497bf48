"""The GPU's forward pass: a CUDA graph, unless the step is long enough to hide its kernel launches."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from chiasm_core.compute.gpu.device_metadata import DeviceMetadata, one_by_one, pack, padded
from chiasm_core.compute.gpu.graphs import Recorder, Work
from chiasm_core.compute.metadata import AttentionMetadata, StateMetadata
from chiasm_decoder.cache.blocks import NO_STATE, blocks_for
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.context import AllReduce, Inputs
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.runner.batch import Batch
from chiasm_decoder.runner.eager import EagerForward
from chiasm_decoder.runner.forward import Logits, batch_logits

NO_TOKENS = AttentionMetadata(np.zeros(1, np.int32), np.zeros((0, 0), np.int32), *np.zeros((3, 0), np.int32))
SIZE_STEP = 64  # between large graph sizes: a padding token costs as much as a real one
MIN_MIXED, MAX_MIXED = 16, 512  # tokens
MAX_MIXED_STATES = 64  # a recurrent layer launches programs for the padding sequences too


def graph_sizes(most: int, fewest: int = 1) -> list[int]:
    """Powers of two, then multiples of SIZE_STEP, and `most`. Largest first."""
    sizes = [2**power for power in range(SIZE_STEP.bit_length())] + list(range(SIZE_STEP, most, SIZE_STEP))
    return sorted({most, *(size for size in sizes if fewest <= size < most)}, reverse=True)


class GraphForward:
    def __init__(self, model: TextModel, capacity: Capacity, all_reduce: AllReduce | None = None) -> None:
        self.eager = eager = EagerForward(model, capacity, all_reduce)
        self.graphs: list[StepGraph] = []
        if model.shape.indexer:  # its tensors' shapes follow the context, which a graph cannot do
            return
        recorder = Recorder(model.backend)
        most = min(
            MAX_MIXED, capacity.step_tokens + capacity.max_samples, capacity.context * capacity.max_sequences
        )
        mixed = [MixedGraph(eager, recorder, size, capacity) for size in graph_sizes(most, MIN_MIXED)]
        decodes = [DecodeGraph(eager, recorder, size, capacity) for size in graph_sizes(capacity.max_samples)]
        self.graphs = [*reversed(decodes), *reversed(mixed)]  # the cheapest first

    def __call__(self, batch: Batch) -> Logits:
        return batch_logits(self.eager.model, batch, self.run(batch))

    def run(self, batch: Batch) -> Tensor:
        """The hidden states of the batch's output tokens, which last until the next call."""
        graph = self.graph_for(batch)
        return graph(batch) if graph else self.eager.run(batch)

    def graph_for(self, batch: Batch) -> "StepGraph | None":
        tokens = len(batch.tokens)
        return next((graph for graph in self.graphs if tokens <= graph.size and graph.takes(batch)), None)


class StepGraph:
    """A CUDA graph for steps of up to `size` tokens, with the buffers that it reads.

    Padding tokens keep whatever the buffers held. They affect no other token, and write no KV slot.
    """

    sequences: int  # the most that a step may have

    def __init__(self, size: int, model: TextModel) -> None:
        from chiasm_core.compute.gpu.attention_plan import plan_for  # a CPU's install has no Triton

        shape, self.backend = model.shape, model.backend
        self.size = size
        self.plans = {
            group: plan_for(self.backend, own.heads, own.kv_heads, own.head_dim)
            for group, own in shape.attention_by_group.items()
        }
        embeddings = torch.zeros(size, shape.width, dtype=self.backend.dtype, device=self.backend.device)
        tokens = self._zeros((size,), torch.int64) if shape.per_layer_inputs else None
        self.inputs = Inputs(embeddings, None, tokens)
        self.positions = self._zeros((size, 3) if shape.mrope else (size,))
        self.states: StateMetadata | None = None
        self.adapter_ids = self._zeros((size,)) if len(model.adapters) > 1 else None

    def takes(self, batch: Batch) -> bool:
        """Whether the graph can run a batch that has at most `size` tokens."""
        raise NotImplementedError

    def __call__(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def load(self, batch: Batch) -> None:
        """Fills the buffers, behind whatever the device is still doing with them."""
        tokens = len(batch.embeddings)
        self.inputs.embeddings[:tokens] = batch.embeddings
        if self.inputs.tokens is not None:
            self.inputs.tokens[:tokens] = self.backend.upload(batch.tokens)
        self.positions[:tokens] = batch.positions
        if self.adapter_ids is not None:
            self._fill(self.adapter_ids, batch.adapter_ids)
        for group, buffer in self.packed.items():
            self._fill(buffer, self._pack(group, batch.attention[group])[0])
        if self.states:
            padding = np.full(len(self.states.state_in) - len(batch.state_in), NO_STATE, np.int32)
            self._fill(self.states.state_in, np.concatenate([batch.state_in, padding]))
            self._fill(self.states.state_out, np.concatenate([batch.state_out, padding]))

    def _pack(self, group: int, metadata: AttentionMetadata) -> tuple[np.ndarray, list[int]]:
        """A group's attention metadata as one array, and the sizes of its parts, which no batch changes."""
        raise NotImplementedError

    def _record(self, eager: EagerForward, recorder: Recorder, context: int) -> None:
        model = eager.model
        self.packed: dict[int, Tensor] = {}
        attention = {}
        for group in model.shape.attention_by_group:
            blank, sizes = self._pack(group, NO_TOKENS)
            self.packed[group] = self.backend.upload(np.pad(blank, (0, self.sequences * blocks_for(context))))
            attention[group] = DeviceMetadata.over(self.packed[group], sizes)
        inputs, positions, states, adapter_ids = self.inputs, self.positions, self.states, self.adapter_ids
        self.without_graph: Work = lambda: model.forward(
            inputs, eager.caches, eager.new_context(positions, attention, states, adapter_ids)
        )
        self.replay = recorder.record(self.without_graph)

    def _state_metadata(self, starts: np.ndarray, some_empty: bool) -> StateMetadata:
        state_in, state_out = (self._zeros((len(starts) - 1,)).fill_(NO_STATE) for _ in range(2))
        return StateMetadata(self.backend.upload(starts.astype(np.int32)), state_in, state_out, some_empty)

    def _zeros(self, size: tuple[int, ...], dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.zeros(size, dtype=dtype, device=self.backend.device)

    def _fill(self, buffer: Tensor, values: np.ndarray) -> None:
        buffer[: len(values)].copy_(self.backend.pinned(values), non_blocking=True)


class DecodeGraph(StepGraph):
    """For steps with only decodes and their drafts. Each token runs as a sequence of its own."""

    def __init__(self, eager: EagerForward, recorder: Recorder, size: int, capacity: Capacity) -> None:
        model = eager.model
        super().__init__(size, model)
        self.sequences = size
        self.longest = 1 if model.shape.recurrent else 1 + capacity.speculate  # a state is passed on in order
        if model.shape.recurrent:
            self.states = self._state_metadata(np.arange(size + 1), some_empty=False)
        self._record(eager, recorder, capacity.context)

    def takes(self, batch: Batch) -> bool:
        all_sampled = len(batch.logits_indices) == len(batch.tokens)
        return (
            all_sampled
            and batch.deepstack is None
            and bool(np.diff(batch.query_starts).max() <= self.longest)
        )

    def __call__(self, batch: Batch) -> Tensor:
        self.load(batch)
        return self.replay()[: len(batch.tokens)]

    def _pack(self, group: int, metadata: AttentionMetadata) -> tuple[np.ndarray, list[int]]:
        return pack(padded(one_by_one(metadata), self.size), 1, self.plans[group].shares, (self.size, 0))


class MixedGraph(StepGraph):
    """For steps that mix prefill chunks with decodes."""

    def __init__(self, eager: EagerForward, recorder: Recorder, size: int, capacity: Capacity) -> None:
        model = eager.model
        super().__init__(size, model)
        shape = model.shape
        self.sequences = min(size, capacity.max_sequences, MAX_MIXED_STATES if shape.recurrent else size)
        if shape.deepstack:
            self.inputs = replace(self.inputs, deepstack=self.inputs.embeddings.repeat(shape.deepstack, 1, 1))
        if shape.recurrent:
            self.states = self._state_metadata(self._starts(NO_TOKENS.query_starts), some_empty=True)
        self._record(eager, recorder, capacity.context)

    def takes(self, batch: Batch) -> bool:
        return len(batch.state_in) <= self.sequences

    def __call__(self, batch: Batch) -> Tensor:
        self.load(batch)
        return self.replay()[self.backend.upload(batch.logits_indices)]

    def load(self, batch: Batch) -> None:
        super().load(batch)
        if self.inputs.deepstack is not None:
            self.inputs.deepstack[:, : len(batch.tokens)] = 0 if batch.deepstack is None else batch.deepstack
        if self.states:
            self._fill(self.states.query_starts, self._starts(batch.query_starts))

    def _starts(self, starts: np.ndarray) -> np.ndarray:
        """The query starts, where the padding tokens make one more sequence and any after that are empty."""
        return np.pad(starts, (0, self.sequences + 2 - len(starts)), constant_values=self.size)

    def _pack(self, group: int, metadata: AttentionMetadata) -> tuple[np.ndarray, list[int]]:
        plan, padding = self.plans[group], self.size - len(metadata.slot_mapping)
        job_tokens = plan.prefill_tile(self.size).tokens
        max_prefill_jobs = self.size // job_tokens + min(self.size // 2, self.sequences)
        whole = padded(metadata, len(metadata.block_tables) + padding)
        return pack(whole, job_tokens, plan.shares, (self.size, max_prefill_jobs))
