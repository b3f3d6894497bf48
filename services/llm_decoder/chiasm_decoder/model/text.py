"""The text model: the embedding, the layer loop, which is the same on every device, and the LM head."""

from copy import copy
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from chiasm_core.checkpoint.adapters import Adapter
from chiasm_core.compute.adapted_weights import AdaptedWeights
from chiasm_core.compute.weights import EMBEDDING, HEAD, Weights
from chiasm_core.errors import SetupError
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.context import ForwardContext, Inputs, OutputTokens
from chiasm_decoder.model.gemma4_layer import Gemma4Layer, PerLayerEmbedding
from chiasm_decoder.model.layer import Layer
from chiasm_decoder.model.loading import check_shape, load_norm
from chiasm_decoder.model.ngram_embedding import NgramEmbedding
from chiasm_decoder.model.operations import Cache, choose_operations
from chiasm_decoder.model.paged_caches import new_paged_caches
from chiasm_decoder.model.pooling_head import load_pooling_head
from chiasm_decoder.model.residual_streams import StreamReader, StreamsLayer
from chiasm_decoder.model.rotary import Rotary, Rotation
from chiasm_decoder.model.shapes import Architecture, AttentionShape, LayerShape


def layer_class(shape: Architecture, layer: LayerShape) -> type[Layer]:
    if shape.residual_streams:
        return StreamsLayer
    return Gemma4Layer if shape.layer_scalars or shape.per_layer_inputs or layer.side_experts else Layer


