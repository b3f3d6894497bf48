"""Decodes the frames that a video displays at given times, and as few others as possible."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import av
from av.codec.context import Flags
from PIL import Image

from chiasm_gateway.media.video.job.demuxer import Demuxer, Packet, pts_of
from chiasm_gateway.media.video.job.files import FileSlice
from chiasm_gateway.media.video.job.rendering import Renderer, check_pixels
from chiasm_gateway.sandbox import JobRefused

THREADS = 2
MAX_REORDER = 17  # a packet is stored fewer than this many places from its display order
NEAR_SECONDS = 5  # within this distance, reading on costs less than a seek
SLACK_SECONDS = 0.002  # containers round times to the millisecond
RATE_PROBE_PACKETS = 64  # are checked to see whether the frame rate is constant
MAX_RATE, DEFAULT_RATE, MIN_VARIABLE_RATE = 480, 30, 10
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders drop WebM's alpha


def from_keyframe(packets: Iterable[Packet], earliest: float) -> Iterator[Packet]:
    return itertools.dropwhile(lambda packet: not packet.is_keyframe or pts_of(packet) < earliest, packets)


class Track:
    def __init__(self, file: FileSlice, max_pixels: int) -> None:
        self.demuxer = demuxer = Demuxer(file)
        stream, crop = demuxer.stream, demuxer.crop()
        self.codec: Any = stream.codec_context
        if self.codec is None:
            raise JobRefused("this video's codec is not read. Save it again as MP4 with H.264.")
        check_pixels(self.codec.width, self.codec.height, max_pixels)
        if self.codec.name in ALPHA_DECODERS and "alpha_mode" in map(str.lower, stream.metadata):
            self.codec = av.CodecContext.create(ALPHA_DECODERS[self.codec.name], "r")
        self.codec.thread_type, self.codec.thread_count = "AUTO", THREADS
        if demuxer.pts_in_decode_order:  # `_decode` counts frames, so even incomplete ones must come out
            self.codec.flags |= Flags.output_corrupt
        packets = demuxer.packets() if demuxer.seekable else demuxer.rewind()
        if (first := next(self._decode(from_keyframe(packets, -math.inf), set()), None)) is None:
            raise JobRefused("this video has no picture: none of its frames can be decoded.")
        self.start = first.pts or 0
        self.renderer = Renderer(
            first, crop, demuxer.stream.sample_aspect_ratio, demuxer.container.format.name
        )
        self.size = self.renderer.size

    def timeline(self) -> tuple[int, Fraction]:
        """Return the frame count and rate. If the rate varies, these are even steps over the same time."""
        demuxer, rate = self.demuxer, self._rate()
        stated = demuxer.stream.duration if demuxer.seekable else None
        near_end = self.start + (stated or demuxer.ticks((demuxer.container.duration or 0) / av.time_base))
        shown = ((pts_of(p), p.duration or 0) for p in demuxer.seek(near_end) if not p.is_discard)
        last, duration = max(shown, default=(self.start + (stated or 1) - 1, 1))
        if stated:  # where frames are reordered, MP4 may give the last one another frame's duration
            duration = min(duration, self.start + stated - last)
        steps = (last - self.start) * demuxer.time_base * rate
        return max(1, round(steps) + 1, round(steps + duration * demuxer.time_base * rate)), rate

    def render(self, times: Sequence[float], size: tuple[int, int], resample: int) -> Iterator[Image.Image]:
        """Yield the frame that is displayed at each of the ascending `times`, resized to `size`."""
        return (self.renderer.render(frame, size, resample) for frame in self.frames_at(times))

    def frames_at(self, times: Sequence[float]) -> Iterator[av.VideoFrame]:
        targets = deque(self.start + self.demuxer.ticks(time + SLACK_SECONDS) for time in times)
        preroll = 0
        while targets:
            for frame in self._frames(list(targets), preroll):
                targets.popleft()
                yield frame
            # With intra refresh, the picture is whole only some time after a keyframe, so start earlier.
            preroll = 2 * preroll or self.demuxer.ticks(1) or 1

    def _frames(self, targets: list[int], preroll: int) -> Iterator[av.VideoFrame]:
        """Yield the frame for each target. Stops early at a target that needs a longer `preroll`."""
        groups = itertools.groupby(list(self._locate(targets, preroll)), lambda located: located[0])
        # A file that cannot seek is read once. The decoder reads ahead, so recent packets are kept.
        recent: deque[Packet] = deque(maxlen=4 * MAX_REORDER)
        unread = iter(()) if self.demuxer.seekable else self.demuxer.rewind()

        def read_on() -> Iterator[Packet]:
            yield from list(recent)
            for packet in unread:
                recent.append(packet)
                yield packet

        for key, group in groups:
            wanted, frame = deque(pts for _, pts in group), None
            packets = self.demuxer.seek(key) if self.demuxer.seekable else read_on()
            frames = self._decode(from_keyframe(packets, key), set(wanted))
            first = next(frames, None)
            if (first is None or (first.pts or 0) > wanted[0]) and wanted[0] - preroll > self.start:
                return
            if first is None:
                raise EOFError
            for frame in itertools.chain([first], frames):
                while wanted and (frame.pts or 0) >= wanted[0]:
                    wanted.popleft()
                    yield frame
                if not wanted:
                    break
            yield from [frame or first] * len(wanted)  # the last packets may hold no frame of their own

    def _rate(self) -> Fraction:
        rate = self.demuxer.stream.average_rate or self.demuxer.stream.guessed_rate
        if not rate or rate > MAX_RATE:  # a recorder may give its clock's rate
            return Fraction(DEFAULT_RATE)
        shown = (pts - self.start for pts in map(pts_of, self.demuxer.seek(self.start)) if pts >= self.start)
        ticks = sorted(itertools.islice(shown, RATE_PROBE_PACKETS + MAX_REORDER))[:RATE_PROBE_PACKETS]
        errors = (abs(tick * self.demuxer.time_base - index / rate) for index, tick in enumerate(ticks))
        if all(error <= SLACK_SECONDS for error in errors):
            return rate
        # A screen recording may hold few frames, and even steps at their mean rate would miss some.
        return max(rate, Fraction(MIN_VARIABLE_RATE))

    def _locate(self, targets: Sequence[int], preroll: int) -> Iterator[tuple[int, int]]:
        """For each target, yield the pts of the keyframe to decode from and of the frame on display."""
        packets: Iterator[Packet] = iter(())
        seen: list[int] = []
        keys: list[int] = []
        reach: int | None = None
        key = shown = -(2**63)
        for target in targets:
            if reach is None or (target > reach and self.demuxer.seekable):
                packets, seen, keys = self.demuxer.seek(target - preroll), [], []
            ahead = sum(pts > target for pts in seen)
            while ahead < MAX_REORDER and (packet := next(packets, None)) is not None:
                seen.append(pts := pts_of(packet))
                ahead += pts > target
                if packet.is_keyframe:
                    keys.append(pts)
            if not keys:
                raise EOFError
            decoded, shown = shown, max((pts for pts in seen if pts <= target), default=keys[0])
            nearest = max((pts for pts in keys if pts <= shown - preroll), default=keys[0])
            if nearest > decoded:  # or else the decoder is already past it
                key = nearest
            yield key, shown
            seen = [pts for pts in seen if pts >= shown]
            reach = target + max(target - nearest, self.demuxer.ticks(NEAR_SECONDS))

    def _decode(self, packets: Iterable[Packet], wanted: set[int]) -> Iterator[av.VideoFrame]:
        """Decode from a keyframe on, skipping the frames that no `wanted` frame depends on."""
        self.codec.flush_buffers()
        relabel, fed = self.demuxer.pts_in_decode_order, deque[int]()
        for packet in itertools.chain(packets, [None]):
            if packet is not None and relabel:
                fed.append(packet.pts)
            elif packet is not None and wanted and self.codec.name == "h264":
                # Only H.264 guarantees that no frame depends on one that is marked as non-reference.
                self.codec.skip_frame = "DEFAULT" if packet.pts is None or packet.pts in wanted else "NONREF"
            for frame in self.codec.decode(packet):
                if fed:  # the decoder returns frames in display order
                    frame.pts = fed.popleft()
                if not (relabel and frame.is_corrupt):
                    yield frame
