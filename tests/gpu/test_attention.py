from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from chiasm_core.compute.attention import attend_within
from chiasm_core.compute.gpu.device_metadata import (
    DeviceMetadata,
    pack,
    padded,
    split_decodes,
    upload_metadata,
)
from chiasm_core.compute.metadata import AttentionMetadata
from chiasm_decoder.model.operations.plain import attend_gathered, make_groups

CHUNKS = [(130, 131), (45, 85), (0, 1), (0, 3)]  # each sequence's new tokens
SPAN = (50, 75)  # bidirectional, in the second


def paged(window):
    """Metadata over shuffled blocks, and each sequence's slots."""
    tables = np.random.default_rng(0).permutation(36).reshape(4, 9).astype(np.int32)
    slots = (tables[:, :, None] * 16 + np.arange(16)).reshape(4, -1)
    positions = np.concatenate([np.arange(*chunk) for chunk in CHUNKS])
    lengths = [end - start for start, end in CHUNKS]
    sequences = np.repeat(np.arange(4), lengths)
    last = np.where((sequences == 1) & (positions >= SPAN[0]) & (positions < SPAN[1]), SPAN[1], positions + 1)
    first = np.maximum(0, positions - window + 1)
    for table, (start, _) in zip(tables, CHUNKS, strict=True):
        table[: max(0, start - window + 1) // 16] = -1
    return AttentionMetadata(
        np.cumsum([0, *lengths]), tables, slots[sequences, positions], first, last
    ), slots[sequences]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "dtype"),
    [
        (6, 2, 12, 999, torch.float32),
        (2, 2, 72, 20, torch.float32),
        (2, 1, 256, 70, torch.float16),
        (8, 1, 512, 999, torch.float16),
        (20, 1, 16, 1, torch.float32),
        (8, 2, 128, 999, torch.bfloat16),
    ],
)
def test_each_token_attends_to_its_keys_and_reads_no_other_slot(
    fast, narrow_floats, heads, kv_heads, dim, window, dtype
):
    from chiasm_core.compute.gpu.triton_attention import attend, default_tile

    torch.manual_seed(0)
    metadata, slots = paged(window)
    seen = [
        row[first:last]
        for row, first, last in zip(slots, metadata.key_starts, metadata.key_ends, strict=True)
    ]
    cache = torch.full((2, 36 * 16, kv_heads, dim), torch.nan, dtype=dtype)
    written = np.unique(np.concatenate(seen))
    cache[:, written] = torch.randn(2, len(written), kv_heads, dim).to(dtype)
    queries = torch.randn(len(seen) + 2, heads, dim).to(dtype)
    expected = torch.zeros(queries.shape)  # the last two are padding
    for token, own in enumerate(seen):
        keys, values = cache[:, own].float().repeat_interleave(heads // kv_heads, 2)
        weights = (torch.einsum("hd,khd->hk", queries[token].float(), keys) * 0.2).softmax(1)
        expected[token] = torch.einsum("hk,khd->hd", weights, values)

    packed, sizes = pack(padded(metadata, 6), default_tile(heads // kv_heads, dim, dtype).tokens, 3)
    got = attend(
        fast.upload(queries), *fast.upload(cache), DeviceMetadata.over(fast.upload(packed), sizes), 0.2
    )
    tolerance = max(1e-5, 4 * torch.finfo(dtype).eps)
    torch.testing.assert_close(got.float().cpu(), expected.flatten(1), atol=tolerance, rtol=tolerance)


def test_unequal_tiles_attend_only_to_themselves(fast):
    lengths = [70, 1, 9]
    qkv = fast.to_device(torch.randn(80, 3, 2, 20, generator=torch.Generator().manual_seed(0)))
    expected = attend_within(replace(fast, triton=False), qkv, lengths)
    torch.testing.assert_close(attend_within(fast, qkv, lengths), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("shares", [1, 5])
def test_decode_attention_gives_the_same_result_with_and_without_split_keys(fast, shares):
    from chiasm_core.compute.gpu.attention_plan import dummy_metadata
    from chiasm_core.compute.gpu.triton_attention import attend

    metadata = dummy_metadata([(0, 1), (199, 200), (159, 160)])
    metadata.key_starts[2] = 21
    queries, cache = fast.to_device(torch.randn(3, 2, 16)), fast.to_device(torch.randn(2, 624, 1, 16))
    packed, sizes = pack(metadata, 1, shares, (4, 0))
    jobs = DeviceMetadata.over(fast.upload(packed), sizes)
    assert int(jobs.merges[2::3].sum()) == (6 if shares > 1 else 0)
    expected = attend_gathered(queries, cache, make_groups(metadata, fast.device), 0.2)
    torch.testing.assert_close(attend(queries, *cache, jobs, 0.2), expected, atol=1e-5, rtol=1e-4)


def test_one_long_sequence_among_many_is_split_and_its_jobs_always_fit_a_graph():
    def split(keys, shares):
        return split_decodes(np.arange(len(keys))[:, None].repeat(3, 1), keys, shares)

    keys = np.array([*[1000] * 32, 100_000])
    jobs, merges = split(keys, 66)
    assert merges.tolist() == [[32, 0, 50]]
    assert (keys[jobs[:, 1]] / jobs[:, 4]).max() == 2000
    random = np.random.default_rng(0)
    for _ in range(200):
        keys, shares = random.lognormal(6, 2, random.integers(40)).astype(int), random.integers(1, 300)
        jobs, merges = split(keys, shares)
        assert len(jobs) <= len(keys) + shares and len(merges) <= shares
        assert sorted(jobs[jobs[:, 3] == 0, 1]) == list(range(len(keys)))


@pytest.mark.parametrize("seed", range(4))
def test_prefill_attention_masks_correctly_with_windows_and_bidirectional_spans(fast, seed):
    from chiasm_core.compute.gpu.attention_plan import dummy_metadata
    from chiasm_core.compute.gpu.triton_attention import Tile, attend

    random = np.random.default_rng(seed)
    start, tokens, window = random.integers(60, 100), random.integers(2, 30), (999, 70, 37, 5)[seed]
    metadata = dummy_metadata([(start, start + tokens)])
    metadata.key_starts[:] = np.maximum(metadata.key_ends - window, 0)
    metadata.key_ends[tokens // 3 : tokens // 2] = metadata.key_ends[tokens // 2]
    queries, cache = fast.to_device(torch.randn(tokens, 2, 16)), fast.to_device(torch.randn(2, 144, 1, 16))
    got = attend(queries, *cache, upload_metadata(fast, metadata, 8), 0.2, prefill_tile=Tile(8, 16, 4, 2))
    expected = attend_gathered(queries, cache, make_groups(metadata, fast.device), 0.2)
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-4)


@pytest.fixture
def flash(fast, request):
    """A CPU's torch has the operator's signature, and no kernel for it."""
    calls = []

    def forward(q, k, v, starts, key_starts, queries, keys, dropout, causal, debug, *, scale):
        calls.append((queries, keys))
        seen = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if request.param else 0)
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        mixed = F.scaled_dot_product_attention(
            *heads_first, seen if causal else None, scale=scale, enable_gqa=True
        )
        return mixed.transpose(1, 2), q, q, q, q

    if fast.device.type == "cuda":
        pytest.skip("a GPU checks the real kernel at start")
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        yield calls


@pytest.mark.parametrize("flash", [True, False], ids=["right", "misaligned"], indirect=True)
def test_flash_attention_gets_only_long_causal_prefills_and_only_if_it_is_correct(
    fast, flash, timed, monkeypatch, request
):
    from chiasm_core.compute.gpu import attention_plan

    monkeypatch.setattr(attention_plan, "LONG", 8)
    timed(lambda name: 1 if name == "FlashAttention" else 2)
    default = attention_plan.default_tile(2, 16, torch.float32)
    plan = attention_plan.Plan(default, default, replace(default, tokens=64))
    metadata = attention_plan.dummy_metadata([(5, 6), (20, 40), (0, 3), (0, 12), (0, 12)])
    metadata.key_ends[-4:], metadata.key_starts[-13] = 12, 1  # a span, and a window
    plans = {"Triton": plan, "FlashAttention": replace(plan, flash=True)}
    chosen = attention_plan.fastest_plan(fast, "a test", (2, 1, 16), metadata, plans)
    assert chosen.flash == request.node.callspec.params["flash"]
    assert flash == [(20, 40)]


def test_autotuning_tries_every_attention_tile_and_each_passes_its_check(fast, timed, monkeypatch):
    from chiasm_core.compute.gpu import attention_plan

    monkeypatch.setattr(attention_plan, "LONG", 8)
    monkeypatch.setattr(attention_plan, "CONTEXT", 24)
    monkeypatch.setattr(attention_plan, "processors", lambda _: 0)
    tried = timed(lambda name: 1 if "keys=128" in name else 2)
    plan = attention_plan.plan_for.__wrapped__(fast, 1, 1, 16)
    assert list(map(len, tried)) == [4, 6]
    assert (plan.decodes.keys, plan.short.keys, plan.long.keys) == (128, 64, 128)
