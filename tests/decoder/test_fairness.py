"""Beside one heavy request or tenant, a small request waits a few steps, and little work is done twice."""

import random
from itertools import count

import pytest

from chiasm_core.protocol.messages import Span
from chiasm_decoder.cache.blocks import BlockPool
from tests.decoder.test_scheduler import complete, new_scheduler, sequence_of
from tests.support.requests import user
from tests.support.stack import served

words = count(2)


class Decoder:
    """A scheduler at a CPU's defaults, with no model."""

    def __init__(self, blocks=1024, slots=64):
        self.scheduler = new_scheduler([BlockPool(blocks)], 256, slots)
        self.steps = 0

    def ask(self, length, max_tokens=1, n=1, tenant="", prefix=(), spans=()):
        prompt = [*prefix, *[next(words)] * (length - len(prefix))]
        choices = [
            sequence_of(prompt, spans, max_tokens, tenant=tenant, request_id=str(prompt[-1]))
            for _ in range(n)
        ]
        for sequence in choices:
            self.scheduler.add(sequence)
        return choices

    def step(self):
        chunks = self.scheduler.schedule().chunks
        assert len(chunks) <= 64 and self.steps < 5000
        self.steps += 1
        complete(self.scheduler, chunks, next(words))
        return chunks

    def steps_for(self, sequences, meanwhile=lambda: None):
        first = self.steps
        while any(sequence.status != "finished" for sequence in sequences):
            meanwhile()
            self.step()
        return self.steps - first


def many(decoder, requests, *sizes, **options):
    return [sequence for _ in range(requests) for sequence in decoder.ask(*sizes, **options)]


IMAGES = [Span(10 + 260 * n, f"tile {n}", 0, 256, bidirectional=True) for n in range(20)]
HEAVY = {
    "a long prompt": lambda decoder: decoder.ask(6000),
    "a long prompt of images that must stay whole": lambda decoder: decoder.ask(6000, spans=IMAGES),
    "more long prompts than the blocks hold": lambda decoder: many(decoder, 5, 6000, 20),
    "two requests of 32 choices": lambda decoder: many(decoder, 2, 40, 100, n=32),
    "one of 128 choices": lambda decoder: decoder.ask(40, 60, n=128),
    "choices that outgrow the blocks": lambda decoder: many(decoder, 2, 7000, 60, n=32),
    "a tenant's answers": lambda decoder: many(decoder, 200, 20, 60, tenant="heavy"),
    "a tenant's short prompts": lambda decoder: many(decoder, 250, 60, tenant="heavy"),
    "a tenant that fills the blocks": lambda decoder: many(decoder, 8, 4080, 15, tenant="heavy"),
}


@pytest.mark.parametrize("heavy", HEAVY)
@pytest.mark.parametrize(("length", "max_tokens", "n"), [(20, 1, 1), (100, 24, 1), (40, 8, 4)])
def test_a_small_request_takes_at_most_two_steps_more_than_alone(heavy, length, max_tokens, n):
    alone, decoder = Decoder(), Decoder()
    expected = alone.steps_for(alone.ask(length, max_tokens, n))
    load, waits = HEAVY[heavy](decoder), []
    while any(sequence.status != "finished" for sequence in load):
        for _ in range(5):
            decoder.step()
        waits.append(decoder.steps_for(decoder.ask(length, max_tokens, n)) - expected)
    assert len(waits) > 1 and max(waits) <= 2


@pytest.mark.parametrize("heavy", HEAVY)
def test_preemption_for_small_requests_adds_under_a_twentieth_to_the_work(heavy):
    alone, decoder = Decoder(), Decoder()
    alone.steps_for(HEAVY[heavy](alone))
    load, small = HEAVY[heavy](decoder), []

    def one_at_a_time():
        if not (small and small[-1].status != "finished"):
            small.extend(decoder.ask(40, 8))

    decoder.steps_for(load, one_at_a_time)
    decoder.steps_for(small)
    assert decoder.scheduler.computed_tokens < 1.05 * (alone.scheduler.computed_tokens + 47 * len(small))


