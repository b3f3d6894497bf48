"""The order in which sandbox jobs run, and the life cycle of their processes."""

import asyncio
import random

import psutil
import pytest

from chiasm_gateway.fair_semaphore import Caller, FairSemaphore
from chiasm_gateway.sandbox import JobFailed, JobRefused
from chiasm_gateway.sandbox.pool import Sandbox
from tests.support.requests import eventually


async def ticks(count):
    for _ in range(count):
        await asyncio.sleep(0)


def request(turns, order, name, tenant, jobs, length=5):
    """Start a request whose jobs queue two at a time, as a PDF's pages do."""
    caller, two = Caller(tenant), asyncio.Semaphore(2)

    async def job():
        async with two, turns.take(caller):
            order.append(name)
            await ticks(length)

    return asyncio.gather(*(job() for _ in range(jobs)))


@pytest.mark.parametrize("tenant", ["the same", "another"])
@pytest.mark.parametrize("delay", [3, 200, 900])
def test_a_small_request_waits_a_few_jobs_beside_forty_large_ones(tenant, delay):
    async def main():
        turns, order = FairSemaphore(2), []
        large = [request(turns, order, "large", "the same", 11) for _ in range(40)]
        await ticks(delay)
        before = len(order)
        await request(turns, order, "small", tenant, 2)
        assert len(order) - before <= 8 and len(order) < 400
        await asyncio.gather(*large)
        assert len(order) == 442

    asyncio.run(main())


def test_a_large_request_makes_progress_while_small_ones_keep_coming():
    async def main():
        turns, order, small = FairSemaphore(1), [], []
        large = request(turns, order, "large", "", 10)
        for _ in range(40):
            small.append(request(turns, order, "small", "", 1))
            await ticks(4)
        assert order.count("large") > 3
        await asyncio.gather(large, *small)

    asyncio.run(main())


def test_a_tenant_does_not_wait_for_the_slow_jobs_of_another():
    async def main():
        turns, order = FairSemaphore(2), []
        slow = request(turns, order, "slow", "a", 3, length=500)
        await ticks(3)
        await request(turns, order, "quick", "b", 3)
        assert order == ["slow"] * 2 + ["quick"] * 3
        await slow

    asyncio.run(main())


def test_no_slot_is_lost_or_overfilled_whenever_requests_are_cancelled():
    async def main():
        dice, turns, requests = random.Random(0), FairSemaphore(2), []
        for _ in range(500):
            requests.append(request(turns, [], "", dice.choice("abc"), dice.randrange(1, 5), 2))
            await ticks(dice.randrange(4))
            dice.choice(requests[-6:]).cancel()
            assert turns.held.total() <= 3
        await asyncio.gather(*requests, return_exceptions=True)
        assert not turns.held.total() and not turns.queues

    asyncio.run(main())


JOBS = """
import os, time
from chiasm_gateway.sandbox import JobRefused
def run(data, *numbers):
    print("noise", flush=True)
    return b"%d" % os.getpid()
def read(data, descriptor): return os.pread(descriptor, 9, 0)
def hang(data): time.sleep(100)
def refuse(data): raise JobRefused(data.decode())
"""


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    """A sandbox that runs the jobs in JOBS and reuses its processes."""
    (tmp_path / "toy.py").write_text(JOBS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    return Sandbox("toy", 60, 2**30, reuse=True)


def test_a_process_is_reused_until_it_dies_or_its_job_is_cancelled(sandbox):
    async def main():
        first = int(await sandbox.run(b""))
        assert int(await sandbox.run(b"x" * 2**20)) == first
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(sandbox.run(b"", function="hang"), 0.05)
        eventually(lambda: not psutil.pid_exists(first))

        second = psutil.Process(int(await sandbox.run(b"")))
        second.kill()
        eventually(lambda: second.status() == psutil.STATUS_ZOMBIE)
        assert int(await sandbox.run(b"")) != second.pid

        sandbox.seconds = 0.05
        with pytest.raises(JobFailed):
            await sandbox.run(b"", function="hang")

    asyncio.run(main())


def test_a_job_can_read_a_file_and_can_refuse(sandbox, tmp_path):
    (tmp_path / "file").write_bytes(b"frames")
    with (tmp_path / "file").open("rb") as file:
        assert asyncio.run(sandbox.run(b"", function="read", file=file)) == b"frames"
    with pytest.raises(JobRefused, match="東京"):
        asyncio.run(sandbox.run("東京".encode(), function="refuse"))
