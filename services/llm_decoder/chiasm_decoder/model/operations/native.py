"""The operations in the C kernels, which are batch-invariant: a token gets the same bits in any batch.

torch's activations are not, because their vector and scalar loops round differently.
"""

from ctypes import byref

import torch
from torch import Tensor

from chiasm_core.compute.attention import native_kv_cache
from chiasm_core.compute.backend import Backend
from chiasm_core.compute.cpu import native
from chiasm_core.compute.cpu.native import pointer
from chiasm_core.compute.linear import ACTIVATIONS, Linear
from chiasm_core.compute.metadata import AttentionMetadata, KeySelection
from chiasm_decoder.model.operations.interface import Cache, HeadNorms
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

    def gated_matmul(self, gate_up: Linear, x: Tensor, adapter_ids: Tensor | None) -> Tensor:
        if gate_up.activation is not ACTIVATIONS["gelu"]:
            return gate_up(x, adapter_ids)  # the matmul kernel fuses every other activation
        both, result = gate_up.matmul(x, adapter_ids), x.new_empty(len(x), gate_up.outputs)
        self.kernels.gelu_gate(pointer(both), pointer(result), *result.shape)
        return result

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        gate, result = gate.expand_as(x).contiguous(), torch.empty_like(x)
        self.kernels.sigmoid_gate(*map(pointer, (x, gate, result)), len(x), x[0].numel())
        return result

    def tanh(self, x: Tensor) -> Tensor:
        for row in x:  # row by row, so that a column's vector lane does not depend on the batch
            row.tanh_()
        return x

    def new_kv_cache(self, shape: AttentionShape, blocks: int) -> Cache:
        return native_kv_cache(self.backend, blocks, shape.kv_heads, shape.head_dim)

    def prepare_attention(
        self, shape: AttentionShape, metadata: AttentionMetadata
    ) -> native.AttentionMetadata:
        """The result points into `metadata`, which the caller must keep alive."""
        return metadata.for_kernels()

    def attend(
        self,
        shape: AttentionShape,
        qkv: Tensor,
        norms: HeadNorms,
        rotation: Rotation,
        cache: Cache,
        metadata: native.AttentionMetadata,
        selection: KeySelection | None = None,
    ) -> Tensor:
        struct = attention_struct(shape, cache)
        if selection:
            mask = selection.mask()
            struct.selected, struct.groups = pointer(mask), mask.shape[1]
            struct.group_size = selection.group_size
        layer, angles = byref(struct), byref(rotation_struct(rotation))
        self.kernels.rotate_heads(layer, angles, *map(pointer, (*norms, qkv)), len(qkv), self.epsilon)
        mixed = qkv.new_empty(len(qkv), shape.heads * shape.head_dim)
        self.kernels.attention(layer, byref(metadata), pointer(qkv), pointer(mixed))
        return mixed
