"""Chooses the runner that suits a model's backend."""

from dataclasses import dataclass

from torch import Tensor

from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.runner.batch import Batch
from chiasm_decoder.runner.eager import EagerRunner
from chiasm_decoder.runner.fused import FusedRunner, can_fuse
from chiasm_decoder.runner.graphs import GraphRunner
from chiasm_decoder.runner.runner import Logits, Runner


@dataclass(frozen=True)
class AdaptedRunner:
    """Tells the model's layers which adapter each row has."""

    base: Runner
    model: TextModel
    owners: Tensor

    def __call__(self, batch: Batch) -> Logits:
        self.owners[: len(batch.owners)] = self.model.backend.upload(batch.owners)
        return self.base(batch)


def new_runner(model: TextModel, capacity: Capacity) -> Runner:
    runner: Runner
    if model.backend.triton:
        runner = GraphRunner(model, capacity)
    elif model.backend.kernels and can_fuse(model):
        runner = FusedRunner(model, capacity, model.backend.kernels)
    else:
        runner = EagerRunner(model, capacity)
    return runner if model.owners is None else AdaptedRunner(runner, model, model.owners)
