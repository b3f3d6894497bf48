from functools import partial
from itertools import product

import pytest
import torch

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.compute.backend import choose_backend
from chiasm_core.compute.weights import Weights
from chiasm_core.protocol.messages import GenerateRequest, SamplingParams, Span
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.model.architecture import read_architecture
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.scheduling.sequence import Sequence
from tests.support import tiny, tiny_gemma3

BUILDERS = {"llama": tiny.idefics3, "gemma": tiny_gemma3.gemma3}
EAGER_ONLY = {"exact-gelu": partial(tiny.idefics3, text={"hidden_act": "gelu", "intermediate_size": 77})}
MODELS = [*product(BUILDERS, (True, False)), *product(EAGER_ONLY, (True,))]


@pytest.fixture(scope="module", params=MODELS, ids=str)
def model(request, tmp_path_factory):
    name, kernels = request.param
    checkpoint = Checkpoint.open(str((BUILDERS | EAGER_ONLY)[name](tmp_path_factory.mktemp(name))))
    weights = Weights(checkpoint, "text", choose_backend("cpu", kernels=kernels, threads=2))
    return TextModel(read_architecture(checkpoint.config), weights)


def new_engine(model, step_tokens=512, blocks=200):
    return Engine(model, Capacity(512, step_tokens, 8, [blocks] * len(model.shape.kv_cache_groups)))


def sequence_of(model, number, emitted=()):
    """Prompts share their first 70 tokens, an image among them."""
    generator = torch.Generator().manual_seed(0)
    image, prompt = torch.randn(40, model.shape.width, generator=generator), list(range(70))
    prompt += torch.randint(200, (9 + 31 * number,), generator=generator.manual_seed(number)).tolist()
    spans = [Span(5, "tile", 3, 30, len(model.shape.kv_cache_groups) > 1)]
    sampling = SamplingParams(
        40, temperature=1, seed=number, top_logprobs=0, repetition_penalty=1.1, presence_penalty=1
    )
    sequence = Sequence(GenerateRequest("scope", prompt, spans, sampling, list(emitted)))
    sequence.embeddings.tiles["tile"] = image
    return sequence


def run(engine, sequences):
    said = {sequence: [] for sequence in sequences}
    images = {sequence: dict(sequence.embeddings.tiles) for sequence in sequences}
    for sequence in sequences:
        engine.scheduler.add(sequence)
    while engine.busy:
        for sequence, update in engine.step():
            said[sequence] += update.tokens
            if update.finish == "evicted":  # as the gateway would
                sequence.embeddings.tiles = dict(images[sequence])
                engine.scheduler.add(sequence)
    return list(said.values())


@pytest.fixture(scope="module")
def plain(model):
    return [run(new_engine(model), [sequence_of(model, number)])[0] for number in range(4)]


def assert_same(model, answers, expected):
    """Bit for bit with the CPU kernels. Plain torch's sums depend on the batch, so it gets a tolerance."""
    for answer, tokens in zip(answers, expected, strict=True):
        assert [token.id for token in answer] == [token.id for token in tokens]
        tolerance = 0 if model.backend.kernels else 1e-3
        assert [t.logprob for t in answer] == pytest.approx([t.logprob for t in tokens], abs=tolerance, rel=0)


@pytest.mark.parametrize("step_tokens", [1, 7, 512])
def test_chunked_and_batched_outputs_equal_those_of_each_sequence_alone(model, plain, step_tokens):
    sequences = [sequence_of(model, number) for number in range(4)]
    assert_same(model, run(new_engine(model, step_tokens), sequences), plain)


@pytest.mark.parametrize("name", BUILDERS)
def test_a_prompt_longer_than_the_kernels_key_tile_matches_plain_torch_in_any_chunks(tmp_path, name):
    checkpoint = Checkpoint.open(str(BUILDERS[name](tmp_path)))
    prompt = torch.randint(200, (1015,), generator=torch.Generator().manual_seed(0)).tolist()
    answers = []
    for kernels, step_tokens in [(False, 512), (True, 512), (True, 37)]:
        weights = Weights(checkpoint, "text", choose_backend("cpu", kernels=kernels, threads=2))
        model = TextModel(read_architecture(checkpoint.config), weights)
        engine = Engine(model, Capacity(2048, step_tokens, 8, [200] * len(model.shape.kv_cache_groups)))
        [answer] = run(
            engine, [Sequence(GenerateRequest("", prompt, [], SamplingParams(20, top_logprobs=0)))]
        )
        answers.append([token.logprob for token in answer])
    assert answers[2] == answers[1] == pytest.approx(answers[0], abs=1e-3)


def test_preemption_does_not_change_outputs(model, plain):
    engine = new_engine(model, step_tokens=64, blocks=14)
    assert_same(model, run(engine, [sequence_of(model, number) for number in range(4)]), plain)
    assert engine.scheduler.preemptions


def test_a_prefix_cache_hit_needs_no_image_embeddings_and_does_not_change_the_output(model, plain):
    engine, second = new_engine(model), sequence_of(model, 1)
    run(engine, [sequence_of(model, 0)])
    second.embeddings.tiles.clear()
    assert_same(model, run(engine, [second]), plain[1:2])
    assert second.cached_tokens == 64


def test_another_engine_continues_a_sampled_answer_as_it_would_have_gone(model, plain):
    continued = sequence_of(model, 2, [token.id for token in plain[2][:13]])
    assert_same(model, run(new_engine(model), [continued]), [plain[2][13:]])


@pytest.mark.parametrize("fault", ["raises", "not finite"])
def test_only_the_sequence_at_fault_fails(model, plain, fault):
    engine, sequences = new_engine(model), [sequence_of(model, number) for number in range(4)]
    bad = sequences[1] = Sequence(
        GenerateRequest("bad", [1] * 20, [Span(2, "tile", 0, 4)], SamplingParams(5))
    )
    bad.embeddings.tiles["tile"] = torch.full((4, model.shape.width + (fault == "raises")), torch.nan)
    answers = run(engine, sequences)
    assert answers.pop(1) == []
    assert_same(model, answers, [plain[0], *plain[2:]])
    assert all(pool.available == pool.size for pool in engine.cache.pools)


def test_a_step_that_runs_out_of_memory_is_run_again_in_halves(model, plain):
    engine = new_engine(model)
    forward = engine.runner.forward

    def short_of_memory(batch):
        if len(batch.state_in) > 1:
            raise torch.OutOfMemoryError
        return forward(batch)

    engine.runner.forward = short_of_memory
    assert_same(model, run(engine, [sequence_of(model, number) for number in range(4)]), plain)
