"""How embeddings get from the encoders to a decoder, and how long they stay there."""

import http.client
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import ImageOps

from chiasm_core.protocol import wire
from chiasm_decoder.inputs import sources
from chiasm_encoder.towers import Encoder
from chiasm_gateway.media import preprocessing
from tests.cluster.inside import all_is_free, before_each_step
from tests.support import tiny
from tests.support.requests import cached_tokens, content, eventually, noise, picture, tiles, user
from tests.support.stack import Stack, served
from tests.support.tiny_llava_next import llava_next

ENCODED = "chiasm_encoder_tiles_encoded_total"
TILE_BYTES = 16 * 48 * 4  # of the tiny model's embeddings


@pytest.fixture
def downloaded(monkeypatch):
    """The thread that read each tile from an encoder."""
    threads, read = [], wire.read_embeddings

    def counted(*arguments):
        for frame in read(*arguments):
            threads.extend([threading.current_thread()] * bool(frame.tile))
            yield frame

    monkeypatch.setattr(wire, "read_embeddings", counted)
    return threads


def test_requests_with_far_more_embeddings_than_fit_in_memory_are_all_answered_and_encoded_once(tmp_path):
    model = tiny.idefics3(tmp_path, {"hidden_size": 2048, "head_dim": 8})
    images = [picture(noise(12, 12, seed)) for seed in range(24)]  # each has 1.3 MB of embeddings
    with served(model, max_queued_bytes=4 * 2**20, cache_bytes=1) as client, ThreadPoolExecutor(24) as pool:
        memory, held, before = client.stack.decoders[0].decoder.feeder.memory, [], client.metric(ENCODED)

        def measure(_):
            held.append(
                sum(rows.nbytes for s in client.stack.sequences for rows in list(s.embeddings.tiles.values()))
            )

        before_each_step(client.stack.decoders[0], measure)
        replies = list(pool.map(lambda image: client.chat(user(image), max_tokens=30), images))
        assert [tiles(reply) for reply in replies] == [(10, 10)] * 24
        assert client.metric(ENCODED) - before == 240
        assert 0 < max(held) <= memory.limit
        assert eventually(lambda: all_is_free(client))


def test_embeddings_are_read_off_the_event_loop_and_freed_before_the_second_token(client, downloaded):
    stream = client.events(user(noise(96, 96, 1)), max_tokens=1500)
    next(stream)
    [decoder] = client.stack.decoders
    assert not client.stack.sequences[-1].embeddings.tiles
    eventually(lambda: not decoder.decoder.feeder.memory.held)
    assert len(downloaded) == 10 and decoder.thread not in downloaded
    stream.close()


def test_choices_share_one_prefill_and_one_download(tiny_model, downloaded):
    with served(tiny_model, decoders=2, max_queued_bytes=160 * TILE_BYTES) as client:
        reply = client.chat(user(noise(96, 96)), n=32, temperature=1, seed=1, max_tokens=1)
        computed = sorted(decoder.engine.scheduler.computed_tokens for decoder in client.stack.decoders)
    assert len(reply["choices"]) == 32 and len(downloaded) == 10
    assert computed[0] == 0 and computed[1] <= reply["usage"]["prompt_tokens"] + 31 * 16


def test_prefill_begins_while_later_tiles_wait_for_the_tower(tiny_model, monkeypatch):
    with served(tiny_model, step_tokens=512) as client, ThreadPoolExecutor() as pool:
        message, turns, encode = user("x" * 200, noise(96, 96)), threading.Semaphore(3), Encoder.__call__
        expected = content(client.chat(message, cache_salt="whole"))
        monkeypatch.setattr(
            Encoder, "__call__", lambda *arguments: turns.acquire(timeout=30) and encode(*arguments)
        )
        reply = pool.submit(client.chat, message)
        eventually(lambda: len(client.stack.sequences) == 2)
        sequence = client.stack.sequences[1]
        eventually(lambda: sequence.num_computed_tokens >= sequence.spans[2].end)
        turns.release(7)
        assert content(reply.result()) == expected


