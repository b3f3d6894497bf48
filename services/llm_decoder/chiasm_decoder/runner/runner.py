"""What the engine asks of a runner."""

from typing import Protocol

import numpy as np
from torch import Tensor

from chiasm_decoder.runner.batch import Batch

Logits = np.ndarray | Tensor


class WorkerLost(Exception):
    """A runner's workers are out of step with each other, so it can run nothing more."""


class Runner(Protocol):
    def __call__(self, batch: Batch) -> Logits:
        """Writes the batch's keys and values, and returns [wanted, vocabulary] logits.

        They are a float32 array, or a tensor that is still on the device and lasts until the next call.
        """
