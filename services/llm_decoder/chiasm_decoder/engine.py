"""The engine: plan a step, run it, sample, and say what came of it."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from chiasm_core.messages import Finish, Token, Update
from chiasm_decoder.batch import build_batch
from chiasm_decoder.blocks import BlockPool, Blocks
from chiasm_decoder.device_sampler import sample_all
from chiasm_decoder.model import TextModel
from chiasm_decoder.native_runner import NativeRunner
from chiasm_decoder.runner import Runner, TorchRunner
from chiasm_decoder.sampler import sample
from chiasm_decoder.scheduler import Scheduler
from chiasm_decoder.sequence import Chunk, Sequence

if TYPE_CHECKING:
    from chiasm_decoder.grammar import Grammars

log = logging.getLogger(__name__)

Updates = list[tuple[Sequence, Update]]


@dataclass(frozen=True)
class Capacity:
    context: int
    step_tokens: int
    max_sequences: int
    pool_sizes: list[int]  # blocks, for each kind of layer


def new_runner(model: TextModel, capacity: Capacity) -> Runner:
    pool_sizes = capacity.pool_sizes
    if model.backend.triton:
        from chiasm_decoder.triton_runner import TritonRunner  # a CPU's torch comes without Triton

        return TritonRunner(model, pool_sizes, capacity.context, capacity.max_sequences)
    if model.backend.kernels and model.layers[0].gate_up.activation.sigmoid:
        return NativeRunner(model, pool_sizes, model.backend.kernels)
    return TorchRunner(model, pool_sizes)


class Engine:
    def __init__(self, model: TextModel, capacity: Capacity, grammars: "Grammars | None" = None) -> None:
        self.model = model
        self.grammars = grammars  # for admission: a sequence comes with its matcher
        self.capacity = capacity
        self.runner = new_runner(model, capacity)
        sizes = zip(capacity.pool_sizes, model.shape.kinds, strict=True)
        self.blocks = Blocks([BlockPool(size, kind.window) for size, kind in sizes])
        self.scheduler = Scheduler(self.blocks, capacity.step_tokens, capacity.max_sequences)
        self.computed = 0  # tokens

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    @torch.inference_mode()
    def step(self) -> Updates:
        self.model.backend.claim_thread()
        plan = self.scheduler.plan()
        updates = [(sequence, Update(finish="missing", missing=tiles)) for sequence, tiles in plan.missing]
        return updates + self._run(plan.chunks) if plan.chunks else updates

    def _run(self, chunks: list[Chunk]) -> Updates:
        """Nothing is committed until the step has worked, so a failed one can be tried again in halves."""
        sequences = [chunk.sequence for chunk in chunks if chunk.samples]
        try:
            tokens = self._sample(self.runner(build_batch(self.model, chunks)), sequences)
        except torch.AcceleratorError:
            raise  # the device is lost to this process, whichever request met it first
        except Exception as error:
            if len(chunks) == 1:
                log.exception("A step failed on a sequence of %d tokens.", len(chunks[0].sequence.tokens))
                self.scheduler.remove(chunks[0].sequence)
                return [
                    (chunks[0].sequence, Update(finish="error", error=f"{type(error).__name__}: {error}"))
                ]
            tokens = None
        if tokens is None:  # outside the handler, which would keep the failed step's memory alive
            return self._run(chunks[: len(chunks) // 2]) + self._run(chunks[len(chunks) // 2 :])

        for chunk in chunks:
            self.blocks.commit(chunk.sequence, chunk.end)
            self.computed += chunk.end - chunk.start
        updates = []
        for sequence, token in zip(sequences, tokens, strict=True):
            sequence.append(token.id)
            if finish := self._finish(sequence):
                self.scheduler.remove(sequence)
            problem = sequence.matcher.error if sequence.matcher else ""
            updates.append((sequence, Update([token], sequence.cached_tokens or 0, finish, error=problem)))
        return updates

    def _sample(self, logits: np.ndarray | torch.Tensor, sequences: list[Sequence]) -> list[Token]:
        if isinstance(logits, torch.Tensor):
            return sample_all(self.model.backend, logits, sequences)
        return [
            sample(row, sequence.sampling, sequence.tokens, sequence.prompt_length, sequence.allowed)
            for row, sequence in zip(logits, sequences, strict=True)
        ]

    def _finish(self, sequence: Sequence) -> Finish | None:
        if sequence.tokens[-1] in sequence.sampling.stop_tokens:
            return "stop"
        if (matcher := sequence.matcher) and (matcher.complete or matcher.error):
            return "stop" if matcher.complete else "error"
        limit = min(self.capacity.context, sequence.prompt_length + sequence.sampling.max_tokens)
        return "length" if len(sequence.tokens) >= limit else None
