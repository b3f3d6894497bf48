"""A file's picture track: its timeline, and the frames on show at given times, found by seeking.

A tick is the track's own unit of time.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

import av
from av.stream import Discard, Disposition

from chiasm_gateway.media.video.job.files import Stretch
from chiasm_gateway.sandbox import JobRefused

Packet = Any  # av.Packet, which is generic only in its stubs

# FFmpeg also knows playlists and scripts, which name other files and URLs.
OPTIONS = {"format_whitelist": "mov,matroska,avi,flv,ogg,mpeg,mpegts,gif", "protocol_whitelist": "none"}
THREADS = 2
REORDERED = 17  # packets are stored less than this far from the order in which they are shown
NEAR_SECONDS = 5  # that far ahead, reading on costs less than a seek
SLACK_SECONDS = 0.002  # containers round times to the millisecond
STEADY_PACKETS = 64  # that show whether the frame rate is constant
FASTEST_RATE, USUAL_RATE, LEAST_UNSTEADY_RATE = 480, 30, 10


def tick_of(packet: Packet) -> int:
    return int((packet.dts or 0) if packet.pts is None else packet.pts)


def from_keyframe(packets: Iterable[Packet], earliest: float) -> Iterator[Packet]:
    return itertools.dropwhile(lambda packet: not packet.is_keyframe or tick_of(packet) < earliest, packets)


class Track:
    def __init__(self, file: Stretch, max_pixels: int) -> None:
        self.file = file
        self.max_pixels = max_pixels
        self._open()
        self.tick: Fraction = self.stream.time_base or Fraction(1)

    def _open(self) -> None:
        self.file.seek(0)
        self.container = av.open(self.file, "r", container_options=OPTIONS, metadata_errors="ignore")
        pictures = [s for s in self.container.streams.video if Disposition.attached_pic not in s.disposition]
        if not pictures:
            raise JobRefused("this file has no picture, and sound is not read. Send a transcript as text.")
        self.stream = pictures[0]
        if self.stream.codec_context is None:
            raise JobRefused("this video's codec is not read. Save it again as MP4 with H.264.")
        self.codec: Any = self.stream.codec_context
        if (pixels := self.codec.width * self.codec.height) > self.max_pixels:
            raise JobRefused(
                f"a frame has {pixels:,} pixels ({self.codec.width} x {self.codec.height}), "
                f"and the limit is {self.max_pixels:,} (--max-pixels)."
            )
        self.codec.thread_type, self.codec.thread_count = "AUTO", THREADS
        for other in self.container.streams:
            if other.index != self.stream.index:
                other.discard = Discard.all

    def first_frame(self) -> av.VideoFrame:
        for frame in self._decoded(from_keyframe(self._packets(), -math.inf), None):
            return frame
        raise JobRefused("this video has no picture: none of its frames can be decoded.")

    def timeline(self, origin: int) -> tuple[int, Fraction]:
        """A count of frames, and their rate. If the rate varies, these are even steps over the same time."""
        rate = self._rate(origin)
        if self.stream.duration:
            packets = self._packets_from(origin + self.stream.duration)
        elif self.container.duration:
            packets = self._packets_from(origin + int(self.container.duration / av.time_base / self.tick))
        else:
            packets = self._packets_from(origin)
        shown = ((tick_of(packet), packet.duration or 0) for packet in packets if not packet.is_discard)
        last, length = max(shown, default=(origin + (self.stream.duration or 1) - 1, 1))
        if self.stream.duration:  # where frames are reordered, MP4 may give the last one another's length
            length = min(length, origin + self.stream.duration - last)
        steps = (last - origin) * self.tick * rate
        return max(1, round(steps) + 1, round(steps + length * self.tick * rate)), rate

    def frames_at(self, times: Sequence[float], origin: int) -> Iterator[av.VideoFrame]:
        moments = [origin + int((time + SLACK_SECONDS) / self.tick) for time in times]
        for key, places in itertools.groupby(list(self._locate(moments)), lambda place: place[0]):
            wanted = deque(tick for _, tick in places)
            packets = from_keyframe(self._packets_from(key), key)
            frame = None
            for frame in self._decoded(packets, set(wanted)):
                while wanted and (frame.pts or 0) >= wanted[0]:
                    wanted.popleft()
                    yield frame
                if not wanted:
                    break
            if frame is None:
                raise EOFError
            yield from [frame] * len(wanted)  # the last packets may hold no frame of their own

    def _rate(self, origin: int) -> Fraction:
        rate = self.stream.average_rate or self.stream.guessed_rate
        if not rate or rate > FASTEST_RATE:  # a recorder may give its clock's rate
            return Fraction(USUAL_RATE)
        packets = itertools.islice(self._packets_from(origin), STEADY_PACKETS + REORDERED)
        ticks = sorted(tick for tick in map(tick_of, packets) if tick >= origin)[:STEADY_PACKETS]
        errors = (abs((tick - origin) * self.tick - index / rate) for index, tick in enumerate(ticks))
        if all(error <= SLACK_SECONDS for error in errors):
            return rate
        # A screen's recording may hold few frames, of which even steps at their mean rate would miss some.
        return max(rate, Fraction(LEAST_UNSTEADY_RATE))

    def _locate(self, moments: Sequence[int]) -> Iterator[tuple[int, int]]:
        """For each moment, the ticks of the frame on show and, first, of its keyframe. Nothing is decoded."""
        packets: Iterator[Packet] = iter(())
        ticks: list[int] = []
        keys: list[int] = []
        reach = None
        for moment in moments:
            if reach is None or moment > reach:
                packets, ticks, keys = self._packets_from(moment), [], []
            ahead = sum(tick > moment for tick in ticks)
            while ahead < REORDERED and (packet := next(packets, None)) is not None:
                ticks.append(tick := tick_of(packet))
                ahead += tick > moment
                if packet.is_keyframe:
                    keys.append(tick)
            if not keys:
                raise EOFError
            shown = max((tick for tick in ticks if tick <= moment), default=keys[0])
            key = max((tick for tick in keys if tick <= shown), default=keys[0])
            yield key, shown
            ticks = [tick for tick in ticks if tick >= shown]
            reach = moment + max(moment - key, int(NEAR_SECONDS / self.tick))

    def _packets(self) -> Iterator[Packet]:
        return (packet for packet in self.container.demux(self.stream) if packet.size)

    def _packets_from(self, moment: int) -> Iterator[Packet]:
        """From a keyframe at or before `moment`. Some containers seek past it, and some cannot seek."""
        for seconds in (0, 1, 4, 16, 64):
            with suppress(av.FFmpegError, StopIteration):
                self.container.seek(moment - int(seconds / self.tick), stream=self.stream)
                packets = self._packets()
                key = next(packet for packet in packets if packet.is_keyframe or tick_of(packet) > moment)
                if key.is_keyframe and tick_of(key) <= moment:
                    return itertools.chain([key], packets)
        self._open()
        return self._packets()

    def _decoded(self, packets: Iterable[Packet], wanted: set[int] | None) -> Iterator[av.VideoFrame]:
        # Only in H.264 does no other frame ever depend on one that is marked as no reference.
        for packet in packets:
            if wanted and self.codec.name == "h264":
                self.codec.skip_frame = "DEFAULT" if packet.pts is None or packet.pts in wanted else "NONREF"
            yield from self.codec.decode(packet)
        yield from self.codec.decode(None)
