"""Reads one service's weights, a tensor at a time, and accounts for every one."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from chiasm_core import mistral_format
from chiasm_core.checkpoint import Checkpoint, Part, part_of, plain_name
from chiasm_core.compute.backend import Backend
from chiasm_core.compute.linear import Linear
from chiasm_core.errors import SetupError
from chiasm_core.machine import show_bytes

WIDTHS = {"F32": 4, "BF16": 2, "F16": 2}


@dataclass(frozen=True)
class Stored:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


class Weights:
    """Hands out weights by their plain names (`text.…`, `tower.…`), each once."""

    def __init__(self, checkpoint: Checkpoint, part: Part, backend: Backend) -> None:
        self.checkpoint = checkpoint
        self.backend = backend
        self.left: dict[str, Stored] = {}
        for path in checkpoint.weight_files(part):
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 - it is no dict
                        if part_of(usual := checkpoint.transformers_name(name)) == part:
                            header = file.get_slice(name)
                            stored = Stored(path, name, tuple(header.get_shape()), header.get_dtype())
                            self.left[plain_name(usual)] = stored
            except SafetensorError as error:
                raise SetupError(f"{path} is damaged: {error}") from error

    def __contains__(self, name: str) -> bool:
        return name in self.left

    def loaded_bytes(self) -> int:
        """The memory that the weights not yet taken will need."""
        return sum(
            math.prod(stored.shape)
            * (WIDTHS.get(stored.dtype, 4) if self.backend.kernels else self.backend.dtype.itemsize)
            for stored in self.left.values()
        )

    def check_fits(self, room: int) -> None:
        if self.loaded_bytes() > room:
            raise SetupError(
                f"The weights need {show_bytes(self.loaded_bytes())}, but only {show_bytes(room)} of "
                f"{self.backend.device} memory is free for them. See --dtype and --memory-fraction."
            )

    def raw(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """The tensor as stored. It maps the file, so keep only a copy of it."""
        if name not in self.left:
            raise SetupError(f"The checkpoint lacks the weight {name}.")
        stored = self.left.pop(name)
        if stored.dtype not in WIDTHS:
            raise SetupError(f"The weight {stored.name} is stored as {stored.dtype}, which is not supported.")
        if shape and stored.shape != shape:
            raise SetupError(f"The weight {stored.name} is {stored.shape}, but the config implies {shape}.")
        # Opened afresh each time, so that pages already read do not pile up in this process.
        with safe_open(stored.file, "pt") as file:
            tensor: Tensor = file.get_tensor(stored.name)
        if self.checkpoint.mistral_weights:
            return mistral_format.transformers_weight(stored.name, tensor, self.checkpoint.config)
        return tensor

    def tensor(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        return self.backend.place(self.raw(name, shape))

    def linear(
        self,
        *names: str,
        activation: str | None = None,
        gated: bool = False,
        bias: bool | None = None,
        shape: tuple[int, ...] | None = None,
    ) -> Linear:
        """The named layers, each of `shape`, stacked. `bias` is by default whatever the checkpoint has."""

        def stacked(parts: list[Tensor]) -> Tensor:
            return parts[0] if len(parts) == 1 else torch.cat(parts)

        biased = f"{names[0]}.bias" in self if bias is None else bias
        parts = {name: self.raw(f"{name}.weight", shape) for name in names}
        if any(part.dim() < 2 or part.shape[1:] != parts[names[0]].shape[1:] for part in parts.values()):
            shapes = ", ".join(f"{name}.weight {tuple(part.shape)}" for name, part in parts.items())
            raise SetupError(f"These weights do not make a layer: {shapes}.")
        biases = [self.raw(f"{name}.bias", (len(parts[name]),)) for name in names if biased]
        # A patch convolution is a linear layer too.
        weight = stacked([parts.pop(name) for name in names]).flatten(1)
        return Linear(self.backend, weight, stacked(biases) if biased else None, activation, gated)

    def skip(self, *prefixes: str) -> None:
        """Passes over weights that play no part in the output."""
        self.left = {name: stored for name, stored in self.left.items() if not name.startswith(prefixes)}

    def finish(self) -> None:
        if self.left:
            names = [stored.name for stored in self.left.values()]
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise SetupError(
                f"The checkpoint has the weight {names[0]}{more}, which its config does not use."
            )
        self.checkpoint.check_unchanged()
