"""Mixture-of-experts layers: each token passes the top k gated MLPs by its router logits."""

import ctypes
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.cpu import native
from chiasm_core.compute.linear import ACTIVATIONS, Linear
from chiasm_core.compute.quant.packed import Packed
from chiasm_core.compute.quant.quantised import Matrix
from chiasm_core.errors import SetupError

Expert = tuple[Matrix, Matrix]  # an expert's gate and up projections, stacked, and its down projection


@dataclass(frozen=True)
class Routing:
    """Each token goes to the `top_k` experts with the largest router logits, weighted by their softmax."""

    num_experts: int
    top_k: int
    activation: str
    scales: Tensor | None  # float32 [num_experts], on the device: each multiplies its expert's routing weight
    renormalise: bool  # the softmax is over the chosen experts, and not over all


class Panels:
    """One projection of all the experts, packed for the C kernels.

    They share one buffer, because thousands of separate ones fragment the heap and take twice the memory.
    """

    def __init__(self, first: Linear, count: int) -> None:
        self.matrices = (native.Matrix * count)()
        self.weights = first.weight.new_empty(count, *first.weight.shape)
        self.scales = None if first.scales is None else first.scales.new_empty(count, *first.scales.shape)

    def put(self, expert: int, layer: Linear) -> None:
        self.matrices[expert] = layer.matrix
        self.matrices[expert].panels = self.weights[expert].copy_(layer.weight).data_ptr()
        if self.scales is not None and layer.scales is not None:
            self.matrices[expert].scales = self.scales[expert].copy_(layer.scales).data_ptr()


class NativeExperts:
    """Experts on the C kernels, which treat each expert as an ordinary linear layer."""

    def __init__(self, backend: Backend, experts: Iterable[Expert], routing: Routing) -> None:
        self.routing = routing
        for number, matrices in enumerate(experts):
            gate_up = Linear(backend, matrices[0], activation=routing.activation, gated=True)
            down = Linear(backend, matrices[1])
            if number == 0:
                self.gate_up, self.down = (
                    Panels(gate_up, routing.num_experts),
                    Panels(down, routing.num_experts),
                )
            self.gate_up.put(number, gate_up)
            self.down.put(number, down)
        tables = map(ctypes.addressof, (self.gate_up.matrices, self.down.matrices))
        self.mixture = native.Mixture(
            *tables, native.pointer(routing.scales), routing.num_experts, routing.top_k, routing.renormalise
        )

    def __call__(self, x: Tensor, logits: Tensor, backend: Backend) -> Tensor:
        assert backend.kernels
        x, logits = x.contiguous(), logits.contiguous()
        y = torch.empty_like(x)
        backend.kernels.experts(ctypes.byref(self.mixture), *map(native.pointer, (x, logits, y)), len(x))
        return y


class Stack:
    """One projection of all the experts, stacked by rows and filled one expert at a time."""

    def __init__(self, backend: Backend, first: Matrix, count: int) -> None:
        self.backend = backend
        self.outputs = first.shape[0]
        self.weight: Tensor | Packed
        rows, device = count * self.outputs, backend.device
        if isinstance(first, Tensor):
            self.weight = torch.empty(rows, first.shape[1], dtype=backend.dtype, device=device)
        else:
            one = Packed.of(first, device)
            data, scales, offsets = (x.new_empty(rows, x.shape[1]) for x in one.tensors)
            self.weight = replace(one, data=data, scales=scales, offsets=offsets)

    def rows_of(self, expert: int) -> slice:
        return slice(expert * self.outputs, (expert + 1) * self.outputs)

    def put(self, expert: int, matrix: Matrix) -> None:
        rows = self.rows_of(expert)
        if isinstance(matrix, Tensor):
            assert isinstance(self.weight, Tensor)
            self.weight[rows] = matrix
        else:
            assert isinstance(self.weight, Packed)
            for whole, part in zip(
                self.weight.tensors, Packed.of(matrix, self.backend.device).tensors, strict=True
            ):
                whole[rows] = part

    def dequantised(self, expert: int) -> Tensor:
        if isinstance(self.weight, Tensor):
            return self.weight[self.rows_of(expert)]
        return self.weight.dequantised(self.backend.dtype, self.rows_of(expert))


