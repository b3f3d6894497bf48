"""Qwen2.5-VL: one token for each 28 x 28 pixels."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from chiasm_core.families import Family, gated_block
from chiasm_core.families.geometry import (
    Detail,
    Size,
)
from chiasm_core.families.qwen import VIDEO_TOKEN, QwenGeometry, QwenVideo, stand_ins
from chiasm_core.families.video import (
    Clip,
    VideoLayout,
    even_indices,
    whole_frames,
)


class Qwen25Video(QwenVideo):
    """All tiles form one run of placeholders, and their M-RoPE positions carry the time."""

    def sample(self, total: int, rate: float, fps: float | None, count: int | None) -> Iterable[int]:
        if count and not fps:
            wanted = min(round(count / self.group) * self.group, total)
        else:
            wanted = int(max(total / rate * (fps or self.fps), self.min_frames))
            wanted = min(wanted, count or self.most_frames, total) // self.group * self.group
        return even_indices(0, total, max(1, wanted))

    def fit(self, size: Size, frames: int, min_area: int, max_area: int, geometry: QwenGeometry) -> Size:
        if self.settings.get("cap_pixels_per_frame"):
            budget = int(self.settings.get("max_video_tokens", 128_000) * geometry.token_side**2 * 0.9)
            max_area = max(min(max_area, budget * self.group // frames), int(min_area * 1.05))
        return geometry.fit(size, min_area, max_area)

    def time_positions(self, clip: Clip, count: int) -> list[int]:
        """The M-RoPE time of each of `count` tiles."""
        step = np.float32(self.group / clip.rate) * np.float32(self.vision.tokens_per_second)
        return [int(time) for time in np.arange(count, dtype=np.float32) * step]

    def plan(self, clip: Clip, geometry: Any, detail: Detail, max_tiles: int | None) -> VideoLayout:
        size = self.frame_size(clip, geometry, detail)
        piece, count = geometry.piece_of(size), math.ceil(len(clip.times) / self.group)
        times = self.time_positions(clip, count)
        pieces = [replace(piece, tile=tile, time=time, advance=0) for tile, time in enumerate(times)]
        pieces[-1] = replace(pieces[-1], advance=max(times[-1] + 1, *piece.grid))
        return whole_frames(size, VIDEO_TOKEN * piece.count * count, pieces, geometry)


FAMILY = Family(
    QwenGeometry,
    tower="qwen2_5_vl",
    tower_block=gated_block,
    video=Qwen25Video,
    stand_ins=partial(stand_ins, min_area=56**2, max_area=3584**2),
    frames_in_size=1,
)
