"""Qwen2-VL and MinerU 2.5: preprocessed as Qwen2.5-VL is, except that a video's positions ignore its rate."""

from dataclasses import replace

from chiasm_core.families import qwen2_5_vl
from chiasm_core.families.video import Clip


class Qwen2Video(qwen2_5_vl.Qwen25Video):
    def time_positions(self, clip: Clip, count: int) -> list[int]:
        return list(range(count))


FAMILY = replace(qwen2_5_vl.FAMILY, tower="qwen2_vl", video=Qwen2Video)
