"""Checks at startup that the C kernels, as compiled for this processor, agree with plain torch."""

from functools import cache

import torch

from chiasm_core.compute.attention import attend_through_cache, attend_within
from chiasm_core.compute.backend import Backend
from chiasm_core.compute.kernel_check import CheckFailed, checking, require_close
from chiasm_core.compute.linear import Linear
from chiasm_core.compute.quant.quantised import Quantised
from chiasm_core.errors import SetupError

LENGTHS = [150, 1, 37]
HEAD_SIZES = [40, 64]  # only the second fills AMX's registers


@cache
def check_native_kernels(backend: Backend) -> None:
    plain, random = Backend(backend.device, torch.float32), torch.Generator().manual_seed(0)
    try:
        with checking("the CPU kernels"):
            compare_matmuls(backend, plain, random)
            for dim in HEAD_SIZES:
                compare_attention(backend, plain, dim, random)
    except CheckFailed as error:
        raise SetupError(f"{error} --no-kernels selects plain torch, which is slower.") from error


def compare_matmuls(backend: Backend, plain: Backend, random: torch.Generator) -> None:
    """Uses weights and inputs that int8 and bfloat16 hold exactly, so that float32's tolerance applies."""
    levels = torch.randint(1, 256, (80, 104), generator=random, dtype=torch.uint8)
    scales = torch.full((80, 1), 2.0**-10)
    quantised = Quantised("int8", levels, scales, -128 * scales)
    x = torch.randint(-127, 128, (19, 104), generator=random) / 64
    x[:, ::8] = 127 / 64  # so that every group of inputs has the same scale
    expected = Linear(plain, quantised.dequantised(), activation="silu", gated=True)(x)
    for weight in (quantised, quantised.dequantised(torch.bfloat16), quantised.dequantised(torch.float16)):
        layer = Linear(backend, weight, activation="silu", gated=True)
        require_close(layer(x), expected)
        require_close(layer(x[:1]), expected[:1])


def compare_attention(backend: Backend, plain: Backend, dim: int, random: torch.Generator) -> None:
    qkv = torch.randn(sum(LENGTHS), 3, 2, dim, generator=random)
    expected = attend_within(plain, qkv, LENGTHS)
    precision = torch.bfloat16 if backend.low_precision_matmul else torch.float32  # it sets the tolerance
    for attend in (attend_within, attend_through_cache):
        require_close(attend(backend, qkv, LENGTHS).to(precision), expected)