def test_steps_stay_short_beside_a_long_prompt_only_while_another_request_runs():
    decoder = Decoder()
    decoder.ask(6000), decoder.ask(20, 10)
    sizes = [sum(chunk.end - chunk.start for chunk in decoder.step()) for _ in range(12)]
    assert sizes == [20 + 96, *[1 + 96] * 9, 256, 256]


def test_choices_take_turns_to_give_way_so_that_none_is_left_to_finish_alone():
    decoder = Decoder()
    load = many(decoder, 2, 40, 96, n=32)
    for _ in range(5):
        decoder.step(), decoder.step()
        decoder.steps_for(decoder.ask(24, 16))
    decoder.steps_for(load)
    assert decoder.scheduler.preemptions == 5 and decoder.steps <= 1 + 96 + 16


def test_long_prompts_do_not_slow_each_other():
    decoder = Decoder()
    assert decoder.steps_for(many(decoder, 2, 5120, 30)) == 40 + 29


def test_a_small_request_does_not_wait_for_a_long_prompt_that_begins_as_it_does():
    decoder, system = Decoder(), [1] * 200
    decoder.ask(5000), decoder.ask(6000, prefix=system)
    [small] = decoder.ask(220, prefix=system)
    assert (decoder.steps_for([small]), small.cached_tokens) == (2, 192)


def test_a_flood_of_short_prompts_leaves_a_long_one_every_fourth_step():
    decoder = Decoder()
    assert decoder.steps_for(decoder.ask(5120), lambda: many(decoder, 2, 128)) == 4 * 20


def test_small_requests_that_pass_a_prompt_cannot_keep_it_from_its_blocks():
    decoder = Decoder(blocks=100)
    decoder.ask(1000, 30)
    assert decoder.steps_for(decoder.ask(1200), lambda: decoder.ask(100, 20)) < 60


def keep_open(decoder, clients):
    """A function that sends each client's request again as soon as its last one has finished."""
    latest = [[] for _ in clients]

    def refill():
        for choices, client in zip(latest, clients, strict=True):
            if all(sequence.status == "finished" for sequence in choices):
                choices[:] = decoder.ask(*client)

    return refill


def test_a_prompt_of_most_of_the_pool_starts_beside_its_tenants_chats_and_anothers_large_prompts():
    decoder = Decoder(blocks=100)
    refill = keep_open(decoder, [(20, 40, 1, "a"), (20, 57, 1, "a"), *[(592, 9, 1, "b")] * 3])
    for _ in range(20):
        refill(), decoder.step()
    assert decoder.steps_for(decoder.ask(1120, 20, tenant="a"), refill) < 150


@pytest.mark.parametrize("seed", range(60))
def test_no_request_starves_while_clients_keep_sending_others(seed):
    """Clients of random tenants, lengths and choices each keep one request open, for ever."""
    rng = random.Random(seed)
    decoder = Decoder(blocks=40, slots=rng.choice([1, 2, 4, 64]))
    lengths, tenants = [1, 20, 60, 160, 237, 330, 450, 590], "abc"[: rng.randint(1, 3)]
    clients = [
        (rng.choice(lengths), rng.choice([1, 7, 23, 45]), rng.choice([1, 1, 3]), rng.choice(tenants))
        for _ in range(rng.randint(3, 8))
    ]
    refill = keep_open(decoder, clients)
    for _ in range(rng.randrange(30)):
        refill(), decoder.step()
    probes = [decoder.ask(rng.choice(lengths), 45, 1, tenant)[0] for tenant in tenants]
    for _ in range(2):  # a long prompt too, from the first tenant
        probes += decoder.ask(450, 9, 1, "a")
    assert decoder.steps_for(probes, refill) < 2000


def test_the_choices_of_a_request_count_as_one_at_the_decoder(tiny_model):
    with served(tiny_model) as client:
        for _ in range(2):
            client.chat(user("Hello"), n=2, max_tokens=1)
        first, second, third, fourth = (each.request.request_id for each in client.stack.sequences)
    assert first == second != third == fourth
