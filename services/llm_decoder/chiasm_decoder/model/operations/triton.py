"""The operations in Triton. All but `prepare_attention` can be captured in a CUDA graph."""

from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.gpu import triton_fused
from chiasm_core.compute.gpu.attention_plan import Plan, plan_for
from chiasm_core.compute.gpu.device_metadata import DeviceMetadata
from chiasm_core.compute.gpu.matmul_tuning import matmul_tuner
from chiasm_core.compute.gpu.triton_fused import Fp8Rows
from chiasm_core.compute.linear import Linear
from chiasm_core.compute.metadata import AttentionMetadata, KeySelection
from chiasm_decoder.model.operations.interface import Cache, HeadNorms
from chiasm_decoder.model.operations.plain import new_slot_cache
from chiasm_decoder.model.rotary import Rotation
from chiasm_decoder.model.shapes import AttentionShape


class TritonOperations:
    def __init__(self, backend: Backend, epsilon: float) -> None:
        self.backend = backend
        self.epsilon = epsilon
        self.tuner = matmul_tuner(backend)

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.add_norm(x, None, None, weight)[1]

    def add_norm(
        self, x: Tensor, branch: Tensor | None, after: Tensor | None, before: Tensor
    ) -> tuple[Tensor, Tensor]:
        fp8 = self._fp8_buffer(*x.shape)
        summed, normed = triton_fused.add_norm(x, branch, after, before, self.epsilon, fp8)
        return summed, self._with_fp8_copy(normed, fp8)

    def gated_matmul(self, gate_up: Linear, x: Tensor, adapter_ids: Tensor | None) -> Tensor:
        if not (form := gate_up.activation.sigmoid):
            return gate_up(x, adapter_ids)
        fp8 = self._fp8_buffer(len(x), gate_up.outputs)
        return self._with_fp8_copy(triton_fused.gate(gate_up.matmul(x, adapter_ids), *form, fp8), fp8)

    def _fp8_buffer(self, tokens: int, width: int) -> Fp8Rows | None:
        wanted = self.tuner.wants_fp8(tokens, width)
        return Fp8Rows.empty(tokens, width, self.backend.device) if wanted else None

    def _with_fp8_copy(self, x: Tensor, fp8: Fp8Rows | None) -> Tensor:
        """Registers x's fp8 copy for the W8A8 matmul that will take x, which must not change meanwhile."""
        if fp8:
            self.tuner.fp8_copies[x] = fp8
        return x

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return triton_fused.sigmoid_gate(x, gate.expand_as(x))

    def tanh(self, x: Tensor) -> Tensor:
        return x.tanh_()

    def new_kv_cache(self, shape: AttentionShape, blocks: int) -> Cache:
        return new_slot_cache(self.backend, shape, blocks)

    def plan(self, shape: AttentionShape) -> Plan:
        """The attention kernels for a shape. The first call autotunes them."""
        return plan_for(self.backend, shape.heads, shape.kv_heads, shape.head_dim)

    def prepare_attention(self, shape: AttentionShape, metadata: AttentionMetadata) -> DeviceMetadata:
        return self.plan(shape).upload(self.backend, metadata)

    def attend(
        self,
        shape: AttentionShape,
        qkv: Tensor,
        norms: HeadNorms,
        rotation: Rotation,
        cache: Cache,
        metadata: DeviceMetadata,
        selection: KeySelection | None = None,
    ) -> Tensor:
        (keys, values), angles = cache, (rotation.cos, rotation.sin)
        options = rotation.adjacent_pairs, shape.value_norm, shape.shared_kv
        queries = triton_fused.rotate_and_store(
            qkv, angles, norms, self.epsilon, (keys, values), metadata.slot_mapping, *options
        )
        if selection:
            return self.plan(shape).attend_selected(
                self.backend, queries, keys, values, selection, shape.scale
            )
        return self.plan(shape).attend(queries, keys, values, metadata, shape.scale)
