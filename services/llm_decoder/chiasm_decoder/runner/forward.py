"""The interface of a forward pass, and what its eager, fused, graph and multi-worker forms share."""

from typing import Protocol

import numpy as np
from torch import Tensor

from chiasm_decoder.model.text import TextModel
from chiasm_decoder.runner.batch import Batch

Logits = np.ndarray | Tensor


class WorkerLost(Exception):
    """A replica's workers are out of step with each other, so it can run nothing more."""


class ForwardPass(Protocol):
    def __call__(self, batch: Batch) -> Logits:
        """Writes the batch's keys and values, and returns [logits_indices, vocabulary] logits.

        They are a float32 array, or a tensor that is still on the device and lasts until the next call.
        """


def upload_adapter_ids(model: TextModel, adapter_ids: np.ndarray) -> Tensor | None:
    return model.backend.upload(adapter_ids) if len(model.adapters) > 1 else None


def batch_logits(model: TextModel, batch: Batch, hidden: Tensor) -> Logits:
    """The logits of the batch's output tokens, whose hidden states are `hidden`."""
    logits = model.compute_logits(hidden, upload_adapter_ids(model, batch.adapter_ids[batch.logits_indices]))
    return logits if model.backend.triton else logits.float().cpu().numpy()
