"""Gemma 4 12B has no vision transformer: each large patch is projected to one embedding on its own."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from chiasm_core.compute.weights import Weights
from chiasm_encoder.towers.gemma4 import Projector, interleaved_patches
from chiasm_encoder.towers.grids import grids_of, lengths_of, positions_of
from chiasm_encoder.towers.vit import LayerNorm

EPSILON = 1e-5


class Tower:
    fixed_shape = False

    def __init__(self, config: Any, weights: Weights) -> None:
        vision, width = config.vision_config, config.vision_config.mm_embed_dim
        self.backend = weights.backend
        self.patch = vision.model_patch_size
        self.before_embedding = LayerNorm(weights, "vision_embedder.patch_ln1", EPSILON)
        shape = (width, 3 * self.patch**2)
        self.embed = weights.linear("vision_embedder.patch_dense", bias=True, shape=shape)
        self.after_embedding = LayerNorm(weights, "vision_embedder.patch_ln2", EPSILON)
        table = weights.tensor("vision_embedder.pos_embedding", (vision.mm_posemb_size, 2, width))
        self.by_column, self.by_row = table.unbind(1)
        self.after_positions = LayerNorm(weights, "vision_embedder.pos_norm", EPSILON)
        self.project = Projector(config, weights, width)

    def __call__(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        grids = grids_of(tiles, self.patch)
        positions = self.backend.upload(positions_of(grids))
        x = self.after_embedding(self.embed(self.before_embedding(interleaved_patches(tiles, self.patch))))
        x += self.by_column[positions[:, 1]] + self.by_row[positions[:, 0]]
        return list(self.project(self.after_positions(x)).split(lengths_of(grids)))