class StackedExperts:
    """Experts on a GPU's kernels, or in plain torch, which is the reference for every kernel."""

    def __init__(self, backend: Backend, experts: Iterable[Expert], routing: Routing) -> None:
        self.routing = routing
        for number, (gate_up, down) in enumerate(experts):
            if number == 0:
                self.gate_up, self.down = (Stack(backend, x, routing.num_experts) for x in (gate_up, down))
            self.gate_up.put(number, gate_up)
            self.down.put(number, down)
        if backend.triton:
            from chiasm_core.compute.gpu.expert_tuning import tuned_mix  # CPU installs have no Triton
            from chiasm_core.compute.gpu.triton_experts import Mixture

            weights, form = (self.gate_up.weight, self.down.weight), ACTIVATIONS[routing.activation].sigmoid
            mixture = Mixture(
                *weights,
                routing.num_experts,
                routing.top_k,
                routing.scales,
                form or (0, 0),
                routing.renormalise,
            )
            self.mix = tuned_mix(backend, mixture, self.in_plain_torch)

    def __call__(self, x: Tensor, logits: Tensor, backend: Backend) -> Tensor:
        return (self.mix if backend.triton else self.in_plain_torch)(x.contiguous(), logits.contiguous())

    def in_plain_torch(self, x: Tensor, logits: Tensor) -> Tensor:
        routing, activation = self.routing, ACTIVATIONS[self.routing.activation]
        # Ties are common in bfloat16, and every implementation gives them to the first expert.
        scores, choices = (part[:, : routing.top_k] for part in logits.sort(descending=True, stable=True))
        if routing.renormalise:
            routing_weights = scores.float().softmax(1)
        else:
            routing_weights = logits.float().softmax(1).gather(1, choices)
        if routing.scales is not None:
            routing_weights *= routing.scales[choices]
        y = torch.zeros_like(x, dtype=torch.float32)
        for expert in choices.unique().tolist():
            tokens, choice = torch.where(choices == expert)
            gate, up = F.linear(x[tokens], self.gate_up.dequantised(expert)).chunk(2, 1)
            out = F.linear(activation.plain(gate) * up, self.down.dequantised(expert))
            y[tokens] += out * routing_weights[tokens, choice, None]
        return y.to(x.dtype)


def check_same_format(experts: Iterable[Expert]) -> Iterator[Expert]:
    def format_of(x: Matrix) -> str:
        return str(x.dtype) if isinstance(x, Tensor) else f"{x.format} in groups of {x.group}"

    first = ""
    for number, expert in enumerate(experts):
        formats = " and ".join(map(format_of, expert))
        first = first or formats
        if formats != first:
            raise SetupError(
                f"A layer's experts differ: the first is in {first}, and number {number} in {formats}."
            )
        yield expert


def routed_experts(
    backend: Backend,
    experts: Iterable[Expert],
    count: int,
    top_k: int,
    activation: str = "silu",
    scales: Tensor | None = None,
    renormalise: bool = True,
) -> NativeExperts | StackedExperts:
    """A callable from x, [tokens, width], and router logits, [tokens, count], to [tokens, width]."""
    if not 0 < top_k <= count:
        raise SetupError(f"The model's config sends each token to {top_k} of {count} experts.")
    if activation not in ACTIVATIONS or not ACTIVATIONS[activation].sigmoid:
        raise SetupError(f"The activation {activation!r} is not supported in experts.")
    routing = Routing(count, top_k, activation, scales, renormalise)
    return (NativeExperts if backend.kernels else StackedExperts)(
        backend, check_same_format(experts), routing
    )
