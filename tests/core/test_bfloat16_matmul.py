"""--dtype bfloat16 on the C kernels: matmul operands are in bfloat16, and all else in float32."""

import ctypes
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis.strategies import booleans, integers, lists, sampled_from, sets

from chiasm_core.compute.attention import attend_within, native_kv_cache
from chiasm_core.compute.backend import Backend, choose_backend
from chiasm_core.compute.cpu import native
from chiasm_core.compute.cpu.rowwise import layer_norm
from chiasm_core.compute.experts import routed_experts
from chiasm_core.compute.linear import ACTIVATIONS, Linear
from chiasm_core.compute.low_rank import Factors
from chiasm_core.compute.metadata import AttentionMetadata
from chiasm_core.compute.quant.quantised import quantise
from tests.support.low_rank import adapted

PLAIN = Backend(torch.device("cpu"), torch.float32)


@pytest.fixture(scope="module", params=["widest", "no AMX"])
def paired(request):
    if not native.library().multiplies_bfloat16():
        pytest.skip("this processor has no vdpbf16ps")
    fast = request.getfixturevalue("without_amx") if request.param == "no AMX" else None
    return replace(fast or choose_backend("cpu", threads=3), bfloat16_matmul=True)


def rounded(x):
    return x.bfloat16().float()


