"""Animated WebP, PNG and AVIF files as videos. Pillow reads them, because FFmpeg has no animated WebP."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

from PIL import Image
from PIL.AvifImagePlugin import AvifImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from chiasm_gateway.media.video.job.files import FileSlice
from chiasm_gateway.media.video.job.rendering import check_pixels, over_white
from chiasm_gateway.media.video.job.track import MIN_VARIABLE_RATE, SLACK_SECONDS
from chiasm_gateway.sandbox import JobRefused

READERS: dict[str | None, Any] = {"WebP": WebPImageFile, "PNG": PngImageFile, "AVIF": AvifImageFile}


class Animation:
    def __init__(self, file: FileSlice, image_format: str | None, max_pixels: int) -> None:
        self.image = READERS[image_format](file)
        self.size = self.image.size
        if not self.image.is_animated:
            raise JobRefused(f"this is a {image_format} image, not a video. Send it in an `image_url` part.")
        check_pixels(self.image.width, self.image.height, max_pixels)

    def timeline(self) -> tuple[int, Fraction]:
        """Return the frame count and rate. If frames differ in duration, these are even steps instead."""
        durations = list(self._durations())
        rate = len(durations) / sum(durations, Fraction())
        if len(set(durations)) > 1:
            rate = max(rate, Fraction(MIN_VARIABLE_RATE))
        return max(1, round(sum(durations) * rate)), rate

    def render(self, times: Sequence[float], size: tuple[int, int], resample: int) -> Iterator[Image.Image]:
        """Yield the frame that is displayed at each of the ascending `times`, resized to `size`."""
        done = 0
        for end in itertools.accumulate(self._durations()):
            if count := bisect.bisect_left(times, end - SLACK_SECONDS) - done:
                yield from [over_white(self.image.convert("RGBA")).resize(size, resample)] * count
            if (done := done + count) == len(times):
                return
        yield from [over_white(self.image.convert("RGBA")).resize(size, resample)] * (len(times) - done)

    def _durations(self) -> Iterator[Fraction]:
        """Load each frame into `self.image` in turn, and yield its duration in seconds."""
        # An animated PNG's default image is a poster for viewers that cannot animate.
        for index in range(bool(self.image.info.get("default_image")), self.image.n_frames):
            self.image.seek(index)
            self.image.load()
            milliseconds = Fraction(self.image.info.get("duration", 0))
            yield milliseconds / 1000 if milliseconds > 10 else Fraction(1, 10)  # as browsers play it
