"""The Qwen line's text models on Triton's kernels and in graphs."""

from dataclasses import replace

import numpy as np
import pytest

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_core.protocol.messages import Span
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.model import delta_net
from chiasm_decoder.model.feed_forward import Experts
from chiasm_decoder.runner.batch import build_batch
from chiasm_decoder.runner.graphs import DecodeGraph, MixedGraph, StepGraph
from chiasm_decoder.runner.model_runner import new_forward
from chiasm_decoder.scheduling.sequence import Chunk
from chiasm_decoder.startup import gpu_kernel_check
from tests.gpu.test_decoder import SMALL, fill_caches, model_of
from tests.support.oracle import Oracle
from tests.support.requests import noise
from tests.support.stack import Stack
from tests.support.steps import sequence
from tests.support.tiny_qwen import qwen
from tests.support.tiny_qwen4 import qwen4

# The interpreter's time goes by heads and experts.
FEW = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_experts": 3, "num_experts_per_tok": 2}
CAPACITY = Capacity(64, 64, 2, [8], speculate=1, state_slots=6)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    texts = {"qwen3_vl": SMALL, "qwen3_5_moe": SMALL | FEW}
    return {name: qwen(tmp_path_factory.mktemp(name), name, text=text) for name, text in texts.items()}


@pytest.fixture
def hybrid(folders, fast):
    return model_of(Checkpoint.open(str(folders["qwen3_5_moe"])), fast)


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5_moe"])
def test_kernels_and_graphs_give_transformers_answers(folders, model_type, fast, strict_capture, monkeypatch):
    replays, replay = [], StepGraph.load
    monkeypatch.setattr(StepGraph, "load", lambda *call: replays.append(type(call[0])) or replay(*call))

    def load(checkpoint, settings):
        model = model_of(checkpoint, fast)
        engine = Engine(model, replace(CAPACITY, speculate=0, state_slots=6 * model.shape.recurrent))
        fill_caches(engine, float("nan"))
        return engine

    with Stack(folders[model_type], max_model_len=64) as stack:
        stack.encoder(), stack.decoder(load)
        Oracle(folders[model_type]).check(
            stack.gateway(), [("user", [noise(40, 24), "Hi"])], {"max_tokens": 3}
        )
    assert replays[0] is MixedGraph and replays.count(DecodeGraph) == 2


def test_qwen4s_sparse_attention_and_gates_give_transformers_answers_on_the_kernels(tmp_path, fast):
    text = SMALL | FEW | {"layer_types": ["linear_attention", "full_attention"], "ple_layer_ids": [1]}
    folder = qwen4(tmp_path, text=text | {"num_hidden_layers": 2})
    model = model_of(Checkpoint.open(str(folder)), fast)
    gpu_kernel_check.check_kernels(model)
    with Stack(folder, max_model_len=64) as stack:
        stack.encoder(), stack.decoder(lambda *_: Engine(model, replace(CAPACITY, step_tokens=30)))
        Oracle(folder).check(stack.gateway(), [("user", [noise(40, 24), "Hello"])], {"max_tokens": 4})


def test_a_draft_of_a_recurrent_model_is_not_split_into_sequences(hybrid):
    runner, tokens = new_forward(hybrid, CAPACITY), sequence(hybrid, 1, [0])
    assert isinstance(runner.graph_for(build_batch(hybrid, [Chunk(tokens, 0, 1)])), DecodeGraph)
    assert isinstance(runner.graph_for(build_batch(hybrid, [Chunk(tokens, 0, 1, (5,))])), MixedGraph)


def test_a_final_image_token_gets_its_deepstack_embeddings(folders, fast, plain):
    checkpoint, results = Checkpoint.open(str(folders["qwen3_vl"])), []
    for backend in (fast, plain):
        model = model_of(checkpoint, backend)
        row = sequence(model, 1, [0], spans=[Span(0, "tile", 0, 1, grid=(1, 1))])
        row.embeddings.tiles["tile"] = gpu_kernel_check.noise(
            model.backend, 1, model.shape.embedding_width
        ).cpu()
        results.append(new_forward(model, CAPACITY)(build_batch(model, [Chunk(row, 0, 1)])))
    np.testing.assert_allclose(results[0].cpu(), results[1], atol=1e-3)


def test_a_hybrid_model_with_correct_kernels_passes_the_startup_check(hybrid):
    gpu_kernel_check.check_kernels(hybrid)


def test_a_delta_net_that_stores_a_wrong_state_fails_the_check(hybrid, monkeypatch):
    right = delta_net.delta_net

    def wrong(backend, sizes, weights, projected, gates, states, view):
        mixed = right(backend, sizes, weights, projected, gates, states, view)
        for part in states if backend.triton else ():
            part *= 0.9
        return mixed

    monkeypatch.setattr(delta_net, "delta_net", wrong)
    with pytest.raises(SetupError, match=r"decoder's kernels.*off by 10"):
        gpu_kernel_check.check_kernels(hybrid)


def test_wrong_experts_fail_the_check(hybrid, monkeypatch):
    right = Experts.__call__
    monkeypatch.setattr(Experts, "__call__", lambda self, x, step: right(self, x, step) + step.backend.triton)
    with pytest.raises(SetupError, match=r"decoder's kernels.*off by"):
        gpu_kernel_check.check_kernels(hybrid)
