"""Chooses the runner that suits a model's backend."""

from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.context import AllReduce
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.runner.eager import EagerRunner
from chiasm_decoder.runner.fused import FusedRunner, can_fuse
from chiasm_decoder.runner.graphs import GraphRunner

ModelRunner = EagerRunner | FusedRunner | GraphRunner


def new_runner(model: TextModel, capacity: Capacity, all_reduce: AllReduce | None = None) -> ModelRunner:
    if model.backend.triton:
        return GraphRunner(model, capacity, all_reduce)
    fused = model.backend.kernels and can_fuse(model)
    return (FusedRunner if fused else EagerRunner)(model, capacity, all_reduce)
