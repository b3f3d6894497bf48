"""Measures a video, or decodes some of its frames. The video is `size` bytes at `offset` of an open file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import av
import av.subtitles.codeccontext  # these would be imported on first use, when no file can be opened
import av.subtitles.stream
import PIL.ImageFile  # noqa: F401

from chiasm_gateway.media.video.job.files import Stretch, is_cut_off
from chiasm_gateway.media.video.job.pictures import Painter, shown_size, turns_of
from chiasm_gateway.media.video.job.track import Track
from chiasm_gateway.sandbox import JobRefused
from chiasm_gateway.sandbox.confinement import confine

DAMAGED = (
    "this video is cut off or damaged, or of a variant that is not read. "
    "Send the whole file, or save it again as MP4 with H.264."
)


def measure(_: bytes, max_pixels: int, offset: int, size: int, descriptor: int) -> bytes:
    """JSON: the size as shown, the timeline, and the `origin` and `turns` that `decode` needs."""
    with opened(Stretch(descriptor, offset, size), max_pixels) as track:
        first = track.first_frame()
        origin, turns = first.pts or 0, turns_of(first)
        shown = shown_size(first, track.stream.sample_aspect_ratio, turns)
        count, rate = track.timeline(origin)
    timeline = {"count": count, "rate": float(rate), "duration": float(count / rate)}
    return json.dumps(timeline | {"size": shown, "origin": origin, "turns": turns}).encode()


def decode(data: bytes, max_pixels: int, offset: int, size: int, descriptor: int) -> bytes:
    """The RGB pixels of the frames that are on show at some ascending times, each at the size asked for."""
    asked = json.loads(data)
    paint = Painter(asked["turns"], tuple(asked["size"]), asked["resample"])
    with opened(Stretch(descriptor, offset, size), max_pixels) as track:
        return b"".join(map(paint, track.frames_at(asked["times"], asked["origin"])))


@contextmanager
def opened(file: Stretch, max_pixels: int) -> Iterator[Track]:
    confine()
    if is_cut_off(file):
        raise JobRefused(f"this video is cut off after {file.size:,} bytes. Send the whole file.")
    try:
        yield Track(file, max_pixels)
    except MemoryError:
        raise
    except (av.FFmpegError, EOFError):
        raise JobRefused(DAMAGED) from None
