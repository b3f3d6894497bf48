"""Steps that overlap, as on a GPU, against steps that wait for each other. tests/gpu has them in graphs."""

import asyncio
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.compute.backend import Backend
from chiasm_core.protocol.messages import GenerateRequest, SamplingParams, Span
from chiasm_core.settings import DecoderSettings
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.runner.sampling import device
from chiasm_decoder.scheduling.sequence import Sequence
from chiasm_decoder.server.admission import admit
from chiasm_decoder.startup.gpu_kernel_check import SAMPLINGS
from chiasm_decoder.startup.loading import load_engine
from tests.decoder.test_engine import run
from tests.support.requests import noise, user
from tests.support.stack import served
from tests.support.tiny_gemma3 import gemma3
from tests.support.tiny_gemma4 import gemma4
from tests.support.tiny_qwen import qwen

BUILDERS = {
    "windows": gemma3,
    "states": partial(qwen, model_type="qwen3_5"),
    "per-layer tokens": partial(gemma4, kind="small", published=False),
}


@pytest.fixture(scope="module")
def loaded(request, tmp_path_factory):
    folder = BUILDERS[getattr(request, "param", "windows")](tmp_path_factory.mktemp("overlap"))
    options = DecoderSettings(device="cpu", threads=1, max_model_len=64, max_sequences=2)
    return load_engine(Checkpoint.open(str(folder)), options)


def new_engine(loaded, overlaps, blocks=40, places=3):
    shape = loaded.model.shape
    capacity = Capacity(
        64, 16, places, [blocks] * len(shape.kv_cache_groups), state_slots=9 * shape.recurrent
    )
    engine = Engine(loaded.model, capacity, loaded.grammars)
    runner = engine.runner
    engine.runner, engine.overlaps = lambda batch: torch.from_numpy(runner(batch)), overlaps
    return engine


samplings = st.builds(
    SamplingParams,
    st.integers(1, 24),
    st.sampled_from([[], [9]]),
    st.sampled_from([0, 1]),
    frequency_penalty=st.sampled_from([0, 0.5]),
    repetition_penalty=st.sampled_from([1, 1.5]),
    logit_bias=st.just({7: 30.0, 8: 30.0, 9: 29.0}),
    seed=st.integers(0, 9),
    top_logprobs=st.just(1),
    grammar=st.sampled_from(["", "", "start: /[a-c]{3}-[0-9]{2,9}/"]),
    min_tokens=st.sampled_from([0, 4]),
    bad_words=st.sampled_from([[], [[7, 7], [8, 7, 8]]]),
)
requests = st.builds(
    GenerateRequest,
    st.just(""),
    st.sampled_from([1, 15, 16, 31, 50]).map(lambda length: list(range(20, 20 + length))),
    st.just([]),
    samplings,
    prompt_logprobs=st.sampled_from([None, None, 1]),
    request_id=st.sampled_from(["", "choices"]),
)


def outcome(engine, arrivals, cancel_at):
    """Each request's tokens, scores and end. One more is sent first, and cancelled at that step."""
    doomed = Sequence.of(GenerateRequest("", [5] * 14, [], SamplingParams(40)))
    engine.scheduler.add(doomed)
    sequences = [asyncio.run(admit(request, engine)) for request, _ in arrivals]
    said, step = {sequence: [] for sequence in [*sequences, doomed]}, 0
    while engine.busy or step < 12:
        for sequence, (_, arrival) in zip(sequences, arrivals, strict=True):
            if step == arrival:
                engine.scheduler.add(sequence)
        if step == cancel_at:
            engine.scheduler.remove(doomed)
        for sequence, update in engine.step():
            said[sequence] += [*update.prompt, *update.tokens, update.finish]
        step += 1
    assert all(pool.available == pool.size for pool in engine.blocks.pools)
    return [said[sequence] for sequence in sequences]


@pytest.mark.parametrize("loaded", BUILDERS, indirect=True)
@settings(max_examples=12)
@given(
    st.lists(st.tuples(requests, st.integers(0, 11)), min_size=2, max_size=5),
    st.sampled_from([4, 6, 40]),
    st.integers(0, 11),
)
def test_answers_are_the_same_to_the_bit(loaded, arrivals, blocks, cancel_at):
    expected = outcome(new_engine(loaded, False), arrivals, 0)
    assert outcome(new_engine(loaded, True, blocks), arrivals, cancel_at) == expected


