"""What one step brings to the layers, and what the layer loop asks of a mixer and of a feed-forward."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.linear import Linear
from chiasm_core.compute.metadata import StateMetadata
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.operations import Cache, Operations
from chiasm_decoder.model.rotary import Rotation


@dataclass(frozen=True)
class Inputs:
    embeddings: Tensor  # [tokens, width]
    deepstack: Tensor | None  # [sets, tokens, width], zero at text
    tokens: Tensor | None  # for per-layer inputs. Negative at a tile's rows.


@dataclass(frozen=True)
class Step:
    backend: Backend
    ops: Operations[Any]
    views: dict[int, Any]  # for each kind of attention layer, as `ops.place` gave it
    rotations: dict[int, Rotation]
    states: StateMetadata | None  # None if no layer is recurrent


@dataclass(frozen=True)
class Wanted:
    """The tokens whose logits are asked for."""

    rows: Tensor
    step: Step  # of those tokens alone, for the layers that share keys and values


class Mixer(Protocol):
    """Lets each token read those before it."""

    out: Linear  # the loop applies it, since the last layer needs it only for some rows

    def new_cache(self, capacity: Capacity) -> Cache:
        """What this layer remembers of all sequences, uninitialised."""

    def __call__(self, x: Tensor, cache: Cache, step: Step) -> Tensor:
        """[tokens, width] → [tokens, out.inputs]. Writes to the cache."""


class FeedForward(Protocol):
    def __call__(self, x: Tensor, step: Step) -> Tensor:
        """[tokens, width] → [tokens, width], each token by itself."""
