"""Runs a batch in one call to the CPU kernels: the layer loop's result, without Python between layers."""

import ctypes
from collections.abc import Iterator
from dataclasses import fields, is_dataclass

import numpy as np
import torch

from chiasm_core.compute.cpu import native
from chiasm_core.compute.cpu.native import pointer
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.attention import Attention
from chiasm_decoder.model.dense import Dense
from chiasm_decoder.model.layer import Layer
from chiasm_decoder.model.operations import Cache
from chiasm_decoder.model.operations.native import attention_struct, rotation_struct
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.runner.batch import Batch

# What step.c computes, or is given ready. A model that uses any other field of a shape runs the loop.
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
        *("post_norms", "overflows_float16", "deepstack", "first_layer", "vocab_shard", "headless"),
        "unused_weights",
    },
    "KVCacheGroup": {"window", "rope"},
    "Rope": {"type", "theta", "dims", "config", "layer_type", "axes", "adjacent_pairs"},
    "LayerShape": {"mixer", "feed_forward"},
    "AttentionShape": {"group", "heads", "kv_heads", "head_dim", "scale", "qkv_bias", "out_bias", "qk_norm"},
    "DenseShape": {"inner_width", "activation", "bias", "stacked"},
}

SUM = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_float), ctypes.c_long)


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


class FusedRunner:
    def __init__(self, model: TextModel, capacity: Capacity, kernels: ctypes.CDLL) -> None:
        self.model = model
        self.kernels = kernels
        shape = model.shape
        self.caches = model.new_caches(capacity)
        self.layers = (native.Layer * len(model.layers))(*map(layer_struct, model.layers, self.caches))
        self.scratch_width = shape.width + max(
            x.qkv.outputs + x.out.inputs + x.down.inputs for x in self.layers
        )
        self.failure: Exception | None = None
        if model.all_reduce:
            self.callback = SUM(self._all_reduce)
            for layer in self.layers:
                layer.out.sum = layer.down.sum = ctypes.cast(self.callback, ctypes.c_void_p)
        self.header = native.Model(
            layers=ctypes.addressof(self.layers),
            norm=pointer(model.final_norm),
            head=native.Matrix(inputs=shape.width) if shape.headless else model.head.matrix,
            owners=pointer(model.owners),
            depth=len(self.layers),
            epsilon=shape.epsilon,
        )

    def __call__(self, batch: Batch) -> np.ndarray:
        shape, tokens = self.model.shape, len(batch.embeddings)
        rotations = self.model.rotations(batch.positions)
        kinds = (native.Kind * len(batch.views))()
        for kind, rotation in rotations.items():
            kinds[kind] = native.Kind(batch.views[kind].for_kernels(), rotation_struct(rotation))
        additions = None if batch.deepstack is None else batch.deepstack[shape.first_layer :]
        scratch = np.empty((tokens, self.scratch_width), np.float32)
        logits = np.empty((len(batch.wanted), 0 if shape.headless else shape.vocabulary), np.float32)
        step = native.Step(
            kinds=ctypes.addressof(kinds),
            hidden=pointer(batch.embeddings),
            additions=pointer(additions),
            wanted=native.address(batch.wanted),
            scratch=native.address(scratch),
            logits=native.address(logits),
            rows=tokens,
            sets=0 if additions is None else len(additions),
            count=len(batch.wanted),
        )
        self.kernels.step(ctypes.byref(self.header), ctypes.byref(step))
        if self.failure:
            raise self.failure
        return batch.embeddings[: len(logits)].numpy() if shape.headless else logits

    def _all_reduce(self, values: "ctypes._Pointer[ctypes.c_float]", count: int) -> None:
        """An exception cannot pass through the kernels, so it waits for the end of the step."""
        try:
            if self.model.all_reduce and not self.failure:
                self.model.all_reduce(torch.from_numpy(np.ctypeslib.as_array(values, (count,))))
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
        kind=attention.own.group,
    )
