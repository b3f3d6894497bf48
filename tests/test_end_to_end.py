"""`chiasm serve` as people run it: SmolVLM, Ray, Redis and OpenAI's client."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

from tests.support.oracle import Oracle
from tests.support.processes import Server
from tests.support.redis_server import RedisServer
from tests.support.requests import picture, tiles, user

READ = "What word is written in the image?"


def card(word, size=(480, 320)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).text((size[0] / 2, size[1] / 2), word, "black", ImageFont.load_default(80), "mm")
    return image


@pytest.fixture(scope="module")
def server(smolvlm_on_disk):
    redis = RedisServer().start()
    try:
        with Server("--redis-url", redis.url) as server:
            server.redis = redis
            yield server
    finally:
        redis.kill()


def test_smolvlm_reads_an_image_and_reuses_its_tiles_through_redis(server):
    api = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    model, sign = api.models.list().data[0].id, picture(card("GARDEN"), "low")
    stream = api.chat.completions.create(model=model, messages=[user(sign, READ)], temperature=0, stream=True)
    assert "garden" in "".join(chunk.choices[0].delta.content or "" for chunk in stream).lower()
    hits = server.redis.client.info("stats")["keyspace_hits"]
    assert tiles(server.chat(user("Look at this.", sign))) == (0, 1)
    assert server.redis.client.info("stats")["keyspace_hits"] == hits + 1


def test_logprobs_match_transformers_within_1e_3(server, smolvlm_on_disk):
    oracle, tokenizer = Oracle(smolvlm_on_disk), transformers.AutoTokenizer.from_pretrained(smolvlm_on_disk)
    cases = [["Name three colours, in 日本語 if you can. 12345"], [card("RIVER", (1200, 200)), READ]]
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda parts: server.chat(user(*parts), logprobs=True, max_tokens=6), cases))
    torch.set_num_threads(2)
    for parts, reply in zip(cases, replies, strict=True):
        inputs = oracle.inputs([("user", parts)])
        entries = reply["choices"][0]["logprobs"]["content"]
        answer = [token for entry in entries for token in tokenizer.encode(entry["token"])]
        best = oracle.logprobs(inputs, answer).max(-1)
        assert (reply["usage"]["prompt_tokens"], answer) == (
            inputs["input_ids"].shape[1],
            best.indices.tolist(),
        )
        assert [entry["logprob"] for entry in entries] == pytest.approx(best.values.tolist(), abs=1e-3)
