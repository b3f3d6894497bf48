"""The families' vision towers, each with its projector. They need only torch and transformers' configs."""

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.checkpoint.adapters import Adapter
from chiasm_core.compute.adapted_weights import AdaptedWeights
from chiasm_core.compute.attention import tower_graph
from chiasm_core.compute.backend import Backend
from chiasm_core.compute.weights import Weights
from chiasm_core.families import family_of
from chiasm_core.protocol.messages import Tile
from chiasm_encoder.towers.graphs import TowerGraphs

if TYPE_CHECKING:
    from chiasm_core.families.geometry import Geometry


class Tower(Protocol):
    fixed_shape: bool  # all tiles have one size and nothing is copied from the host, so CUDA graphs work

    def __call__(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        """Encodes normalised [3, height, width] tiles. Returns [tokens, text hidden size] for each.

        A video tile of several frames is [3, frames, height, width].
        """


def pixels_of(tile: Tile) -> Tensor:
    pixels = torch.frombuffer(bytearray(tile.pixels), dtype=torch.uint8)
    return pixels.view(tile.frames, tile.height, tile.width, 3).squeeze(0)


class Encoder:
    """Normalises tiles of raw RGB bytes, and runs a tower on them to get their embeddings."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        geometry: "Geometry",
        backend: Backend,
        weights: Weights | None = None,
    ) -> None:
        weights = weights or Weights(checkpoint, "vision", backend)
        module = import_module(f"{__name__}.{family_of(checkpoint).tower}")
        self.tower: Tower = module.Tower(checkpoint.config, weights)
        weights.finish()
        self.backend = backend
        self.weights, self.geometry = weights, geometry
        self.vision = checkpoint.config.vision_config
        self.graphs: TowerGraphs | None = None
        processor = geometry.processor
        levels = torch.arange(256, dtype=torch.float64).expand(3, -1)
        levels = (levels * processor.rescale_factor if processor.do_rescale else levels).float()
        if processor.do_normalize:
            mean, std = torch.tensor(processor.image_mean), torch.tensor(processor.image_std)
            levels = (levels - mean.view(-1, 1)) / std.view(-1, 1)
        self.levels = backend.to_device(levels)  # [3, 256]: the normalised value of each byte, by channel

    def adapted(self, adapter: Adapter) -> "Encoder":
        """This encoder with an adapter. The two share every layer that the adapter does not replace."""
        base = self.weights
        assert isinstance(base, AdaptedWeights)
        self.backend.claim_thread()
        own = [adapter.renamed(family_of(base.checkpoint).renames)]
        weights = AdaptedWeights(base, "vision", own, dict(base.built))
        return Encoder(base.checkpoint, self.geometry, self.backend, weights)

    def capture_graphs(self, size: tuple[int, int], max_tiles: int) -> None:
        self.graphs = TowerGraphs(self.backend, tower_graph()(self._run), size, max_tiles)

    @torch.inference_mode()
    def __call__(self, tiles: Sequence[Tile]) -> list[Tensor]:
        self.backend.claim_thread()
        return self.graphs(list(map(pixels_of, tiles))) if self.graphs else self.without_graph(tiles)

    def without_graph(self, tiles: Sequence[Tile]) -> list[Tensor]:
        return self._run([self.backend.upload(pixels_of(tile)) for tile in tiles])

    def _run(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        """Encodes uint8 [height, width, 3] tiles that are already on the device."""
        return self.tower([self._normalise(tile) for tile in tiles])

    def _normalise(self, tile: Tensor) -> Tensor:
        channels = self.levels.new_empty(3, tile.numel() // 3)
        for channel, levels, values in zip(channels, self.levels, tile.view(-1, 3).T, strict=True):
            torch.index_select(levels, 0, values.int(), out=channel)
            self.backend.heartbeat.beat()  # a large tile is slow, and must not look like a stall
        return channels.view(3, *tile.shape[:-1])


def load_encoders(weights: Weights, geometry: "Geometry", adapters: Sequence[Adapter]) -> dict[str, Encoder]:
    """The base model's encoder under "", and one per adapter under its fingerprint. They share weights."""
    base = Encoder(weights.checkpoint, geometry, weights.backend, AdaptedWeights(weights, "vision", [], {}))
    return {"": base} | {adapter.fingerprint: base.adapted(adapter) for adapter in adapters}
