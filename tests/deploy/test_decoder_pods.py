import asyncio
import tempfile
from types import SimpleNamespace

import pytest

from chiasm_decoder import autoscaling, drain
from chiasm_decoder.cache.capacity import Capacity


def wanted(reports, now=3):
    config = SimpleNamespace(get_target_ongoing_requests=lambda: 16)
    context = SimpleNamespace(aggregated_metrics=reports, config=config, target_num_replicas=now)
    return autoscaling.follow_tokens(context)[0]


def test_many_short_sequences_call_for_more_decoders():
    assert wanted({"sequences": {"a": 30, "b": 18}, "kv_usage": {"a": 0.1, "b": 0.1}}) == 3


@pytest.mark.parametrize(("queue", "decoders"), [(2048, 2), (0, 16)])
def test_a_gpu_that_runs_more_sequences_is_given_more_before_another_starts(queue, decoders):
    engine = SimpleNamespace(capacity=Capacity(1, 1, 512, [], queue=queue), cache=SimpleNamespace(usage=0.1))
    report = autoscaling.load(SimpleNamespace(engine=engine, outboxes=range(256)))
    assert wanted({name: {"a": value} for name, value in report.items()}) == decoders


def test_a_few_sequences_that_fill_the_pool_call_for_more_decoders():
    assert wanted({"sequences": {"a": 2}, "kv_usage": {"a": 0.95}}) > 1


def test_idle_decoders_are_let_go_but_silent_ones_are_kept():
    assert wanted({"sequences": {"a": 0}, "kv_usage": {"a": 0.0}}) == 0
    assert wanted(None) == wanted({}) == 3


@pytest.fixture
def pod(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short enough for a socket's name
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield


def test_the_prestop_hook_returns_only_once_the_streams_have_ended(pod):
    async def run():
        asked, ended = asyncio.Event(), asyncio.Event()

        async def finish():
            asked.set()
            await ended.wait()

        async with await drain.when_asked(finish):
            hook = asyncio.create_task(asyncio.to_thread(drain.ask))
            await asked.wait()
            early, _ = await asyncio.wait([hook], timeout=0.1)
            ended.set()
            await hook
        return early

    assert not asyncio.run(run())


def test_the_prestop_hook_lets_a_pod_with_no_replica_go(pod):
    assert drain.ask() is None
