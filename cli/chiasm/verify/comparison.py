"""Measures the served answers' distance from transformers' float32 ones, and sets the tolerance."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from chiasm.verify.forward import logprobs_of
from chiasm.verify.pooling_reference import PoolingReference
from chiasm.verify.reference import Inputs, Reference
from chiasm.verify.served import RANKS, Answer
from chiasm_core.compute.backend import Backend
from chiasm_core.errors import SetupError
from chiasm_core.machine import show_bytes

FLOAT32_TOLERANCE = 1e-3
# In 16 bits, the tolerance is this many times transformers' own drift: two correct runs round differently.
MARGIN = 2
WORKING_ROOM = 1.2  # a forward pass needs some memory beside the weights

Case = tuple[Inputs, Answer]


def load(reference: Reference | PoolingReference, backend: Backend) -> Any:
    try:
        return reference.load(backend)
    except Exception as error:
        raise SetupError(
            f"Nothing was compared, since transformers cannot load the model: {error}"
        ) from error


def ranked_logprobs(model: Any, inputs: Inputs, answer: Answer) -> Tensor:
    """The reference's `Answer.logprobs`. It is teacher-forced, so a near tie cannot make the two diverge."""
    logprobs = logprobs_of(model, inputs, answer.tokens)
    own = logprobs.gather(1, torch.tensor(answer.tokens)[:, None])
    return torch.cat([own, logprobs.topk(RANKS).values], 1)


def difference(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).abs().nan_to_num(torch.inf, torch.inf).max())


def float32_backend(device: torch.device, parameters: int) -> Backend:
    needed = 4 * parameters * WORKING_ROOM
    for candidate in (device, torch.device("cpu")):
        if (backend := Backend(candidate, torch.float32)).free_memory() >= needed:
            return backend
    raise SetupError(
        f"Nothing was compared, since the reference needs {show_bytes(needed)} in float32, "
        "and neither the device nor the host has that much free."
    )


def expected_outputs(
    reference: Reference | PoolingReference, backend: Backend, run: Callable[[Any], list[Tensor]]
) -> tuple[list[Tensor], float | None]:
    """What `run` gives for transformers' model in float32 and, in 16 bits, that model's largest drift."""
    model = load(reference, backend)
    rounded, parameters = run(model), model.num_parameters()
    if backend.dtype == torch.float32:
        return rounded, None
    del model
    gc.collect()
    torch.cuda.empty_cache()
    expected = run(load(reference, float32_backend(backend.device, parameters)))
    drift = max(map(difference, rounded, expected), default=0)
    if drift == torch.inf:
        raise SetupError(f"Nothing was compared, since transformers overflows {backend.dtype_name}.")
    return expected, drift


def compare(
    reference: Reference, backend: Backend, cases: Sequence[Case]
) -> tuple[list[float], float | None]:
    """Each answer's largest difference from float32 and, in 16 bits, transformers' own largest drift."""
    expected, drift = expected_outputs(
        reference, backend, lambda model: [ranked_logprobs(model, *case) for case in cases]
    )
    return list(map(difference, (answer.logprobs for _, answer in cases), expected)), drift


def tolerance_for(drift: float | None) -> float:
    return max(FLOAT32_TOLERANCE, MARGIN * (drift or 0))
