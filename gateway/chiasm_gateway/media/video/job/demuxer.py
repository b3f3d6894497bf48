"""Reads the packets of a file's default video track. Timestamps are in ticks of the track's time base."""

import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any

import av
import av.logging
from av.stream import Discard, Disposition

from chiasm_gateway.media.video.job.files import FileSlice
from chiasm_gateway.media.video.job.rendering import Margins
from chiasm_gateway.sandbox import JobRefused

Packet = Any  # av.Packet, which is generic only in its stubs

OPTIONS = {
    # FFmpeg detects the format. Those that are not listed include playlists, which open other files and URLs.
    "format_whitelist": "mov,matroska,avi,flv,ogg,asf,mxf,mpeg,mpegts,gif",
    "protocol_whitelist": "none",
    "merge_pmt_versions": "1",  # follow the video to another PID where transport streams were joined
}
MAX_GAP_SECONDS = 10  # in an MPEG stream, FFmpeg's own tools take a longer gap for a jump of the clock
ENCRYPTED = "this video is encrypted (DRM). Send a copy that plays without a key."


def pts_of(packet: Packet) -> int:
    return int((packet.dts or 0) if packet.pts is None else packet.pts)


class Demuxer:
    def __init__(self, file: FileSlice) -> None:
        self.file = file
        self._open()
        self.time_base: Fraction = self.stream.time_base or Fraction(1)
        # An MPEG transport or program stream has no index, and its clock may jump or restart anywhere.
        self.seekable = self.container.format.name not in ("mpeg", "mpegts")
        # A program stream may leave frames without timestamps, which FFmpeg cannot infer for these codecs.
        codec = self.stream.codec_context and self.stream.codec_context.name
        self.pts_in_decode_order = self.container.format.name == "mpeg" and codec in ("h264", "hevc")

    def ticks(self, seconds: float | Fraction) -> int:
        return int(seconds / self.time_base)

    def crop(self) -> Margins:
        """Return the margins that the container hides. PyAV exposes them only in FFmpeg's printed summary."""
        av.logging.set_level(av.logging.INFO)
        summary = self.container.dumps_format()  # type: ignore[attr-defined]
        av.logging.set_level(None)
        own = rf"Stream #0:{self.stream.index}\b(?:(?!Stream #).)*?Frame cropping: (\d+)/(\d+)/(\d+)/(\d+)"
        found = re.search(own, summary, re.DOTALL | re.IGNORECASE)
        return (int(found[1]), int(found[2]), int(found[3]), int(found[4])) if found else (0, 0, 0, 0)

    def packets(self) -> Iterator[Packet]:
        """Yield the packets from the current position on."""
        for packet in self.container.demux(self.stream):
            if packet.has_sidedata("encryption_info"):
                raise JobRefused(ENCRYPTED)
            if packet.size:
                yield packet

    def rewind(self) -> Iterator[Packet]:
        """Return all packets, from the start of the file."""
        self._open()
        return self.packets() if self.seekable else self._on_one_clock(self.packets())

    def seek(self, pts: int) -> Iterator[Packet]:
        """Return the packets from a keyframe at or before `pts`, or else from the start of the file."""
        for seconds in (0, 1, 4, 16, 64) if self.seekable else ():  # some demuxers seek past the target
            with suppress(av.FFmpegError, StopIteration):
                self.container.seek(pts - self.ticks(seconds), stream=self.stream)
                packets = self.packets()
                first = next(packet for packet in packets if packet.is_keyframe or pts_of(packet) > pts)
                if first.is_keyframe and pts_of(first) <= pts:
                    return itertools.chain([first], packets)
        return self.rewind()

    def _open(self) -> None:
        self.file.seek(0)
        self.container = av.open(self.file, "r", container_options=OPTIONS, metadata_errors="ignore")
        streams = self.container.streams
        videos = [stream for stream in streams.video if Disposition.attached_pic not in stream.disposition]
        if not videos:
            raise JobRefused("this file has no picture, and sound is not read. Send a transcript as text.")
        best = streams.best("video")
        self.stream = next((stream for stream in videos if stream is best), videos[0])
        if "enc_key_id" in self.stream.metadata:  # WebM's mark
            raise JobRefused(ENCRYPTED)
        for other in streams:
            if other is not self.stream:
                other.discard = Discard.all

    def _on_one_clock(self, packets: Iterable[Packet]) -> Iterator[Packet]:
        """Shift timestamps so that playback continues where the clock jumps, and fill in missing ones."""
        max_gap, frame = self.ticks(MAX_GAP_SECONDS), self.ticks(1 / (self.stream.guessed_rate or 25))
        shift, position, inferred = 0, 0, False
        previous: int | None = None  # the last packet's dts
        expected = end = 0  # the next packet's dts, and when the frames so far have all been displayed
        padded: Iterable[Packet] = itertools.chain(packets, [None])
        for packet, following in itertools.pairwise(padded):
            if (packet.pos or position) < position:
                continue  # where the PID changed, FFmpeg returns the old one's last packet at the file's end
            position = packet.pos or position
            if following is not None and packet.dts == following.dts is not None:
                packet.dts = packet.pts = None  # FFmpeg gave the next frame's timestamps to both
            stored = packet.pts if packet.dts is None else packet.dts
            dts = expected if stored is None else stored + shift
            if inferred and abs(dts - expected) < 2 * frame:
                dts = expected  # where frames share a PES packet, its timestamp may go to a neighbour
            inferred = stored is None
            if self.pts_in_decode_order:
                delay = 0
            elif packet.pts is not None and 0 <= packet.pts - stored < max_gap:
                delay = packet.pts - stored
            else:  # a B-frame fills a gap before `end` at once, and any other frame is displayed at `end`
                delay = 0 if end - expected > 1.5 * frame else max(0, end - expected)
            overlaps = packet.is_keyframe and dts + delay < end - frame // 2
            if previous is not None and (overlaps or not previous <= dts <= expected + max_gap):
                correction = (end - delay if packet.is_keyframe else expected) - dts
                shift, dts = shift + correction, dts + correction
            packet.dts, packet.pts, duration = dts, dts + delay, packet.duration or frame
            previous, expected, end = dts, dts + duration, max(end, packet.pts + duration)
            yield packet
