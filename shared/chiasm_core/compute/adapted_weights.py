"""Loads a model's linear layers with LoRA adapters attached."""

from collections.abc import Sequence
from typing import Any

import torch

from chiasm_core.checkpoint import Part, part_of
from chiasm_core.checkpoint.adapters import Adapter
from chiasm_core.checkpoint.stored import Stored
from chiasm_core.compute.linear import Linear
from chiasm_core.compute.low_rank import Factors, adapted
from chiasm_core.compute.weights import Weights
from chiasm_core.errors import SetupError

SharedLayers = dict[tuple[Stored, ...], Linear]


class AdaptedWeights(Weights):
    """Weights whose linear layers carry LoRA adapters: any number for the text model, one for a tower.

    Towers that are given the same `built` share the base layers that they have in common.
    """

    def __init__(self, base: Weights, part: Part, adapters: Sequence[Adapter], built: SharedLayers) -> None:
        super().__init__(base.checkpoint, part, base.backend, base.quantization, base.shard)
        self.adapters = adapters
        self.built = built
        self.sizes = base.sizes  # shared, so that it covers layers that another tower has built
        for number, adapter in enumerate(adapters):
            for layer, pair in adapter.pairs.items():
                if part_of(layer) == part:
                    self.left |= {f"{layer}.{number}.A": pair.a, f"{layer}.{number}.B": pair.b}
            for name, stored in adapter.replaced.items() if part == "vision" else ():
                if name in self.left and self.left[name].shape != stored.shape:
                    raise shape_mismatch(adapter, stored)
                self.skip(f"{name}_")  # the replaced weight's scales and zero points
                self.left[name] = stored

    def linear(self, *names: str, **options: Any) -> Linear:
        prefixes = tuple(f"{name}.{part}" for name in names for part in ("weight", "bias"))
        source = tuple(stored for name, stored in self.left.items() if name.startswith(prefixes))
        if source in self.built:
            self.skip(*prefixes)
        else:
            self.built[source] = super().linear(*names, **options)
        if not self.adapters:
            return self.built[source]
        stacks = [[self._factors(name, number) for name in names] for number in range(len(self.adapters))]
        factors = [Factors(torch.cat([x.a for x in s]), torch.block_diag(*(x.b for x in s))) for s in stacks]
        return adapted(self.backend, self.built[source], factors)

    def _factors(self, name: str, number: int) -> Factors:
        adapter, shard, (outputs, inputs) = self.adapters[number], self.shard(name), self.sizes[name]
        a, b = torch.empty(0, inputs), torch.empty(outputs, 0)
        if pair := adapter.pairs.get(name):
            a, b = (self.raw(f"{name}.{number}.{half}").flatten(1).float() for half in "AB")
            if (len(b), a.shape[1]) != (outputs, inputs):
                raise shape_mismatch(adapter, pair.a if len(b) == outputs else pair.b)
            if not (a.isfinite().all() and b.isfinite().all()):  # NaN would reach other adapters' tokens
                raise SetupError(f"The adapter {adapter.name} has weights for {name} that are not finite.")
            b = b * pair.scale
        return Factors(shard.of(a, 1), shard.of(b, 0))


def shape_mismatch(adapter: Adapter, stored: Stored) -> SetupError:
    return SetupError(
        f"The adapter {adapter.name} is for another model: {stored.name} cannot be {stored.shape}."
    )
