"""The gated delta-net in plain torch, on any device. Sequences with equally many new tokens go together."""

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_core.compute.delta_net.layout import L2_EPSILON, DeltaNetSizes, DeltaNetWeights, States
from chiasm_core.compute.metadata import StateMetadata

CHUNK = 64


def plain_delta_net(
    sizes: DeltaNetSizes,
    weights: DeltaNetWeights,
    projected: Tensor,
    gates: Tensor,
    states: States,
    view: StateMetadata,
) -> Tensor:
    out = projected.new_empty(len(projected), sizes.value_width)
    lengths = view.query_starts.diff()
    for length in lengths.unique().tolist():
        members = lengths == length
        tokens = view.query_starts[:-1][members, None] + torch.arange(length, device=out.device)
        state_in, state_out = view.state_in[members], view.state_out[members]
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
    sizes: DeltaNetSizes,
    weights: DeltaNetWeights,
    projected: Tensor,
    gates: Tensor,
    matrices: Tensor,
    history: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs of [sequences, tokens, ...] → the outputs, and the two parts of the state after them."""
    tokens = projected.shape[1]
    inputs, z = projected.split([sizes.channels, sizes.value_width], -1)
    b, a = gates.chunk(2, -1)
    inputs = torch.cat([history, inputs], 1)
    convolved = inputs[:, :tokens] * weights.conv[0]
    for tap in range(1, sizes.conv_width):
        convolved.addcmul_(inputs[:, tap : tap + tokens], weights.conv[tap])
    queries, keys, values = F.silu(convolved).split([sizes.key_width, sizes.key_width, sizes.value_width], -1)
    queries = unit_heads(sizes, queries) * sizes.key_dim**-0.5
    keys = unit_heads(sizes, keys)
    values = values.unflatten(-1, (sizes.value_heads, -1))
    log_decay = -weights.rates * F.softplus(a + weights.dt_bias)
    by_head = [x.transpose(1, 2) for x in (queries, keys, values, log_decay, b.sigmoid())]
    mixed, matrices = delta_rule(matrices, *by_head)
    normed = F.rms_norm(mixed.transpose(1, 2), [sizes.value_dim], weights.norm, weights.epsilon)
    return normed.flatten(2) * F.silu(z), matrices, inputs[:, tokens:]


def unit_heads(sizes: DeltaNetSizes, x: Tensor) -> Tensor:
    """Queries or keys of length 1, one for each value head."""
    x = x.unflatten(-1, (sizes.key_heads, -1))
    x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPSILON)
    return x.repeat_interleave(sizes.value_heads // sizes.key_heads, -2)


def delta_rule(
    matrices: Tensor, queries: Tensor, keys: Tensor, values: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """A chunk's tokens at once, each tensor [sequences, heads, tokens, ...].

    What a token writes depends on what the earlier ones wrote, which is a triangular system.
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
