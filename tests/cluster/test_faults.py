"""Faults that are injected inside a service. test_processes.py has those that signals can cause."""

import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from chiasm.launcher import free_ports
from chiasm_core.compute.linear import Linear
from chiasm_core.errors import ReplicaLost
from chiasm_decoder.scheduling.scheduler import SchedulerOutput
from chiasm_gateway.clients import replicas
from chiasm_gateway.clients.remote import RemoteService
from tests.cluster.inside import all_is_free, before_each_step, pause
from tests.support.requests import content, eventually, noise, picture, streamed_text, tiles, user
from tests.support.stack import Stack, served

HELLO = user("Hello")


class Crash(BaseException):
    """Gets past the engine's own handling, as a fault in native code would."""


@contextmanager
def raw_request(client, body, unsent=0):
    """A connection that has sent a request and reads nothing."""
    data = json.dumps(body).encode()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", httpx.URL(client.url).port))
        head = "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\n"
        head += f"content-length: {len(data) + unsent}\r\n\r\n"
        connection.sendall(head.encode() + data)
        yield connection


def test_one_images_tiles_are_encoded_on_all_replicas_at_once(tiny_model, tower_gate):
    with served(tiny_model, encoders=3) as client, ThreadPoolExecutor() as pool:
        tower_gate.clear(), tower_gate.arrived.clear()
        reply = pool.submit(client.chat, user(noise(96, 96)))
        eventually(lambda: len(set(tower_gate.arrived)) == 3)
        tower_gate.set()
        assert tiles(reply.result()) == (10, 10)


def test_text_is_served_while_images_wait_and_a_full_encoder_gives_429(tiny_model, tower_gate):
    with served(tiny_model, max_queued_tiles=10) as client, ThreadPoolExecutor() as pool:
        tower_gate.clear()
        waiting = pool.submit(client.chat, user(noise(96, 96)))
        eventually(lambda: client.metric("chiasm_encoder_tiles") == 10)
        assert client.post(HELLO).status_code == 200
        refused = client.post(user(noise(96, 96, 1)))
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        tower_gate.set()
        assert tiles(waiting.result()) == (10, 10)


@pytest.mark.parametrize(
    "limit", [{"max_requests": 1}, {"max_queued_sequences": 1}, {"max_queued_bytes": 2000}], ids=str
)
def test_a_request_gets_429_when_a_queue_is_full(tiny_model, limit):
    with served(tiny_model, **limit) as client:
        before_each_step(client.stack.decoders[0], lambda _: pause(0.05))
        stream = client.events(user("x" * 1000), max_tokens=1000)
        next(stream)
        refused = client.post(user("y" * 1000))
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        stream.close()
        eventually(lambda: all_is_free(client))
        assert client.post(HELLO).status_code == 200


def test_a_replica_with_no_secret_refuses_web_pages(client):
    for replica, path in ((client.stack.encoders[0], "/encode"), (client.stack.decoders[0], "/generate")):
        with httpx.Client(base_url=replica.url, trust_env=False) as http:
            page = {"origin": "https://example.test"}
            assert http.get("/ready").status_code == 200
            assert [
                http.get("/ready", headers=page).status_code,
                http.post(path, headers=page).status_code,
            ] == [403, 403]


def test_a_replayed_request_whose_pixels_do_not_fit_is_answered_while_the_memory_is_still_held(
    tiny_model, monkeypatch
):
    generate, calls = RemoteService.generate, []

    def lose_the_first_call(self, request):
        calls.append(request)
        if len(calls) == 1:
            raise ReplicaLost("its stream broke off")
        return generate(self, request)

    with Stack(tiny_model) as stack:
        stack.encoder(), stack.decoder()
        client = stack.gateway(max_queued_bytes=60_000)
        before_each_step(client.stack.decoders[0], lambda _: pause(0.01))
        holder = client.events(HELLO, max_tokens=2000, user="x" * 30_000)
        next(holder)
        message, before = user(noise(12, 12)), client.metric("chiasm_images_decoded_total")  # 31 kB of tiles
        assert client.post(message).status_code == 429
        monkeypatch.setattr(RemoteService, "generate", lose_the_first_call)
        assert tiles(client.chat(message)) == (10, 10)
        assert client.metric("chiasm_gateway_requests") >= 1
        assert client.metric("chiasm_images_decoded_total") - before == 4  # twice for each request
        holder.close()


