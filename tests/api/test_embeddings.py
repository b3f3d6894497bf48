"""Image embeddings that the caller gets from /v1/encode and sends back in `image_embeds` parts."""

import base64
import io
import pickle
import random

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from transformers import AutoModelForImageTextToText, Idefics3ImageProcessorPil

from chiasm_core.errors import RequestError
from chiasm_gateway.media.tensors import read_arrays
from tests.support.requests import cached_tokens, noise, picture, tiles, user
from tests.support.stack import served
from tests.support.tiny_llava_next import llava_next
from tests.support.tiny_qwen import qwen
from tests.support.videos import film, scenes, video

IMAGE = noise(90, 50)


@pytest.fixture(scope="module")
def client(tiny_model):
    with served(tiny_model, encoders=2, enable_mm_embeds=True) as client:
        yield client


def encode(client, *parts, **fields):
    reply = client.http.post("/v1/encode", json={"input": list(parts)} | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def answer(client, *parts, **fields):
    reply = client.chat(user("Look.", *parts, "What is it?"), logprobs=True, **fields)
    entries = reply["choices"][0]["logprobs"]["content"]
    return reply["usage"]["prompt_tokens"], [(e["bytes"], e["logprob"]) for e in entries]


def npy(array, **options):
    np.save(file := io.BytesIO(), array, **options)
    return file.getvalue()


def embeds(file, **facts):
    return {"type": "image_embeds", "image_embeds": {"image_embeds": base64.b64encode(file).decode()} | facts}


def embeddings_of(part):
    return safetensors.torch.load(base64.b64decode(part["image_embeds"]["image_embeds"]))["image_embeds"]


@pytest.fixture(scope="module")
def embeddings(client):
    return embeddings_of(encode(client, picture(IMAGE))["data"][0]).numpy()


@pytest.mark.parametrize("fields", [{}, {"max_tiles": 3}, {"max_tiles": 1}])
def test_embeddings_give_the_same_answer_as_their_image(client, fields):
    other = picture(noise(30, 70, 1), "low")
    parts = encode(client, picture(IMAGE), other, **fields)["data"]
    assert answer(client, *parts) == answer(client, picture(IMAGE), other, **fields)


@pytest.mark.parametrize(
    ("make", "dtype"), [(llava_next, "float32"), (lambda folder: qwen(folder, "qwen3_vl"), "bfloat16")]
)
def test_interleaved_and_grid_embeddings_give_the_same_answer_as_their_image(tmp_path, make, dtype):
    with served(make(tmp_path), enable_mm_embeds=True, dtype=dtype, kernels=False) as client:
        [part] = encode(client, picture(IMAGE))["data"]
        expected = answer(client, picture(IMAGE))
        assert embeddings_of(part).dtype == getattr(torch, dtype)
        assert answer(client, part) == expected
        if grid := part["image_embeds"].get("image_grid_thw"):
            file, as_file = (
                npy(embeddings_of(part).float().numpy()),
                base64.b64encode(npy(np.array([grid]))).decode(),
            )
            assert answer(client, embeds(file, image_grid_thw=as_file)) == expected
            assert answer(client, embeds(file, image_sizes=[50, 90])) == expected
            wrong = client.post(user(embeds(file, image_grid_thw=[1, grid[1] + 2, grid[2]])))
            assert wrong.status_code == 400 and "does not fit the grid" in wrong.text


def test_embeddings_equal_transformers_image_features(tiny_model, embeddings):
    inputs = Idefics3ImageProcessorPil.from_pretrained(tiny_model)([[IMAGE]], return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(tiny_model)
    with torch.no_grad():
        features = model.get_image_features(
            inputs["pixel_values"], inputs["pixel_attention_mask"]
        ).pooler_output
    np.testing.assert_allclose(embeddings, torch.cat(features).flatten(0, -2), atol=1e-4)


def test_every_file_format_and_shape_gives_the_same_answer_and_encodes_nothing(client, embeddings):
    size, [whole] = {"image_sizes": [50, 90]}, encode(client, picture(IMAGE)["image_url"]["url"])["data"]
    spellings = [
        {"type": "image_embeds", "image_embeds": whole["image_embeds"]["image_embeds"]},
        embeds(npy(embeddings), **size),
        embeds(npy(np.asfortranarray(embeddings.astype(">f8"))), **size),
        embeds(npy(embeddings[None]), image_sizes=[[50, 90]]),
        embeds(safetensors.numpy.save({"x": embeddings}), **size),
    ]
    expected = answer(client, picture(IMAGE))
    for salt, part in enumerate(spellings):
        assert answer(client, part, cache_salt=str(salt)) == expected
    first, again = (client.chat(user(whole), cache_salt="twice") for _ in range(2))
    assert tiles(first) == (0, 1) and cached_tokens(again) > 0
    body = {"input": [{"role": "user", "content": [whole]}], "max_output_tokens": 16}
    assert (
        client.http.post("/v1/responses", json=body).json()["usage"]["input_tokens"]
        == first["usage"]["prompt_tokens"]
    )


def test_encoding_shares_tiles_with_chat(client):
    image = picture(noise(80, 80, 5))
    counts = encode(client, image)["usage"]["image_tiles"]
    assert counts["encoded"] == counts["total"] > 1
    assert tiles(client.chat(user(image))) == (0, counts["total"])
    assert encode(client, image)["usage"]["image_tiles"]["encoded"] == 0


def test_bad_embeddings_are_refused_with_their_cause_and_affect_no_other_request(client, embeddings):
    def spoilt(value):
        return npy(
            np.where(
                np.arange(embeddings.size).reshape(embeddings.shape) == 77, np.float32(value), embeddings
            )
        )

    torch.save(torch.from_numpy(embeddings), saved_by_torch := io.BytesIO())
    size, expected = {"image_sizes": [50, 90]}, answer(client, picture(IMAGE), cache_salt="before")
    for part, words in [
        (embeds(saved_by_torch.getvalue(), **size), "pickle"),
        (embeds(pickle.dumps(embeddings), **size), "pickle"),
        (embeds(npy(np.array([{}]), allow_pickle=True), **size), "pickle"),
        (embeds(npy(embeddings)[:-5], **size), "cannot be read"),
        (embeds(npy(embeddings[:, 1:]), **size), f"[tokens, {embeddings.shape[1]}]"),
        (embeds(npy(embeddings[1:]), **size), f"there are {len(embeddings) - 1} embeddings"),
        (embeds(npy(embeddings[:0]), **size), "shape"),
        (embeds(npy(embeddings.astype(int)), **size), "floating-point"),
        (embeds(spoilt("nan"), **size), "not finite"),
        (embeds(spoilt("-inf"), **size), "not finite"),
        (embeds(spoilt(1e30), **size), "limit is 16384"),
        (embeds(npy(embeddings)), "size or grid"),
        (embeds(npy(embeddings), image_sizes=[50]), "[height, width]"),
        (embeds(npy(embeddings), image_sizes=[10**6, 10**6]), "--max-pixels"),
        (embeds(npy(embeddings), image_grid_thw=[1, 4, 4]), "Send image_sizes"),
        (
            embeds(safetensors.numpy.save({"a": embeddings, "b": embeddings.copy()}), **size),
            "none is named image_embeds",
        ),
        ({"type": "image_embeds", "image_embeds": "http://127.0.0.1/embeddings.npy"}, "not a URL"),
    ]:
        reply = client.post(user("Look.", part))
        assert reply.status_code == 400 and words in reply.json()["error"]["message"], (words, reply.text)
        assert reply.json()["error"]["param"] == "messages[0].content[1]"
    assert answer(client, picture(IMAGE), cache_salt="after") == expected


def test_a_damaged_tensor_file_is_read_or_refused():
    dice, array = random.Random(0), np.ones((3, 4), np.float32)
    refused = 0
    for _ in range(2000):
        file = bytearray(dice.choice([npy(array), safetensors.numpy.save({"x": array})]))
        file[dice.randrange(100)] = dice.choice(b"019-(),[]{}'\"\0\xffOUSV")
        try:
            assert all(found.nbytes <= len(file) for found in read_arrays(bytes(file)).values())
        except RequestError:
            refused += 1
    assert refused > 1000


def test_embeddings_are_refused_without_enable_mm_embeds(client, embeddings):
    plain = client.stack.gateway(enable_mm_embeds=False)
    for reply in (
        plain.post(user(embeds(npy(embeddings), image_sizes=[50, 90]))),
        plain.http.post("/v1/encode", json={"input": picture(IMAGE)}),
    ):
        assert reply.status_code == 400 and "--enable-mm-embeds" in reply.text


def test_encode_refuses_embeddings_too_large_to_send_back(client):
    small = client.stack.gateway(max_body_bytes=3000)
    reply = small.http.post("/v1/encode", json={"input": picture(noise(9, 9))})
    assert reply.status_code == 413 and "would take" in reply.text


def test_a_video_is_not_encoded_as_if_it_were_an_image(client):
    part = video(film(scenes(2)))
    for spelling in (part, {"type": "file", "file": {"file_data": part["video_url"]["url"]}}):
        reply = client.http.post("/v1/encode", json={"input": spelling})
        assert reply.status_code == 400 and "only images and PDFs" in reply.text


def test_encoding_and_sending_embeddings_survive_the_loss_of_an_encoder(client):
    spare = client.stack.encoder()
    gateway, image = client.stack.gateway(), picture(noise(100, 100, 9))
    spare.stop()
    client.stack.encoders.remove(spare)
    [part] = encode(gateway, image)["data"]
    assert answer(gateway, part) == answer(client, image)
