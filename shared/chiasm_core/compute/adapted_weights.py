"""Loads a model's linear layers with slots for LoRA adapters, and reads adapters into those slots."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import torch

from chiasm_core.checkpoint import Part, part_of
from chiasm_core.checkpoint.adapters import UNADAPTABLE, Adapter
from chiasm_core.checkpoint.stored import Stored
from chiasm_core.compute.linear import Linear
from chiasm_core.compute.low_rank import Factors, Slots, with_slots
from chiasm_core.compute.weights import Weights
from chiasm_core.errors import SetupError

SharedLayers = dict[tuple[Stored, ...], Linear]


class AdaptedWeights(Weights):
    """Weights whose linear layers carry LoRA adapters: any number for the text model, one for a tower.

    Towers that are given the same `built` share the base layers that they have in common.
    """

    def __init__(
        self,
        base: Weights,
        part: Part,
        adapters: Sequence[Adapter],
        built: SharedLayers,
        spare_slots: int = 0,
        spare_rank: int = 0,
    ) -> None:
        """The `spare_slots` follow those of `adapters`, for later adapters of up to `spare_rank`."""
        super().__init__(base.checkpoint, part, base.backend, base.quantization, base.shard)
        self.part = part
        self.adapters = adapters
        self.built = built
        self.spare_slots = spare_slots
        self.spare_rank = spare_rank if spare_slots else 0
        self.sizes = base.sizes  # shared, so that it covers layers that another tower has built
        self.slots: dict[tuple[str, ...], Slots] = {}  # by the names of a layer's parts
        self.skipped: tuple[str, ...] = ()
        for slot, adapter in enumerate(adapters, 1):
            self.left |= self._matrices(adapter, slot)
            for name, stored in adapter.replaced.items() if part == "vision" else ():
                if name in self.left and self.left[name].shape != stored.shape:
                    raise shape_mismatch(adapter, stored)
                self.skip(f"{name}_")  # the replaced weight's scales and zero points
                self.left[name] = stored

    def loaded_bytes(self) -> int:
        """Includes the slots. Without the C kernels, every slot is as large as the largest adapter."""
        ranks = (pair.a.shape[0] for adapter in self.adapters for pair in adapter.pairs.values())
        slots, rank, itemsize = self.spare_slots, self.spare_rank, 4
        if not self.backend.kernels and slots + len(self.adapters) > 1:
            slots, rank = slots + len(self.adapters), max([rank, *ranks])
            itemsize = self.backend.dtype.itemsize
        packing = {"weight": 1, "weight_packed": 8, "qweight": 8}  # the most inputs in a stored element
        sides = sum(
            stored.shape[0] + stored.shape[1] * packing[kind]
            for name, stored in self.left.items()
            if (kind := name.rpartition(".")[2]) in packing
            and len(stored.shape) == 2
            and not UNADAPTABLE.search(name)
        )
        return super().loaded_bytes() + slots * rank * sides * itemsize

    def linear(self, *names: str, **options: Any) -> Linear:
        prefixes = tuple(f"{name}.{part}" for name in names for part in ("weight", "bias"))
        source = tuple(stored for name, stored in self.left.items() if name.startswith(prefixes))
        if source in self.built:
            self.skip(*prefixes)
        else:
            self.built[source] = super().linear(*names, **options)
        pairs = (adapter.pairs.get(name) for adapter in self.adapters for name in names)
        spare_rank = 0 if UNADAPTABLE.search(f"{names[0]}.") else self.spare_rank
        if not (rank := max([spare_rank, *(pair.a.shape[0] for pair in pairs if pair)])):
            return self.built[source]
        outputs = [len(self.shard(name).of(torch.empty(self.sizes[name][0], 0), 0)) for name in names]
        count = len(self.adapters) + self.spare_slots
        layer, self.slots[names] = with_slots(self.backend, self.built[source], count, outputs, rank)
        for slot, adapter in enumerate(self.adapters, 1):
            self.slots[names].set(slot, [self._factors(adapter, slot, name) for name in names])
        return layer

    def skip(self, *prefixes: str) -> None:
        self.skipped += prefixes
        super().skip(*prefixes)

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        """Fills a spare slot, which no token may use meanwhile, or afterwards if this raises."""
        self.backend.claim_thread()
        reader = copy(self)
        reader.left = self._matrices(adapter, slot)
        reader.skip(*self.skipped)  # the layers of other pipeline stages, and those that play no part
        with reader.keeping_files_open():
            for names, slots in self.slots.items():
                slots.set(slot, [reader._factors(adapter, slot, name) for name in names])
        if unused := next(iter(reader.left.values()), None):
            raise SetupError(f"The adapter {adapter.name} is for another model: this has no {unused.name}.")

    def _matrices(self, adapter: Adapter, slot: int) -> dict[str, Stored]:
        return {
            f"{layer}.{slot}.{half}": stored
            for layer, pair in adapter.pairs.items()
            if part_of(layer) == self.part
            for half, stored in (("A", pair.a), ("B", pair.b))
        }

    def _factors(self, adapter: Adapter, slot: int, name: str) -> Factors:
        shard, (outputs, inputs) = self.shard(name), self.sizes[name]
        a, b = torch.empty(0, inputs), torch.empty(outputs, 0)
        if pair := adapter.pairs.get(name):
            a, b = (self.raw(f"{name}.{slot}.{half}").flatten(1).float() for half in "AB")
            if (len(b), a.shape[1]) != (outputs, inputs):
                raise shape_mismatch(adapter, pair.a if len(b) == outputs else pair.b)
            if not (a.isfinite().all() and b.isfinite().all()):
                raise SetupError(f"The adapter {adapter.name} has weights for {name} that are not finite.")
            b = b * pair.scale
        return Factors(shard.of(a, 1), shard.of(b, 0))


def shape_mismatch(adapter: Adapter, stored: Stored) -> SetupError:
    return SetupError(
        f"The adapter {adapter.name} is for another model: {stored.name} cannot be {stored.shape}."
    )
