import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis.strategies import integers

from chiasm_core.protocol.messages import MatchResponse
from chiasm_gateway.clients.decoders import pick
from chiasm_gateway.clients.encoders import assign
from chiasm_gateway.clients.replicas import Replica
from tests.support import tiny
from tests.support.redis_server import RedisServer
from tests.support.requests import (
    cached_tokens,
    content,
    eventually,
    noise,
    picture,
    saved,
    tiles,
    turn,
    user,
)
from tests.support.stack import Stack, served

SEEDS = itertools.count()
ENCODED, DECODED = "chiasm_encoder_tiles_encoded_total", "chiasm_images_decoded_total"


def unseen():
    """A new image of ten tiles. At this size, the nine of its grid are cropped without resampling."""
    return noise(96, 96, next(SEEDS))


@pytest.fixture(scope="module", autouse=True)
def patience():
    """A slow answer from a decoder or from Redis counts as a miss, and these tests count hits."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("chiasm_gateway.clients.decoders.MATCH_SECONDS", 30)
        patch.setattr("chiasm_core.store.PATIENCE", 30)
        yield


@pytest.fixture(scope="module", params=["redis", "embedded"])
def gateways(request, tiny_model):
    redis = RedisServer().start() if request.param == "redis" else None
    with served(tiny_model, encoders=2, decoders=2, redis_url=redis and redis.url) as first:
        first.redis = redis
        yield first, first.stack.gateway()
    if redis:
        redis.kill()


def test_concurrent_requests_through_several_gateways_encode_a_new_image_once(gateways):
    image, before = unseen(), gateways[0].metric(ENCODED)
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(lambda n: gateways[n % 2].chat(user(f"{n}", image), n=2), range(12)))
    assert sum(tiles(reply)[0] for reply in replies) == gateways[0].metric(ENCODED) - before == 10


def test_a_known_file_is_not_decoded_again(gateways):
    first, second = gateways
    image = unseen()
    first.chat(user(image))
    before = first.metric(DECODED)
    assert tiles((second if first.redis else first).chat(turn("system", "Be brief."), user(image))) == (0, 10)
    assert first.metric(DECODED) == before


def test_the_same_pixels_in_another_file_are_not_encoded_again(gateways):
    image = unseen()
    gateways[0].chat(user(image))
    assert tiles(gateways[1].chat(user("Look:", picture(saved(image, "BMP"))))) == (0, 10)


def test_a_changed_screenshot_costs_its_tile_and_the_overview_on_the_decoder_that_has_the_rest(gateways):
    for _ in range(6):
        screen = unseen()
        gateways[0].chat(user(screen))
        screen.paste("red", (80, 80, 90, 90))
        reply = gateways[1].chat(user(screen))
        assert (tiles(reply), cached_tokens(reply) // 16) == ((2, 10), 9)


def test_a_later_turn_goes_to_the_decoder_that_holds_the_earlier_ones(gateways):
    for _ in range(6):
        opening = user(unseen(), "What is it?")
        first = gateways[0].chat(opening)
        second = gateways[1].chat(opening, turn("assistant", "A picture."), user("Go on."))
        assert cached_tokens(second) >= first["usage"]["prompt_tokens"] - 16


def test_an_image_that_the_kv_cache_covers_is_not_read_from_redis(tiny_model, redis_server):
    with served(tiny_model, redis_url=redis_server.url) as client:
        image, question = unseen(), "Tell me about this picture."
        client.chat(user(image, question))
        before = redis_server.reads()
        assert tiles(client.chat(user(image, question + " Please."))) == (0, 10)
        assert redis_server.reads() == before


@pytest.mark.parametrize("harm", ["flushed", "damaged", "full"])
def test_tiles_that_redis_loses_are_encoded_again(tiny_model, redis_server, harm):
    with served(tiny_model, redis_url=redis_server.url) as client:
        image, redis = unseen(), redis_server.client
        client.chat(user(image))
        for key in redis.keys():  # noqa: SIM118
            redis.setrange(key, 50, b"junk") if harm == "damaged" else redis.delete(key)
        if harm == "full":
            redis.config_set("maxmemory", 1)
        reply = client.chat(user("Again:", image))
        assert tiles(reply) == (10, 10)
        assert content(reply) == content(client.chat(user("Again:", image), cache_salt="clean"))


def test_caching_begins_by_itself_when_a_redis_absent_at_start_appears(tiny_model, monkeypatch):
    monkeypatch.setattr("chiasm_core.store.PATIENCE", 1)  # it is also the time between pings
    redis = RedisServer()
    with served(tiny_model, redis_url=redis.url) as client:
        client.stack.callback(redis.kill)
        image = unseen()
        assert tiles(client.chat(user(image))) == (10, 10)
        redis.start()
        assert eventually(lambda: tiles(client.chat(user(f"{next(SEEDS)}", image))) == (0, 10))


def test_other_weights_or_dtype_never_hit_an_old_entry(tmp_path, redis_server):
    image, answers = unseen(), []
    for seed, dtype in ((0, "float32"), (0, "bfloat16"), (1, "float32")):
        with served(tiny.idefics3(tmp_path, seed=seed), redis_url=redis_server.url, dtype=dtype) as client:
            answers.append(client.chat(user(image)))
    assert [tiles(answer) for answer in answers] == [(10, 10)] * 3
    assert content(answers[0]) != content(answers[2])


def test_no_answer_mixes_two_models_while_one_replaces_the_other(tmp_path, redis_server):
    def ask(gateway):
        reply = gateway.chat(user(image), cache_salt=f"{next(SEEDS)}", logprobs=True)
        return str(reply["choices"])

    image = unseen()
    with Stack(tmp_path, redis_url=redis_server.url, failover_seconds=1) as stack:
        tiny.idefics3(tmp_path, seed=0)
        old_encoder, _ = stack.encoder(), stack.decoder()
        old = stack.gateway()
        old_answer = ask(old)
        tiny.idefics3(tmp_path, seed=1)  # over the very files that are being served
        stack.encoder(), stack.decoder()
        new = stack.gateway(wait=False)
        eventually(lambda: new.ready() == {"encoders": 1, "decoders": 1})
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(ask, [old, new] * 8))
        assert set(answers[::2]) == {old_answer}
        assert len(set(answers[1::2]) - {old_answer}) == 1 and len(set(answers)) == 2

        old_encoder.stop()
        stack.encoder(port=old_encoder.port)
        assert old.post(user(unseen())).status_code == 503


@given(integers(1, 40), integers(1, 9))
def test_an_images_tiles_are_spread_evenly_and_alike_by_every_gateway(count, replicas):
    keys, urls = [f"tile {n}" for n in range(count)], [f"replica {n}" for n in range(replicas)]
    assigned = assign(keys, urls)
    assert assigned == assign(keys[::-1] + keys, urls[::-1]) and set(assigned) == set(keys)
    assert max(Counter(assigned.values()).values()) <= -(-count // replicas)


@pytest.mark.parametrize(("count", "most"), [(1, 0.23), (17, 0.28)])
def test_a_fifth_replica_moves_about_a_fifth_of_the_tiles(count, most):
    images = [[f"{image} {tile}" for tile in range(count)] for image in range(1700 // count)]
    moved = sum(len(assign(keys, "abcd").items() - assign(keys, "abcde").items()) for keys in images)
    assert 0.17 < moved / 1700 < most


@pytest.mark.parametrize(
    ("holder", "chosen"),
    [(MatchResponse(9, 3, False), 0), (MatchResponse(9, 4, False), 1), (MatchResponse(9, 1, True), 1)],
)
def test_the_longest_prefix_wins_unless_its_decoder_is_overloaded(holder, chosen):
    replicas = [Replica("decoder", url, None) for url in "ab"]
    assert pick({replicas[0]: holder, replicas[1]: MatchResponse(0, 0, False)}) is replicas[chosen]