@settings(max_examples=100)
@given(
    integers(0, 130),
    integers(1, 90) | integers(3000, 3100) | integers(9200, 9300),
    integers(1, 70),
    sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    sampled_from(list(ACTIVATIONS)),
    booleans(),
)
def test_a_bfloat16_linear_matches_torch_on_inputs_rounded_to_bfloat16(
    paired, rows, inputs, outputs, stored, activation, gated
):
    torch.manual_seed(rows)
    weight = (torch.randn(outputs * (1 + gated), inputs) / inputs**0.5).to(stored)
    x, bias, residual = torch.randn(rows, inputs), torch.randn(len(weight)), torch.randn(rows, outputs)
    layer = Linear(paired, weight, bias, activation, gated)
    expected = Linear(PLAIN, rounded(weight), bias, activation, gated)(rounded(x))
    torch.testing.assert_close(layer(x), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(layer.add_to(residual.clone(), x), residual + expected, atol=1e-4, rtol=1e-4)


def test_a_bfloat16_linear_is_batch_invariant_even_beside_nan(paired):
    layer, x = Linear(paired, torch.randn(100, 77), activation="silu", gated=True), torch.randn(53, 77)
    x[1] = torch.nan
    others = [0, *range(2, 53)]
    assert torch.equal(layer(x)[others], torch.cat([layer(row[None]) for row in x[others]]))


@given(integers(1, 70), integers(1, 9))
def test_embedding_rows_can_be_looked_up_in_bfloat16_panels(paired, outputs, inputs):
    weight = torch.randn(outputs, inputs).bfloat16()
    assert torch.equal(Linear(paired, weight).rows(torch.arange(outputs)), weight)


@given(lists(integers(1, 40), min_size=1, max_size=3), integers(1, 70))
def test_each_token_gets_its_own_adapter_in_bfloat16(paired, ranks, rows):
    torch.manual_seed(rows)
    weight, x = torch.randn(50, 19), torch.randn(rows, 19)
    factors = [Factors(torch.randn(rank, 19), torch.randn(50, rank)) for rank in ranks]
    adapter_ids = torch.randint(len(ranks), (rows,), dtype=torch.int32)
    added = torch.stack([rounded(x) @ (each.b @ rounded(each.a)).T for each in factors])[
        adapter_ids, range(rows)
    ]
    layer = adapted(paired, Linear(paired, weight), factors)
    torch.testing.assert_close(
        layer(x, adapter_ids + 1), rounded(x) @ rounded(weight).T + added, atol=1e-3, rtol=1e-4
    )


def test_a_quantised_layer_still_multiplies_in_float32_under_bfloat16(paired):
    weight, x = quantise(torch.randn(40, 64), "int8", PLAIN.device), torch.randn(9, 64)
    assert torch.equal(Linear(paired, weight)(x), Linear(choose_backend("cpu", threads=3), weight)(x))


def test_bfloat16_experts_stay_close_to_float32(paired):
    torch.manual_seed(0)
    experts = [(torch.randn(48, 40) / 6, torch.randn(40, 24) / 5) for _ in range(5)]
    x, logits = torch.randn(30, 40), torch.randn(30, 5)
    got, expected = (routed_experts(each, experts, 5, 2)(x, logits, each) for each in (paired, PLAIN))
    assert 1e-4 < (got - expected).abs().max() < 0.03


@settings(max_examples=40)
@given(
    lists(integers(1, 130) | integers(500, 1100), min_size=1, max_size=3),
    integers(1, 3),
    sampled_from([5, 20, 64, 72]),
    sampled_from([1, 4]),
)
def test_bfloat16_tower_attention_is_close_to_float32_and_batch_invariant(
    paired, lengths, heads, dim, sharpness
):
    torch.manual_seed(dim)
    qkv = rounded(torch.randn(sum(lengths), 3, heads, dim))
    qkv[:, 0] *= sharpness
    got, expected = (attend_within(backend, qkv, lengths) for backend in (paired, PLAIN))
    torch.testing.assert_close(got, expected, atol=0.02 * sharpness, rtol=0)
    assert (got - expected).norm() <= 0.01 * expected.norm()
    assert torch.equal(got[-lengths[-1] :], attend_within(paired, qkv[-lengths[-1] :], lengths[-1:]))


def attend_in_chunks(backend, qkv, share, window, edges):
    """Causal attention with one head of keys, through scattered blocks that start as NaN."""
    tokens, _, dim = qkv.shape
    table = np.random.default_rng(0).permutation(tokens // 16 + 1).astype(np.int32)
    keys, values = (part.fill_(torch.nan) for part in native_kv_cache(backend, len(table), 1, dim))
    layer = native.Attention(keys.data_ptr(), values.data_ptr(), share, 1, dim, dim**-0.5, paired=True)
    out = torch.empty(tokens, share, dim)
    for start, end in pairwise(edges):
        at = np.arange(start, end, dtype=np.int32)
        slots, first = table[at // 16] * 16 + at % 16, np.maximum(at + 1 - window, 0)
        view = AttentionMetadata(np.int32([0, len(at)]), table[None], slots, first, at + 1)
        pointers = qkv[start:].data_ptr(), out[start:].data_ptr()
        backend.kernels.attention(ctypes.byref(layer), ctypes.byref(view.for_kernels()), *pointers)
    return out


@settings(max_examples=40)
@given(
    integers(1, 70) | integers(500, 600),
    sampled_from([1, 3, 8]),
    sampled_from([20, 32, 64, 128]),
    sampled_from([1, 21, 100, 1000]),
    sets(integers(1, 600), max_size=6),
)
def test_bfloat16_paged_attention_is_close_to_float32_and_the_same_in_any_chunking(
    paired, tokens, share, dim, window, cuts
):
    torch.manual_seed(tokens)
    qkv = rounded(torch.randn(tokens, share + 2, dim))
    queries, keys, values = qkv.transpose(0, 1).split([share, 1, 1])
    seen = torch.ones(tokens, tokens, dtype=torch.bool).tril().triu(1 - window)
    expected = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, seen).transpose(0, 1)
    whole = attend_in_chunks(paired, qkv, share, window, [0, tokens])
    torch.testing.assert_close(whole, expected, atol=0.03, rtol=0)
    edges = sorted({0, tokens - 1, tokens} | {cut % tokens for cut in cuts})
    assert torch.equal(attend_in_chunks(paired, qkv, share, window, edges), whole)


@given(integers(1, 40), integers(2, 70))
def test_the_c_layer_norm_matches_torch(fast, rows, width):
    torch.manual_seed(width)
    x, weight, bias = 5 + torch.randn(2, rows, width), torch.randn(width), torch.randn(width)
    expected = torch.layer_norm(x, [width], weight, bias, 1e-2)
    torch.testing.assert_close(layer_norm(fast.kernels, x, weight, bias, 1e-2), expected, atol=1e-4, rtol=0)


def test_cache_keys_and_logs_name_the_dtype_bfloat16(paired):
    assert str(paired) == "cpu, bfloat16, native kernels"


def test_cache_keys_name_amx_only_where_it_changes_results(paired):
    amx = ["amx"] * paired.kernels.uses_amx()
    assert paired.arithmetic(tower=True) == ["bfloat16-products", "bfloat16-attention", *amx]
    int8 = replace(paired, bfloat16_matmul=False).for_quantization("int8")
    assert int8.arithmetic(tower=True) == ["int8-products", "int8-attention"]
    assert int8.arithmetic(tower=False) == ["int8-products", "bfloat16-attention", *amx]


def test_torch_and_the_c_kernels_can_share_the_amx_registers(paired):
    layer, x, square = (
        Linear(paired, torch.randn(8, 64)),
        torch.randn(40, 64),
        torch.randn(200, 200).bfloat16(),
    )
    ours, torchs = layer(x), square @ square
    assert torch.equal(layer(x), ours) and torch.equal(square @ square, torchs)


def test_a_cpu_without_bfloat16_instructions_runs_bfloat16_in_plain_torch(fast, monkeypatch):
    monkeypatch.setattr(native, "library", lambda: fast.kernels)
    backend = choose_backend("cpu", "bfloat16", threads=1)
    expected = (fast.kernels, torch.float32) if fast.kernels.multiplies_bfloat16() else (None, torch.bfloat16)
    assert (backend.kernels, backend.dtype) == expected
    assert choose_backend("cpu", "bfloat16", kernels=False, threads=1).dtype == torch.bfloat16
