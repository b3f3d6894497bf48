"""How a service finds out, at start, that its GPU path does not give plain torch's answers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from chiasm_core.errors import SetupError

# Of a row's length. Both paths round, and at different places.
TOLERANCES = {torch.float32: 0.001, torch.float16: 0.02, torch.bfloat16: 0.08}


class CheckFailed(SetupError):
    """A service that can do without what failed catches this."""


@contextmanager
def checking(what: str) -> Iterator[None]:
    """A kernel that does not compile or launch fails its check too."""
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
    """Row by row, since one wrong token among many would vanish in an average."""
    tolerance, expected = TOLERANCES[got.dtype], expected.to(got.device, torch.float32)
    if got.shape != expected.shape:
        raise ArithmeticError(f"the result is {tuple(got.shape)}, and should be {tuple(expected.shape)}.")
    if not expected.isfinite().all():
        raise SetupError(f"The model's output is not finite in {got.dtype}. It may need a wider --dtype.")
    error = float(((got.float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)).max())
    if not error <= tolerance:
        raise ArithmeticError(f"a result is off by {error:.2%}, and rounding explains {tolerance:.1%}.")
