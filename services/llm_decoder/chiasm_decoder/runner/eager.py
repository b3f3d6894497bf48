"""The eager forward pass: the model's layer loop in Python, on any backend."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from chiasm_core.compute.metadata import AttentionMetadata, StateMetadata
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.context import AllReduce, ForwardContext, Inputs, OutputTokens
from chiasm_decoder.model.indexer import IndexerMetadata
from chiasm_decoder.model.operations import Cache
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.runner.batch import Batch
from chiasm_decoder.runner.forward import Logits, batch_logits, upload_adapter_ids
from chiasm_decoder.runner.rewind import StateRewinder


class EagerForward:
    def __init__(
        self,
        model: TextModel,
        capacity: Capacity,
        all_reduce: AllReduce | None = None,
        caches: list[Cache] | None = None,
    ) -> None:
        self.model = model
        self.caches = caches or model.new_caches(capacity)
        self.all_reduce = all_reduce
        self.rewinder: StateRewinder | None = None
        # Rewinding needs a step's output before the next step, and on a GPU only a draft head waits for that.
        if model.shape.recurrent and capacity.speculate and (model.draft_head or not model.backend.triton):
            self.rewinder = StateRewinder(model, self.caches, capacity.max_samples)

    def __call__(self, batch: Batch) -> Logits:
        return batch_logits(self.model, batch, self.run(batch))

    def run(self, batch: Batch) -> Tensor:
        """The hidden states of the batch's output tokens."""
        model, shape, upload = self.model, self.model.shape, self.model.backend.upload
        states = None
        if shape.recurrent:
            states = StateMetadata.upload(upload, batch.query_starts, batch.state_in, batch.state_out)
        adapter_ids = upload_adapter_ids(model, batch.adapter_ids)
        context = self.new_context(
            batch.positions, self._prepare_attention(batch.attention), states, adapter_ids
        )
        if indexer := shape.indexer:
            context = replace(context, indexer=IndexerMetadata.of(model.backend, indexer, batch.attention[0]))
        outputs = None
        if len(batch.logits_indices) < len(batch.embeddings):
            indices, adapter_ids = (
                upload(batch.logits_indices),
                upload_adapter_ids(model, batch.adapter_ids[batch.logits_indices]),
            )
            narrow = replace(context, adapter_ids=adapter_ids)
            if shape.layers[-1].shares_kv and len(indices):
                # The CPU kernels point into these, so they must last until the pass has ended.
                attention = [each.select(batch.logits_indices) for each in batch.attention]
                narrow = self.new_context(
                    batch.positions[indices], self._prepare_attention(attention), None, adapter_ids
                )
            outputs = OutputTokens(indices, narrow)
        tokens = upload(batch.tokens) if shape.per_layer_inputs or shape.ngrams else None
        return model.forward(Inputs(batch.embeddings, batch.deepstack, tokens), self.caches, context, outputs)

    def new_context(
        self,
        positions: Tensor,
        attention: dict[int, Any],
        states: StateMetadata | None,
        adapter_ids: Tensor | None,
    ) -> ForwardContext:
        model, rotations = self.model, self.model.rotations(positions)
        saved_inputs = self.rewinder.saved_inputs if self.rewinder else None
        return ForwardContext(
            model.backend, model.ops, attention, rotations, states, adapter_ids, self.all_reduce, saved_inputs
        )

    def _prepare_attention(self, attention: list[AttentionMetadata]) -> dict[int, Any]:
        shapes = self.model.shape.attention_by_group
        return {
            group: self.model.ops.prepare_attention(shape, attention[group])
            for group, shape in shapes.items()
        }
