"""The text model and its one layer loop, which every device runs."""

from collections.abc import Callable

import torch
from torch import Tensor

from chiasm_core.compute.weights import EMBEDDING, HEAD, Weights
from chiasm_core.errors import SetupError
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.layer import Layer
from chiasm_decoder.model.operations import Cache
from chiasm_decoder.model.operations.choice import choose_operations
from chiasm_decoder.model.parts import checked, load_norm
from chiasm_decoder.model.per_layer_inputs import PerLayerEmbedding
from chiasm_decoder.model.rotary import Rotary, Rotation
from chiasm_decoder.model.shapes import Architecture, AttentionShape
from chiasm_decoder.model.step import Inputs, Step, Wanted


class TextModel:
    def __init__(self, shape: Architecture, weights: Weights) -> None:
        if shape.overflows_float16 and weights.backend.dtype == torch.float16:
            raise SetupError("This model's activations overflow float16. Use --dtype bfloat16 or float32.")
        self.shape = shape
        self.backend = weights.backend
        self.ops = choose_operations(self.backend, shape.epsilon)
        self.fingerprint = weights.checkpoint.fingerprint
        self.precision = weights.precision
        self.owners = weights.owners
        self.adapters = ["", *(adapter.fingerprint for adapter in weights.adapters)]
        # With tensor parallelism: puts the sum of all workers' parts of a branch in place of this one's.
        self.all_reduce: Callable[[Tensor], object] | None = None

        # The embedding is held as a linear layer, so that a tied head costs no memory.
        tokens = len(shape.vocab_shard or range(shape.vocabulary))
        self.embedding = checked(weights.linear(EMBEDDING, bias=False), EMBEDDING, shape.width, tokens)
        self.head = self.embedding
        if f"{HEAD}.weight" in weights or not shape.tied:
            self.head = checked(weights.linear(HEAD, bias=False), HEAD, shape.width, tokens)
        self.layers = [
            Layer(shape, layer, weights, f"text.layers.{number}")
            for number, layer in enumerate(shape.layers, shape.first_layer)
        ]
        self.final_norm = load_norm(shape, weights, "text.norm", shape.width)
        self.rotaries = {
            kind: Rotary(shape.kv_cache_groups[kind].rope, self.backend) for kind in shape.attention_by_group
        }
        self.per_layer_embedding = None
        if shape.per_layer_inputs:
            self.per_layer_embedding = PerLayerEmbedding(shape, shape.per_layer_inputs, weights)
        weights.skip(*shape.unused_weights)
        weights.finish()

    def embed(self, tokens: Tensor) -> Tensor:
        """Other workers' tokens are zero, so that a sum over the workers has them all."""
        if own := self.shape.vocab_shard:
            nearest = tokens.clamp(own.start, own.stop - 1)
            x = self.embedding.rows(nearest - own.start).masked_fill_((nearest != tokens)[:, None], 0)
        else:
            x = self.embedding.rows(tokens)
        x = x.to(self.backend.dtype)
        if self.shape.embedding_scale != 1:
            x = x * torch.tensor(self.shape.embedding_scale).to(x.dtype)
        return x

    def rotations(self, positions: Tensor) -> dict[int, Rotation]:
        return {kind: rotary(positions) for kind, rotary in self.rotaries.items()}

    def new_caches(self, capacity: Capacity) -> list[Cache]:
        """Each layer's. One that shares keys and values has the cache of an earlier one."""
        caches, latest = [], {}
        for shape, layer in zip(self.shape.layers, self.layers, strict=True):
            kind = shape.mixer.group if isinstance(shape.mixer, AttentionShape) else None
            if not shape.shares_kv:
                latest[kind] = layer.mixer.new_cache(capacity)
            caches.append(latest[kind])
        return caches

    def forward(
        self, inputs: Inputs, caches: list[Cache], step: Step, wanted: Wanted | None = None
    ) -> Tensor:
        """The logits of the wanted tokens, which by default are all."""
        ops, shape, x = step.ops, self.shape, inputs.embeddings
        deepstack = [] if inputs.deepstack is None else list(inputs.deepstack[shape.first_layer :])
        per_layer = []
        if self.per_layer_embedding and inputs.tokens is not None:
            per_layer = list(self.per_layer_embedding(inputs.tokens, x, step).unbind(1))
        norms = [*(layer.before_mixer for layer in self.layers), self.final_norm]
        last_caching_layer = shape.last_caching_layer

        normed = ops.norm(x, norms[0])
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            mixed = layer.mixer(normed, cache, step)
            if wanted and index == last_caching_layer:  # only the wanted rows matter from here on
                rows, step = wanted.rows, wanted.step
                if not len(rows):
                    return x.new_empty(0, shape.width if shape.headless else shape.vocabulary)
                x, mixed = x[rows], mixed[rows]
                deepstack[index:] = [part[rows] for part in deepstack[index:]]
                per_layer[index:] = [part[rows] for part in per_layer[index:]]
                if self.owners is not None:
                    self.owners[: len(rows)] = self.owners[rows]
            branch = self._summed(layer.mixer.out(mixed))
            x, normed = ops.add_norm(x, branch, layer.after_mixer, layer.before_feed_forward)

            branch = self._summed(layer.feed_forward(normed, step))
            if layer.side_experts:
                experts = self._summed(layer.side_experts(x, step))
                branch = ops.norm(branch, layer.side_norms[0]) + ops.norm(experts, layer.side_norms[1])
            if index < len(deepstack):
                x = x + deepstack[index]
            x, normed = ops.add_norm(x, branch, layer.after_feed_forward, norms[index + 1])

            if gate := layer.per_layer_gate:
                x, normed = ops.add_norm(x, gate(x, per_layer[index]), gate.after, norms[index + 1])
            if layer.scalar != 1:
                x = x * layer.scalar
                normed = ops.norm(x, norms[index + 1])
        return x if shape.headless else self.logits(normed)

    def logits(self, normed: Tensor) -> Tensor:
        logits, cap = self.head(normed), self.shape.logit_softcap
        return self.ops.tanh(logits / cap) * cap if cap else logits

    def _summed(self, branch: Tensor) -> Tensor:
        if self.all_reduce:
            self.all_reduce(branch)
        return branch