def test_one_keys_flood_does_not_starve_another(tiny_model):
    with served(tiny_model, api_key="a:1 b:2", max_requests=4) as client:
        before_each_step(client.stack.decoders[0], lambda _: pause(0.02))
        client.http.headers["authorization"] = "Bearer 1"
        flood = [client.events(HELLO, max_tokens=2000) for _ in range(3)]
        for stream in flood:
            next(stream)
        assert client.post(HELLO).status_code == 429
        assert client.post(HELLO, headers={"authorization": "Bearer 2"}).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["sending", "encoding", "generating"])
def test_a_client_that_leaves_frees_all_it_held(tiny_model, tower_gate, stage, stream):
    with served(tiny_model) as client:
        engine = client.stack.decoders[0].engine
        before_each_step(client.stack.decoders[0], lambda _: pause(0.05))
        if stage == "encoding":
            tower_gate.clear()
        reached = {
            "sending": lambda: client.metric("chiasm_gateway_bytes"),
            "encoding": lambda: client.metric("chiasm_encoder_tiles", state="waiting"),
            "generating": lambda: engine.scheduler.computed_tokens > 400,
        }
        body = client.body(user(noise(96, 96), "x" * 200), max_tokens=1500, stream=stream, n=2)
        with raw_request(client, body, unsent=stage == "sending"):
            eventually(reached[stage])
        assert eventually(lambda: all_is_free(client), 20)
        tower_gate.set()


@pytest.mark.parametrize("stage", ["sending", "reading"])
def test_a_client_that_stalls_is_dropped(tiny_model, stage):
    with served(tiny_model, send_seconds=0.3) as client:
        body = client.body(HELLO, max_tokens=2000, stream=True, n=8, logprobs=True, top_logprobs=20)
        with raw_request(client, body, unsent=stage == "sending") as connection:
            connection.settimeout(60)
            begun = connection.recv(12, socket.MSG_PEEK)
            assert begun == (b"HTTP/1.1 408" if stage == "sending" else b"HTTP/1.1 200")
            assert eventually(lambda: all_is_free(client), 60)


@pytest.mark.parametrize("fault", ["dies", "freezes"])
def test_a_stream_outlives_its_engine_thread(tiny_model, fault):
    with Stack(tiny_model) as stack:
        stack.encoder()
        for _ in range(2):
            stack.decoder(stall_seconds=2 if fault == "freezes" else 60)
        client = stack.gateway()
        fields = {"max_tokens": 60, "temperature": 1, "seed": 1}
        expected, struck = content(client.chat(user(noise(40, 40)), **fields)), []

        def strike(batch):
            if batch.positions[-1] == 230 and not struck:
                struck.append(True)
                if fault == "dies":
                    raise Crash
                threading.Event().wait()

        for decoder in client.stack.decoders:
            before_each_step(decoder, strike)
        assert streamed_text(client.events(user(noise(40, 40)), **fields)) == expected
        healths = [httpx.get(f"{decoder.url}/health", trust_env=False) for decoder in client.stack.decoders]
        assert sorted(reply.status_code for reply in healths) == [200, 503]


def test_an_engine_that_only_takes_empty_steps_is_stalled(tiny_model):
    with served(tiny_model, stall_seconds=0.5, failover_seconds=0.5) as client:
        client.stack.decoders[0].engine.scheduler.schedule = lambda: SchedulerOutput(preempted=True)
        assert client.post(HELLO).status_code == 503
        assert client.stack.decoders[0].engine.steps == 0


def test_a_sequence_that_can_never_be_scheduled_is_a_stall(tiny_model):
    with served(tiny_model, stall_seconds=0.5, failover_seconds=0.5) as client:
        client.stack.decoders[0].engine.scheduler.schedule = SchedulerOutput
        assert client.post(HELLO).status_code == 503


