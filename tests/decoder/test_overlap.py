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
from chiasm_decoder.runner import model_runner
from chiasm_decoder.runner.input_batch import InputBatch
from chiasm_decoder.runner.sampling import device, host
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


@pytest.fixture(scope="module", autouse=True)
def without_triton():
    """Stands in for the sampler's Triton kernels, which tests/gpu compares with the same rules."""

    def sample_rows(scores, candidates, peaks, settings, chosen):
        for row, temperature, top_k, top_p, min_p, random in [] if scores.is_meta else settings.tolist():
            top_k = int(min(top_k, scores.shape[1])) * (top_k < torch.inf)
            sampling = SamplingParams(1, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
            if peaks[int(row)].isfinite():
                kept, weights = host.candidates(scores[int(row)].numpy(), sampling)
                chosen[int(row)] = kept[(weights.cumsum() <= random * weights.sum()).sum()]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "sample_rows", sample_rows)
        yield


def new_engine(loaded, overlaps, blocks=40, slots=3, speculate=0):
    shape = loaded.model.shape
    capacity = Capacity(64, 16, slots, [blocks] * len(shape.kv_cache_groups), speculate, 9 * shape.recurrent)
    engine = Engine(loaded.model, capacity, loaded.grammars)
    forward = engine.runner.forward
    engine.runner.forward, engine.runner.overlaps = lambda batch: torch.from_numpy(forward(batch)), overlaps
    return engine


def draft_all_it_can(patch):
    patch.setitem(model_runner.STEP_COST_IN_TOKENS, "cpu", 10**6)
    patch.setattr(model_runner, "MIN_OVERLAPPED_CHANCE", 0)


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
    grammar=st.sampled_from(["", "", "start: /[a-c]{3}-[0-9]{2,9}/", "start: /(ab){4,9}[ac]{9}/"]),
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
    doomed = Sequence(GenerateRequest("", [5] * 14, [], SamplingParams(40)))
    engine.scheduler.add(doomed)
    sequences = [asyncio.run(admit(request, engine)) for request, _ in arrivals]
    said, step = {sequence: [] for sequence in [*sequences, doomed]}, 0
    while engine.busy or step < 12:
        for sequence, (_, arrival) in zip(sequences, arrivals, strict=True):
            if step == arrival:
                engine.scheduler.add(sequence)
        if step == cancel_at:
            engine.scheduler.finish(doomed)
        for sequence, update in engine.step():
            said[sequence] += [*update.prompt, *update.tokens, *filter(None, [update.finish])]
        step += 1
    assert all(pool.available == pool.size for pool in engine.cache.pools)
    return [said[sequence] for sequence in sequences]


@pytest.mark.parametrize("loaded", BUILDERS, indirect=True)
@settings(max_examples=20)
@given(
    st.lists(st.tuples(requests, st.integers(0, 11)), min_size=2, max_size=5),
    st.sampled_from([4, 6, 40]),
    st.integers(0, 11),
    st.sampled_from([0, 3]),
)
def test_overlap_and_drafts_change_no_token_or_log_probability(
    loaded, arrivals, blocks, cancel_at, speculate
):
    expected = outcome(new_engine(loaded, False), arrivals, 0)
    with pytest.MonkeyPatch.context() as patch:
        draft_all_it_can(patch)
        engine = new_engine(loaded, True, blocks, 8 if speculate else 3, speculate)
        assert outcome(engine, arrivals, cancel_at) == expected


def talkers(count=3, tokens=20):
    sampling = SamplingParams(tokens, temperature=1, presence_penalty=1, top_logprobs=0)
    return [Sequence(GenerateRequest("", [n + 3] * 5, [], replace(sampling, seed=n))) for n in range(count)]


def test_a_sequence_that_is_preempted_keeps_the_token_of_the_step_in_flight(loaded):
    engine = new_engine(loaded, True, blocks=4)
    assert run(engine, talkers(tokens=40)) == run(new_engine(loaded, False), talkers(tokens=40))
    assert engine.scheduler.preemptions


