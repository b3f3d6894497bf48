"""The operations on the CPU kernels, which give a token the same bits in any batch.

torch's activations would not: they round differently in their vector and their scalar loops.
"""

from ctypes import byref

import torch
from torch import Tensor

from chiasm_core.compute.attention import kernel_cache
from chiasm_core.compute.backend import Backend
from chiasm_core.compute.cpu import native
from chiasm_core.compute.cpu.native import pointer
from chiasm_core.compute.linear import ACTIVATIONS, Linear
from chiasm_core.compute.metadata import AttentionMetadata
from chiasm_decoder.model.operations import Cache, HeadNorms
from chiasm_decoder.model.rotary import Rotation
from chiasm_decoder.model.shapes import AttentionShape


def attention_struct(shape: AttentionShape, cache: Cache) -> native.Attention:
    sizes = shape.heads, shape.kv_heads, shape.head_dim
    options = shape.value_norm, shape.shared_kv, cache[0].dtype == torch.bfloat16
    return native.Attention(*map(pointer, cache), *sizes, shape.scale, *options)


def rotation_struct(rotation: Rotation) -> native.Rotation:
    pairs = rotation.cos.shape[1]
    return native.Rotation(pointer(rotation.cos), pointer(rotation.sin), pairs, rotation.adjacent_pairs)


class NativeOperations:
    def __init__(self, backend: Backend, epsilon: float) -> None:
        assert backend.kernels
        self.backend = backend
        self.kernels = backend.kernels
        self.epsilon = epsilon

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        normed = torch.empty_like(x)
        self.kernels.rms_norm(*map(pointer, (x, weight, normed)), *x.shape, self.epsilon, False)
        return normed

    def add_norm(
        self, x: Tensor, branch: Tensor, after: Tensor | None, before: Tensor
    ) -> tuple[Tensor, Tensor]:
        if after is None:
            x = x + branch
        else:
            x = x.clone()
            self.kernels.rms_norm(*map(pointer, (branch, after, x)), *x.shape, self.epsilon, True)
        return x, self.norm(x, before)

    def gated_product(self, gate_up: Linear, x: Tensor) -> Tensor:
        if gate_up.activation is not ACTIVATIONS["gelu"]:
            return gate_up(x)  # the product's kernel applies every other activation
        both, result = x.new_empty(len(x), 2 * gate_up.outputs), x.new_empty(len(x), gate_up.outputs)
        self.kernels.linear(byref(gate_up.matrix), pointer(x), pointer(both), len(x), False)
        self.kernels.gelu_gate(pointer(both), pointer(result), *result.shape)
        return result

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        gate, result = gate.expand_as(x).contiguous(), torch.empty_like(x)
        self.kernels.sigmoid_gate(*map(pointer, (x, gate, result)), len(x), x[0].numel())
        return result

    def tanh(self, x: Tensor) -> Tensor:
        for row in x:  # alone, a row's columns always fall in the same lanes
            row.tanh_()
        return x

    def new_kv_cache(self, shape: AttentionShape, blocks: int) -> Cache:
        return kernel_cache(self.backend, blocks, shape.kv_heads, shape.head_dim)

    def place(self, shape: AttentionShape, view: AttentionMetadata) -> native.View:
        """It points into `view`, which the caller keeps alive."""
        return view.for_kernels()

    def attend(
        self,
        shape: AttentionShape,
        qkv: Tensor,
        norms: HeadNorms,
        rotation: Rotation,
        cache: Cache,
        view: native.View,
    ) -> Tensor:
        layer, angles = byref(attention_struct(shape, cache)), byref(rotation_struct(rotation))
        self.kernels.rotate_heads(layer, angles, *map(pointer, (*norms, qkv)), len(qkv), self.epsilon)
        mixed = qkv.new_empty(len(qkv), shape.heads * shape.head_dim)
        self.kernels.attention(layer, byref(view), pointer(qkv), pointer(mixed))
        return mixed
