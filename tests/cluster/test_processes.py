"""Real processes under load are killed and frozen, and clients notice nothing. The tests share one server."""

import ctypes
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from tests.support import tiny
from tests.support.load import Load
from tests.support.processes import Server, alive, listening
from tests.support.redis_server import RedisServer
from tests.support.requests import Client, content, eventually, noise, streamed_text, user

ENCODED = "chiasm_encoder_tiles_encoded_total"
LONG = {"max_tokens": 2500, "temperature": 1, "seed": 2}
STORY = user(noise(70, 70), "Tell me a long story. " * 50)  # it holds more blocks than all the load


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    redis, model = (
        RedisServer().start(),
        tiny.idefics3(tmp_path_factory.mktemp("model"), text={"max_position_embeddings": 4096}),
    )
    patience = ["--probe-seconds", 3, "--stall-seconds", 6, "--failover-seconds", 150]
    try:
        with Server(
            model, "--encoders", 2, "--decoders", 2, "--redis-url", redis.url, "--threads", 1, *patience
        ) as server:
            server.redis, server.story = redis, content(server.chat(STORY, **LONG))
            yield server
    finally:
        redis.kill()


@contextmanager
def under_load(server):
    """Answers must be right before, during and after the block."""
    server.recovered()
    with Load(server) as load:
        eventually(lambda: load.outcomes.total() > 3)
        yield
        so_far = load.outcomes.total()
        eventually(lambda: load.outcomes.total() > so_far + 6, 120)
    assert set(load.outcomes) == {"right"}


def begin_story(server):
    """A stream under way, and the decoder that is writing it."""
    first_port = int(server.named("chiasm decoder")[0].environ()["CHIASM_PORT"])
    replicas = {
        Client(f"http://127.0.0.1:{address.port}"): process
        for process in server.named("ServeReplica")
        for address in listening(process)
        if address.port - first_port in (0, 1)
    }
    events = server.events(STORY, **LONG)
    first = next(events)
    busiest = max(replicas, key=lambda replica: replica.metric("chiasm_decoder_kv_usage_ratio"))
    return lambda: streamed_text([first, *events]), replicas[busiest]


def test_nothing_listens_beyond_loopback(server):
    addresses = {address.ip for process in server.processes() for address in listening(process)}
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_the_workers_that_ray_starts_early_become_the_replicas_and_none_stays_idle(server):
    assert len(server.named("ServeReplica")) == 2
    assert eventually(lambda: not server.named("ray::IDLE"), 20)


def test_a_killed_encoder_is_skipped_and_restarted(server):
    with under_load(server), ThreadPoolExecutor() as pool:
        victim, other = server.named("chiasm encoder")
        witness = Client(f"http://127.0.0.1:{other.environ()['CHIASM_PORT']}")
        failovers = server.metric("chiasm_failovers_total")
        victim.suspend()  # so that it dies with calls in progress
        before = witness.metric(ENCODED)
        reply = pool.submit(server.chat, user(*(noise(96, 96, n) for n in range(4))), cache_salt="aboard")
        eventually(lambda: witness.metric(ENCODED) >= before + 20)  # the victim was sent the other half
        victim.kill()
        reply.result()
    assert server.metric("chiasm_failovers_total") > failovers
    assert server.recovered() and victim not in server.named("chiasm encoder")


def test_a_frozen_encoder_is_skipped_until_it_wakes(server):
    victim = server.named("chiasm encoder")[0]
    with under_load(server):
        victim.suspend()
        eventually(lambda: (server.ready() or {}).get("encoders") == 1)
    victim.resume()
    assert server.recovered() and alive(victim)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_stream_outlives_its_decoder_which_is_replaced(server, number):
    with under_load(server):
        failovers = server.metric("chiasm_failovers_total", service="decoder")
        finish, victim = begin_story(server)
        victim.send_signal(number)
        assert finish() == server.story
        assert server.metric("chiasm_failovers_total", service="decoder") > failovers
    eventually(lambda: not alive(victim), 60)
    assert server.recovered()


@pytest.mark.skipif(sys.platform != "linux", reason="ptrace stops one thread only on Linux")
def test_a_decoder_whose_engine_thread_is_frozen_is_replaced(server):
    seize, interrupt, all_threads = 0x4206, 0x4207, 0x40000000
    server.recovered()
    replicas = server.named("ServeReplica")
    before = {thread.id: thread.user_time for process in replicas for thread in process.threads()}
    streamed_text(server.events(STORY, **LONG, cache_salt="new"))
    threads = [thread for process in replicas for thread in process.threads()]
    engine = max(threads, key=lambda thread: thread.user_time - before.get(thread.id, 0)).id
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.ptrace(seize, engine, 0, 0) == libc.ptrace(interrupt, engine, 0, 0) == 0
    assert (
        streamed_text(server.events(STORY, **LONG, cache_salt="new")) == server.story
    )  # only it has the prefix
    with pytest.raises(ChildProcessError):  # its tracer must reap the thread, once Serve has killed it
        eventually(lambda: os.waitpid(engine, all_threads | os.WNOHANG) is None, 60)
    assert server.recovered()


@pytest.mark.parametrize("harm", ["killed", "frozen", "flushed", "full"])
def test_answers_stay_right_when_redis_fails_and_caching_resumes(server, harm):
    redis = server.redis
    with under_load(server):
        {
            "killed": redis.kill,
            "frozen": lambda: redis.process.send_signal(signal.SIGSTOP),
            "flushed": redis.client.flushall,
            "full": lambda: redis.client.config_set("maxmemory", 1),
        }[harm]()
    redis.kill()
    redis.start()
    with under_load(server):
        assert eventually(lambda: redis.client.dbsize() > 10)


def test_a_stream_waits_for_its_decoders_when_ray_itself_is_lost(server):
    server.recovered()
    finish, _ = begin_story(server)
    for process in server.named("ServeReplica") + server.named("raylet/raylet --"):
        process.kill()
    assert finish() == server.story
    assert server.recovered()


def test_sigterm_refuses_new_work_finishes_streams_and_leaves_nothing(server):
    server.recovered()
    finish, decoder = begin_story(server)
    decoder.suspend()  # so that the stream is still open when the gateway stops listening
    server.process.terminate()
    eventually(lambda: server.ready() is None)
    decoder.resume()
    with pytest.raises(httpx.TransportError):
        server.post(STORY)
    assert finish() == server.story
    assert (server.process.wait(60), server.survivors()) == (0, [])
