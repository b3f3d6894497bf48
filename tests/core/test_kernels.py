import pytest
import torch
from hypothesis import given, settings
from hypothesis.strategies import booleans, integers, lists, sampled_from

from chiasm_core.compute.attention import attend_within
from chiasm_core.compute.backend import Backend, choose_backend
from chiasm_core.compute.cpu import native
from chiasm_core.compute.linear import ACTIVATIONS, Linear
from chiasm_core.compute.low_rank import Factors
from chiasm_core.compute.quant.quantised import quantise
from tests.support.low_rank import adapted

PLAIN = Backend(torch.device("cpu"), torch.float32)
formats = sampled_from([torch.float32, torch.bfloat16, torch.float16])


@settings(max_examples=200)
@given(
    integers(0, 130),
    integers(1, 90),
    integers(1, 70),
    formats,
    sampled_from(list(ACTIVATIONS)),
    booleans(),
    booleans(),
)
def test_the_c_linear_matches_torch(fast, rows, inputs, outputs, stored, activation, gated, biased):
    torch.manual_seed(rows)
    weight = torch.randn(outputs * (1 + gated), inputs).to(stored)
    bias = torch.randn(len(weight)) if biased else None
    x, residual = torch.randn(rows, inputs), torch.randn(rows, outputs)
    layer, plain = (Linear(backend, weight, bias, activation, gated) for backend in (fast, PLAIN))
    torch.testing.assert_close(layer(x), plain(x), atol=2e-4, rtol=1e-4)
    torch.testing.assert_close(layer.add_to(residual.clone(), x), residual + plain(x), atol=2e-4, rtol=1e-4)


@settings(max_examples=150)
@given(integers(0, 40), integers(1, 20), integers(1, 70), sampled_from(["int8", "int4", "fp8"]), booleans())
def test_a_quantised_linear_matches_its_dequantised_weights_in_any_batch(
    fast, rows, words, outputs, format, gated
):
    torch.manual_seed(rows)
    weight = quantise(torch.randn(outputs * (1 + gated), 8 * words), format, PLAIN.device)
    x, bias = torch.randn(rows, 8 * words), torch.randn(weight.shape[0])
    expected = Linear(PLAIN, weight.dequantised(), bias, "silu", gated)(x)
    layer, plain = (Linear(backend, weight, bias, "silu", gated) for backend in (fast, PLAIN))
    torch.testing.assert_close(layer(x), expected, atol=5e-4, rtol=1e-4)
    torch.testing.assert_close(plain(x), expected)
    assert torch.equal(layer(x[:3]), layer(x)[:3])


@given(lists(integers(0, 40), min_size=1, max_size=3), integers(1, 30), formats, booleans())
def test_each_token_gets_its_own_adapter(fast, ranks, rows, stored, gated):
    torch.manual_seed(rows)
    weight, x = torch.randn(50, 19).to(stored), torch.randn(rows, 19)
    factors = [Factors(torch.randn(rank, 19) / 4, torch.randn(50, rank) / 4) for rank in ranks]
    adapter_ids = torch.randint(len(ranks) + 1, (rows,), dtype=torch.int32)
    merged = [weight.float(), *(weight.float() + each.b @ each.a for each in factors)]
    expected = torch.stack([Linear(PLAIN, w, None, "silu", gated)(x) for w in merged])[
        adapter_ids, range(rows)
    ]
    for backend in (PLAIN, fast):
        layer = adapted(backend, Linear(backend, weight, None, "silu", gated), factors)
        torch.testing.assert_close(layer(x, adapter_ids), expected, atol=5e-4, rtol=1e-4)
    assert torch.equal(layer(x[:1], adapter_ids[:1]), layer(x, adapter_ids)[:1])


@given(integers(1, 70), formats)
def test_packed_rows_read_back_exactly(fast, outputs, stored):
    weight = torch.randn(outputs, 9).to(stored)
    assert torch.equal(Linear(fast, weight).rows(torch.arange(outputs)).float(), weight.float())


def test_the_c_linear_is_batch_invariant(fast):
    layer, x = (
        Linear(fast, torch.randn(100, 77).bfloat16(), activation="silu", gated=True),
        torch.randn(53, 77),
    )
    assert torch.equal(layer(x), torch.cat([layer(row[None]) for row in x]))


@given(
    lists(integers(1, 300) | integers(500, 1100), min_size=1, max_size=3),
    integers(1, 3),
    sampled_from([4, 20, 64, 72]),
    sampled_from([1, 30]),
)
def test_the_c_attention_matches_torch(fast, lengths, heads, dim, sharpness):
    torch.manual_seed(dim)
    qkv = torch.randn(sum(lengths), 3, heads, dim)
    qkv[:, 0] *= sharpness
    expected = attend_within(PLAIN, qkv, lengths)
    torch.testing.assert_close(attend_within(fast, qkv, lengths), expected, atol=2e-4, rtol=1e-4)


def test_a_misshapen_input_never_reaches_the_kernel(fast):
    with pytest.raises(ValueError, match="8-to-4"):
        Linear(fast, torch.randn(4, 8))(torch.randn(2, 7))


def test_a_machine_with_no_compiler_gets_plain_torch(monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(native, "library", native.library.__wrapped__)
    assert choose_backend("cpu", threads=1).kernels is None
    assert "gcc or clang" in caplog.text


def test_plain_attention_over_a_large_tile_shows_progress_as_it_goes():
    qkv, before = torch.randn(5000, 3, 1, 4), PLAIN.progress()
    queries, keys, values = qkv[:, :, 0].unbind(1)
    torch.testing.assert_close(attend_within(PLAIN, qkv, [5000]), (queries @ keys.T / 2).softmax(1) @ values)
    assert PLAIN.progress() - before > 2
