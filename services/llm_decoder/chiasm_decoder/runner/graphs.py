"""Runs the layer loop on a GPU, as a CUDA graph unless the step is long enough to hide its launches."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from chiasm_core.compute.gpu.device_metadata import DeviceMetadata, one_by_one, pack, padded
from chiasm_core.compute.gpu.graphs import Recorder, Work
from chiasm_core.compute.metadata import AttentionMetadata, StateMetadata
from chiasm_decoder.cache.blocks import blocks_for
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.context import AllReduce, Inputs
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.runner.batch import Batch
from chiasm_decoder.runner.eager import EagerRunner
from chiasm_decoder.runner.runner import Logits, batch_logits
from chiasm_decoder.scheduling.sequence import NO_STATE

NOTHING = AttentionMetadata(np.zeros(1, np.int32), np.zeros((0, 0), np.int32), *np.zeros((3, 0), np.int32))
SIZE_STEP = 64  # padding costs what tokens do, so large sizes are this close
FEWEST_MIXED, MOST_MIXED = 16, 512  # tokens
MOST_MIXED_STATES = 64  # a recurrent layer launches programs for the spare sequences too


def graph_sizes(most: int, fewest: int = 1) -> list[int]:
    """Powers of two, then multiples of SIZE_STEP, and `most`. Largest first."""
    sizes = [2**power for power in range(SIZE_STEP.bit_length())] + list(range(SIZE_STEP, most, SIZE_STEP))
    return sorted({most, *(size for size in sizes if fewest <= size < most)}, reverse=True)


class GraphRunner:
    def __init__(self, model: TextModel, capacity: Capacity, all_reduce: AllReduce | None = None) -> None:
        self.loop = loop = EagerRunner(model, capacity, all_reduce)
        recorder = Recorder(model.backend)
        most = min(
            MOST_MIXED, capacity.step_tokens + capacity.rows, capacity.context * capacity.max_sequences
        )
        mixed = [MixedGraph(loop, recorder, size, capacity) for size in graph_sizes(most, FEWEST_MIXED)]
        next_tokens = [NextTokensGraph(loop, recorder, size, capacity) for size in graph_sizes(capacity.rows)]
        self.graphs: list[StepGraph] = [*reversed(next_tokens), *reversed(mixed)]  # the cheapest first

    def __call__(self, batch: Batch) -> Logits:
        return batch_logits(self.loop.model, batch, self.run(batch))

    def run(self, batch: Batch) -> Tensor:
        """The hidden states of the batch's output tokens, which last until the next call."""
        graph = self.graph_for(batch)
        return graph(batch) if graph else self.loop.run(batch)

    def graph_for(self, batch: Batch) -> "StepGraph | None":
        tokens = len(batch.tokens)
        return next((graph for graph in self.graphs if tokens <= graph.size and graph.takes(batch)), None)


