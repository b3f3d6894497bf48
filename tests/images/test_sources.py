"""Data URLs and local files."""

import base64
import os
import random
from urllib.parse import quote

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from chiasm_core.errors import Overloaded, TooLarge
from chiasm_gateway.media.sources import data_urls
from tests.images.reading import read, refusal

RAW = b"\xff\xd8\xff" + random.Random(0).randbytes(1000)
TEXT = base64.b64encode(RAW).decode()
HEADER = "data:image/jpeg;base64,"
SPELLINGS = {
    "clean": HEADER + TEXT,
    "line breaks": HEADER + base64.encodebytes(RAW).decode().replace("\n", "\r\n"),
    "no padding": HEADER + TEXT.rstrip("="),
    "too much padding": HEADER + TEXT + "==",
    "url-safe": HEADER + base64.urlsafe_b64encode(RAW).decode(),
    "percent-encoded base64": HEADER + quote(TEXT, safe=""),
    "percent-encoded bytes": "data:image/jpeg," + quote(RAW),
    "upper case": "DATA:IMAGE/JPEG;BASE64," + TEXT,
    "parameters": "data:image/png;charset=utf-8;base64;name=a.png," + TEXT,
    "no media type": "data:;base64," + TEXT,
    "base64 not declared": "data:image/jpeg," + TEXT,
    "spaces": f" data:image/jpeg; base64, {TEXT}\n",
    "two headers": HEADER + HEADER + TEXT,
    "bare": TEXT,
    "bare url-safe": base64.urlsafe_b64encode(RAW).decode(),
}


def over_budget(size):
    raise Overloaded("no room")


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("slice_length", [7, 2**18])
def test_data_url_gives_its_bytes_and_is_not_charged(name, slice_length, monkeypatch):
    monkeypatch.setattr(data_urls, "SLICE", slice_length)
    assert read(SPELLINGS[name], over_budget) == RAW


@pytest.mark.parametrize("header", ["", "data:image/png,"])
@pytest.mark.parametrize(
    "spell",
    [
        lambda data: base64.urlsafe_b64encode(data).decode(),
        lambda data: quote(base64.b64encode(data), safe=""),
        lambda data: "\n" + base64.encodebytes(data).decode(),
    ],
    ids=["url-safe", "percent-encoded", "line breaks"],
)
@settings(max_examples=25)
@given(
    st.sampled_from([b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n", b"GIF89a"]), st.binary(min_size=8, max_size=80)
)
@example(b"GIF89a", b"\xf8" + bytes(60))
def test_undeclared_base64_is_detected_whatever_follows_the_signature(header, spell, signature, rest):
    assert read(header + spell(signature + rest)) == signature + rest


def test_large_data_url_gives_its_bytes():
    assert read(HEADER + base64.b64encode(RAW * 4000).decode()) == RAW * 4000


@pytest.mark.parametrize(
    ("url", "words"),
    [
        (HEADER + "abc$def!", "not base64"),
        (HEADER + "abcde", "cut off"),
        (HEADER + "ab\ud83ecd", "not base64"),
        (HEADER + "b'abcd'", ".decode()"),
        ("data:image/png;base64", "no comma"),
        ("", "not a URL"),
        ("/home/me/cat.png", "file://"),
        ("C:\\photos\\cat.png", "not a URL"),
        ("cat\ud83e.png", "not a URL"),
        ("s3://bucket/cat.png?secret", "s3: URLs"),
    ],
    ids=lambda value: ascii(value),
)
def test_refusal_of_a_bad_url_says_what_to_send(url, words):
    message = refusal(url)
    assert words in message
    assert "secret" not in message


def test_data_url_past_the_limit_is_refused():
    assert read(HEADER + TEXT, max_image_bytes=1003) == RAW
    message = refusal(HEADER + TEXT, TooLarge, max_image_bytes=1002)
    assert "1,003 bytes, and the limit is 1,002 (--max-image-bytes)" in message


@pytest.fixture
def folder(tmp_path):
    for name in ("media", "media-private"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "é 1.jpg").write_bytes(RAW)
    media = tmp_path / "media"
    (media / "inside").symlink_to("é 1.jpg")
    (media / "outside").symlink_to("../media-private")
    (media / "loop").symlink_to("loop")
    os.mkfifo(media / "fifo")
    return media


@pytest.mark.parametrize("start", ["file://", "file://localhost", "file:"])
@pytest.mark.parametrize("name", ["é 1.jpg", "%C3%A9%201.jpg", "inside"])
def test_file_in_the_folder_is_read_and_charged(folder, start, name):
    charges = []
    assert read(f"{start}{folder}/{name}", charges.append, allowed_media_path=folder) == RAW
    assert charges == [len(RAW)]


@pytest.mark.parametrize(
    "name",
    [
        "../media-private/é 1.jpg",
        "%2e%2e/media-private/é 1.jpg",
        "outside/é 1.jpg",
        "loop",
        "fifo",
        "",
        "%00",
        "\ud83e",
    ],
    ids=ascii,
)
def test_anything_but_a_file_in_the_folder_looks_missing(folder, name):
    missing = refusal(f"file://{folder}/missing", allowed_media_path=folder)
    assert refusal(f"file://{folder}/{name}", allowed_media_path=folder) == missing


def test_file_urls_are_off_by_default(folder):
    assert "--allowed-media-path" in refusal(f"file://{folder}/inside")


def test_file_obeys_the_limit_and_the_budget(folder):
    url = f"file://{folder}/inside"
    assert "--max-image-bytes" in refusal(url, TooLarge, allowed_media_path=folder, max_image_bytes=100)
    with pytest.raises(Overloaded):
        read(url, over_budget, allowed_media_path=folder)
