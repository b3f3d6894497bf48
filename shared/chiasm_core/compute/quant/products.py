"""x W' for a quantised W wherever the native kernels are not used: through Triton's or PyTorch's."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.kernel_check import require_close
from chiasm_core.compute.quant.packed import Packed
from chiasm_core.compute.quant.quantised import FLOAT8, FLOAT8_MOST, Quantised
from chiasm_core.errors import SetupError

FEW_ROWS = 8  # beyond which the int8 kernel is slower than widening the matrix
INT4_GROUPS = (32, 64, 128, 256)


@dataclass(frozen=True)
class Product:
    weight: Tensor
    of: Callable[[Tensor], Tensor]  # [rows, inputs] → [rows, outputs]


Kernel = Callable[[Backend, Quantised], Product]


def has_float8(backend: Backend) -> bool:
    on_gpu = backend.device.type == "cuda" and backend.dtype == torch.bfloat16
    return on_gpu and torch.cuda.get_device_capability(backend.device) >= (8, 9)


def widening(backend: Backend, weight: Quantised) -> Product:
    """For what no kernel takes. It saves the memory, but costs time."""
    packed = Packed.of(weight, backend.device)
    return Product(packed.data, lambda x: F.linear(x, packed.widened(x.dtype)))


def in_triton(backend: Backend, weight: Quantised) -> Product:
    from chiasm_core.compute.gpu.products import products_on  # a CPU's install has no Triton
    from chiasm_core.compute.gpu.triton_products import adjacent_pairs

    packed = Packed.of(weight, backend.device, adjacent_pairs(backend.device))
    return Product(packed.data, products_on(backend).of(packed))


def int8(backend: Backend, weight: Quantised) -> Product:
    levels = (weight.levels.to(backend.device) ^ 128).view(torch.int8).contiguous()
    scales = backend.to_device(weight.scales[:, 0])

    def product(x: Tensor) -> Tensor:
        if 0 < len(x) <= FEW_ROWS:
            return torch._weight_int8pack_mm(x, levels, scales).to(x.dtype)
        return F.linear(x, levels.to(x.dtype)) * scales

    return Product(levels, product)


def int4(backend: Backend, weight: Quantised) -> Product:
    levels, group = weight.levels.to(backend.device), weight.group
    # These kernels count levels from the middle, and the GPU's wants the first of a pair in the high half.
    scales = backend.to_device(
        torch.stack([weight.scales, weight.offsets + 8 * weight.scales], 2).transpose(0, 1)
    )
    if backend.device.type == "cuda":
        packed = torch._convert_weight_to_int4pack((levels[:, ::2] << 4 | levels[:, 1::2]).contiguous(), 8)
        multiply = torch._weight_int4pack_mm
    else:
        packed = torch._convert_weight_to_int4pack_for_cpu(levels.int().contiguous(), 1)
        multiply = torch._weight_int4pack_mm_for_cpu
    outputs = len(levels)
    return Product(
        packed, lambda x: multiply(x, packed, group, scales) if len(x) else x.new_empty(0, outputs)
    )


def float8(backend: Backend, weight: Quantised) -> Product:
    """The one product that rounds its input too, each row to a scale of its own."""
    levels = weight.levels.to(backend.device, copy=True).contiguous().view(FLOAT8)
    scales = weight.scales.to(backend.device, copy=True).view(1, -1)

    def product(x: Tensor) -> Tensor:
        if not len(x):
            return x.new_empty(0, len(levels))
        steps = x.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / FLOAT8_MOST
        return torch._scaled_mm((x / steps).to(FLOAT8), levels.T, steps, scales, out_dtype=x.dtype)

    return Product(levels, product)


def kernel_for(backend: Backend, weight: Quantised) -> Kernel | None:
    """On a GPU, PyTorch's for integers are many times slower than bfloat16 on prompts, or on one token."""
    return in_triton if backend.triton else pytorchs_kernel(backend, weight)


def pytorchs_kernel(backend: Backend, weight: Quantised) -> Kernel | None:
    """They are for bfloat16: with float32 they are many times slower than widening."""
    (outputs, inputs), whole_rows = weight.shape, weight.scales.shape[1] == 1
    if backend.dtype != torch.bfloat16 or outputs % 16 or inputs % 32:
        return None
    if weight.format == "int4":
        return int4 if weight.group in INT4_GROUPS and inputs % 128 == 0 else None
    if weight.format == "int8":
        return int8 if whole_rows and torch.equal(weight.offsets, -128 * weight.scales) else None
    return float8 if whole_rows and has_float8(backend) else None


def quantised_product(backend: Backend, weight: Quantised) -> Product:
    """A kernel is used only after it has given this matrix's right answer."""
    if not (kernel := kernel_for(backend, weight)):
        return widening(backend, weight)
    x = backend.to_device(torch.randn(2, weight.shape[1], generator=torch.Generator().manual_seed(0)))
    try:
        product = kernel(backend, weight)
        require_close(product.of(x), widening(backend, weight).of(x))
    except (ArithmeticError, RuntimeError) as error:
        raise SetupError(f"The {weight.format} kernel failed its check on this device: {error}") from error
    return product
