"""Runs a delta-net's prefills on the chunked kernels of fla-core (flash-linear-attention).

Chiasm's own kernels still run the step's short queries, save the convolution's history and apply the norm.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.delta_net_layout import DeltaNetShape, DeltaNetWeights, States
from chiasm_core.compute.gpu.triton_attention import side
from chiasm_core.compute.gpu.triton_delta_net import SHORT, convolve, l2_normalise, read_gates
from chiasm_core.compute.metadata import StateMetadata

CHUNK = 64  # fla's


@dataclass(frozen=True)
class Prefills:
    """A step's queries that are longer than SHORT, laid end to end. All int64, on the device."""

    tokens: Tensor  # each one's index in the step
    starts: Tensor  # [prefills + 1]
    chunks: Tensor  # [chunks, 2] a prefill, and a chunk of it. fla would wait for the device to make these.
    state_in: Tensor
    saved: Tensor  # the prefills whose last state is kept
    state_out: Tensor  # of those


@lru_cache(1)  # every layer of a step has the same metadata
def prefills_of(backend: Backend, metadata: StateMetadata) -> Prefills | None:
    query_starts, state_in, state_out = metadata.on_host
    lengths = np.diff(query_starts)
    if not (is_long := lengths > SHORT.value).any():
        return None
    chunks = [(n, chunk) for n, length in enumerate(lengths[is_long]) for chunk in range(-(-length // CHUNK))]
    tokens, starts = np.flatnonzero(is_long.repeat(lengths)), np.cumsum([0, *lengths[is_long]])
    saved = np.flatnonzero(state_out[is_long] >= 0)
    arrays = tokens, starts, chunks, state_in[is_long], saved, state_out[is_long][saved]
    return Prefills(*(backend.upload(np.array(array, np.int64)) for array in arrays))


@triton.jit
def inputs_kernel(
    projected: tl.tensor,
    gates: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    log_decays: tl.tensor,
    betas: tl.tensor,
    history: tl.tensor,
    tokens: tl.tensor,
    starts: tl.tensor,
    chunks: tl.tensor,
    state_in: tl.tensor,
    conv: tl.tensor,
    rates: tl.tensor,
    dt_bias: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """The convolution, norms and gates of one value head's chunk, in the layout that fla takes."""
    prefill, head = tl.load(chunks + 2 * tl.program_id(0)), tl.program_id(1)
    position = tl.load(chunks + 2 * tl.program_id(0) + 1) * CHUNK + tl.arange(0, CHUNK)[:, None]
    start, slot = tl.load(starts + prefill), tl.load(state_in + prefill)
    target, first_token = start + position, tl.load(tokens + start)
    live, rows = target < tl.load(starts + prefill + 1), projected + first_token * WIDTH
    d, e = tl.arange(0, KEYS)[None, :], tl.arange(0, VALUES)[None, :]
    KEY_WIDTH: tl.constexpr = HEADS // GROUP * KEY_DIM
    narrow: tl.constexpr = values.dtype.element_ty

    b = gates + (first_token + position) * 2 * HEADS + head
    beta, log_decay = read_gates(b, live, tl.load(rates + head), tl.load(dt_bias + head), HEADS)
    tl.store(betas + target * HEADS + head, beta.to(narrow), live)
    tl.store(log_decays + target * HEADS + head, log_decay, live)
    at, inside = 2 * KEY_WIDTH + head * VALUE_DIM + e, e < VALUE_DIM
    v = convolve(rows, history, slot, conv, position, live, at, inside, WIDTH, CHANNELS, TAPS)
    tl.store(values + (target * HEADS + head) * VALUE_DIM + e, v.to(narrow), live & inside)
    if head % GROUP == 0:
        own, in_key = head // GROUP * KEY_DIM + d, d < KEY_DIM
        q = convolve(rows, history, slot, conv, position, live, own, in_key, WIDTH, CHANNELS, TAPS)
        tl.store(queries + target * KEY_WIDTH + own, l2_normalise(q).to(narrow), live & in_key)
        k = convolve(
            rows, history, slot, conv, position, live, KEY_WIDTH + own, in_key, WIDTH, CHANNELS, TAPS
        )
        tl.store(keys + target * KEY_WIDTH + own, l2_normalise(k).to(narrow), live & in_key)


def fla_prefills(
    backend: Backend,
    sizes: DeltaNetShape,
    weights: DeltaNetWeights,
    projected: Tensor,
    gates: Tensor,
    states: States,
    metadata: StateMetadata,
    out: Tensor,
) -> None:
    """Writes the long queries' states, and their rows of `out` as they are before the gated norm."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    if not (prefills := prefills_of(backend, metadata)):
        return
    tokens, heads = len(prefills.tokens), sizes.value_heads
    queries, keys = (out.new_empty(1, tokens, sizes.key_heads, sizes.key_dim) for _ in range(2))
    values, betas = out.new_empty(1, tokens, heads, sizes.value_dim), out.new_empty(1, tokens, heads)
    inputs = queries, keys, values, torch.empty_like(betas, dtype=torch.float32), betas
    inputs_kernel[len(prefills.chunks), heads](
        *(projected, gates, *inputs, states.history),
        *(prefills.tokens, prefills.starts, prefills.chunks, prefills.state_in),
        *(weights.conv, weights.rates, weights.dt_bias),
        *(sizes.projected_width, sizes.channels, sizes.conv_width, heads, heads // sizes.key_heads),
        *(sizes.key_dim, sizes.value_dim, side(sizes.key_dim), side(sizes.value_dim), CHUNK),
        num_warps=8,
    )
    before = states.matrices.index_select(0, prefills.state_in.clamp(min=0))
    mixed, after = chunk_gated_delta_rule(
        *inputs,
        initial_state=before.masked_fill_(prefills.state_in.view(-1, 1, 1, 1) < 0, 0),
        output_final_state=True,
        cu_seqlens=prefills.starts,
        chunk_indices=prefills.chunks,
    )
    out.index_copy_(0, prefills.tokens, mixed.view(tokens, -1))
    states.matrices.index_copy_(0, prefills.state_out, after.index_select(0, prefills.saved))
