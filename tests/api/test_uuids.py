"""Media that a client names with a `uuid`, and later sends by that uuid alone."""

import signal

import pytest

from tests.support.requests import content, eventually, noise, picture, saved, tiles, user
from tests.support.stack import served

FIRST, SECOND = noise(60, 40, 1), noise(60, 40, 2)
ONE, OTHER = {"authorization": "Bearer a"}, {"authorization": "Bearer b"}


@pytest.fixture(scope="module")
def client(tiny_model):
    with served(tiny_model) as client:
        yield client


def named(uuid, field=None):
    return {"type": "image_url", "image_url": field, "uuid": uuid}


def sent(uuid, image, detail="auto"):
    return picture(image, detail) | {"uuid": uuid}


def scores(client, *parts, **fields):
    reply = client.chat(user(*parts, "What is it?"), logprobs=True, **fields)
    return content(reply), pytest.approx(
        [e["logprob"] for e in reply["choices"][0]["logprobs"]["content"]], abs=1e-5
    )


def same(one, other):
    return one[0] == other[0] and one[1] == other[1].expected


@pytest.mark.parametrize("field", [None, {}, {"url": None}, ""])
def test_a_uuid_stands_for_the_image_that_was_sent_with_it(client, field):
    expected = scores(client, sent("cat", FIRST))
    assert same(scores(client, named("cat", field)), expected)
    assert tiles(client.chat(user(named("cat", field), "Again?")))[0] == 0


def test_a_uuid_sent_with_another_image_moves_to_it(client):
    first, second = scores(client, sent("moved", FIRST)), scores(client, sent("moved", SECOND))
    assert not same(first, second) and same(second, scores(client, SECOND))
    assert same(scores(client, named("moved")), second)


def test_a_uuid_keeps_its_detail_unless_another_is_asked_for(client):
    assert tiles(client.chat(user(sent("coarse", FIRST, "low"))))[1] == 1
    assert tiles(client.chat(user(named("coarse"))))[1] == 1
    assert tiles(client.chat(user(named("coarse", {"detail": "high"}))))[1] > 1


def test_a_uuid_can_be_used_in_the_request_that_defines_it(client):
    assert same(scores(client, sent("twice", FIRST), named("twice")), scores(client, FIRST, FIRST))


def test_responses_take_uuids_too(client):
    expected = client.chat(user(sent("both", FIRST)))["usage"]["prompt_tokens"]
    message = {"role": "user", "content": [{"type": "input_image", "uuid": "both"}]}
    reply = client.http.post("/v1/responses", json={"input": [message], "max_output_tokens": 16})
    assert reply.json()["usage"]["input_tokens"] == expected


def test_a_miss_says_to_send_the_image_again(client):
    assert client.post(user(sent("broken", b"no image"))).status_code == 400
    error = client.post(user("Look.", named("broken"))).json()["error"]
    assert (error["code"], error["param"]) == ("media_not_found", "messages[0].content[1]")
    assert "Send the image again" in error["message"]


def test_uuids_are_private_to_a_tenant_even_where_caches_are_shared(client):
    gateway = client.stack.gateway(api_key=["a", "b"], share_caches=True)
    gateway.chat(user(sent("mine", FIRST)), headers=ONE)
    assert gateway.post(user(named("mine")), headers=ONE).status_code == 200
    assert gateway.post(user(named("mine")), headers=OTHER).status_code == 400
    assert gateway.post(user(named("mine")), headers=ONE, cache_salt="x").status_code == 400


def test_gateways_share_uuids_through_redis_and_a_url_is_not_read_again(client, redis_server, tmp_path):
    one, other = (client.stack.gateway(redis_url=redis_server.url, allowed_media_path=tmp_path) for _ in "ab")
    (path := tmp_path / "a.png").write_bytes(saved(FIRST))
    expected = scores(one, named("kept", path.as_uri()))
    path.unlink()
    assert same(scores(other, named("kept")), expected)


def test_uuids_cannot_multiply_a_file_past_the_limit_of_a_request(client):
    gateway = client.stack.gateway(max_body_bytes=30_000)
    gateway.chat(user(sent("many", FIRST)))
    reply = gateway.post(user(*[named("many")] * 20))
    assert reply.status_code == 413 and "--max-body-bytes" in reply.text


def is_new_or_missing(gateway, uuid):
    """Whether the uuid gives SECOND or a miss. FIRST has the same size, so the answer tells them apart."""
    reply = gateway.post(user(named(uuid)))
    if reply.status_code != 200:
        return reply.json()["error"]["code"] == "media_not_found"
    return same(scores(gateway, named(uuid)), scores(gateway, SECOND))


def test_sibling_gateways_without_redis_never_serve_a_moved_uuid(client):
    one, other = (client.stack.gateway(sibling_ports=[1, 2]) for _ in "ab")
    one.chat(user(sent("moved", FIRST)))
    other.chat(user(sent("moved", SECOND), named("moved")))
    error = one.post(user(named("moved"))).json()["error"]
    assert error["code"] == "media_not_found" and "--redis-url" in error["message"]


def test_a_uuid_moved_to_a_file_too_large_to_keep_is_a_miss(client):
    gateway = client.stack.gateway(named_media_bytes=15_000)
    gateway.chat(user(sent("grown", FIRST)))
    gateway.chat(user(named("grown")))
    gateway.chat(user(sent("grown", noise(90, 90))))
    assert gateway.post(user(named("grown"))).json()["error"]["code"] == "media_not_found"


@pytest.mark.parametrize("fault", ["out of memory", "frozen"])
def test_a_moved_uuid_is_not_served_stale_when_redis_drops_the_write(client, redis_server, fault):
    one, other = (client.stack.gateway(redis_url=redis_server.url) for _ in "ab")
    one.chat(user(sent("moved", FIRST)))
    assert not is_new_or_missing(other, "moved")
    if fault == "frozen":
        redis_server.process.send_signal(signal.SIGSTOP)
        one.post(user(named("any")))  # after which this gateway sends Redis no more writes
    else:
        redis_server.client.config_set("maxmemory", 1)
    one.chat(user(sent("moved", SECOND)))
    redis_server.process.send_signal(signal.SIGCONT)
    assert is_new_or_missing(one, "moved")
    eventually(lambda: is_new_or_missing(other, "moved"))
