"""Everything at once under `chiasm serve`: workers as Ray's actors, int4, an adapter and speculation."""

import json

import pytest

from tests.support import tiny
from tests.support.lora import adapter
from tests.support.processes import Server, alive, listening
from tests.support.requests import cached_tokens, content, eventually, noise, streamed_text, user
from tests.support.stack import served

QUESTION = user(noise(70, 70), "Count.")
COUNT = {"type": "array", "items": {"enum": ["one", "two"]}, "minItems": 120, "maxItems": 120}
FIELDS = {
    "model": "mine",
    "max_tokens": 1800,
    "response_format": {"type": "json_schema", "json_schema": {"name": "count", "schema": COUNT}},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model, folder = tiny.idefics3(tmp_path_factory.mktemp("model")), tmp_path_factory.mktemp("an adapter")
    adapter(model, folder, "all-linear")
    with served(model, quantization="int4", lora=f"mine={folder}") as single:
        expected = content(single.chat(QUESTION, **FIELDS))
    flags = [
        "--tensor-parallel-size",
        2,
        "--quantization",
        "int4",
        "--speculate",
        4,
        "--failover-seconds",
        150,
    ]
    with Server(model, *flags, "--lora", f"mine={folder}", "--stall-seconds", 60) as server:
        server.expected = expected
        yield server


def test_workers_answer_as_a_single_process_does_with_cold_and_warm_caches(server):
    cold, warm = (server.chat(QUESTION, **FIELDS) for _ in range(2))
    assert content(cold) == content(warm) == server.expected
    assert len(json.loads(content(cold))) == 120
    assert cached_tokens(warm) > cached_tokens(cold) == 0


def test_workers_listen_only_on_loopback(server):
    addresses = {address.ip for process in server.processes() for address in listening(process)}
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_losing_a_worker_replaces_the_replica_and_its_stream_goes_on(server):
    [leader], [worker] = server.named("ServeReplica"), server.named("ray::RayWorker")
    events = server.events(QUESTION, **FIELDS)
    first = next(events)
    worker.kill()
    assert streamed_text([first, *events]) == server.expected
    assert server.metric("chiasm_failovers_total", service="decoder") >= 1
    eventually(lambda: not alive(leader), 60)
    assert len(server.named("ray::RayWorker")) == 1
