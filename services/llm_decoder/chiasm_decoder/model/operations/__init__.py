"""What lies between a layer's matrix products. Each operation has a plain, a C and a Triton form."""

from typing import Protocol, TypeVar

from torch import Tensor

from chiasm_core.compute.linear import Linear
from chiasm_core.compute.metadata import AttentionMetadata
from chiasm_decoder.model.rotary import Rotation
from chiasm_decoder.model.shapes import AttentionShape

Cache = tuple[Tensor, ...]  # one layer's
HeadNorms = tuple[Tensor | None, Tensor | None]  # the weights for queries and for keys
Placed = TypeVar("Placed")


class Operations(Protocol[Placed]):
    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        """RMSNorm of [tokens, width]."""

    def add_norm(
        self, x: Tensor, branch: Tensor, after: Tensor | None, before: Tensor
    ) -> tuple[Tensor, Tensor]:
        """x + branch, the branch normed by `after` if given; and that sum normed by `before`."""

    def gated_product(self, gate_up: Linear, x: Tensor) -> Tensor:
        """activation(x gate') * (x up')."""

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """x * sigmoid(gate), for a contiguous [tokens, heads, dim] and a gate that broadcasts to it."""

    def tanh(self, x: Tensor) -> Tensor:
        """Of [tokens, width], in place."""

    def new_kv_cache(self, shape: AttentionShape, blocks: int) -> Cache:
        """One layer's keys and values, uninitialised, in the layout that `attend` reads."""

    def place(self, shape: AttentionShape, view: AttentionMetadata) -> Placed:
        """The view as `attend` reads it. All layers of a kind share the result."""

    def attend(
        self,
        shape: AttentionShape,
        qkv: Tensor,
        norms: HeadNorms,
        rotation: Rotation,
        cache: Cache,
        view: Placed,
    ) -> Tensor:
        """Norms and rotates queries and keys, stores keys and values, and attends. May overwrite `qkv`.

        [tokens, (heads + 2 * kv_heads) * dim] → [tokens, heads * dim]. With `shape.shared_kv`, `qkv` holds
        only the queries and nothing is stored.
        """
