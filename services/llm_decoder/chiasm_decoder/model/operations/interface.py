"""The interface that the plain torch, C and Triton operations each implement."""

from typing import Protocol, TypeVar

from torch import Tensor

from chiasm_core.compute.linear import Linear
from chiasm_core.compute.metadata import AttentionMetadata, KeySelection
from chiasm_decoder.model.rotary import Rotation
from chiasm_decoder.model.shapes import AttentionShape

Cache = tuple[Tensor, ...]  # one layer's keys and values (and index keys), or its recurrent states
HeadNorms = tuple[Tensor | None, Tensor | None]  # the RMSNorm weights of queries and of keys
Prepared = TypeVar("Prepared")


class Operations(Protocol[Prepared]):
    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        """RMSNorm of [tokens, width]."""

    def add_norm(
        self, x: Tensor, branch: Tensor, after: Tensor | None, before: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns x + branch, and that sum normed by `before`. `after`, if given, first norms the branch."""

    def gated_matmul(self, gate_up: Linear, x: Tensor, adapter_ids: Tensor | None) -> Tensor:
        """activation(x gate') * (x up')."""

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """x * sigmoid(gate), for a contiguous [tokens, heads, dim] and a gate that broadcasts to it."""

    def tanh(self, x: Tensor) -> Tensor:
        """tanh of [tokens, width], in place."""

    def new_kv_cache(self, shape: AttentionShape, blocks: int) -> Cache:
        """One layer's keys and values, uninitialised, in the layout that `attend` reads."""

    def prepare_attention(self, shape: AttentionShape, metadata: AttentionMetadata) -> Prepared:
        """Converts the metadata to the form that `attend` reads, once for all layers of a KV cache group."""

    def attend(
        self,
        shape: AttentionShape,
        qkv: Tensor,
        norms: HeadNorms,
        rotation: Rotation,
        cache: Cache,
        metadata: Prepared,
        selection: KeySelection | None = None,
    ) -> Tensor:
        """Norms and rotates queries and keys, stores keys and values, and attends. May overwrite `qkv`.

        [tokens, (heads + 2 * kv_heads) * dim] → [tokens, heads * dim]. With `shape.shared_kv`, `qkv` holds
        only the queries and nothing is stored. With `selection`, a token sees only the keys that it selected.
        """
