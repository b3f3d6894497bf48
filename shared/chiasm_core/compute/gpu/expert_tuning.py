"""Autotunes a layer of experts: picks Triton's or PyTorch's grouped matmul for each batch size."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.gpu import triton_fused
from chiasm_core.compute.gpu.triton_experts import Mixture, default_tile, mix, route
from chiasm_core.compute.gpu.triton_matmul import Tile, capability, multiplies_float8
from chiasm_core.compute.gpu.tuning import can_time, fastest, noise
from chiasm_core.compute.quant.packed import Packed
from chiasm_core.compute.quant.quantised import FLOAT8, FP8_BLOCK

Kernel = Callable[[Tensor, Tensor, Mixture], Tensor]  # of x and the router's logits

TOKENS = [8, 128, 512, 2048]  # a kernel is chosen for batches of up to each. The last serves larger ones too.
FOR_FEW = [Tile(16, 64, 128, 4, 4)]
FOR_MANY = [Tile(64, 128, 64, 8, 3), Tile(128, 64, 64, 8, 3)]


def grouped_mm(x: Tensor, weight: Tensor | Packed, ends: Tensor) -> Tensor:
    """Multiplies each expert's rows of x, which end at `ends`, by its matrix. In fp8 this is W8A8."""
    if isinstance(weight, Tensor):
        return F.grouped_mm(x, weight.unflatten(0, (len(ends), -1)).mT, offs=ends)
    levels, scales = triton_fused.quantise_rows(x)
    matrices = weight.data.view(FLOAT8).unflatten(0, (len(ends), -1)).mT
    by_output = weight.scales.view(len(ends), -1)
    return torch._scaled_grouped_mm(levels, matrices, scales.view(-1), by_output, ends, out_dtype=x.dtype)


def mix_in_torch(x: Tensor, logits: Tensor, mixture: Mixture) -> Tensor:
    """The experts' output by PyTorch's grouped matmuls, on a copy of the tokens in order of expert."""
    choices, _, counts, routing_weights = route(logits, mixture)
    order, ends = choices.argsort(), counts.cumsum(0, dtype=torch.int32)
    both = grouped_mm(x.index_select(0, order // mixture.top_k), mixture.gate_up, ends)
    y = grouped_mm(triton_fused.gate(both, *mixture.activation), mixture.down, ends)
    by_token = torch.empty_like(y).index_copy_(0, order, y).view(len(x), mixture.top_k, -1)
    return torch.bmm(routing_weights.to(x.dtype).view(len(x), 1, -1), by_token)[:, 0]


def has_grouped_mm(backend: Backend, weight: Tensor | Packed) -> bool:
    """On other cards PyTorch loops over the experts on the host, which a CUDA graph cannot capture.

    Its fp8 kernel takes a scale for each output, and not for each block.
    """
    major, is_bfloat16 = capability(backend.device)[0], backend.dtype == torch.bfloat16
    if isinstance(weight, Tensor):
        return is_bfloat16 and major in (9, 10) and not weight.shape[1] % 16
    per_output = weight.format == "fp8" and weight.group == weight.inputs
    return is_bfloat16 and major == 9 and per_output and not weight.inputs % 16


def has_w8a8(backend: Backend, weight: Tensor | Packed) -> bool:
    whole_blocks = isinstance(weight, Packed) and weight.format == "fp8" and not weight.group % FP8_BLOCK
    return whole_blocks and multiplies_float8(backend)


def candidates(backend: Backend, mixture: Mixture, tokens: int) -> dict[str, Kernel]:
    default = default_tile(tokens * mixture.top_k / mixture.experts, backend.dtype)
    tiles = [default, *(FOR_FEW if default.tokens == FOR_FEW[0].tokens else FOR_MANY)]
    found: dict[str, Kernel] = {str(tile): partial(mix, tile=tile) for tile in tiles}
    weights = mixture.gate_up, mixture.down
    if all(has_w8a8(backend, weight) for weight in weights):
        for tile in (replace(tile, inputs=FP8_BLOCK) for tile in tiles):
            found[f"W8A8 {tile}"] = partial(mix, tile=tile, w8a8=True)
    if all(has_grouped_mm(backend, weight) for weight in weights):
        found["PyTorch's grouped_mm"] = mix_in_torch
    return found


@cache
def chosen_kernels(backend: Backend) -> dict[str, Kernel]:
    """By task, so that of a model's equal layers only the first is tuned."""
    return {}


def tuned_mix(
    backend: Backend, mixture: Mixture, in_plain_torch: Callable[[Tensor, Tensor], Tensor]
) -> Callable[[Tensor, Tensor], Tensor]:
    """The layer, from x and the router's logits. If no candidate is right, the decoder's check says so."""
    chosen, width = chosen_kernels(backend), mixture.width

    def kernel_for(tokens: int) -> Kernel:
        task, found = f"{tokens} tokens through {mixture}", candidates(backend, mixture, tokens)
        if task not in chosen and can_time(backend):
            rows = tokens - tokens // 16  # so that a partial tile is checked
            x, logits = noise(backend, rows, width), noise(backend, rows, mixture.experts)
            works = {name: partial(kernel, x, logits, mixture) for name, kernel in found.items()}
            chosen[task] = found[
                fastest(backend, task, works, in_plain_torch(x, logits)) or next(iter(found))
            ]
        return chosen.get(task) or next(iter(found.values()))

    kernels = list(map(kernel_for, TOKENS))
    return lambda x, logits: kernels[min(bisect_left(TOKENS, len(x)), len(TOKENS) - 1)](x, logits, mixture)