def talkers(count=3, tokens=20):
    sampling = SamplingParams(tokens, temperature=1, presence_penalty=1, top_logprobs=0)
    return [
        Sequence.of(GenerateRequest("", [n + 3] * 5, [], replace(sampling, seed=n))) for n in range(count)
    ]


def test_a_sequence_that_is_preempted_keeps_the_token_that_was_on_its_way(loaded):
    engine = new_engine(loaded, True, blocks=4)
    assert run(engine, talkers(tokens=40)) == run(new_engine(loaded, False), talkers(tokens=40))
    assert engine.scheduler.preemptions


@pytest.mark.parametrize("grammar", ["", "start: /[a-z]{9}/"])
def test_each_pass_is_queued_before_the_last_ones_tokens_are_read_and_none_is_spare(
    loaded, monkeypatch, grammar
):
    engine, events = new_engine(loaded, True), []
    runner, download = engine.runner, device.download
    engine.runner = lambda batch: events.append("pass") or runner(batch)
    monkeypatch.setattr(device, "download", lambda table: lambda: events.append("read") or download(table)())
    request = GenerateRequest("", [3] * 5, [], SamplingParams(3, repetition_penalty=2, grammar=grammar))
    run(engine, [asyncio.run(admit(request, engine))])
    assert events == ["pass", "pass", "read", "pass", "read", "read"]


def test_a_draw_reads_nothing_back_until_it_is_asked():
    """A tensor on torch's meta device has no values, so whatever would wait for them raises."""
    backend = Backend(torch.device("meta"), torch.float32)
    masked = SamplingParams(9, [1], min_tokens=5, allowed_tokens=[1, 2])
    sequences = [Sequence("", [1, 2, 2, 3], 1, [], sampling, []) for sampling in [*SAMPLINGS, masked]]
    draw = device.Draw(backend, torch.empty(len(sequences), 50, device="meta"), sequences)
    assert draw.chosen.shape == (len(sequences),)
    with pytest.raises(TypeError, match="meta"):
        draw.results()


@pytest.mark.parametrize("fault", ["raises", "not finite", "all barred"])
def test_only_the_sequence_at_fault_fails(loaded, fault):
    engine, width = new_engine(loaded, True, places=4), loaded.model.shape.width
    bad = Sequence.of(
        GenerateRequest("", [1] * 40, [Span(34, "tile", 0, 4)], SamplingParams(5, allowed_tokens=[7]))
    )
    bad.rows["tile"] = torch.full(
        (4, width + (fault == "raises")), torch.nan if fault == "not finite" else 1.0
    )
    if fault == "all barred":
        bad.sampling = replace(bad.sampling, bad_words=[[7, 7]])
    failed, *others = run(engine, [bad, *talkers()])
    assert [token.id for token in failed] == [7] * (fault == "all barred")
    assert others == run(new_engine(loaded, False), talkers())
    assert all(pool.available == pool.size for pool in engine.blocks.pools)


@pytest.mark.parametrize("part", ["pass", "draw"])
def test_a_step_that_runs_out_of_memory_is_run_again(loaded, monkeypatch, part):
    expected, engine, calls = run(new_engine(loaded, False), talkers()), new_engine(loaded, True), []
    owner, name = (engine, "runner") if part == "pass" else (device, "adjust")
    work = getattr(owner, name)

    def now_and_then(*arguments):
        calls.append(None)
        if len(calls) % 4 == 0:
            raise torch.OutOfMemoryError
        return work(*arguments)

    monkeypatch.setattr(owner, name, now_and_then)
    assert run(engine, talkers()) == expected


def test_a_server_whose_steps_overlap_gives_the_same_choices(tiny_model):
    def choices(client):
        fields = {"n": 6, "temperature": 1, "seed": 3, "max_tokens": 20, "frequency_penalty": 1}
        return [x["message"] for x in client.chat(user(noise(40, 40), "Hi"), **fields)["choices"]]

    with served(tiny_model, max_sequences=4) as client:
        expected = choices(client)
        client.stack.decoders[0].engine.overlaps = True
        assert choices(client) == expected