class TextModel:
    def __init__(self, shape: Architecture, weights: Weights) -> None:
        if shape.overflows_float16 and weights.backend.dtype == torch.float16:
            raise SetupError("This model's activations overflow float16. Use --dtype bfloat16 or float32.")
        self.shape = shape
        self.backend = weights.backend
        self.ops = choose_operations(self.backend, shape.epsilon)
        self.fingerprint = weights.checkpoint.fingerprint
        self.precision = weights.precision
        # Fingerprints by adapter id: "" for the base model, and None for a spare slot that is empty.
        self.adapters: list[str | None] = ["", *(adapter.fingerprint for adapter in weights.adapters)]
        self.adapted = weights if isinstance(weights, AdaptedWeights) else None
        self.adapters += [None] * (self.adapted.spare_slots if self.adapted else 0)

        self.pooling = pooling = weights.checkpoint.pooling
        self.pooling_head = load_pooling_head(pooling, shape, weights) if pooling else None
        # The embedding is held as a linear layer, so that a tied head costs no memory.
        tokens = len(shape.vocab_shard or range(shape.vocabulary))
        self.embedding = check_shape(weights.linear(EMBEDDING, bias=False), EMBEDDING, shape.width, tokens)
        self.head = self.embedding
        if not pooling and (f"{HEAD}.weight" in weights or not shape.tied):
            self.head = check_shape(weights.linear(HEAD, bias=False), HEAD, shape.width, tokens)
        self.layers = [
            layer_class(shape, layer)(shape, layer, weights, f"text.layers.{number}")
            for number, layer in enumerate(shape.layers, shape.first_layer)
        ]
        if shape.residual_streams:
            self.final_reader = StreamReader(shape, weights, "text.hyper_connection_mixer")
        else:
            self.final_norm = load_norm(shape, weights, "text.norm", shape.width)
        self.ngram_embeddings: dict[int, NgramEmbedding] = {}  # by the layer that each comes before
        if own := shape.ngrams:
            self.ngram_embeddings = {
                n: NgramEmbedding(shape, own, weights, f"text.layers.{n}.ple") for n in own.layers
            }
        groups, inputs = shape.kv_cache_groups, shape.per_layer_inputs
        self.rotaries = {
            group: Rotary(groups[group].rope, self.backend) for group in shape.attention_by_group
        }
        self.per_layer_embedding = inputs and PerLayerEmbedding(shape, inputs, weights)
        self.draft_head: Any = None  # a `DraftHead`, with --draft-head
        weights.skip(*shape.unused_weights)
        weights.finish()

    def load_adapter(self, spare_slot: int, adapter: Adapter) -> None:
        """Replaces the adapter in a spare slot that no sequence uses. Steps may run meanwhile."""
        assert self.adapted
        slot = 1 + len(self.adapted.adapters) + spare_slot
        self.adapters[slot] = None
        self.adapted.load_adapter(slot, adapter)
        self.adapters[slot] = adapter.fingerprint

    def embed(self, tokens: Tensor) -> Tensor:
        """Token embeddings. Those outside this worker's vocabulary shard are zero, for an all-reduce."""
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
        return {group: rotary(positions) for group, rotary in self.rotaries.items()}

    def with_draft_layers(self) -> Self:
        """The model as its caches see it: a draft head's layers follow its own, in the same blocks."""
        whole, head = copy(self), self.draft_head
        if head:
            whole.shape = replace(self.shape, layers=self.shape.layers + head.model.shape.layers)
            whole.layers, whole.draft_head = self.layers + head.model.layers, None
        return whole

    def new_caches(self, capacity: Capacity) -> list[Cache]:
        """Each layer's cache, and then each n-gram embedding's.

        A layer with shared KV gets that of the last caching layer of its group.
        """
        if self.draft_head:
            return self.with_draft_layers().new_caches(capacity)
        if capacity.pages:
            return new_paged_caches(self.backend, self.shape, capacity.pages)
        caches, latest = [], {}
        for shape, layer in zip(self.shape.layers, self.layers, strict=True):
            group = shape.mixer.group if isinstance(shape.mixer, AttentionShape) else None
            if not shape.shares_kv:
                latest[group] = layer.mixer.new_cache(capacity)
            caches.append(latest[group])
        return caches + [each.new_cache(capacity) for each in self.ngram_embeddings.values()]

    def forward(
        self,
        inputs: Inputs,
        caches: list[Cache],
        context: ForwardContext,
        outputs: OutputTokens | None = None,
    ) -> Tensor:
        """The hidden states of `outputs`, or of all tokens. Only the last pipeline stage norms them."""
        shape, x = self.shape, inputs.embeddings
        if shape.residual_streams:
            return self._forward_streams(inputs, caches, context, outputs)
        layer_inputs = [] if inputs.deepstack is None else list(inputs.deepstack[shape.first_layer :])
        if self.per_layer_embedding and inputs.tokens is not None:
            layer_inputs = self.per_layer_embedding(inputs.tokens, x, context)
        norms = [*(layer.before_mixer for layer in self.layers), self.final_norm]
        last_caching_layer = shape.last_caching_layer

        normed = context.ops.norm(x, norms[0])
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=False)):
            kept = outputs if index == last_caching_layer else None  # later layers need no other token
            if kept:
                layer_inputs[index:] = [each[kept.indices] for each in layer_inputs[index:]]
            layer_input = layer_inputs[index] if index < len(layer_inputs) else None
            x, normed = layer.forward(x, normed, cache, context, norms[index + 1], layer_input, kept)
            if not len(x):
                break
            context = kept.context if kept else context
        return normed if shape.last_stage else x

    def _forward_streams(
        self, inputs: Inputs, caches: list[Cache], context: ForwardContext, outputs: OutputTokens | None
    ) -> Tensor:
        """`forward` for a model with several residual streams, which all begin as the embeddings."""
        streams = inputs.embeddings[:, None].repeat(1, self.final_reader.count, 1)
        ngram_caches = dict(zip(self.ngram_embeddings, caches[len(self.layers) :], strict=True))
        # The n-gram table is on the host, so this waits for the tokens of the step in flight.
        tokens = inputs.tokens.cpu() if self.ngram_embeddings and inputs.tokens is not None else None
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=False)):
            assert isinstance(layer, StreamsLayer)
            if index in ngram_caches and tokens is not None:
                streams = self.ngram_embeddings[index](streams, tokens, ngram_caches[index], context)
            kept = outputs if layer is self.layers[-1] else None
            streams = layer.forward_streams(streams, cache, context, kept)
        if not len(streams):
            return streams[:, 0]
        return self.final_reader(streams, outputs.context if outputs else context)

    def compute_logits(self, hidden: Tensor, adapter_ids: Tensor | None) -> Tensor:
        """[tokens, width] → [tokens, vocabulary], or this worker's shard of the vocabulary.

        A pooling model gives what its pooler reads: the hidden states, or their projection by its own head.
        """
        if not (head := self.pooling_head if self.pooling else self.head):
            return hidden
        if not len(hidden):  # a prefill chunk that samples nothing
            return hidden.new_empty(0, head.outputs)
        logits, cap = head(hidden, adapter_ids), self.shape.logit_softcap
        return self.ops.tanh(logits / cap) * cap if cap else logits
