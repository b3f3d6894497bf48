"""The gated delta-net in Triton: one fused recurrent kernel for decode, and the chunked form for prefill.

The kernels read query lengths on the device, so one CUDA graph serves any mix of lengths.
A token's input row is WIDTH long: CHANNELS of queries, keys and values, then the gate z.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_core.compute.delta_net_layout import L2_EPSILON, DeltaNetShape, DeltaNetWeights, States
from chiasm_core.compute.gpu.triton_attention import side
from chiasm_core.compute.metadata import StateMetadata

SHORT = tl.constexpr(8)  # queries up to this long, such as a decode with its draft, run token by token
LEVELS = tl.constexpr(5)
CHUNK = tl.constexpr(1 << LEVELS.value)
UNIT_EPSILON = tl.constexpr(L2_EPSILON)
SCAN_COLUMNS = 32


@triton.jit
def read_inputs(
    rows: tl.tensor,
    history: tl.tensor,
    slot: tl.tensor,
    position: tl.tensor,
    channel: tl.tensor,
    wanted: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Loads channels at positions of a query. Negative positions read the convolution's history."""
    new = tl.load(rows + position.to(tl.int64) * WIDTH + channel, wanted & (position >= 0), 0.0)
    row = (slot + 1) * (TAPS - 1) + position
    return new.to(tl.float32) + tl.load(
        history + row * CHANNELS + channel, wanted & (position < 0) & (slot >= 0), 0.0
    )


