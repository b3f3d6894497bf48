"""Checks at startup that the C kernels, as compiled for this processor, agree with plain torch."""

from functools import cache
from itertools import product

import torch

from chiasm_core.checkpoint.compression import Format
from chiasm_core.compute.attention import attend_through_cache, attend_within
from chiasm_core.compute.backend import Backend
from chiasm_core.compute.kernel_check import CheckFailed, checking, require_close
from chiasm_core.compute.linear import Linear
from chiasm_core.compute.quant.quantised import Quantised, quantise
from chiasm_core.errors import SetupError

INTEGER_FORMATS: tuple[Format, ...] = ("int4", "int8")
LENGTHS = [150, 1, 37]
HEAD_SIZES = [40, 64]  # only the second fills AMX's registers


@cache
def check_native_kernels(backend: Backend) -> None:
    plain, random = Backend(backend.device, torch.float32), torch.Generator().manual_seed(0)
    try:
        with checking("the CPU kernels"):
            compare_matmuls(backend, plain, random)
            if backend.grouped_matmul:
                compare_grouped_matmuls(backend, plain, random)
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


def compare_grouped_matmuls(backend: Backend, plain: Backend, random: torch.Generator) -> None:
    """Runs each of grouped_linear.c's kernels with each number of rows, on inputs that int8 holds exactly."""
    x = torch.randint(-127, 128, (19, 256), generator=random) / 64
    x[:, ::8] = 127 / 64
    x[:, 64:192] /= 2  # so that the blocks' scales differ
    for format, group in product(INTEGER_FORMATS, (32, 128)):
        weight = quantise(torch.randn(80, 256, generator=random), format, plain.device, group)
        layer, expected = Linear(backend, weight), Linear(plain, weight)(x)
        for rows in (*range(1, 9), len(x)):
            require_close(layer(x[:rows]), expected[:rows])


def compare_attention(backend: Backend, plain: Backend, dim: int, random: torch.Generator) -> None:
    qkv = torch.randn(sum(LENGTHS), 3, 2, dim, generator=random)
    expected = attend_within(plain, qkv, LENGTHS)
    precision = (
        torch.bfloat16 if backend.low_precision_matmul else backend.cache_dtype
    )  # it sets the tolerance
    for attend in (attend_within, attend_through_cache):
        require_close(attend(backend, qkv, LENGTHS).to(precision), expected)
