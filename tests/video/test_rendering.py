"""Frames look as they do in a player: colours, HDR, alpha, crop, rotation and the choice of track."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from chiasm_gateway.media.video.job import open_video
from chiasm_gateway.sandbox import JobRefused
from tests.support.videos import LOSSLESS, animation, film, scenes, stored

SIZE = (64, 64)
PQ, HLG = 16, 18


def shown(data, tmp_path):
    with stored(data, tmp_path) as file, open_video(file, 10**6) as video:
        return next(video.render([0], video.size, Image.Resampling.BICUBIC))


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
    """A video of one 10-bit colour, with the given colour tags."""

    def tag(stream):
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)

    frame = av.VideoFrame(*SIZE, "yuv420p10le")
    for plane, value in zip(frame.planes, (luma, blue, red), strict=True):
        plane.update(np.full(plane.buffer_size // 2, value, np.uint16).tobytes())
    return film([frame], pixels="yuv420p10le", options={"qp": "0"}, prepare=tag)


def test_colours_follow_the_matrix_and_range_tags(tmp_path):
    red = flat(250, 409, 960, colorspace=1, color_range=1)  # BT.709's. As BT.601 it would be (233, 0, 2).
    assert shown(red, tmp_path).getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=3)
    grey = flat(64, 512, 512, colorspace=1, color_range=2)  # full range, in which 64 is not black
    assert shown(grey, tmp_path).getpixel((9, 9)) == pytest.approx((16, 16, 16), abs=3)


def hdr(transfer, red, green, blue):
    """A video of one BT.2020 colour, given as shares of the HDR signal."""
    luma = 0.2627 * red + 0.6780 * green + 0.0593 * blue
    levels = 64 + 876 * luma, 512 + 896 * (blue - luma) / 1.8814, 512 + 896 * (red - luma) / 1.4746
    return flat(*map(round, levels), colorspace=9, color_primaries=9, color_trc=transfer, color_range=1)


@pytest.mark.parametrize(("transfer", "grey_card", "paper"), [(PQ, 0.38, 0.58), (HLG, 0.38, 0.75)])
def test_hdr_keeps_midtones_and_separates_highlights(transfer, grey_card, paper, tmp_path):
    """BT.2408 puts an 18% grey card at 26 nits and paper at 203."""
    signals = [0, grey_card, *np.linspace(paper, 1, 5)]
    colours = [shown(hdr(transfer, *[signal] * 3), tmp_path).getpixel((9, 9)) for signal in signals]
    assert all(max(colour) - min(colour) <= 3 for colour in colours)
    black, grey, *highlights = (colour[1] for colour in colours)
    assert (black, grey, highlights[0], highlights[-1]) == pytest.approx((0, 108, 208, 255), abs=5)
    assert min(np.diff(highlights)) >= 3


def test_hdr_colours_are_converted_to_the_standard_gamut(tmp_path):
    """BT.709's red as an HLG signal. With the tone curve alone, its green would be about 60."""
    red, *others = shown(hdr(HLG, 0.656, 0.186, 0.095), tmp_path).getpixel((9, 9))
    assert red > 150 and max(others) < 25


@pytest.mark.parametrize(
    ("matrix", "levels"),
    [(3, (326, 361, 960)), (8, (283, 288, 960)), (10, (294, 387, 960)), (12, (294, 387, 960))],
    ids=["reserved", "YCgCo", "BT.2020 constant luminance", "chroma-derived"],
)
def test_rare_colour_matrices_show_red_as_red(matrix, levels, tmp_path):
    data = flat(*levels, colorspace=matrix, color_primaries=9, color_range=1)
    assert shown(data, tmp_path).getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=4)


def test_an_unsupported_colour_matrix_is_refused_by_name(tmp_path):
    with pytest.raises(JobRefused, match="ICtCp"):
        shown(flat(500, 512, 512, colorspace=14), tmp_path)


@pytest.mark.parametrize(
    ("container", "codec", "pixels"),
    [
        ("mov", "prores_ks", "yuva444p10le"),
        ("mov", "qtrle", "argb"),
        ("mov", "png", "rgba"),
        ("webm", "libvpx-vp9", "yuva420p"),
        ("webm", "libvpx", "yuva420p"),
    ],
)
def test_alpha_is_composited_over_white(container, codec, pixels, tmp_path):
    black = np.zeros((*SIZE, 4), np.uint8)
    black[:, :16, 3], black[:, 16:32, 3] = 255, 128
    frame = av.VideoFrame.from_ndarray(black, "rgba")
    image = shown(film([frame], 10, container, codec, pixels, {"auto-alt-ref": "0"}), tmp_path)
    assert [image.getpixel((x, 9))[1] for x in (8, 24, 50)] == pytest.approx([0, 127, 255], abs=4)


