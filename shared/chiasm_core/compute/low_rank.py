"""Adds LoRA adapters to a linear layer. They are never merged, so the base weights stay shared."""

import ctypes
from copy import copy
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.cpu import native
from chiasm_core.compute.cpu.panels import pack
from chiasm_core.compute.linear import Linear


@dataclass(frozen=True)
class Factors:
    """One adapter's A and B for a layer, in float32. The rank is zero if it does not target the layer."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]


def adapted(backend: Backend, layer: Linear, factors: list[Factors]) -> Linear:
    """A copy of `layer` in which adapter id n applies `factors[n - 1]`.

    All adapters' A matrices share one matmul, and each token keeps only the ranks of its own adapter.
    """
    a, b = torch.cat([x.a for x in factors]), torch.cat([x.b for x in factors], 1)
    if not len(a):
        return layer
    ranks, result = [0, *(len(x.a) for x in factors)], copy(layer)
    if backend.kernels:
        down, up = Linear(backend, a), pack(b, backend.kernels.lanes(), layer.fuses_gate)
        edges = np.cumsum([0, *ranks], dtype=np.int32)
        header = native.LowRank(down.matrix, up.data_ptr(), native.address(edges))
        result.matrix = native.Matrix.from_buffer_copy(layer.matrix)
        result.matrix.adapters = ctypes.addressof(header)
        result.keep_alive = header, down, up, edges
        return result

    a, b = backend.to_device(a), backend.to_device(b)
    rank_ids = torch.arange(len(ranks)).repeat_interleave(torch.tensor(ranks)).to(backend.device, torch.int32)

    def lora(x: Tensor, adapter_ids: Tensor | None) -> Tensor:
        low = F.linear(x, a)
        if adapter_ids is not None:
            low.masked_fill_(adapter_ids[:, None] != rank_ids, 0)
        return F.linear(low, b)

    result.lora = lora
    return result
