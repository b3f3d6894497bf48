"""SmolVLM2: Idefics3 with a video form."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import timedelta
from typing import Any

import numpy as np

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.families import idefics3
from chiasm_core.families.geometry import Detail, whole_tiles
from chiasm_core.families.idefics3 import FENCE
from chiasm_core.families.video import (
    Clip,
    VideoForm,
    VideoLayout,
    VideoMarks,
    minutes_and_seconds,
    video_settings,
    whole_frames,
)

INTRODUCTION = "You are provided the following series of {count} frames from a {duration} [H:MM:SS] video.\n"


class SmolVlmVideo(VideoForm):
    """One frame a second, each a square tile after its timestamp, below a sentence that counts the frames."""

    marks = VideoMarks("<video>", "<image>", "<video>")

    def __init__(self, checkpoint: Checkpoint) -> None:
        settings = video_settings(checkpoint) or checkpoint.read("preprocessor_config.json")
        sampling = settings.get("video_sampling") or {}
        self.fps = sampling.get("fps") or settings.get("fps") or 1
        self.most_frames = sampling.get("max_frames") or settings.get("num_frames") or 64

    def sample(self, total: int, rate: float, fps: float | None, count: int | None) -> Iterable[int]:
        fps, count, seconds = fps or self.fps, count or self.most_frames, total / rate
        first, last = 0, total - 1
        # transformers skips the first and the last second of a long video.
        if seconds - 2 > count * fps and int(rate) < min(int(total - rate), last):
            first, last = int(rate), min(int(total - rate), last)
        return np.unique(np.linspace(first, last, max(1, min(round(fps * seconds), count)), dtype=int))

    def plan(self, clip: Clip, geometry: Any, detail: Detail, max_tiles: int | None) -> VideoLayout:
        from num2words import num2words  # only the gateway has it installed

        count, tokens = len(clip.times), geometry.tokens_per_tile
        text = INTRODUCTION.format(count=num2words(count), duration=timedelta(seconds=int(clip.duration)))
        image = f"{FENCE}<global-img>{geometry.placeholder * tokens}{FENCE}"
        text += "".join(f"\nFrame from {minutes_and_seconds(time)}:{image}" for time in clip.times) + "\n\n"
        return whole_frames(geometry.largest_tile, text, whole_tiles(count, tokens), geometry)


FAMILY = replace(idefics3.FAMILY, video=SmolVlmVideo)
