"""The engine's step: schedule, launch on the runner, and update the scheduler with the output."""

import logging
import traceback
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import torch

from chiasm_core.protocol.messages import GenerateOutput
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.cache.manager import KVCacheManager
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.runner.forward import ForwardPass, WorkerLost
from chiasm_decoder.runner.model_runner import ModelRunner, PendingOutput, draft_cost, new_forward
from chiasm_decoder.scheduling.scheduler import ModelRunnerOutput, Outputs, Scheduler
from chiasm_decoder.scheduling.sequence import Chunk

if TYPE_CHECKING:
    from chiasm_decoder.runner.sampling.grammar import Grammars

log = logging.getLogger(__name__)
T = TypeVar("T")


class Engine:
    def __init__(
        self,
        model: TextModel,
        capacity: Capacity,
        grammars: "Grammars | None" = None,
        forward: ForwardPass | None = None,
    ) -> None:
        self.model = model
        self.capacity = capacity
        self.grammars = grammars
        self.cache = KVCacheManager.of(capacity, [group.window for group in model.shape.kv_cache_groups])
        self.scheduler = Scheduler(self.cache, capacity, draft_cost(model))
        self.runner = ModelRunner(model, capacity, forward or new_forward(model, capacity), grammars)
        self.in_flight: PendingOutput | None = None  # launched, and its output not yet applied
        self.before_waiting: Callable[[], None] = lambda: None  # host work to do while the device is busy
        self.idle = True  # the latest call of `step` found nothing to do
        self.steps = 0  # that ran the model

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self.in_flight)

    @torch.inference_mode()
    def step(self) -> Outputs:
        """Launches a step. Returns its outputs or, if steps overlap, those of the step before it."""
        self.model.backend.claim_thread()
        scheduled = self.scheduler.schedule()
        self.idle = scheduled.empty and not self.in_flight
        outputs = [(sequence, GenerateOutput(finish="evicted")) for sequence in scheduled.evicted]
        if scheduled.chunks:
            outputs += self._launch(scheduled.chunks)
            self.steps += 1
        if not (scheduled.chunks and self.runner.overlaps):
            outputs += self._update()
        return outputs

    def _launch(self, chunks: list[Chunk]) -> Outputs:
        """Launches the forward pass, applies the output of the step in flight, and then launches the sampler.

        In that order, the device has a whole forward pass to work on while the host waits for the tokens that
        grammars and penalties need. A launch that fails has changed no sequence, so it is tried again in
        halves, down to the sequence at fault.
        """
        logits = self._attempt(lambda: self.runner.execute_model(chunks, self.in_flight))
        overlapped, outputs = self.in_flight is not None, self._update()
        valid = self.scheduler.still_valid(chunks) if overlapped else chunks
        if isinstance(logits, Exception):
            launched: PendingOutput | Exception = logits
        else:
            launched = self._attempt(partial(self.runner.sample_tokens, valid, logits))
        del logits  # a failure may be for lack of memory
        if not isinstance(launched, Exception):
            self.in_flight = launched
            self.scheduler.advance(valid)
        elif len(chunks) == 1 and valid:
            outputs += self._apply(ModelRunnerOutput(errors={valid[0]: launched}))
        else:
            for half in filter(None, (valid[: len(valid) // 2], valid[len(valid) // 2 :])):
                outputs += self._launch(half)
        return outputs

    def _update(self) -> Outputs:
        """Waits for the step in flight, if there is one, and applies its output."""
        if not (pending := self.in_flight):
            return []
        if self.runner.overlaps:
            self.before_waiting()
        self.in_flight = None
        return self._apply(pending.result())

    def _apply(self, output: ModelRunnerOutput) -> Outputs:
        outputs = self.scheduler.update(output)
        for chunk, error in output.errors.items():
            if any(sequence is chunk.sequence and sent.error for sequence, sent in outputs):
                log.error("A step failed on a sequence of %d tokens.", chunk.end, exc_info=error)
        return outputs

    def _attempt(self, work: Callable[[], T]) -> T | Exception:
        try:
            return work()
        except Exception as error:
            # A lost device or worker is not the fault of whichever request met it first.
            if isinstance(error, torch.AcceleratorError | WorkerLost) or self.model.backend.is_lost():
                raise
            traceback.clear_frames(error.__traceback__)  # which hold the failed step's tensors
            return error
