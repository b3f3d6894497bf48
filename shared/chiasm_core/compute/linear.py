"""A linear layer on any backend. The C kernels fuse its bias, activation, gate and residual add."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.cpu import native, panels
from chiasm_core.compute.quant.quantised import Matrix, Quantised
from chiasm_core.compute.quantised_matmul import quantised_matmul
from chiasm_core.errors import SetupError


@dataclass(frozen=True)
class Activation:
    plain: Callable[[Tensor], Tensor]
    # (a, b) if the function is x * sigmoid(a x + b x^3), the only form that the kernels can fuse.
    sigmoid: tuple[float, float] | None = None


TANH_SLOPE = 2 * math.sqrt(2 / math.pi)
GELU_TANH = Activation(partial(F.gelu, approximate="tanh"), (TANH_SLOPE, TANH_SLOPE * 0.044715))
ACTIVATIONS = {
    None: Activation(lambda x: x, (0, 0)),
    "gelu": Activation(F.gelu),
    "gelu_new": GELU_TANH,
    "gelu_pytorch_tanh": GELU_TANH,
    "quick_gelu": Activation(lambda x: x * torch.sigmoid(1.702 * x), (1.702, 0)),
    "silu": Activation(F.silu, (1, 0)),
}


class Linear:
    """activation(x W' + bias). With `gated`, W is a gate stacked on an up projection."""

    # Set by `low_rank.with_slots`. Without the C kernels, `add_lora(y, x, adapter_ids)` adds the LoRA term.
    add_lora: Callable[[Tensor, Tensor, Tensor | None], Tensor] | None = None
    keep_alive: tuple[object, ...] = ()  # what `matrix` points to

    def __init__(
        self,
        backend: Backend,
        weight: Matrix,
        bias: Tensor | None = None,
        activation: str | None = None,
        gated: bool = False,
    ) -> None:
        if activation not in ACTIVATIONS:
            raise SetupError(f"The activation {activation!r} in the model's config is not supported.")
        self.activation = ACTIVATIONS[activation]
        self.gated = gated
        self.outputs, self.inputs = weight.shape[0] // (1 + gated), weight.shape[1]
        self.kernels = backend.kernels
        self.heartbeat = backend.heartbeat
        if self.kernels:
            self._pack(self.kernels, weight, bias, backend)
            return
        self.bias = None if bias is None else backend.to_device(bias)
        self.quantised_matmul = None
        if isinstance(weight, Quantised):
            self.weight, self.quantised_matmul = quantised_matmul(backend, weight)
        else:
            self.weight = backend.to_device(weight)

    def _pack(self, kernels: ctypes.CDLL, weight: Matrix, bias: Tensor | None, backend: Backend) -> None:
        lanes, gated, self.scales = kernels.lanes(), self.fuses_gate, None
        if isinstance(weight, Quantised) and weight.group % 8:
            weight = weight.dequantised()
        integers = backend.int8_matmul or backend.grouped_matmul
        if isinstance(weight, Quantised) and integers and weight.is_per_channel_int8:
            self.weight, self.scales = panels.pack_integers(weight, kernels, gated)
            format, group = panels.FORMATS.index("integer"), 0
        elif isinstance(weight, Quantised) and backend.grouped_matmul and panels.fits_grouped_kernels(weight):
            self.weight, self.scales, group = panels.pack_grouped(weight, kernels, gated)
            format = panels.FORMATS.index(f"grouped {weight.format}")
        elif isinstance(weight, Quantised):
            self.weight, self.scales = panels.pack_quantised(weight, lanes, gated)
            format, group = panels.FORMATS.index(weight.format), weight.group
        elif backend.bfloat16_matmul:
            self.weight = panels.pack_paired(weight, kernels, gated)
            format, group = panels.FORMATS.index("paired"), 0
        else:
            readable = [torch.bfloat16, torch.float16] if kernels.reads_float16() else [torch.bfloat16]
            self.weight = panels.pack(weight if weight.dtype in readable else weight.float(), lanes, gated)
            format, group = panels.FORMATS.index(self.weight.dtype), 0
        self.bias = None if bias is None else panels.pack(bias.float()[:, None], lanes, gated)
        pointers = map(native.pointer, (self.weight, self.bias, self.scales, None))
        sizes = self.inputs, self.outputs if gated else weight.shape[0]
        self.matrix = native.Matrix(
            *pointers, format, group, *sizes, gated, *self.activation.sigmoid or (0, 0)
        )

    @property
    def fuses_gate(self) -> bool:
        return self.gated and self.activation.sigmoid is not None

    def matmul(self, x: Tensor, adapter_ids: Tensor | None) -> Tensor:
        """x W' + bias + LoRA. The C kernels also apply the activation and gate, if they implement it."""
        if self.kernels:
            y = x.new_empty(*x.shape[:-1], self.matrix.outputs)
            return self._run(self.kernels, x, y, adapter_ids, accumulate=False)
        if not self.quantised_matmul:
            y = F.linear(x, self.weight, self.bias)
        else:
            rows, outputs = x.flatten(0, -2).contiguous(), self.outputs * (1 + self.gated)
            y = self.quantised_matmul(rows) if len(rows) else rows.new_empty(0, outputs)
            y = (y if self.bias is None else y + self.bias).view(*x.shape[:-1], outputs)
        self.heartbeat.beat()
        return self.add_lora(y, x, adapter_ids) if self.add_lora else y

    def __call__(self, x: Tensor, adapter_ids: Tensor | None = None) -> Tensor:
        """`adapter_ids` is int32 [tokens], 0 for none. A tower omits it, so its one adapter applies."""
        y = self.matmul(x, adapter_ids)
        if self.kernels and self.activation.sigmoid:
            return y
        if self.gated:
            gate, up = y.chunk(2, -1)
            return self.activation.plain(gate) * up
        return self.activation.plain(y)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """residual += self(x), in place."""
        if self.kernels and self.activation.sigmoid and residual.is_contiguous():
            return self._run(self.kernels, x, residual, None, accumulate=True)
        return residual.add_(self(x))

    def rows(self, indices: Tensor) -> Tensor:
        """Looks up rows of W, so that a tied LM head is also the embedding table.

        W must be unquantised, or be per-channel int8 on the C kernels' integer matmul.
        """
        if self.kernels and self.scales is not None:
            return panels.integer_rows(self.weight, self.scales, self.kernels, indices)[..., : self.inputs]
        if self.kernels:
            return panels.packed_rows(self.weight, indices)[..., : self.inputs]
        return self.weight[indices]

    def _run(
        self, kernels: ctypes.CDLL, x: Tensor, y: Tensor, ids: Tensor | None, accumulate: bool
    ) -> Tensor:
        fits = x.shape[-1] == self.inputs and y.shape == (*x.shape[:-1], self.matrix.outputs)
        if not fits or not x.dtype == y.dtype == torch.float32:
            raise ValueError(f"A {self.inputs}-to-{self.outputs} layer got {x.dtype} {tuple(x.shape)}.")
        x = x.contiguous()
        rows = x.numel() // self.inputs
        if ids is not None and (ids.shape != (rows,) or ids.dtype != torch.int32):
            raise ValueError(f"{rows} tokens got adapter ids of {ids.dtype} {tuple(ids.shape)}.")
        kernels.linear(
            ctypes.byref(self.matrix), x.data_ptr(), y.data_ptr(), rows, accumulate, native.pointer(ids)
        )
        self.heartbeat.beat()
        return y
