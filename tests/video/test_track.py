"""Seeking in video files. The job's code runs unconfined here, and a sequential decode is the oracle."""

import io
import os
from fractions import Fraction

import av
import numpy as np
import pytest

from chiasm_gateway.media.formats import is_video
from chiasm_gateway.media.video.job.files import is_truncated
from chiasm_gateway.media.video.job.track import Track
from tests.support.videos import Pipe, film, scenes, stored

SIZE = (64, 64)
X264 = {"x264-params": "keyint=25:scenecut=0:bframes=3:b-adapt=0"}
X265 = {"x265-params": "keyint=25:log-level=none", "preset": "ultrafast"}
VPX = {"g": "25", "deadline": "realtime", "cpu-used": "8"}
INTRA_REFRESH = {"x264-params": "keyint=25:scenecut=0:intra-refresh=1:bframes=0"}
OPEN_GOPS = {"x264-params": X264["x264-params"] + ":open-gop=1"}
MPEG2 = {"bf": "2", "g": "12"}
KINDS = {
    "mp4": {"options": X264},
    "mp4 with open GOPs": {"options": OPEN_GOPS},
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
    "ts, hevc": {"container": "mpegts", "codec": "libx265", "options": X265},
    "mts": {"container": "mpegts", "options": X264, "muxer": {"mpegts_m2ts_mode": "1"}},
    "mp4 with intra refresh": {"options": INTRA_REFRESH},
    "mkv with intra refresh": {"container": "matroska", "options": INTRA_REFRESH},
    "ts with intra refresh": {"container": "mpegts", "options": INTRA_REFRESH},
    "program stream": {"container": "mpeg", "codec": "mpeg1video", "rate": 25},
    "program stream with B-frames": {"container": "vob", "codec": "mpeg2video", "rate": 25, "options": MPEG2},
    "program stream, h264": {"container": "vob", "options": X264},
    "program stream, open GOPs": {"container": "mpeg", "options": OPEN_GOPS},
    "program stream with intra refresh": {"container": "mpeg", "options": INTRA_REFRESH},
    "wmv": {"container": "asf", "codec": "wmv2"},
    "mxf": {"container": "mxf", "codec": "mpeg2video", "rate": 25, "options": MPEG2},
    "flv": {"container": "flv", "options": X264},
}


def pixels(frames):
    return [frame.to_ndarray(format="rgb24").tobytes() for frame in frames]


def drifting(count):
    """Frames that all differ, yet are alike enough for an encoder to predict one from another."""
    wide = scenes(1, (SIZE[0] + count, SIZE[1]))[0]
    return [wide.crop((left, 0, left + SIZE[0], SIZE[1])) for left in range(count)]


@pytest.mark.parametrize("kind", KINDS)
def test_seeking_finds_the_frames_that_a_sequential_decode_does(kind, tmp_path):
    settings = {"rate": 10} | KINDS[kind] | {"file": KINDS[kind].get("file", io.BytesIO)()}
    data = film(drifting(130), **settings)
    expected = pixels(av.open(io.BytesIO(data)).decode(video=0))
    assert len(set(expected)) == 130
    random = np.random.default_rng(0)
    choices = [
        range(130),
        [0, 129],
        [24, 25, 25, 26, 124],
        [26, 51, 76, 101],
        *(np.sort(random.choice(130, 3)) for _ in range(4)),
    ]
    with stored(data, tmp_path) as file:
        assert is_video(data[:1024]) and not is_truncated(file)
        track = Track(file, 10**6)
        assert track.timeline() == (130, settings["rate"])
        for indices in choices:
            times = [index / float(settings["rate"]) for index in indices]
            found = pixels(Track(file, 10**6).frames_at(times))
            assert list(map(expected.index, found)) == list(indices)


