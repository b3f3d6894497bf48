"""LoRA as a transform of a linear layer. The base weights are shared, and never merged into."""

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
    """One adapter's B A for a layer, in float32. The rank is zero if it leaves the layer alone."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]


def adapted(backend: Backend, layer: Linear, factors: list[Factors], owners: Tensor | None) -> Linear:
    """All adapters' ranks go through one product, and each row keeps those of its own adapter.

    `owners` gives each row's adapter, counted from 1, or 0 for none. Without it all rows have the first.
    """
    a, b = torch.cat([x.a for x in factors]), torch.cat([x.b for x in factors], 1)
    if not len(a):
        return layer
    ranks, result = [0, *(len(x.a) for x in factors)], copy(layer)
    if backend.kernels:
        down, up = Linear(backend, a), pack(b, backend.kernels.lanes(), layer.fuses_gate)
        edges = np.cumsum([0, *ranks], dtype=np.int32)
        header = native.LowRank(down.matrix, up.data_ptr(), native.address(edges), native.pointer(owners))
        result.matrix = native.Matrix.from_buffer_copy(layer.matrix)
        result.matrix.adapters = ctypes.addressof(header)
        result.pointed_to = (*layer.pointed_to, header, down, up, edges, owners)
        return result

    a, b = backend.to_device(a), backend.to_device(b)
    owner_of = torch.arange(len(ranks)).repeat_interleave(torch.tensor(ranks)).to(backend.device, torch.int32)

    def product(x: Tensor) -> Tensor:
        low = F.linear(x, a)
        if owners is not None:
            low.masked_fill_(owners[: len(x), None] != owner_of, 0)
        return layer.product(x) + F.linear(low, b)

    result.product = product
    return result
