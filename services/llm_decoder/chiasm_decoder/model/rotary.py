"""Rotary position embeddings (RoPE and M-RoPE)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from chiasm_core.compute.backend import Backend
from chiasm_decoder.model.shapes import Rope


@dataclass(frozen=True)
class Rotation:
    cos: Tensor  # [tokens, rope.dims / 2]
    sin: Tensor
    adjacent_pairs: bool
    query_scales: Tensor | None  # [tokens, 1]


class Rotary:
    def __init__(self, rope: Rope, backend: Backend) -> None:
        if rope.type == "default":
            exponents = torch.arange(0, rope.dims, 2, dtype=torch.float32) / rope.dims
            frequencies, amplitude = 1.0 / rope.theta**exponents, 1.0
        else:
            frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope.type](rope.config, layer_type=rope.layer_type)
        self.frequencies = frequencies.to(backend.device)
        self.amplitude = amplitude
        self.axes = torch.tensor(rope.axes, device=backend.device) if rope.axes else None
        self.dtype = backend.dtype
        self.rope = rope

    def __call__(self, positions: Tensor) -> Rotation:
        """`positions` is [tokens], or [tokens, 3] with M-RoPE."""
        coordinates = positions[:, None] if self.axes is None else positions.index_select(1, self.axes)
        angles = coordinates.float() * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        if self.amplitude != 1:
            cos, sin = cos * self.amplitude, sin * self.amplitude
        scales = None
        if self.rope.query_growth:
            beta, period = self.rope.query_growth
            scales = (1 + beta * (1 + coordinates // period).float().log()).to(self.dtype)
        return Rotation(cos.to(self.dtype), sin.to(self.dtype), self.rope.adjacent_pairs, scales)