@pytest.mark.parametrize(
    "settings",
    [{}, {"container": "matroska"}, {"container": "webm", "codec": "libvpx", "file": Pipe}],
    ids=["mp4", "mkv", "browser"],
)
def test_at_a_varying_rate_a_time_gives_the_frame_on_display(settings, tmp_path):
    milliseconds = [0, 30, 70, 100, 4000, 4030, 4500, 9000, 9100]
    settings = settings | {"file": settings.get("file", io.BytesIO)()}
    data = film(drifting(9), milliseconds=milliseconds, **settings)
    expected = pixels(av.open(io.BytesIO(data)).decode(video=0))
    with stored(data, tmp_path) as file:
        track = Track(file, 10**6)
        count, rate = track.timeline()
        assert 9.1 < count / rate < 9.3
        found = pixels(track.frames_at([0, 1, 3.9, 4, 4.2, 8, 9.1]))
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
    with stored(trimmed.getvalue(), tmp_path) as file:
        track = Track(file, 10**6)
        assert track.timeline() == (len(expected), 10) == (53, 10)
        assert pixels(track.frames_at([0, 5.2])) == [expected[0], expected[52]]


def test_only_the_frames_near_those_wanted_are_read(tmp_path, monkeypatch):
    data, read = film(scenes(10, (160, 160)) * 150, options={"g": "10", "preset": "ultrafast"}), []
    with stored(data, tmp_path) as file:
        pread = os.pread
        monkeypatch.setattr(os, "pread", lambda *place: read.append(place[1]) or pread(*place))
        track = Track(file, 10**6)
        assert track.timeline() == (1500, 10)
        assert len(list(track.frames_at([3, 140]))) == 2
    assert sum(read) < len(data) / 3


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
def test_a_truncated_file_is_detected_and_trailing_bytes_are_allowed(settings, tmp_path):
    data = film(scenes(30, SIZE), **settings)
    for whole, cut_off in ((data + b"a camera's own trailer", False), (data[: len(data) * 2 // 3], True)):
        with stored(whole, tmp_path) as file:
            assert is_truncated(file) == cut_off


def recording(images, start, **settings):
    """An MPEG stream at 25 frames a second whose clock begins at `start` seconds."""
    frames = [av.VideoFrame.from_image(image) for image in images]
    for index, frame in enumerate(frames):
        frame.pts, frame.time_base = 25 * start + index, Fraction(1, 25)
    return film(frames, 25, **settings)


TS = {"container": "mpegts", "options": X264}
H264_PS = {"container": "vob", "options": X264}
PS = {"container": "vob", "codec": "mpeg2video", "options": MPEG2}


@pytest.mark.parametrize("starts", [(0, 0), (0, 3600), (3600, 0), (0, 2)], ids=str)
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (TS, TS),
        (PS, PS),
        (TS, TS | {"options": {"bf": "0"}}),
        (H264_PS, H264_PS),
    ],
    ids=["ts", "program stream", "ts without B-frames second", "h264 program stream"],
)
def test_joined_mpeg_streams_play_on_whatever_their_clocks_say(first, second, starts, tmp_path):
    images = drifting(100)
    halves = recording(images[:50], starts[0], **first), recording(images[50:], starts[1], **second)
    expected = [frame for half in halves for frame in pixels(av.open(io.BytesIO(half)).decode(video=0))]
    with stored(b"".join(halves), tmp_path) as file:
        track = Track(file, 10**6)
        count, rate = track.timeline()
        assert count / rate == 4
        for indices in (range(100), [3, 49, 50, 99], [75]):
            found = pixels(track.frames_at([index / 25 for index in indices]))
            assert list(map(expected.index, found)) == list(indices)


def test_joined_transport_streams_may_carry_the_video_under_different_pids(tmp_path):
    images = drifting(100)
    second = recording(images[50:], 0, **TS, muxer={"mpegts_start_pid": "300"})
    with stored(recording(images[:50], 0, **TS) + second, tmp_path) as file:
        track = Track(file, 10**6)
        assert track.timeline() == (100, 25)
        found = pixels(track.frames_at([index / 25 for index in range(50, 100)]))
    assert found == pixels(av.open(io.BytesIO(second)).decode(video=0))


@pytest.mark.parametrize("mode", ["0", "1"], ids=["188-byte packets", "192-byte packets"])
def test_a_capture_that_begins_inside_a_packet_plays_from_its_first_keyframe(mode, tmp_path):
    data = film(drifting(75), **TS, muxer={"mpegts_m2ts_mode": mode})
    expected = pixels(av.open(io.BytesIO(data)).decode(video=0))
    assert is_video(data[1001:2025])
    with stored(data[1001:], tmp_path) as file:
        track = Track(file, 10**6)
        assert track.timeline() == (50, 10)
        assert pixels(track.frames_at([0, 4.9])) == [expected[25], expected[74]]
