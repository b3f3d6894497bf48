"""--quantization int8 on the C kernels, which quantise activations too, in groups of 64 inputs."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis.strategies import booleans, integers, lists, sampled_from

from chiasm_core.compute.attention import attend_within
from chiasm_core.compute.backend import Backend, choose_backend
from chiasm_core.compute.cpu_kernel_check import check_native_kernels
from chiasm_core.compute.experts import routed_experts
from chiasm_core.compute.linear import ACTIVATIONS, Linear
from chiasm_core.compute.low_rank import Factors
from chiasm_core.compute.quant.quantised import Quantised, quantise
from chiasm_core.errors import SetupError
from tests.support.low_rank import adapted

CPU = torch.device("cpu")
PLAIN = Backend(CPU, torch.float32)


@pytest.fixture(scope="module")
def integer(fast):
    backend = fast.for_quantization("int8")
    if not backend.int8_matmul:
        pytest.skip("this processor has no int8 products")
    return backend


def rounded(backend, x):
    size = 4 * backend.kernels.piece_words()
    groups = F.pad(x, (0, -x.shape[1] % size)).unflatten(1, (-1, size)).double()
    peaks = groups.abs().amax(2, keepdim=True)
    inverse = torch.tensor(127.0) / peaks.float().clamp(min=1e-30)
    return ((groups * inverse).round() * peaks / 127).float().flatten(1)[:, : x.shape[1]]


@settings(max_examples=100)
@given(
    integers(0, 130),
    integers(1, 20) | integers(380, 390) | integers(1150, 1160),
    integers(1, 70),
    sampled_from(list(ACTIVATIONS)),
    booleans(),
)
def test_an_int8_linear_matches_torch_on_quantised_inputs(integer, rows, eighths, outputs, activation, gated):
    torch.manual_seed(rows)
    inputs = 8 * eighths
    weight = quantise(torch.randn(outputs * (1 + gated), inputs) / inputs**0.5, "int8", CPU)
    x, bias, residual = torch.randn(rows, inputs), torch.randn(weight.shape[0]), torch.randn(rows, outputs)
    layer = Linear(integer, weight, bias, activation, gated)
    expected = Linear(PLAIN, weight.dequantised(), bias, activation, gated)(rounded(integer, x))
    torch.testing.assert_close(layer(x), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(layer.add_to(residual.clone(), x), residual + expected, atol=1e-4, rtol=1e-4)


def test_extreme_int8_values_do_not_saturate_the_sums(integer):
    levels = torch.tensor([0, 1, 255], dtype=torch.uint8)[:, None].repeat(1, 64)
    weight = Quantised("int8", levels, torch.ones(3, 1), torch.full((3, 1), -128.0))
    x = torch.tensor([[127.0], [-127.0]]).repeat(1, 64)
    torch.testing.assert_close(Linear(integer, weight)(x), x @ weight.dequantised().T)


def test_an_outlier_costs_only_its_own_group_its_precision(integer):
    torch.manual_seed(0)
    weight, x = torch.randn(40, 256), torch.randn(5, 256)
    weight[:, :64], x[:, 0] = 0, 3000
    weight = quantise(weight, "int8", CPU)
    expected = x @ weight.dequantised().T
    assert (Linear(integer, weight)(x) - expected).norm() < 0.02 * expected.norm()


def test_an_int8_linear_is_batch_invariant_and_propagates_nan_and_infinity(integer):
    layer, x = Linear(integer, quantise(torch.randn(100, 72), "int8", CPU)), torch.randn(53, 72)
    x[0, 5], x[1, 70], x[2] = torch.nan, -torch.inf, 0
    y = layer(x)
    assert not y[:2].isfinite().any() and not y[2].any()
    assert torch.equal(y[2:], torch.cat([layer(row[None]) for row in x[2:]]))


def test_an_adapter_on_an_int8_layer_reads_unquantised_inputs(integer):
    torch.manual_seed(0)
    weight, x = quantise(torch.randn(50, 40), "int8", CPU), torch.randn(9, 40)
    factors = Factors(torch.randn(3, 40), torch.randn(50, 3))
    expected = rounded(integer, x) @ weight.dequantised().T + x @ (factors.b @ factors.a).T
    layer = adapted(integer, Linear(integer, weight), [factors])
    torch.testing.assert_close(layer(x), expected, atol=1e-3, rtol=1e-4)


def test_int8_weights_with_groups_or_zero_points_multiply_in_float32(integer, fast):
    x, by_rows = torch.randn(9, 64), quantise(torch.randn(40, 64), "int8", CPU)
    for weight in (quantise(torch.randn(40, 64), "int8", CPU, 32), replace(by_rows, offsets=by_rows.scales)):
        assert torch.equal(Linear(integer, weight)(x), Linear(fast, weight)(x))


def test_int8_experts_stay_close_to_their_dequantised_weights_in_any_batch(integer):
    torch.manual_seed(0)
    shapes = (48, 40), (40, 24)
    experts = [[quantise(torch.randn(shape) / 6, "int8", CPU) for shape in shapes] for _ in range(5)]
    x, logits = torch.randn(70, 40), torch.randn(70, 5)
    layer = routed_experts(integer, experts, 5, 2)
    got, expected = layer(x, logits, integer), routed_experts(PLAIN, experts, 5, 2)(x, logits, PLAIN)
    assert 1e-4 < (got - expected).norm() / expected.norm() < 0.02
    assert torch.equal(layer(x[:1], logits[:1], integer), got[:1])


@settings(max_examples=40)
@given(
    lists(integers(1, 130) | integers(250, 600), min_size=1, max_size=3),
    integers(1, 3),
    sampled_from([5, 20, 64, 72, 80]),
    sampled_from([0, 1, 3]),
)
def test_int8_tower_attention_is_batch_invariant_and_close_to_float32_despite_biases(
    integer, lengths, heads, dim, sharpness
):
    torch.manual_seed(dim)
    qkv, bias = torch.randn(sum(lengths), 3, heads, dim), 30 * torch.randn(heads, dim)
    qkv[:, 0] *= sharpness
    qkv[:, 1:] += bias
    got, expected = (attend_within(backend, qkv, lengths) for backend in (integer, PLAIN))
    torch.testing.assert_close(got, expected, atol=0.2, rtol=0)
    assert (got - expected).norm() <= 0.04 * (expected - bias.flatten()).norm() + 0.02
    assert torch.equal(got[-lengths[-1] :], attend_within(integer, qkv[-lengths[-1] :], lengths[-1:]))


@pytest.mark.parametrize("part", range(3))
def test_a_nan_in_tower_attention_stays_within_its_own_sequence(integer, part):
    qkv = torch.randn(30, 3, 1, 16)
    qkv[3, part, 0, 2] = torch.nan
    mixed = attend_within(integer, qkv, [10, 20])
    assert mixed[3].isnan().any() and mixed[10:].isfinite().all()


@given(integers(1, 200), sampled_from([8, 64, 72, 128]))
def test_int8_gives_the_same_bits_with_and_without_amx(without_amx, tokens, dim):
    torch.manual_seed(tokens)
    weight, x = quantise(torch.randn(6 * dim, 1000), "int8", CPU), torch.randn(tokens, 1000)
    backends = (each.for_quantization("int8") for each in (choose_backend("cpu", threads=3), without_amx))
    got = [
        attend_within(each, Linear(each, weight)(x).view(-1, 3, 2, dim) / 30, [tokens]) for each in backends
    ]
    assert torch.equal(*got)


def test_a_wrong_c_kernel_fails_the_startup_check(integer, monkeypatch):
    check_native_kernels.__wrapped__(integer)
    other_level = 128 - integer.kernels.int8_zero_point()
    monkeypatch.setattr(integer.kernels, "int8_zero_point", lambda: other_level)
    with pytest.raises(SetupError, match=r"CPU kernels failed .* --no-kernels"):
        check_native_kernels.__wrapped__(integer)
