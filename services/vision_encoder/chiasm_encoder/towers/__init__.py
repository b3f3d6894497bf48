"""Each family's tower and projector. They need only torch and transformers' configs."""

from collections.abc import Sequence
from importlib import import_module
from typing import Protocol

import torch
from torch import Tensor

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.compute.backend import Backend
from chiasm_core.compute.weights import Weights
from chiasm_core.families import family_of
from chiasm_core.families.geometry import Geometry
from chiasm_core.messages import Tile


class Tower(Protocol):
    def __call__(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        """Normalised [3, height, width] tiles → [rows, text width] for each."""


class Encoder:
    """Raw tiles → rows."""

    def __init__(
        self, checkpoint: Checkpoint, geometry: Geometry, backend: Backend, room: int | None = None
    ) -> None:
        weights = Weights(checkpoint, "vision", backend)
        if room is not None:
            weights.check_fits(room)
        self.tower: Tower = import_module(f"{__name__}.{family_of(checkpoint)}").Tower(
            checkpoint.config, weights
        )
        weights.finish()
        self.backend = backend
        processor = geometry.processor
        levels = torch.arange(256, dtype=torch.float64).expand(3, -1)
        levels = (levels * processor.rescale_factor if processor.do_rescale else levels).float()
        if processor.do_normalize:
            mean, std = torch.tensor(processor.image_mean), torch.tensor(processor.image_std)
            levels = (levels - mean.view(-1, 1)) / std.view(-1, 1)
        self.levels = backend.place(levels)  # [3, 256]: what each byte of each channel becomes

    def normalize(self, tile: Tile) -> Tensor:
        pixels = torch.frombuffer(bytearray(tile.pixels), dtype=torch.uint8).to(self.backend.device)
        return self.levels.gather(1, pixels.view(-1, 3).T.long()).view(3, tile.height, tile.width)

    @torch.inference_mode()
    def __call__(self, tiles: Sequence[Tile]) -> list[Tensor]:
        return self.tower([self.normalize(tile) for tile in tiles])