def test_an_engine_that_waits_for_an_encoder_is_not_stalled(tiny_model, tower_gate):
    with Stack(tiny_model) as stack, ThreadPoolExecutor() as pool:
        stack.encoder(), stack.decoder(stall_seconds=1)
        client = stack.gateway(probe_seconds=2)
        tower_gate.clear()
        reply = pool.submit(client.chat, user(noise(96, 96)))
        pause(3)
        tower_gate.set()
        assert tiles(reply.result()) == (10, 10) and len(stack.sequences) == 1


FAULTY_ENCODER = """
import torch
from chiasm.main import main
from chiasm_core.compute.backend import Backend
from chiasm_encoder.towers import Encoder

run = Encoder.__call__

def faulty(self, tiles):
    if any(tiles[0].pixels):  # the blank tile of its start is spared
        {fault}
    return run(self, tiles)

Encoder.__call__ = faulty
main()
"""
FAULTS = {
    "torch's": "raise torch.AcceleratorError('CUDA error: an illegal memory access was encountered')",
    "a library's": "Backend.is_lost = lambda _: True; raise RuntimeError('CUBLAS_STATUS_EXECUTION_FAILED')",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_encoder_whose_device_faults_exits_and_its_tiles_go_to_another(tiny_model, fault):
    [port] = free_ports(1)
    script = FAULTY_ENCODER.format(fault=FAULTS[fault])
    command = [sys.executable, "-c", script, "encoder", tiny_model, f"--port={port}", "--device=cpu"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process, Stack(tiny_model) as stack:
        stack.callback(process.kill)
        urls = [stack.encoder().url, f"http://127.0.0.1:{port}"]
        stack.decoder()
        client = stack.gateway(wait=False, encoder_urls=urls)
        eventually(lambda: client.ready() == {"encoders": 2, "decoders": 1}, 120)
        assert tiles(client.chat(user(noise(96, 96)))) == (10, 10)
        assert process.wait(30) == 1


def test_a_probe_that_raises_does_not_end_the_watch(tiny_model, monkeypatch):
    with served(tiny_model) as client:
        with monkeypatch.context() as patch:
            patch.setattr(replicas.Replica, "probe", None)
            eventually(lambda: client.ready() is None)
        assert eventually(client.ready) == {"encoders": 1, "decoders": 1}


def test_a_gateway_whose_replica_watcher_has_died_fails_its_health_check(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(replicas, "DNS_INTERVAL", 0.05)
    with served(tiny_model) as client:
        monkeypatch.setattr(replicas, "resolve", None)
        eventually(lambda: client.http.get("/health").status_code == 503)
        assert client.ready() is None and "can no longer watch" in caplog.text


def test_a_slow_prefill_is_not_taken_for_a_freeze(tiny_model, monkeypatch):
    with served(tiny_model, stall_seconds=1, kernels=False) as client:
        run = Linear.__call__
        monkeypatch.setattr(Linear, "__call__", lambda *arguments: (pause(0.25), run(*arguments))[1])
        assert client.chat(HELLO, max_tokens=1)["usage"]["completion_tokens"] == 1
        assert client.stack.decoders[0].decoder.engine_thread.healthy


def test_a_step_that_raises_fails_only_its_request_and_is_not_retried(tiny_model):
    def refuse_long_prompts(batch):
        if batch.positions.max() > 300:
            raise MemoryError

    with served(tiny_model) as client:
        expected = content(client.chat(HELLO, max_tokens=200))
        before_each_step(client.stack.decoders[0], refuse_long_prompts)
        bystander = client.events(HELLO, max_tokens=200)
        first = next(bystander)
        assert client.post(user("x" * 400)).status_code == 422
        assert streamed_text([first, *bystander]) == expected


def test_a_request_that_kills_decoders_is_replayed_twice_and_then_banned(tiny_model):
    def die_on_long_prompts(batch):
        pause(0.005)
        if batch.positions.max() > 300:
            raise Crash

    with served(tiny_model, decoders=4) as client:
        expected = content(client.chat(HELLO, max_tokens=200))
        for decoder in client.stack.decoders:
            before_each_step(decoder, die_on_long_prompts)
        bystanders = [client.events(HELLO, max_tokens=200) for _ in range(4)]
        firsts = [next(stream) for stream in bystanders]
        assert [client.post(user("x" * 400), temperature=1, n=n).status_code for n in (8, 1)] == [422, 422]
        assert sum(decoder.decoder.engine_thread.healthy for decoder in client.stack.decoders) == 1
        assert {streamed_text([first, *rest]) for first, rest in zip(firsts, bystanders, strict=True)} == {
            expected
        }


@pytest.mark.parametrize("fault", ["a pause", "a broken connection"])
def test_a_request_is_not_banned_for_a_decoder_that_did_not_crash(tiny_model, fault, monkeypatch):
    def failovers():
        return client.metric("chiasm_failovers_total", service="decoder")

    def strike(seen):
        if fault == "a pause":
            eventually(lambda: failovers() > seen)
        else:
            for connection in list(decoder.server.server_state.connections):
                if connection.cycle and connection.cycle.scope["path"] == "/generate":
                    connection.transport.abort()

    def before_step(_):
        if (seen := failovers()) < before + 4:
            decoder.loop.call_soon_threadsafe(strike, seen)
            eventually(lambda: failovers() > seen)

    monkeypatch.setattr(replicas, "PROBE_INTERVAL", 0.1)
    with served(tiny_model, probe_seconds=0.5) as client:
        [decoder], before = client.stack.decoders, failovers()
        expected = content(client.chat(HELLO, max_tokens=1))
        before_each_step(decoder, before_step)
        assert content(client.chat(HELLO, max_tokens=1)) == expected
        assert failovers() >= before + 4


def test_with_no_replica_left_an_answer_never_looks_complete(tiny_model):
    def die(batch):
        if batch.positions[-1] == 40:
            raise Crash

    with served(tiny_model, failover_seconds=0.5) as client:
        before_each_step(client.stack.decoders[0], lambda batch: (pause(0.01), die(batch)))
        *chunks, last = client.events(HELLO, max_tokens=100)
        assert last["error"]["code"] == "unavailable"
        assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)
        assert (client.post(HELLO).status_code, client.ready()) == (503, None)
        assert client.http.get("/health").status_code == 200


def test_a_preempted_sequence_fetches_the_embeddings_that_its_cached_prefix_had_covered(tiny_model):
    with served(tiny_model, max_model_len=400, kv_cache_tokens=400) as client:
        message = user(picture(noise(40, 40), "low"), "Tell me all about this picture.")
        expected, blocks = (
            content(client.chat(message, max_tokens=250)),
            client.stack.decoders[0].engine.cache,
        )
        before_each_step(client.stack.decoders[0], lambda _: pause(0.002))
        elder = client.events(HELLO, max_tokens=375)  # it comes to need every block
        next(elder)
        assert content(client.chat(message, max_tokens=250)) == expected
        assert [len(s.tokens) > s.prompt_length for s in client.stack.sequences[-2:]] == [True, True]
        assert client.stack.sequences[-2].prompt_length == client.stack.sequences[-1].prompt_length
        assert eventually(lambda: blocks.pools[0].available == 25)


def test_replicas_behind_one_name_are_noticed_as_they_come_and_go(tiny_model, monkeypatch):
    addresses, look_up = ["127.0.0.2"], socket.getaddrinfo

    def fake_dns(host, *rest, **options):
        names = addresses.copy() if host == "encoders.test" else [host]  # the test changes them meanwhile
        if not names:
            raise socket.gaierror
        return [found for name in names for found in look_up(name, *rest, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", fake_dns)
    monkeypatch.setattr(replicas, "DNS_INTERVAL", 0.05)
    with Stack(tiny_model) as stack:
        first, _ = stack.encoder("127.0.0.2"), stack.decoder()
        client = stack.gateway(encoder_urls=f"http://encoders.test:{first.port}")
        stack.encoder("127.0.0.3", first.port)
        addresses.append("127.0.0.3")
        eventually(lambda: client.ready()["encoders"] == 2)
        addresses.remove("127.0.0.2")
        eventually(lambda: client.ready()["encoders"] == 1)
        addresses.clear()  # while DNS fails, its last answer stands
        pause(0.2)
        assert tiles(client.chat(user(noise(96, 96)))) == (10, 10)
