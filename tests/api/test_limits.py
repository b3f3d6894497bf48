"""Each limit on a request gives a quick refusal that states the value and the limit."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pillow_heif
import pytest

from chiasm_gateway.media import preprocessing
from tests.support.requests import noise, picture, saved, user
from tests.support.stack import served

LIMITS = {
    "max_body_bytes": 200_000,
    "max_image_bytes": 50_000,
    "max_pixels": 10_000,
    "max_images": 3,
    "max_messages": 4,
    "max_json_depth": 10,
    "max_json_values": 500,
    "max_choices": 2,
    "max_stop_strings": 2,
    "max_stop_length": 5,
    "max_model_len": 400,
}
IMAGE = noise(40, 40)
TWO_PAGES = picture(saved(IMAGE, "TIFF", save_all=True, append_images=[IMAGE]), "low")


@pytest.fixture(scope="module")
def client(tiny_model):
    with served(tiny_model, **LIMITS) as client:
        yield client


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [user("x" * 250_000)]}, ["200000", "--max-body-bytes"]),
        (
            {"messages": [user("?", picture(saved(IMAGE) + bytes(60_000)))]},
            ["content[1]", "--max-image-bytes"],
        ),
        ({"messages": [user(IMAGE, noise(101, 100))]}, ["messages[0].content[1]", "101", "--max-pixels"]),
        ({"messages": [user(*[IMAGE] * 5)]}, ["messages[0].content[3]", "5 images", "limit is 3"]),
        ({"messages": [user(TWO_PAGES, TWO_PAGES)]}, ["messages[0].content[1]", "4 images", "limit is 3"]),
        ({"messages": [user("x")] * 5}, ["5 messages", "limit of 4"]),
        ({"metadata": json.loads("[" * 11 + "]" * 11)}, ["nesting", "limit of 10"]),
        ({"metadata": [0] * 600}, ["JSON values", "limit is 500"]),
        ({"n": 3}, ["n: 3", "limit of 2"]),
        ({"stop": ["a", "b", "c"]}, ["stop: 3", "limit of 2"]),
        ({"stop": "abcdef"}, ["stop: 6", "limit of 5"]),
        ({"messages": [user("x" * 500)]}, ["is 400 tokens", "has 519"]),
        ({"messages": [user("a, b " * 30_000)]}, ["is 400 tokens", "at least"]),
        ({"messages": [user(IMAGE, IMAGE, IMAGE)]}, ["is 400 tokens", "at least 480"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_past_a_limit_nothing_is_decoded_and_the_refusal_has_the_numbers(client, fields, words):
    decoded = client.metric("chiasm_images_decoded_total")
    reply = client.post(user(IMAGE), **fields)
    assert reply.status_code in (400, 413)
    assert [word for word in words if word not in reply.json()["error"]["message"]] == []
    assert client.metric("chiasm_images_decoded_total") == decoded


def test_a_chunked_body_is_bounded_too(client):
    reply = client.http.post("/v1/chat/completions", content=(bytes(10_000) for _ in range(30)))
    assert reply.status_code == 413


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"[" * 499, b'{"seed": ' + b"9" * 5000 + b"}", b"\xff\xfe\xfd", b'{"messages": NaN}'],
    ids=len,
)
def test_a_body_that_is_not_a_json_request_is_a_400(client, body):
    assert client.http.post("/v1/chat/completions", content=body).status_code == 400


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "BMP", "TIFF"])
def test_a_damaged_file_is_answered_or_refused_and_the_next_request_is_served(client, file_format):
    pillow_heif.register_heif_opener()
    whole, rng = saved(IMAGE, file_format), random.Random(file_format)
    for attempt in range(20):
        data = bytearray(whole if attempt % 2 else whole[: rng.randrange(1, len(whole))])
        for _ in range(attempt % 5):
            data[rng.randrange(min(len(data), 300))] ^= rng.randrange(1, 256)
        assert client.post(user(picture(bytes(data), "low")), max_tokens=1).status_code in (200, 400, 413)
    assert client.post(user(picture(whole, "low"))).status_code == 200


def test_memory_for_decoding_is_bounded_across_requests(tiny_model, monkeypatch):
    inside, overlaps, decode = threading.Lock(), [], preprocessing.decode

    def watched(*arguments):
        overlaps.append(inside.locked())
        with inside:
            threading.Event().wait(0.03)
            return decode(*arguments)

    monkeypatch.setattr(preprocessing, "decode", watched)
    with served(tiny_model, decode_bytes=1000) as client, ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda seed: client.chat(user(noise(50, 50, seed))), range(6)))
    assert overlaps == [False] * 6
