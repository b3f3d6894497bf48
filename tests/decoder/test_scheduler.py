"""The scheduler and its pools, on a pretend model whose blocks remember what was written to them."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_core.protocol.messages import GenerateRequest, SamplingParams, Span, Token
from chiasm_decoder.cache.blocks import NULL_BLOCK, BlockPool
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.cache.manager import KVCacheManager
from chiasm_decoder.cache.states import StatePool
from chiasm_decoder.scheduling.scheduler import ModelRunnerOutput, Scheduler
from chiasm_decoder.scheduling.sequence import Sequence


def embeddings_for(spans):
    return {span.tile: range(span.first_embedding + span.count) for span in spans}


def sequence_of(prompt, spans=(), max_tokens=1, **fields):
    sequence = Sequence(
        GenerateRequest("scope", list(prompt), list(spans), SamplingParams(max_tokens), **fields)
    )
    sequence.embeddings.tiles = embeddings_for(spans)
    return sequence


def history(sequence, position):
    """All that a token's keys and values depend on."""
    return tuple(sequence.tokens[: position + 1]), tuple(s for s in sequence.spans if s.position <= position)


def new_scheduler(pools, step_tokens, max_sequences, states=None):
    capacity = Capacity(10**6, step_tokens, max_sequences, [pool.size for pool in pools])
    return Scheduler(KVCacheManager(pools, states), capacity)


def complete(scheduler, chunks, token):
    """Does the engine's part of a step, in which each chunk that samples gets `token`."""
    output = ModelRunnerOutput({chunk: [Token(token)] for chunk in chunks if chunk.samples})
    scheduler.advance(chunks)
    scheduler.update(output)


