"""Services size their budgets from their container's limits. Plain files stand in for the cgroup."""

import asyncio
import os
import random
from types import SimpleNamespace

import pytest
from PIL import Image

from chiasm_core import machine
from chiasm_core.checkpoint import fingerprint
from chiasm_core.settings import DecoderSettings, EncoderSettings, GatewaySettings
from chiasm_gateway.sandbox.pool import JobProcess, Sandbox
from chiasm_gateway.working_memory import working_memory
from tests.support.requests import noise, user
from tests.support.stack import served

GIB = 2**30


@pytest.fixture
def limit_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 0\n")
    return lambda size: (tmp_path / "memory.max").write_text(f"{size}\n")


def test_a_small_container_lowers_the_default_budgets_and_a_large_one_keeps_them(limit_memory):
    def budgets(**given):
        gateway = GatewaySettings(**given)
        return gateway.max_queued_bytes, gateway.pdf_bytes, gateway.video_bytes

    assert budgets() == (GIB, 2 * GIB, 3 * GIB)
    limit_memory(8 * GIB)
    assert budgets() == (GIB, 2 * GIB, 3 * GIB)
    limit_memory(4 * GIB)
    assert budgets() == (GIB / 2, GIB, 1.5 * GIB)
    assert budgets(pdf_bytes="3GiB") == (GIB / 2, 3 * GIB, 1.5 * GIB)
    assert EncoderSettings().max_queued_bytes == DecoderSettings().max_queued_bytes == GIB / 2
    assert "max_queued_bytes" not in DecoderSettings().model_fields_set  # so a GPU may still raise it


def test_the_jobs_of_all_sandboxes_together_stay_within_half_of_the_container(limit_memory, monkeypatch):
    limit_memory(8 * GIB)
    running, most = [], []

    def start(process, command, _):
        process.child = SimpleNamespace(kill=lambda: running.remove(int(command[-1])))
        running.append(int(command[-1]))
        most.append(sum(running))

    monkeypatch.setattr(JobProcess, "__init__", start)
    monkeypatch.setattr(JobProcess, "call", lambda *_: b"")
    monkeypatch.setattr(JobProcess, "close", lambda _: None)

    async def main():
        dice, sandboxes = random.Random(0), [Sandbox("job", 60, size * GIB) for size in (1, 1, 2, 3)]
        jobs = [asyncio.create_task(dice.choice(sandboxes).run(b"")) for _ in range(200)]
        for job in dice.sample(jobs, 50):
            await asyncio.sleep(0)
            job.cancel()
        await asyncio.wait(jobs)
        assert sum(not job.cancelled() and job.result() == b"" for job in jobs) >= 150
        assert working_memory().total.held == working_memory().jobs.held == 0

    asyncio.run(main())
    assert max(most) == 4 * GIB


def test_an_image_that_would_not_fit_in_the_container_is_refused(tiny_model, limit_memory):
    with served(tiny_model) as client:
        limit_memory(2**27)  # after the start, so that only the memory for decoding is this small
        refusal = client.post(user(Image.new("1", (8000, 8000)), "Hello"))
        assert refusal.status_code == 413 and "container's memory limit" in refusal.text
        assert client.post(user(noise(40, 40), "Hello")).status_code == 200


def test_a_new_pod_on_another_node_does_not_hash_the_weights_again(tmp_path, monkeypatch):
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(b"weights")
    monkeypatch.setenv("CHIASM_DIGEST_CACHE", str(tmp_path / "digests"))
    monkeypatch.setattr(fingerprint, "CLOCK_TICK", -1)
    first = fingerprint.file_digest(weights)

    def on_another_device(path, **options):
        stat = os.stat(path, **options)  # noqa: PTH116 - this replaces Path.stat
        fields = {name: getattr(stat, name) for name in dir(stat) if name.startswith("st_")}
        return SimpleNamespace(**fields | {"st_dev": stat.st_dev + 1})

    with monkeypatch.context() as new_pod:
        new_pod.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
        new_pod.setattr(type(weights), "stat", on_another_device)
        new_pod.delattr(fingerprint.hashlib, "file_digest")
        assert fingerprint.file_digest(weights) == first
    weights.write_bytes(b"other weights")
    assert fingerprint.file_digest(weights) != first
