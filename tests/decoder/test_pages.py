"""KV cache groups and recurrent states that share one buffer of pages, as they do on a GPU."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from chiasm_decoder.cache.capacity import Capacity, PageFormat, PageLayout
from chiasm_decoder.cache.manager import KVCacheManager
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.scheduling.scheduler import Scheduler
from chiasm_decoder.startup.page_layout import page_layout
from tests.decoder.test_engine import run
from tests.decoder.test_engine import sequence_of as model_sequence
from tests.decoder.test_runners import load
from tests.decoder.test_scheduler import Machine, complete, requests, sequence_of
from tests.support.tiny_gemma4 import gemma4
from tests.support.tiny_qwen import qwen

BUILDERS = {
    "states": partial(qwen, model_type="qwen3_5"),
    "windows": partial(gemma4, kind="small", published=False),
}


def paged_capacity(layout, context, step_tokens, max_sequences, reserved_output=0):
    sizes = [layout.count * format.blocks for format in layout.groups]
    capacity = Capacity(
        context, step_tokens, max_sequences, sizes, state_slots=layout.count * bool(layout.states)
    )
    return replace(capacity, pages=layout, reserved_output=reserved_output)


def paged_scheduler(count, groups, windows, states, *limits):
    formats = [PageFormat(blocks, 3 * blocks) for blocks in groups]
    capacity = paged_capacity(
        PageLayout(count, 0, 0, formats, PageFormat(1, 5) if states else None), 10**6, *limits
    )
    return Scheduler(KVCacheManager.of(capacity, windows), capacity)


class PagedMachine(Machine):
    def __init__(self, scheduler):
        self.scheduler, self.pools, self.states = scheduler, scheduler.cache.pools, scheduler.cache.states
        self.memory = {}

    def check_accounts(self):
        """Every page is free, or holds one pool's blocks."""
        pools, running = self.scheduler.cache.all_pools, [each.allocation for each in self.scheduler.running]
        pages, owned = pools[0].pages, []
        for index, pool in enumerate(pools):
            tables = (
                [x.state, x.next_state] if pool is self.states else x.block_tables[index] for x in running
            )
            held = {block for table in tables for block in table if block >= 0}
            assert held == {block for block, count in enumerate(pool.ref_counts) if count}
            assert len(held) == pool.num_referenced and not held.intersection(pool.free)
            assert all(block % pool.format.stride < pool.format.blocks for block in held)
            own = {block // pool.format.stride for block in [*held, *pool.key_of, *pool.free]}
            assert own == {*pool.referenced, *(page for page, x in pages.evictable.items() if x is pool)}
            owned += own
        assert sorted(owned + pages.free) == list(range(pages.count))


@settings(max_examples=100)
@given(
    st.sampled_from([([4], [None], True), ([1, 3], [20, None], False), ([2, 3], [None, 40], True)]),
    st.integers(10, 16),
    st.integers(1, 30),
    st.sampled_from([0, 20]),
    st.lists(st.tuples(requests(), st.integers(0, 12), st.booleans()), min_size=1, max_size=10),
)
def test_pools_never_share_a_page_or_leak_one(pools, count, step_tokens, reserved_output, arrivals):
    machine = PagedMachine(paged_scheduler(count, *pools, step_tokens, 6, reserved_output))
    for request, steps, cancelled in arrivals:
        machine.scheduler.add(sequence := sequence_of(*request))
        for _ in range(steps):
            machine.step()
        if cancelled:
            machine.scheduler.finish(sequence)
    machine.run()
    assert machine.pools[0].pages.available == count and not machine.scheduler.cache.num_running


def drain(scheduler, sequences):
    """Runs the sequences to their ends, and returns the most that ran at once."""
    for sequence in sequences:
        scheduler.add(sequence)
    most = 0
    while scheduler.running or scheduler.waiting:
        plan = scheduler.schedule()
        assert not plan.empty, "the scheduler is stuck"
        most = max(most, len(scheduler.running))
        complete(scheduler, plan.chunks, 1)
    return most


def test_the_same_pages_hold_one_long_context_and_then_many_sequences_states():
    scheduler = paged_scheduler(42, [20], [None], True, 512, 64, 512)
    assert drain(scheduler, [sequence_of([2] * 12_000, max_tokens=50)]) == 1
    assert drain(scheduler, [sequence_of([n] * 12, max_tokens=20) for n in range(3, 43)]) == 20
    assert not scheduler.preemptions


def test_a_steady_load_does_not_scatter_its_blocks_over_the_pages_that_states_need():
    scheduler, draw, running = paged_scheduler(100, [50], [None], True, 512, 64, 512), random.Random(0), []
    for number in range(300):
        scheduler.add(sequence_of([number] * 300, max_tokens=draw.choice([10] * 5 + [500])))
    while scheduler.waiting:
        complete(scheduler, scheduler.schedule().chunks, 1)
        running.append(len(scheduler.running))
    assert min(running[50:]) >= 25 and not scheduler.preemptions  # with no scattering at all, 33 would run


def test_a_prompt_whose_cached_prefix_lies_in_every_page_still_starts():
    scheduler = paged_scheduler(8, [4], [None], True, 512, 4)
    pool, sequence = scheduler.cache.pools[0], sequence_of([1] * 140)
    blocks = [pool.allocate() for _ in range(28)]
    for block, key in zip(blocks[::4], sequence.allocation.keys, strict=False):
        pool.cache(block, key)
    scheduler.cache.states.cache(state := scheduler.cache.states.allocate(), sequence.allocation.keys[6])
    pool.release(blocks), scheduler.cache.states.release([state])
    assert scheduler.cache.match(sequence.allocation.keys) == 7
    assert drain(scheduler, [sequence]) == 1 and len(sequence.tokens) == 141


@pytest.mark.parametrize("name", BUILDERS)
def test_answers_in_shared_pages_equal_those_in_separate_pools(name, tmp_path):
    model = load(BUILDERS[name](tmp_path), kernels=False)
    shape, layout = model.shape, page_layout(model.shape, 4)
    count = sum(-(-14 // format.blocks) for format in layout.groups) + 3 * shape.recurrent
    paged = Engine(model, paged_capacity(replace(layout, count=count), 512, 32, 8))
    for part in (part for cache in paged.runner.forward.caches for part in cache):
        part.fill_(torch.nan)
    separate = Engine(
        model, Capacity(512, 32, 8, [200] * len(layout.groups), state_slots=30 * shape.recurrent)
    )

    def answers(engine):
        for sequence in (sequences := [model_sequence(model, number) for number in range(4)]):
            sequence.max_length = sequence.prompt_length + 8
        return run(engine, sequences)

    got, expected = answers(paged), answers(separate)
    assert paged.steps > separate.steps, "no sequence had to wait for another's pages"
    assert [[(t.id, t.logprob) for t in answer] for answer in got] == [
        [(t.id, pytest.approx(t.logprob, abs=1e-3)) for t in answer] for answer in expected
    ]