class Machine:
    def __init__(self, pools, step_tokens=64, max_sequences=8, state_slots=0):
        self.pools = pools
        self.states = StatePool(state_slots) if state_slots else None
        self.scheduler = new_scheduler(pools, step_tokens, max_sequences, self.states)
        self.memory = {}

    def step(self):
        plan = self.scheduler.schedule()
        for chunk in plan.chunks:
            sequence = chunk.sequence
            assert not any(s.bidirectional and s.position < chunk.end < s.end for s in sequence.spans)
            for pool, table in zip(self.pools, sequence.allocation.block_tables, strict=True):
                for position in range(max(0, chunk.start - pool.window + 1) if pool.window else 0, chunk.end):
                    block = table[position // BLOCK_TOKENS]
                    slot = id(pool), block, position % BLOCK_TOKENS
                    if position >= chunk.start:
                        assert pool.ref_counts[block] == 1 and block not in pool.key_of, (
                            "wrote to a shared block"
                        )
                        self.memory[slot] = history(sequence, position)
                    assert self.memory[slot] == history(sequence, position), "read another's block"
            assert not sequence.embeddings.missing(chunk.start, chunk.end)
            if self.states:
                before = history(sequence, chunk.start - 1) if chunk.start else None
                assert self.memory.get(chunk.state_in) == before, "read another's state"
                slots = self.states
                assert slots.ref_counts[chunk.state_out] == 1 and chunk.state_out not in slots.key_of
                self.memory[chunk.state_out] = history(sequence, chunk.end - 1)
        for sequence in plan.evicted:  # as the gateway sends it again
            sequence.embeddings.tiles = embeddings_for(sequence.spans)
            self.scheduler.add(sequence)
        complete(self.scheduler, plan.chunks, 1)
        for chunk in plan.chunks:
            embeddings = chunk.sequence.embeddings
            assert all(embeddings.tile_ends[tile] > chunk.end for tile in embeddings.tiles), "kept too long"
        self.check_accounts()
        return plan

    def check_accounts(self):
        for index, pool in enumerate(self.pools):
            held = Counter(
                b for s in self.scheduler.running for b in s.allocation.block_tables[index] if b != NULL_BLOCK
            )
            assert pool.ref_counts == [held[block] for block in range(pool.size)]
            assert sorted([*held, *pool.free, *pool.evictable]) == list(range(pool.size))
            assert {key: block for block, key in pool.key_of.items()} == pool.by_key

    def run(self, *sequences):
        for sequence in sequences:
            self.scheduler.add(sequence)
        plans = []
        while self.scheduler.running or self.scheduler.waiting:
            plans.append(self.step())
            assert len(plans) < 5000, "no progress"
        return plans


@st.composite
def requests(draw):
    runs = draw(
        st.lists(st.tuples(st.integers(1, 2), st.sampled_from([1, 15, 16, 23])), min_size=1, max_size=4)
    )
    prompt = [token for token, count in runs for _ in range(count)]
    spans = [Span(10, draw(st.sampled_from("ab")), 0, 20, draw(st.booleans()))] if len(prompt) > 30 else []
    return prompt, spans, draw(st.integers(1, 35))


@settings(max_examples=250)
@given(
    st.lists(st.sampled_from([None, 1, 20, 40]), min_size=1, max_size=2),
    st.integers(8, 14),
    st.integers(1, 50),
    st.sampled_from([0, 0, 2, 5, 12]),
    st.lists(st.tuples(requests(), st.integers(0, 12), st.booleans()), min_size=1, max_size=8),
)
def test_pools_never_leak_or_share_a_written_block_or_state(windows, size, step_tokens, slots, arrivals):
    machine = Machine([BlockPool(size, window) for window in windows], step_tokens, 4, slots)
    for request, steps, cancelled in arrivals:
        machine.scheduler.add(sequence := sequence_of(*request))
        for _ in range(steps):
            machine.step()
        if cancelled:
            machine.scheduler.finish(sequence)
    machine.run()
    assert [pool.available for pool in machine.pools] == [size] * len(windows)
    assert not slots or machine.states.available == slots


def test_a_long_prompt_does_not_hold_up_a_running_answer():
    machine, talker = Machine([BlockPool(100)], step_tokens=16), sequence_of([1], max_tokens=30)
    plans = machine.run(talker, sequence_of([2] * 200))
    assert all(plan.chunks[0].sequence is talker for plan in plans[:30])
    assert max(chunk.end - chunk.start for plan in plans for chunk in plan.chunks) == 16


def test_prompts_that_arrive_together_compute_their_common_prefix_once():
    sequences = [sequence_of([5] * 64 + [n]) for n in range(4)]
    Machine([BlockPool(100)], step_tokens=512).run(*sequences)
    assert [sequence.cached_tokens for sequence in sequences] == [0, 64, 64, 64]


def test_image_embeddings_are_needed_only_where_the_cache_does_not_cover_them():
    machine, spans = Machine([BlockPool(100)]), [Span(2, "a", 0, 20), Span(40, "b", 0, 5)]
    machine.run(sequence_of([1] * 35, spans[:1]))
    with_b, without = sequence_of([1] * 50, spans), sequence_of([1] * 50, spans)
    del with_b.embeddings.tiles["a"]
    without.embeddings.tiles = {}
    assert machine.run(without)[0].evicted == [without]
    assert not machine.run(with_b)[0].evicted


def awaiting_its_second_tile(token=1, start=300):
    sequence = sequence_of([token] * (start + 30), [Span(2, "a", 0, 20), Span(start, "b", 0, 20)])
    del sequence.embeddings.tiles["b"]
    sequence.embeddings.incoming = {"b"}
    return sequence


def test_prefill_starts_on_the_first_tile_and_waits_at_the_next():
    machine, sequence = Machine([BlockPool(100)], 512), awaiting_its_second_tile()
    machine.scheduler.add(sequence)
    assert [(chunk.start, chunk.end) for chunk in machine.step().chunks] == [(0, 300)]
    assert machine.step().empty and not sequence.embeddings.tiles
    machine.scheduler.add_embeddings(sequence, "b", range(20))
    assert [(chunk.start, chunk.end) for chunk in machine.step().chunks] == [(300, 330)]


def test_a_few_tokens_wait_for_the_next_tile_rather_than_take_a_step():
    machine = Machine([BlockPool(100)], 512)
    machine.scheduler.add(awaiting_its_second_tile(start=30))
    assert machine.step().empty


@pytest.mark.parametrize(("blocks", "slots"), [(400, 4), (400, 1), (44, 100)])
def test_sequences_that_wait_for_tiles_leave_room_for_one_that_does_not(blocks, slots):
    machine, text = Machine([BlockPool(blocks)], 512, slots), sequence_of([99] * 120)
    for token in range(8):
        machine.scheduler.add(awaiting_its_second_tile(token))
    while not machine.step().empty:
        pass
    machine.scheduler.add(text)
    assert [(chunk.sequence, chunk.end) for chunk in machine.step().chunks] == [(text, 120)]


IMAGE = [Span(5, "a", 0, 100)]


def recurrent(slots=12):
    return Machine([BlockPool(200)], step_tokens=512, state_slots=slots)


def test_a_recurrent_model_starts_a_new_question_at_the_images_last_block():
    machine, second = recurrent(), sequence_of([1] * 105 + [3] * 40, IMAGE)
    machine.run(sequence_of([1] * 105 + [2] * 40, IMAGE))
    machine.run(second)
    assert second.cached_tokens == 96


def test_questions_that_arrive_together_wait_for_one_snapshot_of_their_image():
    sequences = [sequence_of([1] * 105 + [n] * 40, IMAGE) for n in range(2, 5)]
    Machine([BlockPool(200)], step_tokens=32, state_slots=12).run(*sequences)
    assert [sequence.cached_tokens for sequence in sequences] == [0, 96, 96]


@pytest.mark.parametrize(
    ("kept", "cached"), [(70, 64), (100, 96), (300, 288)], ids=["turn", "prompt", "answer"]
)
def test_a_recurrent_model_starts_the_next_turn_at_the_last_boundary_that_it_shares(kept, cached):
    machine, first = recurrent(slots=5), sequence_of([2] * 100, max_tokens=200, turn_ends=[70])
    machine.run(first)
    machine.run(second := sequence_of(first.tokens[:kept] + [3] * 20))
    assert second.cached_tokens == cached


def test_a_recurrent_model_keeps_a_snapshot_where_two_prompts_have_parted():
    machine, sequences = recurrent(), [sequence_of([1] * 70 + [n] * 50) for n in range(2, 5)]
    for sequence in sequences:
        machine.run(sequence)
    assert [sequence.cached_tokens for sequence in sequences] == [0, 0, 64]


def test_sliding_layers_hold_only_their_window():
    machine = Machine([BlockPool(40), BlockPool(4, window=20)], step_tokens=16)
    first, second = sequence_of([1] * 300, max_tokens=40), sequence_of([1] * 345)
    machine.run(first)
    machine.run(second)
    assert (machine.scheduler.preemptions, second.cached_tokens) == (0, 336)


def test_a_tenant_does_not_queue_behind_anothers_flood():
    flood, other = [sequence_of([n], max_tokens=3) for n in range(8)], sequence_of([8], tenant="other")
    plans = Machine([BlockPool(100)], max_sequences=2).run(*flood, other)
    assert [chunk.sequence for chunk in plans[0].chunks] == [flood[0], other]
