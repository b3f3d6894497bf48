"""Calls the gated delta-net in cpu/c/delta_net.c."""

import ctypes
from ctypes import c_float, c_int32, c_void_p

from torch import Tensor

from chiasm_core.compute.cpu.native import fields
from chiasm_core.compute.delta_net.layout import DeltaNetSizes, DeltaNetWeights, States
from chiasm_core.compute.metadata import StateMetadata


class DeltaStep(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "conv rates dt_bias norm matrices history"),
        *fields(c_void_p, "starts state_in state_out projected gates out"),
        *fields(c_int32, "sequences key_heads value_heads key_dim value_dim conv_width"),
        ("epsilon", c_float),
    )


def native_delta_net(
    kernels: ctypes.CDLL,
    sizes: DeltaNetSizes,
    weights: DeltaNetWeights,
    projected: Tensor,
    gates: Tensor,
    states: States,
    view: StateMetadata,
) -> Tensor:
    out = projected.new_empty(len(projected), sizes.value_width)
    tensors = (
        *(weights.conv, weights.rates, weights.dt_bias, weights.norm, states.matrices, states.history),
        *(view.query_starts, view.state_in, view.state_out, projected, gates, out),
    )
    step = DeltaStep(
        *(tensor.data_ptr() for tensor in tensors),
        *(
            len(view.state_in),
            sizes.key_heads,
            sizes.value_heads,
            sizes.key_dim,
            sizes.value_dim,
            sizes.conv_width,
        ),
        weights.epsilon,
    )
    kernels.delta_net(ctypes.byref(step))
    return out
