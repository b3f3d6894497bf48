"""Qwen2-VL and MinerU 2.5: preprocessed as Qwen2.5-VL is, except that a video's positions ignore its rate."""

from dataclasses import replace
from typing import Any

from chiasm_core.families import TowerBlock, qwen2_5_vl
from chiasm_core.families.video import Clip


class Qwen2Video(qwen2_5_vl.Qwen25Video):
    def time_positions(self, clip: Clip, count: int) -> list[int]:
        return list(range(count))


def tower_block(vision: Any) -> TowerBlock:
    return TowerBlock(vision.embed_dim, int(vision.embed_dim * vision.mlp_ratio), vision.patch_size)


FAMILY = replace(qwen2_5_vl.FAMILY, tower="qwen2_vl", tower_block=tower_block, video=Qwen2Video)