@pytest.mark.parametrize("build", [tiny.idefics3, llava_next])
def test_a_request_whose_embeddings_exceed_the_decoders_memory_fetches_them_in_batches(tmp_path, build):
    first, second = noise(96, 96), noise(60, 90, 1)
    message, fields = user(first, "and", second, "and again", first), {"logprobs": True}
    with Stack(build(tmp_path)) as stack:
        stack.encoder(), stack.decoder()
        expected = stack.gateway().chat(message, **fields)["choices"]
        small = stack.decoder(max_queued_bytes=12 * TILE_BYTES)
        small.decoder.feeder.memory.limit = 2 * TILE_BYTES
        client = stack.gateway(wait=False, decoder_urls=small.url)
        eventually(client.ready)
        assert client.chat(message, **fields)["choices"] == expected
        assert len(stack.sequences) == 2


@pytest.mark.parametrize("build", [tiny.idefics3, llava_next])
def test_a_new_question_on_a_known_image_needs_no_tile_even_if_all_were_evicted(tmp_path, build, downloaded):
    with served(build(tmp_path), cache_bytes=1) as client:
        image = noise(96, 96)
        client.chat(user("Look:", image, "What is it?"))
        downloaded.clear()
        reply = client.chat(user("Look:", image, "Tell me more."), logprobs=True)
        assert client.stack.sequences[-1].spans[-1].end > cached_tokens(reply) > 0
        assert (tiles(reply)[0], downloaded) == (0, [])
        cold = client.chat(user("Look:", image, "Tell me more."), logprobs=True, cache_salt="cold")
        assert reply["choices"] == cold["choices"]


def test_tiles_in_redis_need_no_encoder_and_others_wait_for_one(tiny_model, redis_server, monkeypatch):
    monkeypatch.setattr("chiasm_core.store.PATIENCE", 30)
    with served(tiny_model, redis_url=redis_server.url) as client, ThreadPoolExecutor() as pool:
        image, [encoder] = noise(96, 96), client.stack.encoders
        client.chat(user(image))
        eventually(lambda: redis_server.client.dbsize() == 11)
        encoder.stop()
        eventually(lambda: client.ready() is None)
        assert tiles(client.chat(user("Again:", image))) == (0, 10)
        waiting = pool.submit(client.chat, user(noise(96, 96, 1)))
        eventually(lambda: len(client.stack.sequences) == 3)
        client.stack.encoder(port=encoder.port)
        assert tiles(waiting.result()) == (10, 10)


def test_a_decoder_that_cannot_reach_the_encoders_is_named_as_the_cause(tiny_model, monkeypatch):
    def refuse(_):
        raise ConnectionRefusedError("Connection refused")

    monkeypatch.setattr("chiasm_gateway.clients.replicas.PROBE_INTERVAL", 0.05)
    with served(tiny_model) as client:
        monkeypatch.setattr(http.client.HTTPConnection, "connect", refuse)
        reply = client.post(user(noise(96, 96)))
        assert reply.status_code == 503
        assert "a decoder got no embeddings from it (Connection refused)" in reply.json()["error"]["message"]


def test_pixels_that_reach_another_encoder_behind_one_url_are_found_in_redis(
    tiny_model, redis_server, monkeypatch
):
    with Stack(tiny_model, redis_url=redis_server.url) as stack:
        first, second = stack.encoder(), stack.encoder()
        stack.decoder()
        client = stack.gateway(wait=False, encoder_urls=first.url)
        monkeypatch.setattr(
            sources, "download_embeddings", lambda _, *rest: wire.download_embeddings(second.url, *rest)
        )
        eventually(client.ready)
        assert tiles(client.chat(user(noise(40, 40)))) == (10, 10)
        assert len(stack.sequences) == 1


def test_a_manifest_from_another_version_of_pillow_is_replaced(tiny_model, monkeypatch):
    with served(tiny_model, cache_bytes=1) as client:
        image, decode = noise(96, 96), preprocessing.decode
        client.chat(user(image))
        monkeypatch.setattr(
            preprocessing, "decode", lambda *arguments: ImageOps.posterize(decode(*arguments), 7)
        )
        reply = client.chat(user("Again:", image), logprobs=True)
        assert tiles(reply) == (10, 10)
        assert (
            reply["choices"] == client.chat(user("Again:", image), logprobs=True, cache_salt="new")["choices"]
        )
