"""Runs a batch through the model's layer loop, on any backend."""

from typing import Any

from torch import Tensor

from chiasm_core.compute.metadata import AttentionMetadata, StateMetadata
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.step import Inputs, Step, Wanted
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.runner.batch import Batch
from chiasm_decoder.runner.runner import Logits


class EagerRunner:
    def __init__(self, model: TextModel, capacity: Capacity) -> None:
        self.model = model
        self.caches = model.new_caches(capacity)

    def __call__(self, batch: Batch) -> Logits:
        return self.run(batch).float().cpu().numpy()

    def run(self, batch: Batch) -> Tensor:
        """The logits, still on the device."""
        shape, upload = self.model.shape, self.model.backend.upload
        states = None
        if shape.recurrent:
            states = StateMetadata(upload(batch.starts), upload(batch.state_in), upload(batch.state_out))
        step = self.new_step(batch.positions, self._placed(batch.views), states)
        wanted = None
        if len(batch.wanted) < len(batch.embeddings):
            wanted = Wanted(upload(batch.wanted), step)
            if shape.layers[-1].shares_kv and len(batch.wanted):
                # The CPU kernels point into these, so they must last until the pass has ended.
                views = [view.select(batch.wanted) for view in batch.views]
                narrow = self.new_step(batch.positions[wanted.rows], self._placed(views), None)
                wanted = Wanted(wanted.rows, narrow)
        tokens = upload(batch.tokens) if shape.per_layer_inputs else None
        inputs = Inputs(batch.embeddings, batch.deepstack, tokens)
        return self.model.forward(inputs, self.caches, step, wanted)

    def new_step(self, positions: Tensor, views: dict[int, Any], states: StateMetadata | None) -> Step:
        model = self.model
        return Step(model.backend, model.ops, views, model.rotations(positions), states)

    def _placed(self, views: list[AttentionMetadata]) -> dict[int, Any]:
        kinds = self.model.shape.attention_by_group
        return {kind: self.model.ops.place(attention, views[kind]) for kind, attention in kinds.items()}
