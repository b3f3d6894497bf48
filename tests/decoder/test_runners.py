"""The eager and the fused forward pass, on the CPU kernels."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis.strategies import booleans, integers, sets

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.compute.backend import Backend, choose_backend
from chiasm_core.compute.linear import Linear
from chiasm_core.protocol.messages import Span
from chiasm_core.settings import DecoderSettings
from chiasm_decoder.cache.blocks import NO_STATE
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.architecture import read_architecture
from chiasm_decoder.model.operations import choose_operations
from chiasm_decoder.model.shapes import Architecture
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.runner.batch import build_batch
from chiasm_decoder.runner.eager import EagerForward
from chiasm_decoder.runner.fused import FusedForward
from chiasm_decoder.runner.model_runner import new_forward
from chiasm_decoder.scheduling.sequence import Chunk
from chiasm_decoder.startup.loading import open_weights
from tests.support import tiny
from tests.support.lora import adapter
from tests.support.steps import logits, sequence
from tests.support.tiny_gemma3 import gemma3
from tests.support.tiny_gemma4 import gemma4
from tests.support.tiny_glm_ocr import glm_ocr
from tests.support.tiny_pixtral import ministral3
from tests.support.tiny_qwen import qwen

FUSED = {
    "llama": partial(tiny.idefics3, text={"attention_bias": True, "mlp_bias": True}),
    "gemma": gemma3,
    "qwen2_5_vl": partial(qwen, model_type="qwen2_5_vl"),
    "qwen3_vl": partial(qwen, model_type="qwen3_vl"),
    "deepstack-after-the-last-layer": partial(qwen, model_type="qwen3_vl", text={"num_hidden_layers": 2}),
    "glm_ocr": glm_ocr,
}
EAGER = {
    "qwen3_vl_moe": partial(qwen, model_type="qwen3_vl_moe"),
    "qwen3_5_moe": partial(qwen, model_type="qwen3_5_moe"),
    "gemma4-small": partial(gemma4, kind="small"),
    "gemma4-experts": partial(gemma4, kind="experts"),
    "ministral3": ministral3,
}


def load(folder, **options):
    checkpoint = Checkpoint.open(str(folder))
    weights = open_weights(checkpoint, DecoderSettings(device="cpu", threads=2, **options))
    return TextModel(read_architecture(checkpoint.config), weights)


def capacity_of(model):
    return Capacity(128, 128, 4, [8] * len(model.shape.kv_cache_groups), state_slots=4)


@pytest.mark.parametrize("name", FUSED)
def test_eager_and_fused_forward_give_identical_logits(tmp_path, name):
    model = load(FUSED[name](tmp_path))
    fused, loop = new_forward(model, capacity_of(model)), EagerForward(model, capacity_of(model))
    assert isinstance(fused, FusedForward)
    np.testing.assert_array_equal(logits(model, loop), logits(model, fused))


def test_eager_and_fused_forward_give_identical_logits_with_an_adapter_on_some_tokens(
    tmp_path, tiny_model, monkeypatch
):
    adapter(tiny_model, tmp_path)
    model = load(tiny_model, lora=f"a={tmp_path}")
    expected = logits(model, new_forward(model, capacity_of(model)))
    monkeypatch.setattr("chiasm_decoder.runner.model_runner.can_fuse", lambda model: False)
    np.testing.assert_array_equal(logits(model, new_forward(model, capacity_of(model))), expected)


@pytest.mark.parametrize(("softcap", "forward"), [(None, FusedForward), (30.0, EagerForward)])
def test_a_feature_that_the_fused_forward_does_not_support_selects_the_eager_one(
    tiny_model, softcap, forward
):
    model = load(tiny_model)
    extended = dataclass(frozen=True)(
        type("Architecture", (Architecture,), {"__annotations__": {"softcap": float}, "softcap": None})
    )
    model.shape = extended(**vars(model.shape), softcap=softcap)
    assert type(new_forward(model, capacity_of(model))) is forward


def test_exact_gelu_runs_eagerly_on_the_kernels_and_gives_plain_torchs_logits(tmp_path):
    folder = tiny.idefics3(tmp_path, {"hidden_act": "gelu"})
    model, plain = load(folder), load(folder, kernels=False)
    forward = new_forward(model, capacity_of(model))
    assert model.backend.kernels and type(forward) is EagerForward
    expected = logits(plain, new_forward(plain, capacity_of(plain)))
    np.testing.assert_allclose(logits(model, forward), expected, atol=1e-4)


@given(integers(1, 40), integers(1, 3), integers(1, 50))
def test_the_c_operations_are_torchs_and_give_a_row_the_same_bits_in_any_batch(rows, heads, dim):
    torch.manual_seed(rows)
    width = heads * dim
    x, y, (after, before) = 4 * torch.randn(rows, width), 30 * torch.randn(rows, width), torch.randn(2, width)
    weight = torch.randn(2 * dim, width) / width

    def results(backend, x, y):
        ops, by_heads = choose_operations(backend, 1e-6), (len(x), heads, dim)
        parts = [
            *ops.add_norm(x, y, None, before),
            *ops.add_norm(x, y, after, before),
            ops.gated_matmul(Linear(backend, weight, None, "gelu", gated=True), x, None),
            ops.sigmoid_gate(x.view(by_heads), y.view(by_heads)).flatten(1),
            ops.sigmoid_gate(x[:, None], y[:, :1, None]).flatten(1),
        ]
        return torch.cat(parts, 1)

    fast = choose_backend("cpu", threads=2)
    together = results(fast, x, y)
    expected = results(Backend(fast.device, torch.float32), x, y)
    torch.testing.assert_close(together, expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(together[-1:], results(fast, x[-1:], y[-1:]))


@pytest.mark.parametrize("name", EAGER)
def test_eager_forward_gives_identical_logits_in_any_chunking_and_batch(tmp_path, name):
    model = load(EAGER[name](tmp_path))
    forward = new_forward(model, capacity_of(model))
    spans = [Span(4, "tile", 0, 21, grid=(7, 3)), Span(27, "tile", 0, 10, grid=(2, 5))]
    prompt, other = sequence(model, 60, [3, 0, 2, 5], spans=spans), sequence(model, 7, [1])
    prompt.embeddings.tiles["tile"] = torch.randn(
        21, model.shape.embedding_width, generator=torch.Generator().manual_seed(0)
    )

    @torch.inference_mode()
    def last_logits(cuts, company):
        state = NO_STATE
        for number, (start, end) in enumerate(pairwise([0, *sorted(cuts), 60])):
            chunk = Chunk(prompt, start, end, state_in=state, state_out=number % 2)
            found, state = forward(build_batch(model, [*company, chunk])), chunk.state_out
        return found[-1]

    expected = last_logits([], [])

    @settings(max_examples=15)
    @given(sets(integers(1, 59), max_size=8), booleans())
    def check(cuts, accompanied):
        company = [Chunk(other, 0, 7, state_out=3)] * accompanied
        np.testing.assert_array_equal(last_logits(cuts, company), expected)

    check()
