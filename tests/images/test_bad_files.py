"""Image files that are unreadable or too large are refused with a message that names the cause."""

import gc
import random
import struct
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from chiasm_core.errors import RequestError, TooLarge
from chiasm_gateway.media.images.pages import Page, decode, inspect
from tests.images.files import WHERE, chunk, exif, pages, png, saved, scene, tiff

# pytest sets aside the filter that the gateway installs.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")
SCENE = scene()
GREY = np.asarray(SCENE.convert("L"))
SAMPLES = {
    **{kind: saved(SCENE, kind, exif=exif(6)) for kind in ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF")},
    **{kind: saved(SCENE, kind) for kind in ("GIF", "BMP")},
    "progressive": saved(SCENE, "JPEG", progressive=True),
    "apng": saved(SCENE, "PNG", save_all=True, append_images=[SCENE.rotate(9)]),
    "fax": saved(
        SCENE.convert("1"), "TIFF", compression="group4", save_all=True, append_images=[SCENE.convert("1")]
    ),
    "pages": tiff((GREY, {}), (GREY.astype("f4"), {}), (GREY, {274: [6]}), deflate=True),
}

READ = "import sys, chiasm_gateway.media.images.pages as p; p.inspect(sys.stdin.buffer.read(), '', 10**6, 1)"


def refusal(data, kind=RequestError, **limits):
    with pytest.raises(kind) as caught:
        pages(data, **limits)
    assert caught.value.param == WHERE
    return str(caught.value)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b"%PDF-1.7\n", "PDF"),
        (b'<?xml version="1.0"?>\n<!-- drawn -->\n<svg xmlns="x"/>', "SVG"),
        (b"<!DOCTYPE html><html><svg></svg></html>", "HTML"),
        (b'{"error": "denied"}', "JSON"),
        (b"\0\0\0\x18ftypmp42\0\0\0\0", "video"),
        (b"\x1a\x45\xdf\xa3webm", "video"),
        (b"RIFF\0\0\0\0WAVEfmt ", "sound"),
        (b"ID3\x04", "sound"),
        (b"\0\0\0\x18ftypM4A \0\0\0\0", "sound"),
        (b"PK\x03\x04", "archive"),
        (b"iVBORw0KGgo", "only once"),
        (b"\xff\x0a", "JPEG XL"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "known format"),
        (saved(SCENE, "PPM"), "known format"),
        (tiff((GREY, {254: [1], 330: [8]})), "raw"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusal_says_what_was_sent_and_what_to_send(data, words):
    message = refusal(data)
    assert words in message
    assert "send" in message.lower() or "Encode" in message


@pytest.mark.parametrize("name", SAMPLES)
def test_cut_off_file_is_refused_unless_every_pixel_arrived(name):
    data = SAMPLES[name]
    whole = pages(data)
    assert "cut off" in refusal(data[: len(data) // 5])
    for length in {*range(1, len(data), len(data) // 60), *range(len(data) - 40, len(data))}:
        try:
            seen = pages(data[:length])
        except RequestError:
            continue
        assert len(seen) == len(whole) and all(map(np.array_equal, seen, whole)), length


@pytest.fixture(scope="module")
def no_garbage():
    """Tasks and connections that other tests left behind may log when they are collected."""
    gc.collect()


@pytest.mark.usefixtures("no_garbage")
@pytest.mark.parametrize("name", SAMPLES)
def test_flipped_bytes_give_pixels_or_a_refusal_and_log_nothing(name, capfd, caplog):
    data, rng = SAMPLES[name], random.Random(name)
    whole = pages(data)
    for _ in range(100):
        damaged = bytearray(data)
        for _ in range(rng.randint(1, 4)):
            # Headers and directories lie at the ends.
            reach = min(rng.choice([200, len(data)]), len(data))
            damaged[rng.randrange(-reach, reach)] ^= rng.randrange(1, 256)
        try:
            assert pages(bytes(damaged))
        except RequestError as error:
            assert error.param == WHERE
    assert all(map(np.array_equal, pages(data), whole))
    assert (*capfd.readouterr(), caplog.text) == ("", "", "")


def test_corrupt_metadata_is_not_warned_about():
    child = subprocess.run(
        [sys.executable, "-c", READ], input=saved(SCENE, exif=exif(6)[:17]), capture_output=True
    )
    assert (child.returncode, child.stderr) == (0, b"")


def test_png_with_fewer_rows_than_its_header_says_is_refused():
    assert "cut off" in refusal(png(GREY, 8, 0, size=(64, 96)))


def test_tiff_with_fewer_strips_than_its_header_says_is_refused():
    assert "cut off" in refusal(tiff((GREY, {257: [96], 278: [48]})))


def test_endless_headers_are_refused():
    assert "damaged" in refusal(png(GREY, 8, 0, before=chunk(b"teSt", b"") * 200_000))
    assert "damaged" in refusal(b"\xff\xd8" + b"\xff" * 10**7)


def test_too_many_pixels_are_refused_from_the_header():
    message = refusal(png([[0]], 1, 0, size=(20_000, 20_000)), TooLarge, max_pixels=250_000_000)
    assert all(words in message for words in ("400,000,000", "250,000,000", "--max-pixels"))
    assert "page 2" in refusal(tiff((GREY[:8], {}), (GREY, {})), TooLarge, max_pixels=GREY.size - 1)
    assert pages(saved(SCENE), max_pixels=GREY.size)


def test_huge_gif_is_refused_before_a_canvas_is_filled(monkeypatch):
    side = struct.pack("<HH", 65535, 65535)
    data = b"GIF89a" + side + bytes(3) + b"!\xf9\x04\x08\0\0\0\0" + b"," + bytes(4) + side + b"\0\x02\0;"
    monkeypatch.delattr(Image.core, "fill")
    assert "--max-pixels" in refusal(data, TooLarge)


def test_too_many_pages_are_refused_and_none_is_dropped():
    data = tiff(*[(GREY, {}), (GREY[:4, :4], {254: [1]})] * 3)
    assert len(pages(data, max_pages=3)) == 3
    assert "3 pages" in refusal(data, TooLarge, max_pages=2)
    assert "limit is 2 (--max-images)" in refusal(data, TooLarge, max_pages=2)


def test_two_hundred_megapixels_are_read():
    # Flat grey repeats one code, so a small file's data can be tiled in place of encoding a large one.
    head, marker, scan = saved(Image.new("L", (32, 8), 128), "JPEG").partition(b"\xff\xda")
    head = head.replace(struct.pack(">HH", 8, 32), struct.pack(">HH", 12_240, 16_320))
    data = head + marker + scan[:8] + scan[8:-2] * (12_240 * 16_320 // 256) + b"\xff\xd9"
    [page] = inspect(data, WHERE, 250_000_000, 1)
    assert page == Page(0, 16_320, 12_240, page.memory)
    assert page.memory < 4 * 2**30
    assert decode(data, page, WHERE).getpixel((16_319, 12_239)) == (128, 128, 128)


PEAK = """
import re, sys
from pathlib import Path
from chiasm_gateway.media.images.pages import decode, inspect
def status(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])
data = sys.stdin.buffer.read()
[page] = inspect(data, "", 10**9, 1)
before = status("VmRSS")
decode(data, page, "")
print(status("VmHWM") - before, page.memory)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("RGB", "JPEG", {"progressive": True, "subsampling": 0}),
        ("LA", "PNG", {}),
        ("F", "TIFF", {"compression": "packbits"}),
        ("RGBA", "WEBP", {"lossless": True, "method": 0}),
    ],
)
def test_memory_estimate_covers_the_real_peak(mode, kind, options):
    data = saved(Image.new(mode, (2500, 2000)), kind, exif=exif(6), **options)
    child = subprocess.run([sys.executable, "-c", PEAK], input=data, capture_output=True, check=True)
    peak, estimate = map(int, child.stdout.split())
    assert estimate / 4 < peak <= estimate
