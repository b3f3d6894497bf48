"""The sandbox jobs that read a video, which is `size` bytes at `offset` of an inherited file descriptor."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import av
import av.subtitles.codeccontext  # PyAV would import these on first use, when no file can be opened
import av.subtitles.stream

from chiasm_gateway.media.formats import HEAD_BYTES, UNKNOWN_VIDEO, format_of, is_video
from chiasm_gateway.media.video.job.animation import READERS, Animation
from chiasm_gateway.media.video.job.files import FileSlice, is_truncated
from chiasm_gateway.media.video.job.track import Track
from chiasm_gateway.sandbox import JobRefused
from chiasm_gateway.sandbox.confinement import confine

DAMAGED = (
    "this video is cut off or damaged, or of a variant that is not read. "
    "Send the whole file, or save it again as MP4 with H.264."
)


def measure(_: bytes, max_pixels: int, offset: int, size: int, descriptor: int) -> bytes:
    """Return JSON with the video's display size, frame count and frame rate."""
    confine()
    with open_video(FileSlice(descriptor, offset, size), max_pixels) as video:
        count, rate = video.timeline()
        return json.dumps([video.size, count, float(rate), float(count / rate)]).encode()


def decode(request: bytes, max_pixels: int, offset: int, size: int, descriptor: int) -> bytes:
    """Return the RGB pixels of the frames that are displayed at the requested times, which must ascend."""
    confine()
    times, frame_size, resample = json.loads(request)
    with open_video(FileSlice(descriptor, offset, size), max_pixels) as video:
        return b"".join(image.tobytes() for image in video.render(times, tuple(frame_size), resample))


@contextmanager
def open_video(file: FileSlice, max_pixels: int) -> Iterator[Track | Animation]:
    """Open a video, and turn a decoder's errors into refusals."""
    if is_truncated(file):
        raise JobRefused(f"this video is cut off after {file.size:,} bytes. Send the whole file.")
    image_format = format_of(head := file.at(0, HEAD_BYTES))
    try:
        yield (
            Animation(file, image_format, max_pixels) if image_format in READERS else Track(file, max_pixels)
        )
    except MemoryError:
        raise
    except (av.FFmpegError, EOFError, OSError, SyntaxError):  # the last two are Pillow's
        raise JobRefused(DAMAGED if image_format or is_video(head) else UNKNOWN_VIDEO) from None
