"""Qwen3-VL, Qwen3.5 and Qwen4: one token for each 32 x 32 pixels."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from chiasm_core.families import Family
from chiasm_core.families.geometry import (
    Detail,
    Size,
)
from chiasm_core.families.qwen import END, START, VIDEO_TOKEN, QwenGeometry, QwenVideo, stand_ins
from chiasm_core.families.video import (
    Clip,
    VideoLayout,
    whole_frames,
)

# The chat template wraps the whole video in START and END. Each tile has its own START, so this one goes.
SEAMS = ((r"<\|vision_start\|>(?=<\d+\.\d seconds>)", ""),)


class Qwen3Video(QwenVideo):
    """Each tile is positioned as an image, after a text timestamp. All frames share one budget of pixels."""

    def sample(self, total: int, rate: float, fps: float | None, count: int | None) -> Iterable[int]:
        if fps or not count:
            wanted = max(int(total / rate * (fps or self.fps)), self.min_frames)
            count = min(wanted, count or self.most_frames, total)
        return np.linspace(0, total - 1, count).round().astype(int)

    def fit(self, size: Size, frames: int, min_area: int, max_area: int, geometry: QwenGeometry) -> Size:
        (width, height), unit = size, geometry.token_side
        if self.settings.get("cap_pixels_per_frame"):
            each = min(self.settings.get("max_video_tokens", 768) * unit**2, max_area // frames)
            max_area = max(each, int(min_area * 1.05)) * frames
        if min(width, height) < unit:
            scale = unit / min(width, height)
            width, height = int(width * scale), int(height * scale)
        frames = math.ceil(frames / self.group) * self.group
        columns, rows = round(width / unit), round(height / unit)
        if frames * rows * columns * unit**2 > max_area:
            shrink = math.sqrt(frames * height * width / max_area)
            columns, rows = (max(1, math.floor(side / shrink / unit)) for side in (width, height))
        elif frames * rows * columns * unit**2 < min_area:
            grow = math.sqrt(min_area / (frames * height * width))
            columns, rows = (math.ceil(side * grow / unit) for side in (width, height))
        return columns * unit, rows * unit

    def plan(self, clip: Clip, geometry: Any, detail: Detail, max_tiles: int | None) -> VideoLayout:
        size = self.frame_size(clip, geometry, detail)
        piece = geometry.piece_of(size)
        groups = [clip.times[first : first + self.group] for first in range(0, len(clip.times), self.group)]
        tiles = [f"<{(t[0] + t[-1]) / 2:.1f} seconds>{START}{VIDEO_TOKEN * piece.count}" for t in groups]
        pieces = [replace(piece, tile=tile) for tile in range(len(groups))]
        return whole_frames(size, END.join(tiles), pieces, geometry, seams=SEAMS)


FAMILY = Family(
    QwenGeometry,
    tower="qwen3_vl",
    video=Qwen3Video,
    stand_ins=partial(
        stand_ins, min_area=256**2, max_area=4096**2, image_mean=[0.5] * 3, image_std=[0.5] * 3
    ),
    frames_in_size=1,
)
