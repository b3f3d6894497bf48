"""A video form is a family's video preprocessing: which frames it samples, their size, and the prompt text.

transformers' video processors need torchvision, so each family's module reimplements its processor's rules.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from PIL.Image import Resampling

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.families import family_of
from chiasm_core.families.geometry import WHOLE, Detail, Geometry, Layout, Piece, Size

MOST_FRAMES = 100_000  # stands for "no limit", yet is small enough to enumerate
STILL_EDGES = {"low": 1280, "high": 2048}  # a frame that is sent as an image is decoded no larger than this


@dataclass(frozen=True)
class Clip:
    """The frames that were sampled from a video."""

    size: Size
    times: tuple[float, ...]  # ascending, in seconds from the video's start
    duration: float  # of the whole video
    rate: float  # sampled frames per second
    fixed_times: bool = False  # sampled on a fixed clock, so that overlapping windows share their tiles


@dataclass(frozen=True)
class VideoMarks:
    """The special tokens that stand for a video in a prompt."""

    marker: str  # what the chat template writes for a video
    placeholder: str  # the token whose embedding a frame's embedding replaces
    written: str  # the marker with its surrounding tokens, for a chat template that has no video branch


@dataclass(frozen=True)
class VideoLayout:
    layout: Layout  # of all frames together
    frame_size: Size  # the size that each frame is decoded to
    resample: int  # Pillow's filter for that resize
    # Only where frames are sent as images: each frame's layout, and the message parts that replace the video.
    still: Layout | None = None
    parts: tuple[str | Layout, ...] = ()


class VideoForm(Protocol):
    """A family's video preprocessing. Subclass it to inherit the defaults."""

    marks: VideoMarks | None = None  # None if frames are sent as images
    group: int = 1  # consecutive frames that make one tile: the temporal patch size
    fps: float = 1  # the default for sampling on a fixed clock
    most_frames: int = 32  # the default limit on sampled frames

    def sample(self, total: int, rate: float, fps: float | None, count: int | None) -> Iterable[int]:
        """Frame indices among `total` frames that play at `rate`. By default, the middles of equal parts.

        `fps` and `count` are the request's. `count` is at most `total`, and caps what `fps` gives.
        """
        count = frame_count(total, rate, fps, count, self.most_frames)
        return even_indices(total / count / 2, total, count)

    def plan(self, clip: Clip, geometry: Geometry, detail: Detail, max_tiles: int | None) -> VideoLayout:
        """The tiles and the prompt text for the sampled frames."""


class Stills(VideoForm):
    """For a family with no video form of its own: one frame a second, each an image after its timestamp."""

    def sample(self, total: int, rate: float, fps: float | None, count: int | None) -> Iterable[int]:
        if not fps and not count:
            fps, count = self.fps, self.most_frames
        return super().sample(total, rate, fps, count)

    def plan(self, clip: Clip, geometry: Geometry, detail: Detail, max_tiles: int | None) -> VideoLayout:
        detail = "low" if detail == "auto" else detail
        scale = min(1, STILL_EDGES[detail] / max(clip.size))
        size = max(1, round(clip.size[0] * scale)), max(1, round(clip.size[1] * scale))
        still, count = geometry.plan(size, detail, max_tiles), len(clip.times)
        parts: list[str | Layout] = []
        for time in clip.times:
            parts += [f"Frame at {minutes_and_seconds(time)}:", still, "\n"]
        firsts = range(0, count * len(still.tiles), len(still.tiles))
        pieces = [replace(piece, tile=first + piece.tile) for first in firsts for piece in still.pieces]
        layout = Layout(still.tiles * count, still.regions * count, "", tuple(pieces))
        return VideoLayout(layout, size, Resampling.BICUBIC, still, tuple(parts))


def load_video_form(checkpoint: Checkpoint) -> VideoForm:
    form = family_of(checkpoint).video
    return form(checkpoint) if form else Stills()


def video_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The checkpoint's video processor settings. Where it has none, transformers uses the image settings."""
    nested = checkpoint.read("processor_config.json").get("video_processor")
    settings = nested or checkpoint.read("video_preprocessor_config.json")
    settings |= checkpoint.processing_kwargs("video")
    return {name: value for name, value in settings.items() if value is not None}


def frame_count(total: int, rate: float, fps: float | None, count: int | None, default: int) -> int:
    """How many frames to sample, in a family that takes `default` unless the request says otherwise."""
    if not fps:
        return min(count or default, total)
    return max(1, min(int(total / rate * fps), count or MOST_FRAMES, total))


def even_indices(first: float, total: int, count: int) -> list[int]:
    """`count` evenly spaced indices below `total`, rounded as torch.arange(...).int() rounds them."""
    indices = (first + np.arange(count) * (total / count)).astype(np.float32).astype(int)
    return [min(int(index), total - 1) for index in indices]


def minutes_and_seconds(time: float) -> str:
    return f"{int(time // 60):02d}:{int(time % 60):02d}"


def whole_frames(
    size: Size, text: str, pieces: Sequence[Piece], geometry: Geometry, **more: Any
) -> VideoLayout:
    """The layout in which each frame, or group of frames, is one tile of `size` and one piece."""
    layout = Layout((size,) * len(pieces), (WHOLE,) * len(pieces), text, tuple(pieces), video=True, **more)
    return VideoLayout(layout, size, int(geometry.processor.resample))
