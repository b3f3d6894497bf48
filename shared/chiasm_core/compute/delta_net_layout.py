"""A gated delta-net's sizes, small weights and recurrent state, as all its kernels read them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # sizing and the launcher use the shape without torch
    from torch import Tensor

L2_EPSILON = 1e-6


@dataclass(frozen=True)
class DeltaNetShape:
    key_heads: int  # each serves value_heads / key_heads consecutive value heads
    value_heads: int
    key_dim: int  # of one head
    value_dim: int
    conv_width: int
    sigmoid_gate: bool = False  # the output is multiplied by sigmoid(z), and not by SiLU(z)

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """The width of the queries, keys and values, which pass the convolution."""
        return 2 * self.key_width + self.value_width

    @property
    def projected_width(self) -> int:
        """The width of the input projection: the channels, then the output gate z."""
        return self.channels + self.value_width


@dataclass(frozen=True)
class DeltaNetWeights:
    """A delta-net's weights other than its projections, in float32."""

    conv: Tensor  # [conv_width, channels] the last tap multiplies the token itself
    rates: Tensor  # [value_heads] exp(A_log)
    dt_bias: Tensor  # [value_heads]
    norm: Tensor  # [value_dim]
    epsilon: float


class States(NamedTuple):
    """One layer's pool of recurrent states, in float32. An unwritten slot may hold anything."""

    matrices: Tensor  # [slots, value_heads, key_dim, value_dim], which the C kernel keeps in panels
    history: Tensor  # [slots, conv_width - 1, channels] the convolution's last inputs, oldest first
