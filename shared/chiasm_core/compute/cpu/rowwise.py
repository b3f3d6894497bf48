"""LayerNorm and RoPE for the towers on the C kernels' thread pool, where torch would use one thread.

They round differently from torch, so only backends with `low_precision_matmul` use them.
"""

from ctypes import CDLL, byref

import torch
from torch import Tensor

from chiasm_core.compute.cpu import native
from chiasm_core.compute.cpu.native import pointer


def layer_norm(kernels: CDLL, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    if x.dtype != torch.float32 or not x.shape[-1:] == weight.shape == bias.shape:
        raise ValueError(f"A norm of {tuple(weight.shape)} got {x.dtype} {tuple(x.shape)}.")
    x = x.contiguous()
    y, width = torch.empty_like(x), len(weight)
    kernels.layer_norm(*map(pointer, (x, weight, bias, y)), x.numel() // width, width, epsilon)
    return y


def rotate_queries_and_keys(kernels: CDLL, qkv: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Applies RoPE in place. qkv is [tokens, 3, heads, dim], and each token has dim / 2 angles."""
    tokens, _, heads, dim = qkv.shape
    cos, sin = (part.reshape(tokens, dim // 2).contiguous() for part in (cos, sin))
    layer = native.Attention(heads=heads, kv_heads=heads, dim=dim)
    rotation = native.Rotation(pointer(cos), pointer(sin), dim // 2)
    kernels.rotate_heads(byref(layer), byref(rotation), None, None, pointer(qkv.view(-1)), tokens, 0)
