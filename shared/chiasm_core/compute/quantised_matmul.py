"""x W' for a quantised W without the C kernels: on Triton's kernels, on PyTorch's, or by dequantising."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.kernel_check import require_close
from chiasm_core.compute.quant.packed import Packed
from chiasm_core.compute.quant.quantised import FLOAT8, FLOAT8_MAX, Quantised
from chiasm_core.errors import SetupError

FEW_ROWS = 8  # beyond this, PyTorch's int8 kernel is slower than dequantising the matrix
INT4_GROUPS = (32, 64, 128, 256)

Matmul = tuple[Tensor, Callable[[Tensor], Tensor]]  # the packed weight, and [rows, inputs] → [rows, outputs]


def has_float8(backend: Backend) -> bool:
    on_gpu = backend.device.type == "cuda" and backend.dtype == torch.bfloat16
    return on_gpu and torch.cuda.get_device_capability(backend.device) >= (8, 9)


def dequantising(backend: Backend, weight: Quantised) -> Matmul:
    """The fallback, which dequantises the matrix at every call. It saves memory, but is slow."""
    packed = Packed.of(weight, backend.device)
    return packed.data, lambda x: F.linear(x, packed.dequantised(x.dtype))


def in_triton(backend: Backend, weight: Quantised) -> Matmul:
    from chiasm_core.compute.gpu.matmul_tuning import matmul_tuner  # CPU installs have no Triton
    from chiasm_core.compute.gpu.triton_matmul import adjacent_pairs

    packed = Packed.of(weight, backend.device, adjacent_pairs(backend.device))
    return packed.data, matmul_tuner(backend).matmul_for(packed)


def torch_int8(backend: Backend, weight: Quantised) -> Matmul:
    levels = (weight.levels.to(backend.device) ^ 128).view(torch.int8).contiguous()
    scales = backend.to_device(weight.scales[:, 0])

    def matmul(x: Tensor) -> Tensor:
        if len(x) <= FEW_ROWS:
            return torch._weight_int8pack_mm(x, levels, scales).to(x.dtype)
        return F.linear(x, levels.to(x.dtype)) * scales

    return levels, matmul


def torch_int4(backend: Backend, weight: Quantised) -> Matmul:
    levels, group = weight.levels.to(backend.device), weight.group
    # These kernels subtract 8 from each level, and the GPU's takes the first of a pair from the high half.
    scales = backend.to_device(torch.stack([weight.scales.T, (weight.offsets + 8 * weight.scales).T], 2))
    if backend.device.type == "cuda":
        packed = torch._convert_weight_to_int4pack((levels[:, ::2] << 4 | levels[:, 1::2]).contiguous(), 8)
        return packed, lambda x: torch._weight_int4pack_mm(x, packed, group, scales)
    packed = torch._convert_weight_to_int4pack_for_cpu(levels.int().contiguous(), 1)
    return packed, lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, group, scales)


def torch_float8(backend: Backend, weight: Quantised) -> Matmul:
    """W8A8: unlike the other kernels, it quantises activations too, with a scale for each token."""
    levels = weight.levels.to(backend.device, copy=True).contiguous().view(FLOAT8)
    scales = weight.scales.to(backend.device, copy=True).view(1, -1)

    def matmul(x: Tensor) -> Tensor:
        x_scales = x.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / FLOAT8_MAX
        return torch._scaled_mm((x / x_scales).to(FLOAT8), levels.T, x_scales, scales, out_dtype=x.dtype)

    return levels, matmul


def kernel_for(backend: Backend, weight: Quantised) -> Callable[[Backend, Quantised], Matmul] | None:
    """PyTorch's kernels are far slower than Triton's on a GPU, and slower than dequantising in float32."""
    if backend.triton:
        return in_triton
    outputs, inputs = weight.shape
    if backend.dtype != torch.bfloat16 or outputs % 16 or inputs % 32:
        return None
    if weight.format == "int4":
        return torch_int4 if weight.group in INT4_GROUPS and inputs % 128 == 0 else None
    if weight.format == "int8":
        return torch_int8 if weight.is_per_channel_int8 else None
    return torch_float8 if weight.group == inputs and has_float8(backend) else None


def quantised_matmul(backend: Backend, weight: Quantised) -> Matmul:
    """Chooses a kernel for this matrix, and checks it against the dequantised matmul."""
    if not (kernel := kernel_for(backend, weight)):
        return dequantising(backend, weight)
    x = backend.to_device(torch.randn(2, weight.shape[1], generator=torch.Generator().manual_seed(0)))
    try:
        packed, matmul = kernel(backend, weight)
        require_close(matmul(x), dequantising(backend, weight)[1](x))
    except (ArithmeticError, RuntimeError) as error:
        raise SetupError(f"The {weight.format} kernel failed its check on this device: {error}") from error
    return packed, matmul
