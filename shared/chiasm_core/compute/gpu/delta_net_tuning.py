"""Autotunes a delta-net's prefills on a GPU: Chiasm's own chunked kernels, or those of fla-core."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version

import numpy as np
import torch
from packaging.version import Version
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.delta_net_layout import DeltaNetShape, DeltaNetWeights, States
from chiasm_core.compute.gpu import tuning
from chiasm_core.compute.metadata import StateMetadata

log = logging.getLogger(__name__)

OLDEST_FLA = "0.6.2"  # an older one may ignore `chunk_indices`, and wait for the GPU in every layer
LENGTHS = [1500, 1, 420]  # of the timed queries: a prefill that resumes, a decode, and a new prefill


def fla_version() -> str:
    try:
        return version("fla-core")
    except PackageNotFoundError:
        return "0"


@cache
def prefers_fla(backend: Backend, sizes: DeltaNetShape, delta_net: Callable[..., Tensor]) -> bool:
    """Whether fla-core is installed, agrees with plain torch, and is the faster on this GPU."""
    if not (tuning.can_time(backend) and backend.dtype.itemsize == 2):
        return False
    if Version(installed := fla_version()) < Version(OLDEST_FLA):
        log.info("Not trying fla-core for the delta-net, since %s or later is not installed.", OLDEST_FLA)
        return False

    def noise(*size: int) -> Tensor:
        return tuning.noise(backend, *size).float()

    heads, plain = sizes.value_heads, replace(backend, triton=False)
    rates = (noise(heads) - 5).exp()  # slow, so that a wrong first state shows in the last
    conv, norm = noise(sizes.conv_width, sizes.channels) / 2, 1 + noise(sizes.value_dim) / 4
    weights = DeltaNetWeights(conv, rates, noise(1, heads)[0], norm, 1e-6)
    inputs = [tuning.noise(backend, sum(LENGTHS), width) for width in (sizes.projected_width, 2 * heads)]
    slots = np.cumsum([0, *LENGTHS]), [0, 1, -1], [2, 3, 4]
    metadata = StateMetadata.upload(backend.upload, *(np.array(x, np.int32) for x in slots))

    def run(backend: Backend, with_fla: bool) -> Tensor:
        """The outputs, and under them the new states, which start as zeros so that a missed write shows."""
        states = States(*(torch.cat([first, first.new_zeros(3, *first.shape[1:])]) for first in first_states))
        out = delta_net(backend, sizes, weights, *inputs, states, metadata, with_fla)
        return torch.cat([out, states.matrices[2:].view(-1, out.shape[1]).to(out.dtype)])

    first_states = (
        noise(2, heads, sizes.key_dim, sizes.value_dim) / 4,
        noise(2, sizes.conv_width - 1, sizes.channels),
    )
    fla = f"fla-core {installed}"
    works = {"Triton": partial(run, backend, False), fla: partial(run, backend, True)}
    task = f"a delta-net's prefill with {heads} heads of {sizes.key_dim} x {sizes.value_dim}"
    return tuning.fastest(backend, task, works, run(plain, False)) == fla