@triton.jit
def convolve(
    rows: tl.tensor,
    history: tl.tensor,
    slot: tl.tensor,
    conv: tl.tensor,
    position: tl.tensor,
    live: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """The causal convolution and SiLU. Zero where a position is not `live` or a channel not `inside`."""
    total = tl.where(live & inside, 0.0, 0.0)
    for tap in tl.static_range(TAPS):
        x = read_inputs(
            rows, history, slot, position + tap + 1 - TAPS, channel, live & inside, WIDTH, CHANNELS, TAPS
        )
        total += x * tl.load(conv + tap * CHANNELS + channel, inside, 0.0)
    return total * tl.sigmoid(total)


@triton.jit
def l2_normalise(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + UNIT_EPSILON)


@triton.jit
def read_gates(
    b: tl.tensor, live: tl.tensor, rate: tl.tensor, dt_bias: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns beta and the log of the decay. Both are 0 where not `live`, so the state is unchanged."""
    beta = tl.sigmoid(tl.load(b, live, 0.0).to(tl.float32))
    x = tl.load(b + HEADS, live, 0.0).to(tl.float32) + dt_bias
    small = tl.exp(-tl.abs(x))
    log1p = tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.where(live, beta, 0.0), tl.where(live, -rate * (tl.maximum(x, 0.0) + log1p), 0.0)


@triton.jit
def gated_norm(
    x: tl.tensor,
    z: tl.tensor,
    weight: tl.tensor,
    EPSILON: tl.constexpr,
    SIGMOID_GATE: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    z = z.to(tl.float32)
    gate = tl.sigmoid(z) if SIGMOID_GATE else z * tl.sigmoid(z)
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / DIM + EPSILON) * weight * gate


@triton.jit
def find_chunk(starts: tl.tensor, sequences: tl.tensor, chunk: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A chunk's sequence and first position. Sequence s numbers its chunks from starts[s] // CHUNK + s."""
    low = tl.full([], 0, tl.int32)
    high = low + sequences
    while high - low > 1:
        middle = (low + high) // 2
        before = tl.load(starts + middle) // CHUNK + middle <= chunk
        low, high = tl.where(before, middle, low), tl.where(before, high, middle)
    return low, (chunk - tl.load(starts + low) // CHUNK - low) * CHUNK


@triton.jit
def step_kernel(
    projected: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    matrices: tl.tensor,
    history: tl.tensor,
    starts: tl.tensor,
    state_in: tl.tensor,
    state_out: tl.tensor,
    conv: tl.tensor,
    rates: tl.tensor,
    dt_bias: tl.tensor,
    norm: tl.tensor,
    EPSILON: tl.constexpr,
    SIGMOID_GATE: tl.constexpr,
    DECODE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """One value head of one sequence: saves its convolution history, and runs it whole if it is SHORT."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    start = tl.load(starts + sequence).to(tl.int64)
    # With a constant length the compiler removes the loop, and frees its registers.
    length = tl.full([], 1, tl.int32) if DECODE else (tl.load(starts + sequence + 1) - start).to(tl.int32)
    slot, kept = tl.load(state_in + sequence).to(tl.int64), tl.load(state_out + sequence).to(tl.int64)
    rows = projected + start * WIDTH
    d, e = tl.arange(0, KEYS), tl.arange(0, VALUES)
    in_key, in_value = d < KEY_DIM, e < VALUE_DIM
    query_at = head // GROUP * KEY_DIM + d
    key_at = HEADS // GROUP * KEY_DIM + query_at
    value_at = 2 * (HEADS // GROUP) * KEY_DIM + head * VALUE_DIM + e

    keeps_keys = in_key & (kept >= 0) & (head % GROUP == 0)
    keeps_values = in_value & (kept >= 0)
    for row in tl.static_range(TAPS - 1):
        back, target = length + row + 1 - TAPS, history + (kept * (TAPS - 1) + row) * CHANNELS
        last_query = read_inputs(rows, history, slot, back, query_at, keeps_keys, WIDTH, CHANNELS, TAPS)
        last_key = read_inputs(rows, history, slot, back, key_at, keeps_keys, WIDTH, CHANNELS, TAPS)
        last_value = read_inputs(rows, history, slot, back, value_at, keeps_values, WIDTH, CHANNELS, TAPS)
        tl.store(target + query_at, last_query, keeps_keys)
        tl.store(target + key_at, last_key, keeps_keys)
        tl.store(target + value_at, last_value, keeps_values)
    if length > SHORT:
        return

    cell = (head * KEY_DIM + d[:, None]) * VALUE_DIM + e[None, :]
    in_matrix = in_key[:, None] & in_value[None, :]
    matrix = tl.load(matrices + slot * (HEADS * KEY_DIM * VALUE_DIM) + cell, in_matrix & (slot >= 0), 0.0)
    rate, bias, weight = tl.load(rates + head), tl.load(dt_bias + head), tl.load(norm + e, in_value, 0.0)
    for index in range(length):
        position = tl.full([], index, tl.int32)
        live = position < length
        q = l2_normalise(
            convolve(rows, history, slot, conv, position, live, query_at, in_key, WIDTH, CHANNELS, TAPS)
        )
        k = l2_normalise(
            convolve(rows, history, slot, conv, position, live, key_at, in_key, WIDTH, CHANNELS, TAPS)
        )
        v = convolve(rows, history, slot, conv, position, live, value_at, in_value, WIDTH, CHANNELS, TAPS)
        beta, log_decay = read_gates(gates + (start + position) * 2 * HEADS + head, live, rate, bias, HEADS)
        matrix *= tl.exp(log_decay)
        matrix += k[:, None] * (beta * (v - tl.sum(matrix * k[:, None], 0)))[None, :]
        mixed = tl.sum(matrix * q[:, None], 0) * KEY_DIM**-0.5
        z = tl.load(rows + position * WIDTH + CHANNELS + head * VALUE_DIM + e, in_value, 0.0)
        result = gated_norm(mixed, z, weight, EPSILON, SIGMOID_GATE, VALUE_DIM).to(out.dtype.element_ty)
        tl.store(out + ((start + position) * HEADS + head) * VALUE_DIM + e, result, in_value)
    tl.store(matrices + kept * (HEADS * KEY_DIM * VALUE_DIM) + cell, matrix, in_matrix & (kept >= 0))


@triton.jit
def invert(lower: tl.tensor) -> tl.tensor:
    """(I + lower)^-1, by doubling diagonal blocks. A power series would lose precision to cancellation."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, 0.0) - tl.where((i ^ j) == 1, lower, 0.0)
    for level in tl.static_range(1, LEVELS):
        joining = tl.where((i ^ j) >> level == 1, lower, 0.0)
        inverse -= tl.dot(
            tl.dot(inverse, joining, input_precision="tf32x3"), inverse, input_precision="tf32x3"
        )
    return inverse


@triton.jit(do_not_specialize=["sequences"])
def chunk_kernel(
    projected: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    probes: tl.tensor,
    scores: tl.tensor,
    decays: tl.tensor,
    history: tl.tensor,
    starts: tl.tensor,
    state_in: tl.tensor,
    sequences: tl.tensor,
    conv: tl.tensor,
    rates: tl.tensor,
    dt_bias: tl.tensor,
    PRECISION: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """The work of one head's chunk that does not depend on S, the state before the chunk.

    The chunk's updates are X = U - W S, its outputs Q S + scores X, and its new state decay S + K'X.
    U is stored in `out`, and `probes` is [tokens, heads, W and Q and K, key_dim].
    """
    chunk, head = tl.program_id(0), tl.program_id(1)
    sequence, first = find_chunk(starts, sequences, chunk)
    start = tl.load(starts + sequence).to(tl.int64)
    length = tl.load(starts + sequence + 1) - start
    if (length <= SHORT) | (first >= length):
        return
    slot, rows = tl.load(state_in + sequence).to(tl.int64), projected + start * WIDTH
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    d, e = tl.arange(0, KEYS)[None, :], tl.arange(0, VALUES)[None, :]
    position = (first + i).to(tl.int64)
    live, in_key, in_value = position < length, d < KEY_DIM, e < VALUE_DIM
    query_at = head // GROUP * KEY_DIM + d
    key_at = HEADS // GROUP * KEY_DIM + query_at
    value_at = 2 * (HEADS // GROUP) * KEY_DIM + head * VALUE_DIM + e

    b = gates + (start + position) * 2 * HEADS + head
    beta, log_decay = read_gates(b, live, tl.load(rates + head), tl.load(dt_bias + head), HEADS)
    # The decay from token j to token i, summed afresh for each j as in plain torch.
    between = tl.where(i >= j, tl.exp(tl.cumsum(tl.where(i > j, log_decay, 0.0), 0)), 0.0)
    since_start = tl.exp(tl.cumsum(log_decay, 0))
    until_end = tl.sum(tl.where(i == CHUNK - 1, between, 0.0), 0)[:, None]
    tl.store(decays + chunk * HEADS + head, tl.exp(tl.sum(log_decay)))

    narrow: tl.constexpr = out.dtype.element_ty
    row = (start + position) * HEADS + head
    probe = probes + row * 3 * KEY_DIM + d
    k = l2_normalise(
        convolve(rows, history, slot, conv, position, live, key_at, in_key, WIDTH, CHANNELS, TAPS)
    )
    overlaps = beta * between * tl.dot(k, tl.trans(k), input_precision=PRECISION)
    inverse = invert(tl.where(i > j, overlaps, 0.0))
    tl.store(
        probe, tl.dot(inverse, beta * since_start * k, input_precision=PRECISION).to(narrow), live & in_key
    )
    tl.store(probe + 2 * KEY_DIM, (until_end * k).to(narrow), live & in_key)

    q = l2_normalise(
        convolve(rows, history, slot, conv, position, live, query_at, in_key, WIDTH, CHANNELS, TAPS)
    )
    q *= KEY_DIM**-0.5
    tl.store(probe + KEY_DIM, (since_start * q).to(narrow), live & in_key)
    seen = between * tl.dot(q, tl.trans(k), input_precision=PRECISION)
    tl.store(scores + row * CHUNK + j, seen.to(narrow), live)

    v = convolve(rows, history, slot, conv, position, live, value_at, in_value, WIDTH, CHANNELS, TAPS)
    tl.store(
        out + row * VALUE_DIM + e,
        tl.dot(inverse, beta * v, input_precision=PRECISION).to(narrow),
        live & in_value,
    )


@triton.jit
def scan_kernel(
    out: tl.tensor,
    probes: tl.tensor,
    scores: tl.tensor,
    decays: tl.tensor,
    matrices: tl.tensor,
    starts: tl.tensor,
    state_in: tl.tensor,
    state_out: tl.tensor,
    PRECISION: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Carries some columns of one head's S through a sequence's chunks. Outputs replace U in `out`."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if end - start <= SHORT:
        return
    slot, kept = tl.load(state_in + sequence).to(tl.int64), tl.load(state_out + sequence).to(tl.int64)
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    d, e = tl.arange(0, KEYS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    cell = (head * KEY_DIM + d[:, None]) * VALUE_DIM + e
    in_matrix = (d[:, None] < KEY_DIM) & (e < VALUE_DIM)
    matrix = tl.load(matrices + slot * (HEADS * KEY_DIM * VALUE_DIM) + cell, in_matrix & (slot >= 0), 0.0)
    for first in range(start, end, CHUNK):
        live, row = first + i < end, (first + i).to(tl.int64) * HEADS + head
        probe, in_key = probes + row * 3 * KEY_DIM + d[None, :], live & (d[None, :] < KEY_DIM)
        target, in_value = out + row * VALUE_DIM + e, live & (e < VALUE_DIM)
        w = tl.load(probe, in_key, 0.0).to(tl.float32)
        written = tl.load(target, in_value, 0.0).to(tl.float32) - tl.dot(w, matrix, input_precision=PRECISION)
        q = tl.load(probe + KEY_DIM, in_key, 0.0).to(tl.float32)
        seen = tl.load(scores + row * CHUNK + j, live, 0.0).to(tl.float32)
        mixed = tl.dot(seen, written, tl.dot(q, matrix, input_precision=PRECISION), input_precision=PRECISION)
        tl.store(target, mixed.to(out.dtype.element_ty), in_value)
        k = tl.load(probe + 2 * KEY_DIM, in_key, 0.0).to(tl.float32)
        matrix *= tl.load(decays + (first // CHUNK + sequence) * HEADS + head)
        matrix = tl.dot(tl.trans(k), written, matrix, input_precision=PRECISION)
    tl.store(matrices + kept * (HEADS * KEY_DIM * VALUE_DIM) + cell, matrix, in_matrix & (kept >= 0))


@triton.jit(do_not_specialize=["sequences"])
def norm_kernel(
    projected: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    sequences: tl.tensor,
    norm: tl.tensor,
    EPSILON: tl.constexpr,
    SIGMOID_GATE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """The gated norm of one head's chunk, in position."""
    sequence, first = find_chunk(starts, sequences, tl.program_id(0))
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if end - start <= SHORT:
        return
    token = (start + first + tl.arange(0, CHUNK)[:, None]).to(tl.int64)
    head, e = tl.program_id(1), tl.arange(0, VALUES)[None, :]
    target, wanted = out + (token * HEADS + head) * VALUE_DIM + e, (token < end) & (e < VALUE_DIM)
    mixed = tl.load(target, wanted, 0.0).to(tl.float32)
    z = tl.load(projected + token * WIDTH + CHANNELS + head * VALUE_DIM + e, wanted, 0.0)
    result = gated_norm(mixed, z, tl.load(norm + e, e < VALUE_DIM, 0.0), EPSILON, SIGMOID_GATE, VALUE_DIM)
    tl.store(target, result.to(out.dtype.element_ty), wanted)


def triton_delta_net(
    sizes: DeltaNetShape,
    weights: DeltaNetWeights,
    projected: Tensor,
    gates: Tensor,
    states: States,
    metadata: StateMetadata,
    run_prefills: Callable[[Tensor], None] | None = None,
) -> Tensor:
    """`run_prefills`, which takes the output, replaces `chunk_kernel` and `scan_kernel`."""
    tokens, sequences, heads = len(projected), len(metadata.state_in), sizes.value_heads
    out = projected.new_empty(tokens, sizes.value_width)
    matrices, history = states
    slots = (metadata.query_starts, metadata.state_in, metadata.state_out)
    learned = (weights.conv, weights.rates, weights.dt_bias)
    row = (sizes.projected_width, sizes.channels)
    dims = (sizes.key_dim, sizes.value_dim, side(sizes.key_dim))
    constants = (*row, sizes.conv_width, heads, heads // sizes.key_heads, *dims, side(sizes.value_dim))
    step_kernel[sequences, heads](
        *(projected, gates, out, matrices, history, *slots, *learned, weights.norm),
        *(weights.epsilon, sizes.sigmoid_gate, tokens == sequences and not metadata.some_empty, *constants),
        num_warps=8,
    )
    if tokens - sequences < SHORT.value and not metadata.some_empty:  # no query can be longer than SHORT
        return out

    chunks = tokens // CHUNK.value + sequences
    if run_prefills:
        run_prefills(out)
    else:
        probes = out.new_empty(tokens, heads, 3, sizes.key_dim)
        scores = out.new_empty(tokens, heads, CHUNK.value)
        decays = matrices.new_empty(chunks, heads)
        precision = "tf32x3" if out.dtype == torch.float32 else "tf32"
        chunk_kernel[chunks, heads](
            *(
                projected,
                gates,
                out,
                probes,
                scores,
                decays,
                history,
                metadata.query_starts,
                metadata.state_in,
            ),
            *(sequences, *learned, precision, *constants),
            num_warps=8,
        )
        scan_kernel[sequences, heads, triton.cdiv(sizes.value_dim, SCAN_COLUMNS)](
            out, probes, scores, decays, matrices, *slots, precision, heads, *dims, SCAN_COLUMNS, num_stages=1
        )
    norm_kernel[chunks, heads](
        *(projected, out, metadata.query_starts, sequences, weights.norm),
        *(weights.epsilon, sizes.sigmoid_gate, *row, heads, sizes.value_dim, side(sizes.value_dim)),
    )
    return out
