"""The arguments of a forward pass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.metadata import StateMetadata
from chiasm_decoder.model.indexer import IndexerMetadata
from chiasm_decoder.model.operations import Operations
from chiasm_decoder.model.rotary import Rotation

AllReduce = Callable[[Tensor], object]  # sums a tensor over the tensor-parallel workers, in place


@dataclass(frozen=True)
class Inputs:
    embeddings: Tensor  # [tokens, width]
    deepstack: Tensor | None  # [sets, tokens, width], zero at text tokens
    tokens: Tensor | None  # token ids, for per-layer and n-gram embeddings. See `Batch.tokens`.


@dataclass(frozen=True)
class ForwardContext:
    """What every layer needs to know about the batch."""

    backend: Backend
    ops: Operations[Any]
    attention: dict[int, Any]  # by KV cache group, from `ops.prepare_attention`
    rotations: dict[int, Rotation]  # by KV cache group
    states: StateMetadata | None = None  # None if no layer is recurrent
    adapter_ids: Tensor | None = None  # int32 [tokens], 0 for the base model. None if no adapter is loaded.
    all_reduce: AllReduce | None = None
    # By delta-net, buffers for the inputs of the batch's first tokens, with which a draft can be rewound.
    saved_inputs: Mapping[Any, list[Tensor]] | None = None
    indexer: IndexerMetadata | None = None  # None unless attention is sparse

    def reduced(self, partial_sum: Tensor) -> Tensor:
        if self.all_reduce:
            self.all_reduce(partial_sum)
        return partial_sum


@dataclass(frozen=True)
class OutputTokens:
    """The tokens whose hidden states a forward pass returns. The last layers compute only these."""

    indices: Tensor
    context: ForwardContext  # of these tokens alone