@pytest.mark.parametrize("loaded", BUILDERS, indirect=True)
@pytest.mark.parametrize("grammar", ["", "start: /a{30}[bc]{9}/"])
def test_overlapped_steps_accept_and_reject_drafts_under_penalties_and_grammars(loaded, monkeypatch, grammar):
    draft_all_it_can(monkeypatch)
    bias = {7: 30.0, 8: 28.5}
    sampling = SamplingParams(
        45, [], 1, frequency_penalty=0.02, logit_bias=bias, top_logprobs=1, grammar=grammar
    )
    arrivals = [(GenerateRequest("", [7] * 9, [], replace(sampling, seed=n)), n) for n in range(2)]
    engine = new_engine(loaded, True, slots=8, speculate=3)
    assert outcome(engine, arrivals, 0) == outcome(new_engine(loaded, False), arrivals, 0)
    assert 0 < engine.scheduler.accepted_tokens < engine.scheduler.draft_tokens


@pytest.mark.parametrize(("grammar", "speculate"), [("", 0), ("start: /[a-z]{99}/", 0), ("", 2)])
def test_each_forward_pass_is_launched_before_the_last_ones_tokens_are_read(
    loaded, monkeypatch, grammar, speculate
):
    engine, events = new_engine(loaded, True, speculate=speculate), []
    forward, download = engine.runner.forward, device.download
    engine.runner.forward = lambda batch: events.append("forward") or forward(batch)
    monkeypatch.setattr(device, "download", lambda table: lambda: events.append("read") or download(table)())
    sampling = SamplingParams(8, repetition_penalty=1.1, logit_bias={7: 99}, grammar=grammar)
    run(engine, [asyncio.run(admit(GenerateRequest("", [7] * 30, [], sampling), engine))])
    decodes = 3 if speculate else 7  # of 1, 3 and 3 tokens with drafts
    assert events == ["forward"] + ["forward", "read"] * (1 + decodes) + ["read"]  # the prompt has two chunks


def test_the_device_sampler_reads_nothing_back_until_it_is_asked():
    """A tensor on torch's meta device has no values, so whatever would wait for them raises."""
    upload = Backend(torch.device("meta"), torch.float32).upload
    masked = SamplingParams(9, [1], min_tokens=5, allowed_tokens=[1, 2])
    sequences = [Sequence(GenerateRequest("", [1], [], x, [2, 2, 3])) for x in [*SAMPLINGS[1], masked]]
    metadata = InputBatch(4, 50).sampling_metadata(sequences, [(5,)] * 4, upload)
    ids, wait = device.sample_batch(torch.empty(4, 50, device="meta"), metadata, upload)
    assert ids.shape == (4,)
    with pytest.raises(TypeError, match="meta"):
        wait()


@pytest.mark.parametrize("fault", ["raises", "not finite", "all banned"])
def test_only_the_sequence_at_fault_fails(loaded, fault):
    engine, width = new_engine(loaded, True, slots=4), loaded.model.shape.width
    bad = Sequence(
        GenerateRequest("", [1] * 40, [Span(34, "tile", 0, 4)], SamplingParams(5, allowed_tokens=[7]))
    )
    bad.embeddings.tiles["tile"] = torch.full(
        (4, width + (fault == "raises")), torch.nan if fault == "not finite" else 1.0
    )
    if fault == "all banned":
        bad.sampling = replace(bad.sampling, bad_words=[[7, 7]])
    failed, *others = run(engine, [bad, *talkers()])
    assert [token.id for token in failed] == [7] * (fault == "all banned")
    assert others == run(new_engine(loaded, False), talkers())
    assert all(pool.available == pool.size for pool in engine.cache.pools)


@pytest.mark.parametrize("part", ["forward", "sampler"])
def test_a_step_that_runs_out_of_memory_is_run_again(loaded, monkeypatch, part):
    expected, engine, calls = run(new_engine(loaded, False), talkers()), new_engine(loaded, True), []
    owner, name = (engine.runner, "forward") if part == "forward" else (device, "adjust")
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
        client.stack.decoders[0].engine.runner.overlaps = True
        assert choices(client) == expected