def test_an_avi_whose_alpha_is_all_zero_is_opaque(tmp_path):
    [image] = scenes(1)
    frame = av.VideoFrame.from_ndarray(np.dstack([image, np.zeros(image.size[::-1], np.uint8)]), "rgba")
    assert np.array_equal(shown(film([frame], 10, "avi", "rawvideo", "bgra"), tmp_path), image)


def remuxed(container, *files, default=0):
    """One file with each of `files` as a track."""
    with av.open(joined := io.BytesIO(), "w", format=container) as output:
        sources = [av.open(io.BytesIO(file)) for file in files]
        streams = [output.add_stream_from_template(source.streams.video[0]) for source in sources]
        for index, stream in enumerate(streams):
            stream.disposition = av.stream.Disposition.default.value if index == default else 0
        for source, stream in zip(sources, streams, strict=True):
            for packet in source.demux(video=0):
                if packet.size:
                    packet.stream = stream
                    output.mux(packet)
    return joined.getvalue()


@pytest.mark.parametrize("container", ["matroska", "mp4"])
@pytest.mark.parametrize("default", [0, 1])
def test_the_default_track_is_played(container, default, tmp_path):
    images = scenes(2)
    data = remuxed(container, *(film([image] * 3, **LOSSLESS) for image in images), default=default)
    assert shown(data, tmp_path) == images[default]


def with_clean_aperture(data, width, height, right, down):
    """Add a `clap` box, whose offsets count from the centre, to an H.264 file whose index comes last."""
    data, start = bytearray(data), data.rindex(b"moov") - 4
    box = struct.pack(">I4s8i", 40, b"clap", width, 1, height, 1, right, 1, down, 1)
    for parent in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        start = data.index(parent, start) - 4
        struct.pack_into(">I", data, start, struct.unpack_from(">I", data, start)[0] + len(box))
    start = data.index(b"avcC", start) - 4
    return bytes(data[:start] + box + data[start:])


def test_the_containers_crop_is_applied_before_the_rotation(tmp_path):
    [image] = scenes(1, SIZE)
    data = film([image], container="mov", prepare=lambda stream: stream.set_display_rotation(90), **LOSSLESS)
    cropped, expected = with_clean_aperture(data, 40, 20, 4, -6), image.crop((16, 16, 56, 36))
    assert shown(cropped, tmp_path) == expected.rotate(90, expand=True)
    matroska = remuxed("matroska", film(scenes(1), **LOSSLESS), cropped, default=1)
    assert np.array_equal(shown(matroska, tmp_path), expected.rotate(90, expand=True))


@pytest.mark.parametrize("image_format", ["GIF", "WEBP", "PNG", "AVIF"])
@pytest.mark.parametrize("milliseconds", [[500, 500, 500], [100, 1200, 200]], ids=["constant", "variable"])
def test_an_animation_plays_with_its_frames_durations(image_format, milliseconds, tmp_path):
    data = animation(
        [Image.new("RGB", SIZE, (level,) * 3) for level in (0, 100, 200)], image_format, milliseconds
    )
    with stored(data, tmp_path) as file, open_video(file, 10**6) as video:
        count, rate = video.timeline()
    assert count / rate == pytest.approx(1.5, abs=0.05)
    with stored(data, tmp_path) as file, open_video(file, 10**6) as video:
        frames = video.render([0, 0.05, 0.5, 0.9, 1.3, 1.49], (8, 8), Image.Resampling.BICUBIC)
        assert [frame.getpixel((4, 4))[0] for frame in frames] == pytest.approx(
            [0, 0, 100, 100, 200, 200], abs=3
        )


def test_an_encrypted_video_is_refused_as_encrypted(tmp_path):
    keys = {"encryption_scheme": "cenc-aes-ctr", "encryption_key": "12" * 16, "encryption_kid": "34" * 16}
    with pytest.raises(JobRefused, match="encrypted"):
        shown(film(scenes(3), muxer=keys), tmp_path)
