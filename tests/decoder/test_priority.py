"""Background sequences give way to live ones in the scheduler, and still finish."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chiasm_core.protocol.messages import Priority
from chiasm_decoder.cache.blocks import BlockPool
from tests.decoder.test_scheduler import Machine, complete, new_scheduler, sequence_of


def step(scheduler):
    chunks = scheduler.schedule().chunks
    complete(scheduler, chunks, 1)
    return [(chunk.sequence, chunk.start, chunk.end) for chunk in chunks]


def steps_to_first_token(scheduler, sequence):
    scheduler.add(sequence)
    steps = []
    while len(sequence.tokens) == sequence.prompt_length:
        steps.append([(owner is sequence, start, end) for owner, start, end in step(scheduler)])
        assert len(steps) < 100
    return steps


@pytest.mark.parametrize("priority", [Priority.BATCH, Priority.IDLE])
@pytest.mark.parametrize(("count", "length"), [(1, 3000), (20, 30), (4, 1000)])
@pytest.mark.parametrize("head_start", [1, 10, 70])
def test_a_live_prompt_gets_the_same_steps_beside_background_work_as_alone(
    priority, count, length, head_start
):
    alone, shared = (new_scheduler([BlockPool(256)], 256, 8) for _ in range(2))
    for n in range(count):
        shared.add(sequence_of([n + 2] * length, max_tokens=200, priority=priority))
    for _ in range(head_start):
        assert sum(end - start for _, start, end in step(shared) if end - start > 1) <= 64
    expected = steps_to_first_token(alone, sequence_of([0] * 2500))
    assert steps_to_first_token(shared, sequence_of([0] * 2500)) == expected


def test_a_batch_runs_beside_a_live_answer_and_a_cache_fill_waits_for_both():
    scheduler = new_scheduler([BlockPool(64)], 256, 8)
    idle, batch, live = (sequence_of([p + 2] * 20, max_tokens=9, priority=p) for p in reversed(Priority))
    for sequence in (idle, batch, live):
        scheduler.add(sequence)
    steps = [{owner for owner, _, _ in step(scheduler)} for _ in range(11)]
    assert steps == [{live}, *[{live, batch}] * 8, {batch}, {idle}]


def test_a_turn_that_interrupts_its_own_cache_fill_computes_no_block_twice():
    scheduler = new_scheduler([BlockPool(256)], 256, 8)
    scheduler.add(fill := sequence_of([2] * 1001, priority=Priority.IDLE))
    for _ in range(3):
        step(scheduler)
    scheduler.add(turn := sequence_of([2] * 1000 + [3] * 100))
    while fill.status != "finished":
        assert step(scheduler)
    assert turn.cached_tokens == 3 * 64
    assert scheduler.computed_tokens == 1100 + 1001 % 16 and not scheduler.preemptions


ARRIVALS = st.tuples(*map(st.integers, (1, 1, 1, 0), (2, 90, 30, 4)), st.sampled_from(Priority))


@settings(max_examples=60)
@given(st.lists(ARRIVALS, min_size=2, max_size=8), st.integers(1, 4), st.booleans())
def test_every_sequence_finishes_whatever_the_mix_of_priorities(arrivals, slots, is_recurrent):
    machine = Machine([BlockPool(9)], max_sequences=slots, state_slots=(2 * slots + 1) * is_recurrent)
    for token, length, max_tokens, gap, priority in arrivals:
        machine.scheduler.add(sequence_of([token] * length, max_tokens=max_tokens, priority=priority))
        for _ in range(gap):
            machine.step()
    assert not any(plan.empty for plan in machine.run()), "the engine would go to sleep with work left"
    assert not machine.scheduler.policy.background
