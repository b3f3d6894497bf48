"""4-bit weights and 8-bit weights with groups on the C kernels, which multiply them by int8 activations."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis.strategies import booleans, integers, sampled_from

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.cpu import panels
from chiasm_core.compute.cpu_kernel_check import check_native_kernels
from chiasm_core.compute.experts import routed_experts
from chiasm_core.compute.linear import Linear
from chiasm_core.compute.quant.quantised import Quantised, quantise
from chiasm_core.errors import SetupError

CPU = torch.device("cpu")
PLAIN = Backend(CPU, torch.float32)
TOP_LEVELS = {"int4": 15, "int8": 255}


@pytest.fixture(scope="module")
def grouped(fast):
    backend = fast.for_quantization("int4")
    if not backend.grouped_matmul:
        pytest.skip("this processor has no int8 dot products")
    return backend


def random_weight(format, outputs, inputs, group):
    top = TOP_LEVELS[format]
    scales = (0.5 + torch.rand(outputs, inputs // group)) / top / inputs**0.5
    levels = torch.randint(top + 1, (outputs, inputs), dtype=torch.uint8)
    return Quantised(format, levels, scales, -scales * top * torch.rand_like(scales))


def rounded(x, size):
    blocks = F.pad(x, (0, -x.shape[1] % size)).unflatten(1, (-1, size)).double()
    peaks = blocks.abs().amax(2, keepdim=True)
    inverse = torch.tensor(127.0) / peaks.float().clamp(min=1e-30)
    return ((blocks * inverse).round() * peaks / 127).float().flatten(1)[:, : x.shape[1]]


@settings(max_examples=60)
@given(
    sampled_from(list(TOP_LEVELS)),
    sampled_from([32, 64, 96, 128, 256, None]),
    integers(1, 9) | sampled_from([97, 301]),  # the long rows are multiplied in slices
    integers(0, 20) | sampled_from([70, 130]),
    integers(1, 70),
    booleans(),
)
def test_a_grouped_linear_matches_torch_on_quantised_inputs_in_any_batch(
    grouped, format, group, groups, rows, outputs, gated
):
    torch.manual_seed(rows)
    inputs = min(groups, 20_000 // (group or 8)) * (group or 8)
    weight = random_weight(format, outputs * (1 + gated), inputs, group or inputs)
    x, bias = torch.randn(rows, inputs), torch.randn(weight.shape[0])
    block = 32 if weight.group < inputs and weight.group % 64 else 64
    layer = Linear(grouped, weight, bias, "silu", gated)
    expected = Linear(PLAIN, weight.dequantised(), bias, "silu", gated)(rounded(x, block))
    torch.testing.assert_close(layer(x), expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(layer(x)[-1:], layer(x[-1:]))


@pytest.mark.parametrize("format", TOP_LEVELS)
@pytest.mark.parametrize("group", [32, 128])
def test_extreme_levels_do_not_overflow_the_sums(grouped, format, group):
    levels = torch.tensor([0, 1, TOP_LEVELS[format]], dtype=torch.uint8)[:, None].repeat(1, 256)
    weight = Quantised(format, levels, torch.ones(3, 256 // group), torch.ones(3, 256 // group))
    x = torch.tensor([[127.0], [-127.0]]).repeat(1, 256)
    torch.testing.assert_close(Linear(grouped, weight)(x), x @ weight.dequantised().T)


def test_nan_and_infinity_stay_in_their_own_rows(grouped):
    layer, x = Linear(grouped, random_weight("int4", 40, 128, 64)), torch.randn(9, 128)
    x[0, 5], x[1, 70], x[2] = torch.nan, -torch.inf, 0
    y = layer(x)
    assert not y[:2].isfinite().any() and not y[2].any() and y[3:].isfinite().all()


def test_small_groups_and_an_explicit_float32_keep_float32_activations(grouped, fast):
    x, small, usual = torch.randn(9, 96), random_weight("int4", 40, 96, 24), random_weight("int4", 40, 96, 32)
    assert torch.equal(Linear(grouped, small)(x), Linear(fast, small)(x))
    exact = replace(fast, exact=True).for_quantization("int4", "int4")
    torch.testing.assert_close(Linear(exact, usual)(x), x @ usual.dequantised().T)


def test_4_bit_experts_stay_close_to_their_dequantised_weights_in_any_batch(grouped):
    torch.manual_seed(0)
    experts = [(random_weight("int4", 192, 128, 128), random_weight("int4", 128, 96, 32)) for _ in range(5)]
    x, logits = torch.randn(70, 128), torch.randn(70, 5)
    layer = routed_experts(grouped, experts, 5, 2)
    got, expected = layer(x, logits, grouped), routed_experts(PLAIN, experts, 5, 2)(x, logits, PLAIN)
    assert 1e-4 < (got - expected).norm() / expected.norm() < 0.02
    assert torch.equal(layer(x[:1], logits[:1], grouped), got[:1])


def test_an_int8_head_can_be_read_as_an_embedding_table(grouped):
    weight, tokens = quantise(torch.randn(50, 72), "int8", CPU), torch.randint(50, (80,))
    torch.testing.assert_close(Linear(grouped, weight).rows(tokens), weight.dequantised()[tokens])


def test_a_wrong_grouped_kernel_fails_the_startup_check(grouped, monkeypatch):
    check_native_kernels.__wrapped__(grouped)
    pack = panels.pack_grouped
    monkeypatch.setattr(panels, "pack_grouped", lambda w, *rest: pack(replace(w, levels=w.levels ^ 1), *rest))
    with pytest.raises(SetupError, match="CPU kernels failed"):
        check_native_kernels.__wrapped__(grouped)
