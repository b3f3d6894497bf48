"""A linear layer with its bias, activation, gate and residual, fused where there is a kernel."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_core.compute import native
from chiasm_core.compute.backend import Backend
from chiasm_core.compute.native import LANES, PANEL
from chiasm_core.errors import SetupError


@dataclass(frozen=True)
class Activation:
    plain: Callable[[Tensor], Tensor]
    # (a, b) if the function is x * sigmoid(a x + b x^3), the one form that the kernels know.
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
FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


class Linear:
    """activation(x W' + bias). With `gated`, W is a gate stacked on an up projection."""

    def __init__(
        self,
        backend: Backend,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        gated: bool = False,
    ) -> None:
        if activation not in ACTIVATIONS:
            raise SetupError(f"The activation {activation!r} in the model's config is not supported.")
        self.activation = ACTIVATIONS[activation]
        self.gated = gated
        self.outputs = len(weight) // 2 if gated else len(weight)
        self.inputs = weight.shape[1]
        self.kernels = backend.kernels
        self.layers_run = backend.layers_run
        if self.kernels is None:
            self.weight = backend.place(weight)
            self.bias = None if bias is None else backend.place(bias)
            return
        narrow = [torch.bfloat16, torch.float16] if self.kernels.reads_float16() else [torch.bfloat16]
        self.weight = pack(weight if weight.dtype in narrow else weight.float(), self._fuses_gate)
        self.bias = None if bias is None else pack(bias.float()[:, None], self._fuses_gate)
        self.matrix = native.Matrix(
            self.weight.data_ptr(),
            None if self.bias is None else self.bias.data_ptr(),
            FORMATS[self.weight.dtype],
            self.inputs,
            self.outputs if self._fuses_gate else len(weight),
            self._fuses_gate,
            *self.activation.sigmoid or (0, 0),
        )

    @property
    def _fuses_gate(self) -> bool:
        return self.gated and self.activation.sigmoid is not None

    def __call__(self, x: Tensor) -> Tensor:
        if self.kernels is None:
            y = F.linear(x, self.weight, self.bias)
            self.layers_run[0] += 1
        else:
            y = self._run(self.kernels, x, x.new_empty(*x.shape[:-1], self.matrix.outputs), accumulate=False)
            if self.activation.sigmoid:
                return y
        if self.gated:
            gate, up = y.chunk(2, -1)
            return self.activation.plain(gate) * up
        return self.activation.plain(y)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """residual += self(x), in place."""
        if self.kernels and self.activation.sigmoid and residual.is_contiguous():
            return self._run(self.kernels, x, residual, accumulate=True)
        return residual.add_(self(x))

    def rows(self, indices: Tensor) -> Tensor:
        """Rows of W, so that a tied head serves as the embedding table too."""
        if self.kernels is None:
            return self.weight[indices]
        column = indices % PANEL
        if self.weight.dtype == torch.bfloat16:
            column = column % LANES * 2 + column // LANES
        return self.weight[indices // PANEL, :, column]

    def _run(self, kernels: ctypes.CDLL, x: Tensor, y: Tensor, accumulate: bool) -> Tensor:
        fits = x.shape[-1] == self.inputs and y.shape == (*x.shape[:-1], self.matrix.outputs)
        if not fits or not x.dtype == y.dtype == torch.float32:
            raise ValueError(f"A {self.inputs}-to-{self.outputs} layer got {x.dtype} {tuple(x.shape)}.")
        x = x.contiguous()
        rows = x.numel() // self.inputs
        kernels.linear(ctypes.byref(self.matrix), x.data_ptr(), y.data_ptr(), rows, accumulate)
        return y


def pack(weight: Tensor, gated: bool) -> Tensor:
    """[outputs, inputs] as the kernels read it: [panels, inputs, PANEL]."""
    inputs = weight.shape[1]
    if gated:
        halves = torch.stack([padded(part, LANES).view(-1, LANES, inputs) for part in weight.chunk(2)], 1)
    else:
        halves = padded(weight, PANEL).view(-1, 2, LANES, inputs)
    # bfloat16 interleaves the halves, so that a shift and a mask widen them.
    ordered = halves.permute(0, 3, 2, 1) if weight.dtype == torch.bfloat16 else halves.permute(0, 3, 1, 2)
    return ordered.clone(memory_format=torch.contiguous_format).view(-1, inputs, PANEL)


def padded(weight: Tensor, multiple: int) -> Tensor:
    spare = -len(weight) % multiple
    return F.pad(weight, (0, 0, 0, spare)) if spare else weight.contiguous()
