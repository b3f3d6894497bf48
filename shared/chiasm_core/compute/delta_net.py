"""The gated delta-net between its input and output projections: convolution, delta rule and gated norm.

Each value head keeps a state matrix S. A token decays S, adds k (beta (v - S'k))' to it, and reads S'q.
The plain torch implementation here is the reference for the C and Triton kernels.
"""

import ctypes
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.cpu import native
from chiasm_core.compute.delta_net_layout import L2_EPSILON, DeltaNetShape, DeltaNetWeights, States
from chiasm_core.compute.metadata import StateMetadata

CHUNK = 64
FLA_TOKENS = 512  # a smaller step would not hide the host's time in launching fla's kernels


def new_states(backend: Backend, sizes: DeltaNetShape, slots: int) -> States:
    """An uninitialised pool of recurrent states. On a CPU, a slot takes memory only once it is written."""
    matrix: tuple[int, ...] = (sizes.key_dim, sizes.value_dim)
    if backend.kernels:
        panel = 2 * backend.kernels.lanes()
        matrix = (-(-sizes.value_dim // panel), sizes.key_dim, panel)
    shapes = [(slots, sizes.value_heads, *matrix), (slots, sizes.conv_width - 1, sizes.channels)]
    return States(*(torch.empty(shape, dtype=torch.float32, device=backend.device) for shape in shapes))


def delta_net(
    backend: Backend,
    sizes: DeltaNetShape,
    weights: DeltaNetWeights,
    projected: Tensor,  # [tokens, projected_width]
    gates: Tensor,  # [tokens, 2 * value_heads] b, then a
    states: States,
    metadata: StateMetadata,
    with_fla: bool | None = None,  # for prefills on a GPU. None leaves it to the autotuner.
) -> Tensor:
    """The output, [tokens, value_width], for concatenated sequences of which none is empty.

    A step must not write a slot that it reads. So a step can be retried, and a snapshot is just a kept slot.
    """
    for x, width in ((projected, sizes.projected_width), (gates, 2 * sizes.value_heads)):
        if x.shape != (len(projected), width) or x.dtype != backend.dtype:
            raise ValueError(f"A delta-net's input of width {width} got {x.dtype} {tuple(x.shape)}.")
    projected, gates = projected.contiguous(), gates.contiguous()
    if backend.triton:
        from chiasm_core.compute.gpu.delta_net_tuning import prefers_fla  # CPU installs have no Triton
        from chiasm_core.compute.gpu.fla_delta_net import fla_prefills
        from chiasm_core.compute.gpu.triton_delta_net import triton_delta_net

        if with_fla is None and metadata.on_host:  # the startup check's first step tunes
            with_fla = prefers_fla(backend, sizes, delta_net) and len(projected) > FLA_TOKENS
        given = sizes, weights, projected, gates, states, metadata
        return triton_delta_net(*given, partial(fla_prefills, backend, *given) if with_fla else None)
    out = projected.new_empty(len(projected), sizes.value_width)
    if backend.kernels:
        learned = weights.conv, weights.rates, weights.dt_bias, weights.norm
        slots = metadata.query_starts, metadata.state_in, metadata.state_out
        pointers = map(native.pointer, (*learned, *states, *slots, projected, gates, out))
        step = native.DeltaStep(*pointers, len(metadata.state_in), *vars(sizes).values(), weights.epsilon)
        backend.kernels.delta_net(ctypes.byref(step))
        return out

    lengths = metadata.query_starts.diff()
    for length in lengths.unique().tolist():  # sequences of one query length run together
        members = lengths == length
        tokens = metadata.query_starts[:-1][members, None] + torch.arange(length, device=out.device)
        state_in, state_out = metadata.state_in[members], metadata.state_out[members]
        matrices, history = read(states.matrices, state_in), read(states.history, state_in)
        for chunk in tokens.split(CHUNK, 1):
            inputs = projected[chunk].float(), gates[chunk].float()
            mixed, matrices, history = advance(sizes, weights, *inputs, matrices, history)
            out[chunk] = mixed.to(out.dtype)
        write(states.matrices, state_out, matrices)
        write(states.history, state_out, history)
    return out


def read(pool: Tensor, slots: Tensor) -> Tensor:
    return torch.stack([pool[slot] if slot >= 0 else torch.zeros_like(pool[0]) for slot in slots.tolist()])


def write(pool: Tensor, slots: Tensor, states: Tensor) -> None:
    for slot, state in zip(slots.tolist(), states, strict=True):
        if slot >= 0:
            pool[slot] = state


def advance(
    sizes: DeltaNetShape,
    weights: DeltaNetWeights,
    projected: Tensor,
    gates: Tensor,
    matrices: Tensor,
    history: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs one chunk of [sequences, tokens, ...]. Returns the outputs, and the new matrices and history."""
    tokens = projected.shape[1]
    inputs, z = projected.split([sizes.channels, sizes.value_width], -1)
    b, a = gates.chunk(2, -1)
    inputs = torch.cat([history, inputs], 1)
    convolved = inputs[:, :tokens] * weights.conv[0]
    for tap in range(1, sizes.conv_width):
        convolved.addcmul_(inputs[:, tap : tap + tokens], weights.conv[tap])
    queries, keys, values = F.silu(convolved).split([sizes.key_width, sizes.key_width, sizes.value_width], -1)
    queries = l2_normalise(sizes, queries) * sizes.key_dim**-0.5
    keys = l2_normalise(sizes, keys)
    values = values.unflatten(-1, (sizes.value_heads, -1))
    log_decay = -weights.rates * F.softplus(a + weights.dt_bias)
    by_head = [x.transpose(1, 2) for x in (queries, keys, values, log_decay, b.sigmoid())]
    mixed, matrices = delta_rule(matrices, *by_head)
    normed = F.rms_norm(mixed.transpose(1, 2), [sizes.value_dim], weights.norm, weights.epsilon)
    gate = z.sigmoid() if sizes.sigmoid_gate else F.silu(z)
    return normed.flatten(2) * gate, matrices, inputs[:, tokens:]


def l2_normalise(sizes: DeltaNetShape, x: Tensor) -> Tensor:
    """Scales each query or key head to unit length, and repeats it for its value heads."""
    x = x.unflatten(-1, (sizes.key_heads, -1))
    x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPSILON)
    return x.repeat_interleave(sizes.value_heads // sizes.key_heads, -2)


def delta_rule(
    matrices: Tensor, queries: Tensor, keys: Tensor, values: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """The chunked delta rule, on tensors of [sequences, heads, tokens, ...]. Returns the outputs and new S.

    Each token's update depends on those of earlier tokens, which is a triangular linear system.
    """
    tokens, beta = keys.shape[2], beta[..., None]
    # between[i, j] is the decay from token j to token i. Summed afresh for each j: a difference of two
    # running sums would lose a slow decay that follows a fast one.
    between = log_decay[..., None].expand(-1, -1, -1, tokens).tril(-1).cumsum(2).exp().tril()
    since_start = log_decay.cumsum(2).exp()[..., None]
    errors = beta * (values - since_start * (keys @ matrices))
    overlaps = beta * between * (keys @ keys.mT)
    written = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    mixed = since_start * (queries @ matrices) + (between * (queries @ keys.mT)) @ written
    until_end = between[:, :, -1, :, None]
    return mixed, ((keys * until_end).mT @ written).addcmul_(matrices, since_start[:, :, -1:])
