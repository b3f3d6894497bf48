"""The fused forward pass: one call to the CPU kernels, which gives the eager pass's result without Python."""

import ctypes
from collections.abc import Iterator
from dataclasses import fields, is_dataclass

import numpy as np
import torch

from chiasm_core.compute.cpu import native
from chiasm_core.compute.cpu.native import pointer
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.attention import Attention
from chiasm_decoder.model.context import AllReduce
from chiasm_decoder.model.feed_forward import Dense
from chiasm_decoder.model.layer import Layer
from chiasm_decoder.model.operations import Cache
from chiasm_decoder.model.operations.native import attention_struct, rotation_struct
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.runner.batch import Batch
from chiasm_decoder.runner.forward import Logits, batch_logits

# The fields of a model's shapes that step.c handles. A model that sets any other runs the eager pass.
SUPPORTED = {
    "Architecture": {
        *(
            "vocabulary",
            "width",
            "epsilon",
            "kv_cache_groups",
            "layers",
            "tied",
            "embedding_scale",
            "norm_offset",
        ),
        *("post_norms", "overflows_float16", "deepstack", "first_layer", "vocab_shard", "last_stage"),
        "unused_weights",
    },
    "KVCacheGroup": {"window", "rope"},
    "Rope": {"type", "theta", "dims", "config", "layer_type", "axes", "adjacent_pairs"},
    "LayerShape": {"mixer", "feed_forward"},
    "AttentionShape": {"group", "heads", "kv_heads", "head_dim", "scale", "qkv_bias", "out_bias", "qk_norm"},
    "DenseShape": {"inner_width", "activation", "bias", "stacked"},
}

ALL_REDUCE = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_float), ctypes.c_long)


def fields_in_use(shape: object) -> Iterator[tuple[str, str]]:
    """The class and name of each field that is not at its default, in a shape and the shapes within it."""
    assert is_dataclass(shape)
    for field in fields(shape):
        value = getattr(shape, field.name)
        if value != field.default:
            yield type(shape).__name__, field.name
        for part in value if isinstance(value, list) else [value]:
            if is_dataclass(part) and field.name != "config":  # transformers' configs are dataclasses too
                yield from fields_in_use(part)


def can_fuse(model: TextModel) -> bool:
    if any(name not in SUPPORTED.get(owner, ()) for owner, name in fields_in_use(model.shape)):
        return False
    feed_forwards = (layer.feed_forward for layer in model.layers)
    return all(isinstance(dense, Dense) and dense.gate_up.fuses_gate for dense in feed_forwards)


class FusedForward:
    def __init__(self, model: TextModel, capacity: Capacity, all_reduce: AllReduce | None = None) -> None:
        assert model.backend.kernels
        self.model = model
        self.kernels = model.backend.kernels
        shape = model.shape
        self.caches = model.new_caches(capacity)
        self.layers = (native.Layer * len(model.layers))(*map(layer_struct, model.layers, self.caches))
        self.scratch_width = shape.width + max(
            x.qkv.outputs + x.out.inputs + x.down.inputs for x in self.layers
        )
        self.failure: Exception | None = None
        self.all_reduce = all_reduce
        self.callback = ALL_REDUCE(self._all_reduce)
        self.header = native.Model(
            layers=ctypes.addressof(self.layers),
            final_norm=pointer(model.final_norm) if shape.last_stage else None,
            all_reduce=all_reduce and ctypes.cast(self.callback, ctypes.c_void_p),
            depth=len(self.layers),
            width=shape.width,
            epsilon=shape.epsilon,
        )

    def __call__(self, batch: Batch) -> Logits:
        return batch_logits(self.model, batch, self.run(batch))

    def run(self, batch: Batch) -> torch.Tensor:
        """The hidden states of the batch's output tokens. They overwrite its embeddings."""
        tokens, rotations = len(batch.embeddings), self.model.rotations(batch.positions)
        groups = (native.KVCacheGroup * len(batch.attention))()
        for group, rotation in rotations.items():
            groups[group] = native.KVCacheGroup(
                batch.attention[group].for_kernels(), rotation_struct(rotation)
            )
        deepstack = None if batch.deepstack is None else batch.deepstack[self.model.shape.first_layer :]
        scratch = np.empty((tokens, self.scratch_width), np.float32)
        step = native.Step(
            groups=ctypes.addressof(groups),
            hidden=pointer(batch.embeddings),
            deepstack=pointer(deepstack),
            output_indices=native.address(batch.logits_indices),
            adapter_ids=native.address(batch.adapter_ids),
            scratch=native.address(scratch),
            tokens=tokens,
            deepstack_sets=0 if deepstack is None else len(deepstack),
            outputs=len(batch.logits_indices),
        )
        self.kernels.step(ctypes.byref(self.header), ctypes.byref(step))
        if self.failure:
            raise self.failure
        return batch.embeddings[: len(batch.logits_indices)]

    def _all_reduce(self, values: "ctypes._Pointer[ctypes.c_float]", count: int) -> None:
        """An exception cannot pass through the kernels, so it waits for the end of the step."""
        try:
            if self.all_reduce and not self.failure:
                self.all_reduce(torch.from_numpy(np.ctypeslib.as_array(values, (count,))))
        except Exception as error:
            self.failure = error


def layer_struct(layer: Layer, cache: Cache) -> native.Layer:
    attention, dense = layer.mixer, layer.feed_forward
    assert isinstance(attention, Attention) and isinstance(dense, Dense)
    return native.Layer(
        qkv=attention.qkv.matrix,
        out=attention.out.matrix,
        gate_up=dense.gate_up.matrix,
        down=dense.down.matrix,
        attention=attention_struct(attention.own, cache),
        before_attention=pointer(layer.before_mixer),
        before_mlp=pointer(layer.before_feed_forward),
        after_attention=pointer(layer.after_mixer),
        after_mlp=pointer(layer.after_feed_forward),
        query_norm=pointer(attention.query_norm),
        key_norm=pointer(attention.key_norm),
        group=attention.own.group,
    )
