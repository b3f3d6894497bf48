"""Compares a kernel's results with plain torch's, for the checks that services run at startup."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from chiasm_core.errors import SetupError

# The relative L2 error allowed in a row. Kernels and plain torch round at different points.
TOLERANCES = {torch.float32: 0.001, torch.float16: 0.02, torch.bfloat16: 0.08}


class CheckFailed(SetupError):
    """A kernel is wrong or does not run. A service that has a fallback catches this."""


@contextmanager
def checking(what: str) -> Iterator[None]:
    """Turns any error into CheckFailed, so that a kernel that does not compile or launch fails its check."""
    try:
        with torch.inference_mode():
            yield
    except SetupError:
        raise
    except Exception as error:
        raise CheckFailed(
            f"The check of {what} failed on this device. {type(error).__name__}: {error}"
        ) from error


def require_close(got: Tensor, expected: Tensor) -> None:
    """Compares row by row, since one wrong token among many would vanish in an average."""
    tolerance, expected = TOLERANCES[got.dtype], expected.to(got.device, torch.float32)
    if got.shape != expected.shape:
        raise ArithmeticError(f"the result is {tuple(got.shape)}, and should be {tuple(expected.shape)}.")
    if not expected.isfinite().all():
        raise SetupError(f"The model's output is not finite in {got.dtype}. It may need a wider --dtype.")
    error = float(((got.float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)).max())
    if not error <= tolerance:
        raise ArithmeticError(f"a result is off by {error:.2%}, and rounding explains {tolerance:.1%}.")