class StepGraph:
    """A step of up to `size` tokens, with the buffers that its graph reads.

    Spare rows keep whatever they held. No row affects another, and spare ones touch no slot.
    """

    sequences: int  # the most that it takes

    def __init__(self, size: int, model: TextModel) -> None:
        shape, self.backend = model.shape, model.backend
        self.size = size
        embeddings = torch.zeros(size, shape.width, dtype=self.backend.dtype, device=self.backend.device)
        tokens = self._zeros((size,), torch.int64) if shape.per_layer_inputs else None
        self.inputs = Inputs(embeddings, None, tokens)
        self.positions = self._zeros((size, 3) if shape.mrope else (size,))
        self.states: StateMetadata | None = None
        self.adapter_ids = self._zeros((size,)) if len(model.adapters) > 1 else None

    def takes(self, batch: Batch) -> bool:
        """For a batch that has few enough tokens."""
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
        for kind, buffer in self.packed.items():
            self._fill(buffer, self._pack(kind, batch.views[kind])[0])
        if self.states:
            spare = np.full(len(self.states.state_in) - len(batch.state_in), NO_STATE, np.int32)
            self._fill(self.states.state_in, np.concatenate([batch.state_in, spare]))
            self._fill(self.states.state_out, np.concatenate([batch.state_out, spare]))

    def _pack(self, kind: int, view: AttentionMetadata) -> tuple[np.ndarray, list[int]]:
        """Its sizes are the same for every view."""
        raise NotImplementedError

    def _record(self, loop: EagerRunner, recorder: Recorder, context: int, expected_decodes: int) -> None:
        model = loop.model
        self.packed: dict[int, Tensor] = {}
        views = {}
        for kind in model.shape.attention_by_group:
            blank, sizes = self._pack(kind, NOTHING)
            self.packed[kind] = self.backend.upload(np.pad(blank, (0, self.sequences * blocks_for(context))))
            views[kind] = replace(
                DeviceMetadata.over(self.packed[kind], sizes), expected_decodes=expected_decodes
            )
        inputs, positions, states, adapter_ids = self.inputs, self.positions, self.states, self.adapter_ids
        self.without_graph: Work = lambda: model.forward(
            inputs, loop.caches, loop.new_context(positions, views, states, adapter_ids)
        )
        self.replay = recorder.record(self.without_graph)

    def _state_view(self, starts: np.ndarray, some_empty: bool) -> StateMetadata:
        state_in, state_out = (self._zeros((len(starts) - 1,)).fill_(NO_STATE) for _ in range(2))
        return StateMetadata(self.backend.upload(starts.astype(np.int32)), state_in, state_out, some_empty)

    def _zeros(self, size: tuple[int, ...], dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.zeros(size, dtype=dtype, device=self.backend.device)

    def _fill(self, buffer: Tensor, values: np.ndarray) -> None:
        buffer[: len(values)].copy_(self.backend.pinned(values), non_blocking=True)


class NextTokensGraph(StepGraph):
    """Next tokens and their drafts, each as a sequence of its own."""

    def __init__(self, loop: EagerRunner, recorder: Recorder, size: int, capacity: Capacity) -> None:
        model = loop.model
        super().__init__(size, model)
        self.sequences = size
        self.longest = 1 if model.shape.recurrent else 1 + capacity.speculate  # a state is passed on in order
        if model.shape.recurrent:
            self.states = self._state_view(np.arange(size + 1), some_empty=False)
        self._record(loop, recorder, capacity.context, size)

    def takes(self, batch: Batch) -> bool:
        all_wanted = len(batch.wanted) == len(batch.tokens)
        return all_wanted and batch.deepstack is None and bool(np.diff(batch.starts).max() <= self.longest)

    def __call__(self, batch: Batch) -> Tensor:
        self.load(batch)
        return self.replay()[: len(batch.tokens)]

    def _pack(self, kind: int, view: AttentionMetadata) -> tuple[np.ndarray, list[int]]:
        return pack(padded(one_by_one(view), self.size), 1)


class MixedGraph(StepGraph):
    """Prompts' chunks and next tokens."""

    def __init__(self, loop: EagerRunner, recorder: Recorder, size: int, capacity: Capacity) -> None:
        from chiasm_core.compute.gpu.attention_plan import plan_for  # a CPU's install has no Triton

        model = loop.model
        super().__init__(size, model)
        shape = model.shape
        self.sequences = min(size, capacity.max_sequences, MOST_MIXED_STATES if shape.recurrent else size)
        self.job_tokens = {
            kind: plan_for(self.backend, own.heads, own.kv_heads, own.head_dim).prefill_tile(size).tokens
            for kind, own in shape.attention_by_group.items()
        }
        if shape.deepstack:
            self.inputs = replace(self.inputs, deepstack=self.inputs.embeddings.repeat(shape.deepstack, 1, 1))
        if shape.recurrent:
            self.states = self._state_view(self._starts(NOTHING.query_starts), some_empty=True)
        self._record(loop, recorder, capacity.context, max(1, size // 8))

    def takes(self, batch: Batch) -> bool:
        return len(batch.state_in) <= self.sequences

    def __call__(self, batch: Batch) -> Tensor:
        self.load(batch)
        return self.replay()[self.backend.upload(batch.wanted)]

    def load(self, batch: Batch) -> None:
        super().load(batch)
        if self.inputs.deepstack is not None:
            self.inputs.deepstack[:, : len(batch.tokens)] = 0 if batch.deepstack is None else batch.deepstack
        if self.states:
            self._fill(self.states.query_starts, self._starts(batch.starts))

    def _starts(self, starts: np.ndarray) -> np.ndarray:
        """The spare rows make one more sequence, and any after it are empty."""
        return np.pad(starts, (0, self.sequences + 2 - len(starts)), constant_values=self.size)

    def _pack(self, kind: int, view: AttentionMetadata) -> tuple[np.ndarray, list[int]]:
        job_tokens, spare = self.job_tokens[kind], self.size - len(view.slot_mapping)
        most_runs = self.size // job_tokens + min(self.size // 2, self.sequences)
        return pack(padded(view, len(view.block_tables) + spare), job_tokens, (self.size, most_runs))
