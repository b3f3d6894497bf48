import re
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.checkpoint.adapters import open_adapters
from chiasm_core.compute.adapted_weights import AdaptedWeights
from chiasm_core.compute.gpu.graphs import Recorder
from chiasm_core.compute.kernel_check import TOLERANCES
from chiasm_core.compute.weights import Weights
from chiasm_core.errors import SetupError
from chiasm_core.protocol.messages import GenerateRequest, SamplingParams, Span
from chiasm_core.settings import DecoderSettings
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.model.architecture import read_architecture
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.runner.batch import build_batch
from chiasm_decoder.runner.graphs import MixedGraph, graph_sizes
from chiasm_decoder.runner.model_runner import new_forward
from chiasm_decoder.scheduling.sequence import Chunk, Sequence
from chiasm_decoder.startup import gpu_kernel_check
from chiasm_decoder.startup.loading import checked_model, load_engine
from tests.decoder.test_engine import run
from tests.support import tiny, tiny_gemma3
from tests.support.lora import adapter

# The interpreter's time goes by layers and heads.
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    text = SMALL | {"num_hidden_layers": 1, "attention_bias": True, "mlp_bias": True}
    return Checkpoint.open(str(tiny.idefics3(tmp_path_factory.mktemp("llama"), text)))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return Checkpoint.open(str(tiny_gemma3.gemma3(tmp_path_factory.mktemp("gemma"), SMALL)))


def model_of(checkpoint, backend):
    return TextModel(read_architecture(checkpoint.config), Weights(checkpoint, "text", backend))


def engine_of(checkpoint, backend, most=4):
    model = model_of(checkpoint, backend)
    return Engine(model, Capacity(96, 32, most, [12] * len(model.shape.kv_cache_groups)))


def fill_caches(engine, value):
    for cache in engine.runner.forward.eager.caches:
        for part in cache:
            part.fill_(value)


def requests():
    """The first outgrows the window and a block while it answers, and holds a bidirectional span."""
    sequences = []
    for seed, (length, tokens) in enumerate([(46, 5), (3, 3), (2, 2)]):
        sampling = SamplingParams(tokens, temperature=1, seed=seed, top_p=0.9, top_logprobs=0)
        spans = [] if seed else [Span(20, "tile", 1, 16, True)]
        sequences.append(Sequence(GenerateRequest("", list(range(seed, seed + length)), spans, sampling)))
    sequences[0].embeddings.tiles["tile"] = torch.randn(17, 48, generator=torch.Generator().manual_seed(0))
    return sequences


def test_kernels_graphs_and_sampler_give_the_answers_of_plain_torch(gemma, plain, fast, strict_capture):
    engine = engine_of(gemma, fast)
    fill_caches(engine, torch.nan)
    answers, expected = run(engine, requests()), run(engine_of(gemma, plain), requests())
    assert [len(answer) for answer in answers] == [5, 3, 2]
    assert [[(t.id, t.logprob) for t in answer] for answer in answers] == [
        [(t.id, pytest.approx(t.logprob, abs=1e-3)) for t in answer] for answer in expected
    ]


def test_graphs_take_drafts_adapters_and_quantised_weights(llama, plain, fast, strict_capture, tmp_path):
    adapter(llama.folder, tmp_path)
    [mine] = adapters = open_adapters({"mine": str(tmp_path)})

    def answers(backend, speculate):
        weights = AdaptedWeights(Weights(llama, "text", backend, "int4"), "text", adapters, {})
        engine = Engine(
            TextModel(read_architecture(llama.config), weights), Capacity(32, 32, 1, [4], speculate)
        )
        sampling = SamplingParams(6, logit_bias={7: 50}, top_logprobs=0)
        said = run(
            engine,
            [Sequence(GenerateRequest("", [7] * 9, [], sampling, adapter=a)) for a in (mine.fingerprint, "")],
        )
        return engine.scheduler.accepted_tokens, [token.logprob for answer in said for token in answer]

    kept, logprobs = answers(fast, 2)
    assert kept > 0
    assert logprobs == pytest.approx(answers(plain, 0)[1], abs=1e-3)


def test_a_padded_graph_writes_only_its_sequences_slots(llama, fast):
    engine = engine_of(llama, fast)
    fill_caches(engine, 7)

    def step(*blocks):
        chunks = [Chunk(gpu_kernel_check.dummy_sequence(engine.model, 1, [block]), 0, 1) for block in blocks]
        return engine.runner.forward(build_batch(engine.model, chunks))

    with torch.inference_mode():
        step(1, 2, 3, 4)  # leaves a real sequence in the row that will be spare
        fill_caches(engine, 7)
        assert len(step(5, 6, 9)) == 3
    cache = torch.stack(engine.runner.forward.eager.caches[0])
    assert (cache != 7).any(0).flatten(1).any(1).nonzero().flatten().tolist() == [5 * 16, 6 * 16, 9 * 16]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_only_the_sequence_whose_logits_are_not_finite_fails(llama, plain, fast):
    engine, good = engine_of(llama, fast, most=2), requests()[2]
    bad = Sequence(GenerateRequest("bad", [1] * 4, [Span(1, "tile", 0, 1)], SamplingParams(2)))
    bad.embeddings.tiles["tile"] = torch.full((1, 48), torch.nan)
    [expected] = run(engine_of(llama, plain), requests()[2:])
    assert [[t.id for t in answer] for answer in run(engine, [bad, good])] == [[], [t.id for t in expected]]


def test_a_replay_counts_as_progress(fast):
    replay = Recorder(fast).record(torch.ones(1, device=fast.device).neg)
    before = fast.progress()
    assert replay().item() == -1
    assert fast.progress() > before


