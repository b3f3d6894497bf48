import logging

import httpx
import msgspec
import pytest

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.protocol.keys import tile_key
from chiasm_core.protocol.messages import (
    EncodeRequest,
    GenerateRequest,
    MatchRequest,
    SamplingParams,
    Span,
    Tile,
    TileKeys,
)
from chiasm_core.protocol.wire import MODEL_HEADER, call_headers
from chiasm_core.settings import DecoderSettings, EncoderSettings, GatewaySettings, ServeSettings
from tests.support.requests import cached_tokens, eventually, noise, picture, tiles, user
from tests.support.stack import served

OPEN = {"/", "/health", "/ready", "/metrics"}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def client(tiny_model):
    with served(tiny_model, api_key="ann:key-1,ann:key-2, bob:key-3 key-4", secret="hush") as client:
        yield client


@pytest.mark.parametrize(
    "headers", [{}, bearer("key"), bearer("ann:key-1"), {"authorization": b"Bearer \xff"}]
)
def test_every_route_but_the_probes_needs_a_key(client, headers):
    routes = client.http.get("/openapi.json").json()["paths"]
    for path, methods in routes.items():
        for method in methods:
            status = client.http.request(method, path, headers=headers).status_code
            refusal = 403 if path.endswith("_lora_adapter") else 401  # these two are off for every key
            assert status == (200 if path in OPEN else refusal), (method, path)


def test_a_key_may_come_in_anthropics_header(client):
    replies = [client.http.get("/v1/models", headers={"x-api-key": key}) for key in ("key-1", "key")]
    assert [reply.status_code for reply in replies] == [200, 401]


def test_each_name_and_each_salt_has_caches_of_its_own(client):
    def reuse(key, **fields):
        reply = client.chat(user(picture(noise(30, 30), "low"), "What is it?"), headers=bearer(key), **fields)
        return tiles(reply)[0] == 0, cached_tokens(reply) > 0

    firsts = [reuse("key-1"), reuse("key-3"), reuse("key-4"), reuse("key-1", cache_salt="s")]
    assert firsts == [(False, False)] * 4
    assert [reuse("key-2"), reuse("key-2", cache_salt="s")] == [(True, True)] * 2


def test_keys_can_be_told_to_share_caches(client):
    sharing, message = client.stack.gateway(share_caches=True), user(picture(noise(30, 30, 1), "low"))
    assert [tiles(sharing.chat(message, headers=bearer(key))) for key in ("key-1", "key-3")] == [
        (1, 1),
        (0, 1),
    ]


def test_logs_hold_no_prompt_image_or_key(client, caplog):
    with caplog.at_level(logging.DEBUG, "chiasm_core"), caplog.at_level(logging.DEBUG, "chiasm_gateway"):
        client.chat(user(noise(9, 9), "private words"), headers=bearer("key-1"))
        client.post(user(picture(b"private bytes")), headers=bearer("key-1"))
        client.post(user("private words"), headers=bearer("key-9"))
        # A request is logged after it has been answered.
        assert eventually(lambda: all(f"completions {status} " in caplog.text for status in (200, 400, 401)))
    assert not any(word in caplog.text for word in ("private", "key-", "base64", "hush"))


def test_cors_is_off_unless_configured(client):
    def allowed(gateway, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return gateway.http.options("/v1/chat/completions", headers=headers).headers.get(
            "access-control-allow-origin"
        )

    told = client.stack.gateway(allowed_origins="http://app.test/")
    assert allowed(client, "http://app.test") is None
    assert [allowed(told, "http://app.test"), allowed(told, "http://other.test")] == ["http://app.test", None]


@pytest.mark.parametrize("kind", [ServeSettings, GatewaySettings, EncoderSettings, DecoderSettings])
def test_services_listen_on_loopback_unless_told_otherwise(kind):
    assert kind().host == "127.0.0.1"


def call(client, path, message, secret="hush", **headers):
    [service] = (
        client.stack.encoders if path in ("/encode", "/find", "/embeddings") else client.stack.decoders
    )
    headers = call_headers(Checkpoint.open(client.stack.settings["model"]).fingerprint, secret) | headers
    body = message if isinstance(message, bytes) else msgspec.msgpack.encode(message)
    return httpx.post(service.url + path, content=body, headers=headers, trust_env=False).status_code


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/encode", EncodeRequest("s", {})),
        ("/find", TileKeys([])),
        ("/embeddings", TileKeys([])),
        ("/match", MatchRequest([])),
        ("/generate", GenerateRequest("s", [1], [], SamplingParams(1))),
    ],
)
def test_replicas_need_the_secret_the_protocol_and_the_model(client, path, message):
    assert call(client, path, message) == 200
    assert call(client, path, message, secret="guess") == 401
    assert call(client, path, message, **{MODEL_HEADER: "0/other"}) == 412
    assert call(client, path, b"\x80\x04junk") == 400


@pytest.mark.parametrize(
    "message",
    [
        GenerateRequest("s", [], [], SamplingParams(1)),
        GenerateRequest("s", [10**6], [], SamplingParams(1)),
        GenerateRequest("s", [-1], [], SamplingParams(1)),
        GenerateRequest("s", [1] * 2048, [], SamplingParams(1)),
        GenerateRequest("s", [1], [], SamplingParams(0)),
        GenerateRequest("s", [1], [], SamplingParams(1, temperature=float("nan"))),
        GenerateRequest("s", [1], [], SamplingParams(1, logit_bias={10**6: 1})),
        GenerateRequest("s", [1] * 4, [Span(2, "t", 0, 3)], SamplingParams(1)),
        GenerateRequest("s", [1] * 4, [Span(0, "t", 0, 2), Span(1, "t", 0, 2)], SamplingParams(1)),
        GenerateRequest("s", [1] * 4, [Span(0, "t", -1, 2)], SamplingParams(1)),
        GenerateRequest("s", [1] * 4, [Span(0, "t", 0, 2, grid=(2, 2))], SamplingParams(1)),
    ],
)
def test_a_decoder_validates_what_it_is_sent(client, message):
    assert call(client, "/generate", message) == 400


def test_an_encoder_validates_what_it_is_sent(client):
    def status(tile, key=None):
        return call(client, "/encode", EncodeRequest("s", {key or tile_key("s", "float32", tile): tile}))

    good = Tile(32, 32, bytes(32 * 32 * 3))
    assert [status(good), status(Tile(32, 32, b"short")), status(Tile(1, 1, bytes(3)))] == [200, 400, 400]
    assert status(good, key="another tile's key") == 412
