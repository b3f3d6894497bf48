"""The gated delta-net between its two projections: convolution, delta rule and gated norm.

Each value head keeps a matrix S. A token decays it, adds k (beta (v - S'k))', and reads S'q.
"""

import torch
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.delta_net.layout import DeltaNetSizes, DeltaNetWeights, States
from chiasm_core.compute.delta_net.native import native_delta_net
from chiasm_core.compute.delta_net.plain import plain_delta_net
from chiasm_core.compute.metadata import StateMetadata

__all__ = ["DeltaNetSizes", "DeltaNetWeights", "States", "delta_net", "new_states"]


def new_states(backend: Backend, sizes: DeltaNetSizes, slots: int) -> States:
    """On a CPU, a slot costs memory only once it is written."""
    matrix: tuple[int, ...] = (sizes.key_dim, sizes.value_dim)
    if backend.kernels:
        panel = 2 * backend.kernels.lanes()
        matrix = (-(-sizes.value_dim // panel), sizes.key_dim, panel)
    shapes = [(slots, sizes.value_heads, *matrix), (slots, sizes.conv_width - 1, sizes.channels)]
    return States(*(torch.empty(shape, dtype=torch.float32, device=backend.device) for shape in shapes))


def delta_net(
    backend: Backend,
    sizes: DeltaNetSizes,
    weights: DeltaNetWeights,
    projected: Tensor,  # [tokens, projected_width]
    gates: Tensor,  # [tokens, 2 * value_heads] b, then a
    states: States,
    view: StateMetadata,
) -> Tensor:
    """[tokens, value_width], for sequences laid end to end, none of them empty.

    A step must write no slot that it reads. So it can be run again, and a snapshot is a slot that is kept.
    """
    for x, width in ((projected, sizes.projected_width), (gates, 2 * sizes.value_heads)):
        if x.shape != (len(projected), width) or x.dtype != backend.dtype:
            raise ValueError(f"A delta-net's input of width {width} got {x.dtype} {tuple(x.shape)}.")
    projected, gates = projected.contiguous(), gates.contiguous()
    if backend.kernels:
        return native_delta_net(backend.kernels, sizes, weights, projected, gates, states, view)
    if backend.triton:
        from chiasm_core.compute.gpu.triton_delta_net import triton_delta_net

        return triton_delta_net(sizes, weights, projected, gates, states, view)
    return plain_delta_net(sizes, weights, projected, gates, states, view)