@pytest.fixture
def start(llama, fast, monkeypatch):
    monkeypatch.setattr("chiasm_decoder.startup.loading.choose_backend", lambda *_: fast)
    return lambda: load_engine(llama, DecoderSettings(max_model_len=10, max_sequences=2, speculate=0))


def test_a_decoder_whose_kernels_are_right_keeps_all_its_graphs(start):
    assert [graph.size for graph in start().runner.forward.graphs] == [1, 2, 16, 20]


def test_a_kernel_that_sees_one_key_too_few_is_refused_at_any_precision(llama, fast, monkeypatch):
    from chiasm_core.compute.gpu import triton_attention

    attend = triton_attention.attend
    monkeypatch.setitem(TOLERANCES, torch.float32, max(TOLERANCES.values()))

    def wrong(queries, keys, values, view, *rest):
        return attend(
            queries, keys, values, replace(view, key_starts=view.key_starts + (view.key_ends > 9)), *rest
        )

    monkeypatch.setattr(triton_attention, "attend", wrong)
    with pytest.raises(SetupError, match=r"decoder's kernels.*off by"):
        gpu_kernel_check.check_kernels(model_of(llama, fast))


def test_a_wrong_activation_leaves_the_model_to_plain_torch(start, llama, plain, monkeypatch, caplog):
    gate = "chiasm_core.compute.gpu.triton_fused.gate"
    monkeypatch.setattr(gate, lambda both, *_: torch.mul(*both.chunk(2, 1)))
    assert run(start(), requests()[1:]) == run(engine_of(llama, plain), requests()[1:])
    assert re.search(r"decoder's kernels.*off by.*Using plain torch", caplog.text)


def test_a_kernel_that_cannot_be_launched_stops_one_of_several_workers(llama, fast, monkeypatch):
    monkeypatch.setattr("chiasm_core.compute.gpu.triton_fused.rotate_kernel", None)
    with pytest.raises(SetupError, match=r"TypeError.*--no-kernels"):
        checked_model(model_of(llama, fast), workers=2)


def test_a_graph_that_ignores_its_buffers_is_dropped(llama, fast, caplog):
    engine = Engine(model_of(llama, fast), Capacity(4, 4, 1, [1]))
    broken, sound = engine.runner.forward.graphs
    stale = broken.replay().clone()
    broken.replay = lambda: stale
    gpu_kernel_check.check_graphs(engine.model, engine.runner.forward, engine.capacity)
    assert engine.runner.forward.graphs == [sound]
    assert re.search(r"graph for 1 tokens.*off by", caplog.text)


def test_no_step_is_padded_by_more_than_63_tokens():
    assert graph_sizes(200) == [200, 192, 128, 64, 32, 16, 8, 4, 2, 1]
    assert graph_sizes(64, 16) == [64, 32, 16]


def test_a_mixed_graph_gives_each_step_the_plain_logits_with_its_adapters(
    llama, plain, fast, strict_capture, tmp_path
):
    adapter(llama.folder, tmp_path)
    [mine] = adapters = open_adapters({"mine": str(tmp_path)})
    # Each sequence's length after each step. The prompts have 24, 4 and 2 tokens.
    steps = [(0, 0, 0), (9, 0, 0), (19, 4, 2), (24, 5, 3), (25, 6, 3)]

    def all_logits(backend):
        weights = AdaptedWeights(Weights(llama, "text", backend), "text", adapters, {})
        model = TextModel(read_architecture(llama.config), weights)
        runner, found = new_forward(model, Capacity(32, 16, 3, [6])), []
        sequences = [gpu_kernel_check.dummy_sequence(model, 25 - n, [n, n + 3]) for n in range(3)]
        tokens = [sequence.tokens for sequence in sequences]
        sequences[1].request = replace(sequences[1].request, adapter=mine.fingerprint)
        for starts, ends in pairwise(steps):
            for sequence, own, end, prompt in zip(sequences, tokens, ends, (24, 4, 2), strict=True):
                sequence.tokens, sequence.prompt_length = own[: max(end, prompt)], prompt
            chunks = [Chunk(*part) for part in zip(sequences, starts, ends, strict=True) if part[1] < part[2]]
            batch = build_batch(model, chunks)
            if backend.triton:
                assert isinstance(runner.graph_for(batch), MixedGraph) == (ends != steps[-1])
            found.append(torch.as_tensor(runner(batch)).cpu().clone())
        return found

    with torch.inference_mode():
        got = all_logits(fast)
        assert list(map(len, got)) == [0, 2, 3, 2]
        torch.testing.assert_close(got, all_logits(plain), atol=1e-3, rtol=1e-3)


def test_a_device_sampler_that_differs_from_the_hosts_is_refused(llama, plain, monkeypatch):
    monkeypatch.setattr("chiasm_decoder.runner.sampling.device.uniforms", lambda pairs: [0.0] * len(pairs))
    with pytest.raises(SetupError, match=r"sampler.*should give"):
        gpu_kernel_check.check_sampler(model_of(llama, plain))


def test_a_long_steps_tile_is_checked_too(llama, fast, monkeypatch):
    from chiasm_core.compute.gpu import attention_plan

    monkeypatch.setattr(attention_plan, "LONG", 40)
    model = model_of(llama, fast)
    gpu_kernel_check.compare_long_attention(model)
    plan = model.ops.plan(model.shape.attention_by_group[0])
    monkeypatch.setattr(
        attention_plan, "plan_for", lambda *_: replace(plan, long=replace(plan.long, keys=48))
    )
    with pytest.raises(Exception, match="power of 2"):
        gpu_kernel_check.compare_long_attention(model)
