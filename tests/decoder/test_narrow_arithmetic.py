"""The text model with --dtype bfloat16 and with --quantization int8, on the CPU kernels."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis.strategies import booleans, integers, sets

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.compute.cpu import native
from chiasm_core.settings import DecoderSettings, EncoderSettings
from chiasm_decoder.cache.blocks import NO_STATE
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.architecture import read_architecture
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.runner.batch import build_batch
from chiasm_decoder.runner.eager import EagerForward
from chiasm_decoder.runner.fused import FusedForward
from chiasm_decoder.runner.model_runner import new_forward
from chiasm_decoder.scheduling.sequence import Chunk
from chiasm_decoder.startup.loading import load_engine, open_weights
from chiasm_encoder.loading import load_towers
from tests.support.steps import logits, sequence
from tests.support.tiny_gemma3 import gemma3
from tests.support.tiny_gemma4 import gemma4
from tests.support.tiny_qwen import qwen

BUILDERS = {
    "gemma3": gemma3,  # fused, with a window
    "gemma4": partial(gemma4, kind="small"),  # layers share keys and values
    "qwen3_5": partial(qwen, model_type="qwen3_5"),
}
OPTIONS = {"bfloat16": {"dtype": "bfloat16"}, "int8": {"quantization": "int8"}}


def weights_of(folder, **options):
    return open_weights(Checkpoint.open(str(folder)), DecoderSettings(device="cpu", threads=2, **options))


def load(folder, **options):
    weights = weights_of(folder, **options)
    model = TextModel(read_architecture(weights.checkpoint.config), weights)
    return model, Capacity(128, 128, 4, [8] * len(model.shape.kv_cache_groups), state_slots=4)


@pytest.fixture(scope="module", params=BUILDERS)
def folder(request, tmp_path_factory):
    return BUILDERS[request.param](tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module", params=OPTIONS)
def narrow(request, folder):
    model, capacity = load(folder, **OPTIONS[request.param])
    if not model.backend.low_precision_matmul:
        pytest.skip(f"this processor does not multiply {request.param}")
    return model, capacity


def logits_of(folder, **options):
    model, capacity = load(folder, **options)
    return logits(model, new_forward(model, capacity))


def test_low_precision_logits_drift_no_more_than_torchs_and_are_equal_in_both_runners(folder, narrow):
    """In int8 torch rounds only the weights, so there the activations may add as much again."""
    model, capacity = narrow
    name, margin = ("int8", 2) if model.backend.int8_matmul else ("bfloat16", 1)
    expected, plain = logits_of(folder), logits_of(folder, kernels=False, **OPTIONS[name])
    found = logits(model, new_forward(model, capacity))
    assert 1e-3 < np.linalg.norm(found - expected) < margin * np.linalg.norm(plain - expected)
    np.testing.assert_array_equal(logits(model, EagerForward(model, capacity)), found)


def test_low_precision_logits_do_not_depend_on_chunking_batch_or_stale_cache(narrow):
    model, capacity = narrow
    runner = new_forward(model, capacity)
    prompt, other = sequence(model, 60, [3, 0, 2, 5]), sequence(model, 7, [1])

    @torch.inference_mode()
    def last_logits(cuts, company):
        for cache in runner.caches if isinstance(runner, FusedForward) else []:
            for part in cache:
                part.fill_(torch.nan)
        state = NO_STATE
        for number, (start, end) in enumerate(pairwise([0, *sorted(cuts), 60])):
            chunk = Chunk(prompt, start, end, state_in=state, state_out=number % 2)
            found, state = runner(build_batch(model, [*company, chunk])), chunk.state_out
        return np.asarray(found[-1])

    expected = last_logits([], [])
    assert np.isfinite(expected).all()

    @settings(max_examples=15)
    @given(sets(integers(1, 59), max_size=8), booleans())
    def check(cuts, accompanied):
        company = [Chunk(other, 0, 7, state_out=3)] * accompanied
        np.testing.assert_array_equal(last_logits(cuts, company), expected)

    check()


@pytest.mark.parametrize(
    ("int8", "bfloat16", "precision", "faster"),
    [
        (1, 1, "float32+int8+int8-products+bfloat16-attention", ["--quantization int8", "--dtype bfloat16"]),
        (1, 0, "float32+int8+int8-products", ["--quantization int8"]),
        (0, 0, "float32+int8", []),
    ],
)
def test_the_precision_name_and_suggested_flags_depend_on_the_cpu(
    tiny_model, monkeypatch, int8, bfloat16, precision, faster
):
    monkeypatch.setattr("chiasm_core.compute.weights.check_native_kernels", lambda backend: None)
    monkeypatch.setattr(native.library(), "multiplies_int8", lambda: int8)
    monkeypatch.setattr(native.library(), "multiplies_bfloat16", lambda: bfloat16)
    monkeypatch.setattr(native.library(), "prefers_bfloat16", lambda: bfloat16)
    monkeypatch.setattr(native.library(), "uses_amx", lambda: False)
    usual, quantised = weights_of(tiny_model), weights_of(tiny_model, quantization="int8")
    assert (usual.precision, usual.faster_settings) == ("float32", faster)
    assert (quantised.precision, quantised.faster_settings) == (precision, [])
    assert weights_of(tiny_model, quantization="int8", kernels=False).precision == "float32+int8"
    plain = weights_of(tiny_model, dtype="bfloat16", kernels=False).precision
    assert (weights_of(tiny_model, dtype="bfloat16").precision == plain) == (not bfloat16)


def test_each_precision_has_its_own_tile_cache_keys(tiny_model):
    choices = [{**each, "kernels": kernels} for each in OPTIONS.values() for kernels in (True, False)]
    settings = partial(EncoderSettings, model=str(tiny_model), device="cpu", threads=2)
    found = [load_towers(settings(**choice)) for choice in choices]
    bfloat16, plain_bfloat16, int8, plain_int8 = (towers.precision for towers in found)
    assert (plain_bfloat16, plain_int8) == ("bfloat16", "float32+int8")
    if found[0].backend.kernels:
        assert (
            bfloat16 == "bfloat16+bfloat16-products+bfloat16-attention" + "+amx" * native.library().uses_amx()
        )
    if native.library().multiplies_int8():
        assert int8 == "float32+int8+int8-products+int8-attention"


@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}])
def test_only_a_float32_start_logs_the_faster_flags(tiny_model, caplog, options):
    with caplog.at_level("INFO", "chiasm_decoder"):
        load_engine(Checkpoint.open(str(tiny_model)), DecoderSettings(device="cpu", threads=2, **options))
    advised = "This CPU is faster with --quantization int8" in caplog.text
    assert advised == (not options and bool(native.library().multiplies_int8()))
