"""Gemma 4 12B: preprocessed as the other sizes are, but it embeds patches with no vision transformer."""

from dataclasses import replace
from typing import Any

from chiasm_core.families import TowerBlock, gemma4

# From the names of transformers' modules, which adapters use, to those of the published checkpoint.
RENAMES = (
    (r"^embed_vision\.(?=patch_|pos_)", "vision_embedder."),
    (r"^embed_vision\.multimodal_embedder\.", "embed_vision."),
)


def tower_block(vision: Any) -> TowerBlock:
    return TowerBlock(vision.mm_embed_dim, 0, vision.patch_size, gated=True)


FAMILY = replace(gemma4.FAMILY, tower="gemma4_unified", tower_block=tower_block, renames=RENAMES)
