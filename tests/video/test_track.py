"""Reading files as people have them. It runs here unconfined, and a straight decode is the oracle."""

import io
import os
from contextlib import contextmanager
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from chiasm_gateway.media.video.job.files import Stretch, is_cut_off
from chiasm_gateway.media.video.job.pictures import Painter, shown_size, turns_of
from chiasm_gateway.media.video.job.track import Track
from tests.support.videos import LOSSLESS, Pipe, film, scenes

SIZE = (64, 64)
X264 = {"x264-params": "keyint=25:scenecut=0:bframes=3:b-adapt=0"}
X265 = {"x265-params": "keyint=25:log-level=none", "preset": "ultrafast"}
VPX = {"g": "25", "deadline": "realtime", "cpu-used": "8"}
KINDS = {
    "mp4": {"options": X264},
    "mp4 with open groups": {"options": {"x264-params": X264["x264-params"] + ":open-gop=1"}},
    "mp4 at 29.97 with longer sound": {"options": X264, "rate": Fraction(30000, 1001), "sound": 9},
    "mp4 with one keyframe": {"options": {"x264-params": "keyint=999:scenecut=0"}},
    "fragmented mp4": {"options": X264, "muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "mov, hevc": {"container": "mov", "codec": "libx265", "options": X265},
    "mov, hevc, 10 bits": {"container": "mov", "codec": "libx265", "pixels": "yuv420p10le", "options": X265},
    "mkv at 30 with longer sound": {"container": "matroska", "options": X264, "rate": 30, "sound": 9},
    "mkv, av1": {"container": "matroska", "codec": "libsvtav1", "options": {"g": "25", "preset": "12"}},
    "webm, vp9": {"container": "webm", "codec": "libvpx-vp9", "options": VPX},
    "webm with no duration": {"container": "webm", "codec": "libvpx", "options": VPX, "file": Pipe},
    "avi": {"container": "avi", "codec": "mpeg4"},
    "ts": {"container": "mpegts", "options": X264},
}


@contextmanager
def stretch(data, tmp_path):
    """The data between other bytes, as an upload is stored."""
    (tmp_path / "file").write_bytes(b"header\n" + data + b"more")
    with (tmp_path / "file").open("rb") as file:
        yield Stretch(file.fileno(), 7, len(data))


def pixels(frames):
    return [frame.to_ndarray(format="rgb24").tobytes() for frame in frames]


def drifting(count):
    """Frames that all differ, yet are alike enough for an encoder to predict one from another."""
    wide = scenes(1, (SIZE[0] + count, SIZE[1]))[0]
    return [wide.crop((left, 0, left + SIZE[0], SIZE[1])) for left in range(count)]


@pytest.mark.parametrize("kind", KINDS)
def test_seeking_finds_the_frames_that_a_straight_decode_does(kind, tmp_path):
    settings = {"rate": 10} | KINDS[kind] | {"file": KINDS[kind].get("file", io.BytesIO)()}
    data = film(drifting(130), **settings)
    expected = pixels(av.open(io.BytesIO(data)).decode(video=0))
    assert len(set(expected)) == 130
    random = np.random.default_rng(0)
    choices = [
        range(130),
        [0, 129],
        [24, 25, 25, 26, 124],
        *(np.sort(random.choice(130, 3)) for _ in range(4)),
    ]
    with stretch(data, tmp_path) as file:
        assert not is_cut_off(file)
        track = Track(file, 10**6)
        origin = track.first_frame().pts
        assert track.timeline(origin) == (130, settings["rate"])
        for indices in choices:
            times = [index / float(settings["rate"]) for index in indices]
            found = pixels(Track(file, 10**6).frames_at(times, origin))
            assert list(map(expected.index, found)) == list(indices)


@pytest.mark.parametrize(
    "settings",
    [{}, {"container": "matroska"}, {"container": "webm", "codec": "libvpx", "file": Pipe}],
    ids=["mp4", "mkv", "browser"],
)
def test_at_a_varying_rate_a_time_gives_the_frame_on_show(settings, tmp_path):
    milliseconds = [0, 30, 70, 100, 4000, 4030, 4500, 9000, 9100]
    settings = settings | {"file": settings.get("file", io.BytesIO)()}
    data = film(drifting(9), milliseconds=milliseconds, **settings)
    expected = pixels(av.open(io.BytesIO(data)).decode(video=0))
    with stretch(data, tmp_path) as file:
        track = Track(file, 10**6)
        origin = track.first_frame().pts
        count, rate = track.timeline(origin)
        assert 9.1 < count / rate < 9.3
        found = pixels(track.frames_at([0, 1, 3.9, 4, 4.2, 8, 9.1], origin))
    assert list(map(expected.index, found)) == [0, 3, 3, 4, 5, 6, 8]


def test_a_clip_that_was_trimmed_between_keyframes_starts_where_a_player_starts_it(tmp_path):
    source, trimmed = av.open(io.BytesIO(film(drifting(60), options=X264))), io.BytesIO()
    with av.open(trimmed, "w", format="mp4") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                shift = int(Fraction(7, 10) / packet.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
                output.mux(packet)
    expected = pixels(av.open(io.BytesIO(trimmed.getvalue())).decode(video=0))
    with stretch(trimmed.getvalue(), tmp_path) as file:
        track = Track(file, 10**6)
        origin = track.first_frame().pts
        assert track.timeline(origin) == (len(expected), 10) == (53, 10)
        assert pixels(track.frames_at([0, 5.2], origin)) == [expected[0], expected[52]]


def test_only_the_frames_near_those_wanted_are_read(tmp_path, monkeypatch):
    data, read = film(scenes(10, (160, 160)) * 150, options={"g": "10", "preset": "ultrafast"}), []
    with stretch(data, tmp_path) as file:
        pread = os.pread
        monkeypatch.setattr(os, "pread", lambda *place: read.append(place[1]) or pread(*place))
        track = Track(file, 10**6)
        assert track.timeline(0) == (1500, 10)
        assert len(list(track.frames_at([3, 140], 0))) == 2
    assert sum(read) < len(data) / 3


def shown(data, tmp_path):
    with stretch(data, tmp_path) as file:
        track = Track(file, 10**6)
        frame = track.first_frame()
        turns = turns_of(frame)
        size = shown_size(frame, track.stream.sample_aspect_ratio, turns)
        return Image.frombytes("RGB", size, Painter(turns, size, Image.Resampling.BICUBIC)(frame))


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_phones_rotation_is_followed(degrees, mirrored, tmp_path):
    [image] = scenes(1)
    data = film([image], prepare=lambda s: s.set_display_rotation(degrees, hflip=mirrored), **LOSSLESS)
    expected = image.rotate(degrees, expand=True)
    assert shown(data, tmp_path) == (expected.transpose(Image.FLIP_LEFT_RIGHT) if mirrored else expected)


def test_wide_pixels_are_made_square(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    assert shown(film(scenes(1), prepare=widen), tmp_path).size == (64, 32)


def flat(luma, blue, red, **tags):
    """Of one 10-bit colour, with the tags that say what it means."""

    def tag(stream):
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)

    frame = av.VideoFrame(*SIZE, "yuv420p10le")
    for plane, value in zip(frame.planes, (luma, blue, red), strict=True):
        plane.update(np.full(plane.buffer_size // 2, value, np.uint16).tobytes())
    return film([frame], pixels="yuv420p10le", options={"qp": "0"}, prepare=tag)


def test_colours_follow_the_files_tags(tmp_path):
    red = flat(250, 409, 960, colorspace=1, color_range=1)  # BT.709's. As BT.601 it would be (233, 0, 2).
    assert shown(red, tmp_path).getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=3)
    grey = flat(64, 512, 512, colorspace=1, color_range=2)  # full range, in which 64 is not black
    assert shown(grey, tmp_path).getpixel((9, 9)) == pytest.approx((16, 16, 16), abs=3)


@pytest.mark.parametrize(("transfer", "luma"), [(16, 573), (18, 721)], ids=["PQ", "HLG"])
def test_high_dynamic_range_shows_paper_white_as_bright(transfer, luma, tmp_path):
    data = flat(luma, 512, 512, colorspace=9, color_primaries=9, color_trc=transfer, color_range=1)
    assert min(shown(data, tmp_path).getpixel((9, 9))) > 200


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
        {"container": "matroska"},
        {"container": "avi", "codec": "mpeg4"},
    ],
    ids=["mp4", "fragmented", "mkv", "avi"],
)
def test_a_cut_off_file_is_told_from_one_with_a_trailer(settings, tmp_path):
    data = film(scenes(30, SIZE), **settings)
    for whole, cut_off in ((data + b"a camera's own trailer", False), (data[: len(data) * 2 // 3], True)):
        with stretch(whole, tmp_path) as file:
            assert is_cut_off(file) == cut_off
