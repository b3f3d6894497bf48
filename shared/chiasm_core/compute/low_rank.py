"""Adds LoRA adapters to a linear layer, in fixed slots. They are never merged, so base weights stay shared.

A token's adapter id is a slot, and it pays only for the adapter there. Slot 0 is the base model. A slot that
no token uses can be written while steps run, and nothing that a CUDA graph has captured ever moves.
"""

import ctypes
import logging
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.cpu import native
from chiasm_core.compute.cpu.panels import SLABS, pack
from chiasm_core.compute.kernel_check import CheckFailed, checking, require_close
from chiasm_core.compute.linear import Linear

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Factors:
    """An adapter's A and B for one part of a layer, such as the q of qkv. The rank may be zero."""

    a: Tensor  # float32 [rank, inputs]
    b: Tensor  # float32 [outputs, rank]


class PackedSlots:
    """The slots that the C kernels read: a table of pointers to each adapter's packed matrices."""

    def __init__(self, backend: Backend, slots: int, gated: bool) -> None:
        self.backend = backend
        self.gated = gated
        self.table = (native.LowRank * (1 + slots))()
        self.keep_alive: dict[int, object] = {}

    def set(self, slot: int, parts: Sequence[Factors]) -> None:
        assert self.backend.kernels
        a, b = torch.cat([x.a for x in parts]), torch.block_diag(*(x.b for x in parts))
        if not len(a):
            self.table[slot], self.keep_alive[slot] = native.LowRank(), None
            return
        down = Linear(self.backend, a)
        up, starts = without_zero_blocks(pack(b, self.backend.kernels.lanes(), self.gated))
        self.table[slot] = native.LowRank(down.matrix, up.data_ptr(), starts.data_ptr(), up.shape[1])
        self.keep_alive[slot] = down, up, starts


def without_zero_blocks(panels: Tensor) -> tuple[Tensor, Tensor]:
    """Keeps only the ranks that each half of a panel uses, since a fused layer's B is block diagonal.

    [panels, ranks, 2 * lanes] → [panels, depth, 2 * lanes], and int32 [panels, 2]: each half's first rank.
    """
    count, ranks, width = panels.shape
    halves = panels.view(count, ranks, 2, width // 2)
    used = halves.ne(0).any(-1).int()  # [panels, ranks, 2]
    first, end = used.argmax(1), ranks - used.flip(1).argmax(1)
    depth = max(1, int(((end - first) * used.amax(1)).max()))
    starts = first.clamp(max=ranks - depth)
    kept = (starts[:, None] + torch.arange(depth)[:, None])[..., None].expand(-1, -1, -1, width // 2)
    up = SLABS.empty((count, depth, width), torch.float32)
    return up.copy_(halves.gather(1, kept).view(up.shape)), starts.int().contiguous()


class StackedSlots:
    """The slots that torch and Triton read: every adapter's matrices in two tensors, padded to one rank."""

    def __init__(self, backend: Backend, slots: int, inputs: int, outputs: Sequence[int], rank: int) -> None:
        """`outputs` has the size of each part of the layer."""
        self.backend = backend
        self.edges = [0, *accumulate(outputs)]
        self.device_edges = torch.tensor(self.edges, dtype=torch.int32, device=backend.device)
        self.a = torch.zeros(slots, len(outputs) * rank, inputs, dtype=backend.dtype, device=backend.device)
        self.b = self.a.new_zeros(slots, sum(outputs), rank)

    def set(self, slot: int, parts: Sequence[Factors]) -> None:
        rank = self.b.shape[2]
        self.a[slot - 1].copy_(torch.cat([F.pad(x.a, (0, 0, 0, rank - len(x.a))) for x in parts]))
        self.b[slot - 1].copy_(torch.cat([F.pad(x.b, (0, rank - len(x.a))) for x in parts]))

    def add_to(self, y: Tensor, x: Tensor, adapter_ids: Tensor | None) -> Tensor:
        """Adds each token's LoRA term to `y`, in place. Without `adapter_ids`, all tokens use slot 1."""
        if adapter_ids is None:
            return y.add_(self._term(x, 1))
        if self.backend.triton and triton_lora_works(self.backend.device, self.backend.dtype):
            return self._add_gathered(y, x, adapter_ids)
        if self.backend.triton:  # a CUDA graph cannot read the ids on the host, so every slot is computed
            for slot in range(1, len(self.a) + 1):
                y.add_(self._term(x, slot).masked_fill_((adapter_ids != slot)[:, None], 0))
            return y
        for slot in filter(None, adapter_ids.unique().tolist()):
            tokens = (adapter_ids == slot).nonzero()[:, 0]
            y.index_add_(0, tokens, self._term(x[tokens], slot))
        return y

    def _add_gathered(self, y: Tensor, x: Tensor, adapter_ids: Tensor) -> Tensor:
        from chiasm_core.compute.gpu.triton_lora import add_lora

        widest = max(end - start for start, end in zip(self.edges, self.edges[1:], strict=False))
        return add_lora(y, x, self.a, self.b, adapter_ids, self.device_edges, widest)

    def _term(self, x: Tensor, slot: int) -> Tensor:
        lows = F.linear(x, self.a[slot - 1]).split(self.b.shape[2], -1)
        ups = self.b[slot - 1].tensor_split(self.edges[1:-1])
        return torch.cat([F.linear(low, up) for low, up in zip(lows, ups, strict=True)], -1)


@cache
def triton_lora_works(device: torch.device, dtype: torch.dtype) -> bool:
    """Compares the Triton kernels with plain torch once, on a decode's and on a prefill's batch."""
    slots = StackedSlots(Backend(device, dtype), 2, 272, [80, 24], 16)
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    slots.a, slots.b = noise(*slots.a.shape) / 16, noise(*slots.b.shape) / 4
    try:
        with checking("the LoRA kernels"):
            for ids in ([2, 0, 1], [1] * 70 + [0, 2] * 30):
                x, y, ids_there = (
                    noise(len(ids), 272),
                    noise(len(ids), 104),
                    torch.tensor(ids).int().to(device),
                )
                require_close(slots._add_gathered(y.clone(), x, ids_there), slots.add_to(y, x, ids_there))
    except CheckFailed as error:
        log.warning("%s Adapters will run in plain torch, which is much slower.", error)
        return False
    return True


Slots = PackedSlots | StackedSlots


def with_slots(
    backend: Backend, layer: Linear, slots: int, outputs: Sequence[int], rank: int
) -> tuple[Linear, Slots]:
    """A copy of `layer` with empty slots, for adapters of up to `rank` on each of its parts' `outputs`."""
    result = copy(layer)
    if backend.kernels:
        packed = PackedSlots(backend, slots, layer.fuses_gate)
        result.matrix = native.Matrix.from_buffer_copy(layer.matrix)
        result.matrix.adapters = ctypes.addressof(packed.table)
        result.keep_alive = (packed,)
        return result, packed
    if backend.triton and slots:
        triton_lora_works(backend.device, backend.dtype)  # now, and not while a graph is being captured
    stacked = StackedSlots(backend, slots, layer.inputs, outputs, rank)
    result.add_lora = stacked.add_to
    return result, stacked
