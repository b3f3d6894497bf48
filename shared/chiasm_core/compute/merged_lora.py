"""Merges a LoRA adapter into its base weights as they load, for a model that is published as an adapter."""

from collections.abc import Callable

from torch import Tensor

from chiasm_core.checkpoint import Checkpoint, Part, part_of
from chiasm_core.checkpoint.adapters import read_adapter
from chiasm_core.checkpoint.stored import Stored
from chiasm_core.errors import SetupError


class MergedLora:
    def __init__(self, checkpoint: Checkpoint, part: Part) -> None:
        self.name = checkpoint.name
        try:
            if checkpoint.compression:
                raise ValueError("its base model is quantised. Serve that, with this adapter in --lora.")
            adapter = read_adapter(self.name, checkpoint.folder).renamed(checkpoint.renames)
        except (ArithmeticError, TypeError, ValueError) as error:
            raise SetupError(f"The adapter {self.name} cannot be used: {error}") from error
        pairs = {f"{layer}.weight": pair for layer, pair in adapter.pairs.items() if part_of(layer) == part}
        self.scales = {name: pair.scale for name, pair in pairs.items()}  # by the name of the base weight
        # These join the weights that must all be taken, so that an adapter for another model is refused.
        self.weights: dict[str, Stored] = {x: w for x, w in adapter.replaced.items() if part_of(x) == part}
        for name, pair in pairs.items():
            self.weights |= {f"{name}.A": pair.a, f"{name}.B": pair.b}

    def merge(self, name: str, weight: Tensor, take: Callable[[str], Tensor]) -> Tensor:
        """The result is float32, since rounding it to 16 bits would lose much of a small update."""
        if name not in self.scales:
            return weight
        a, b = (take(f"{name}.{half}").flatten(1).float() for half in "AB")
        if (len(b), a.shape[1]) != weight.flatten(1).shape:
            raise SetupError(f"The adapter {self.name} does not fit its base model's {name}.")
        return weight.float() + (self.scales[name] * b @ a).view(weight.shape)
