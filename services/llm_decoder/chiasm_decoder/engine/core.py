"""The engine: schedule a step, run it, sample, and say what came of it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from chiasm_core.protocol.messages import GenerateOutput, Token
from chiasm_decoder.cache.blocks import BlockPool
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.cache.manager import KVCacheManager
from chiasm_decoder.cache.states import StatePool
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.runner.batch import build_batch, logit_rows
from chiasm_decoder.runner.choice import new_runner
from chiasm_decoder.runner.drafter import Speculation
from chiasm_decoder.runner.runner import Logits, Runner, WorkerLost
from chiasm_decoder.runner.sampling.device import Draw, sample_all
from chiasm_decoder.runner.sampling.host import sample
from chiasm_decoder.runner.sampling.prompt import score
from chiasm_decoder.scheduling.scheduler import Scheduler
from chiasm_decoder.scheduling.sequence import Chunk, Sequence

if TYPE_CHECKING:
    from chiasm_decoder.runner.sampling.grammar import Grammars

log = logging.getLogger(__name__)

Updates = list[tuple[Sequence, GenerateOutput]]
Scores = dict[Chunk, list[Token]]


@dataclass(eq=False, slots=True)
class Sampled:
    """The tokens that one chunk has gained in a step."""

    chunk: Chunk
    first_row: int  # of the step's logits. Each token of the chunk's draft has one more.
    tokens: list[Token]

    @property
    def was_guessed(self) -> bool:
        """Whether the draft had its latest token, so that the next row of logits is right too."""
        index = len(self.tokens) - 1
        return index < len(self.chunk.draft) and self.chunk.draft[index] == self.tokens[index].id


class Engine:
    def __init__(
        self,
        model: TextModel,
        capacity: Capacity,
        grammars: "Grammars | None" = None,
        runner: Runner | None = None,
    ) -> None:
        self.model = model
        self.grammars = grammars  # for admission: a sequence comes with its matcher
        self.capacity = capacity
        self.runner = runner or new_runner(model, capacity)
        sizes = zip(capacity.pool_sizes, model.shape.kv_cache_groups, strict=True)
        self.blocks = KVCacheManager(
            [BlockPool(size, kind.window) for size, kind in sizes],
            StatePool(capacity.state_slots) if capacity.state_slots else None,
        )
        self.scheduler = Scheduler(self.blocks, capacity.step_tokens, capacity.max_sequences)
        device = model.backend.device.type
        self.speculation = Speculation(
            self.blocks, capacity.speculate, capacity.context, capacity.rows, device
        )
        # Drafts are made from a step's tokens, and workers are told them, so both must wait for it to end.
        self.overlaps = model.backend.triton and not (capacity.speculate or model.shape.vocab_shard)
        self.in_flight: Draw | None = None  # the latest step's tokens, while they are still on the device
        self.before_waiting: Callable[[], None] = lambda: None  # for the step in flight
        self.idle = True  # the latest call of `step` found nothing to do
        self.steps = 0  # that ran the model
        self.computed = self.guessed = self.kept = 0  # tokens

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self.in_flight)

    @torch.inference_mode()
    def step(self) -> Updates:
        """Runs a step. If steps overlap it only starts one, and returns the updates of the one before."""
        self.model.backend.claim_thread()
        scheduled = self.scheduler.schedule()
        self.idle = scheduled.empty and not self.in_flight
        updates = [(sequence, GenerateOutput(finish="evicted")) for sequence in scheduled.missing_rows]
        if not (chunks := scheduled.chunks):
            return updates + self._collect()
        if self.overlaps:
            updates += self._run_ahead(chunks)
        else:
            updates += self._run_or_bisect(
                self.speculation.extend(chunks) if self.capacity.speculate else chunks
            )
        self.steps += 1
        return updates

    def _run_ahead(self, chunks: list[Chunk]) -> Updates:
        """Queues the model's pass behind the step in flight, whose tokens it takes on the device.

        Only the draw needs those tokens on the host, for grammars and penalties. So it is queued once they
        have come, by when the device has this whole pass to get on with. If either cannot be queued, the
        step is run again without overlap.
        """
        drawn, rows = self.in_flight.chosen if self.in_flight else None, logit_rows(chunks)
        try:
            logits = self.runner(build_batch(self.model, chunks, drawn))
        except Exception as error:
            self._raise_if_fatal(error)
            logits = None
        updates = self._collect()
        # A sequence that has just ended leaves a row that nobody reads.
        if not (chunks := [chunk for chunk in chunks if chunk.sequence.tables]):
            return updates
        if logits is not None and self._start_draw(chunks, torch.as_tensor(logits), rows):
            return updates
        del logits
        return updates + self._run_or_bisect(chunks)

    def _start_draw(self, chunks: list[Chunk], logits: torch.Tensor, rows: dict[Chunk, int]) -> bool:
        """Commits the chunks, unless it fails."""
        sampling = [chunk for chunk in chunks if chunk.samples]
        try:
            scores = self._score(chunks, logits, rows)
            if sampling:
                picked = self._pick(logits, [rows[chunk] for chunk in sampling])
                self.in_flight = Draw(self.model.backend, picked, [chunk.sequence for chunk in sampling])
        except Exception as error:
            self._raise_if_fatal(error)
            return False
        self._commit(chunks, scores, {})
        for row, chunk in enumerate(sampling):
            if chunk.sequence.left(self.capacity.context) > 1:
                chunk.sequence.pending_row = row
        return True

    def _collect(self) -> Updates:
        """Waits for the step in flight, if there is one."""
        if not (draw := self.in_flight):
            return []
        self.before_waiting()
        self.in_flight, updates = None, []
        for sequence, result in zip(draw.sequences, draw.results(), strict=True):
            sequence.pending_row = None
            if isinstance(result, Exception):
                updates.append(self._fail(sequence, result))
            else:
                sequence.append(result.id)
                updates.append(self._report(sequence, [result]))
        return updates

    def _run_or_bisect(self, chunks: list[Chunk]) -> Updates:
        """A failed step has changed nothing, so it is run again in halves, down to the sequence at fault."""
        try:
            logits, sampled, scores = self._execute(chunks)
        except Exception as error:
            self._raise_if_fatal(error)
            if len(chunks) == 1:
                return [self._fail(chunks[0].sequence, error)]
        else:
            self._append_tokens(logits, sampled)
            self._commit(chunks, scores, {each.chunk: len(each.tokens) - 1 for each in sampled})
            return [self._report(each.chunk.sequence, each.tokens) for each in sampled]
        # Outside the handler, which would keep the failed step's memory alive.
        middle = len(chunks) // 2
        return self._run_or_bisect(chunks[:middle]) + self._run_or_bisect(chunks[middle:])

    def _execute(self, chunks: list[Chunk]) -> tuple[Logits, list[Sampled], Scores]:
        """Runs the model, and draws a token for each chunk that reaches its sequence's end."""
        logits, rows = self.runner(build_batch(self.model, chunks)), logit_rows(chunks)
        sampled = [Sampled(chunk, rows[chunk], []) for chunk in chunks if chunk.samples]
        self._draw(logits, sampled)
        return logits, sampled, self._score(chunks, logits, rows)

    def _score(self, chunks: list[Chunk], logits: Logits, rows: dict[Chunk, int]) -> Scores:
        scores = {}
        for chunk in chunks:
            if positions := chunk.scored:
                following = chunk.sequence.tokens[positions.start + 1 : positions.stop + 1]
                own = logits[rows[chunk] - len(positions) : rows[chunk]]
                scores[chunk] = score(own, following, chunk.sequence.top_prompt_logprobs or 0)
        return scores

    def _draw(self, logits: Logits, sampled: list[Sampled]) -> None:
        """Adds a token to each, from its next row of logits. The sequences are not changed."""
        sequences = [each.chunk.sequence for each in sampled]
        rows = [each.first_row + len(each.tokens) for each in sampled]
        if isinstance(logits, torch.Tensor):
            tokens = sample_all(self.model.backend, self._pick(logits, rows), sequences)
        else:
            vocabulary = logits.shape[1]
            tokens = [
                sample(logits[row], each.sampling, each.tokens, each.prompt_length, each.allowed(vocabulary))
                for row, each in zip(rows, sequences, strict=True)
            ]
        for each, token in zip(sampled, tokens, strict=True):
            each.tokens.append(token)

    def _pick(self, logits: torch.Tensor, rows: list[int]) -> torch.Tensor:
        """Indexing by the list itself would wait for the device."""
        if len(rows) == len(logits):
            return logits
        return logits[self.model.backend.upload(np.array(rows, np.int64))]

    def _append_tokens(self, logits: Logits, sampled: list[Sampled]) -> None:
        """Gives each sequence its token, and one more for as long as its draft has foretold them."""
        context = self.capacity.context
        while True:
            for each in sampled:
                each.chunk.sequence.append(each.tokens[-1].id)
            sampled = [
                each for each in sampled if each.was_guessed and not each.chunk.sequence.finish(context)
            ]
            if not sampled:
                return
            try:
                self._draw(logits, sampled)
            except Exception as error:  # if it lasts, the next step meets it again and finds whose it is
                self._raise_if_fatal(error)
                return

    def _commit(self, chunks: list[Chunk], scores: Scores, accepted: dict[Chunk, int]) -> None:
        for chunk, tokens in scores.items():
            chunk.sequence.prompt_logprobs += tokens
        for chunk in chunks:
            self.computed += self.scheduler.commit(chunk, accepted.get(chunk, 0))
            self.guessed += len(chunk.draft)
        self.kept += sum(accepted.values())

    def _report(self, sequence: Sequence, tokens: list[Token]) -> tuple[Sequence, GenerateOutput]:
        finish = sequence.finish(self.capacity.context)
        if not sequence.sampling.max_tokens:  # only the prompt's log-probabilities were asked for
            tokens, finish = [], "length"
        if finish:
            self.scheduler.remove(sequence)
        problem = sequence.matcher.error if sequence.matcher else ""
        prompt, sequence.prompt_logprobs, sequence.top_prompt_logprobs = sequence.prompt_logprobs, [], None
        return sequence, GenerateOutput(
            tokens, sequence.cached_tokens or 0, finish, error=problem, prompt=prompt
        )

    def _fail(self, sequence: Sequence, error: Exception) -> tuple[Sequence, GenerateOutput]:
        log.error("A step failed on a sequence of %d tokens.", len(sequence.tokens), exc_info=error)
        self.scheduler.remove(sequence)
        return sequence, GenerateOutput(finish="error", error=f"{type(error).__name__}: {error}")

    def _raise_if_fatal(self, error: Exception) -> None:
        """A lost device or worker is not the fault of whichever request met it first."""
        if isinstance(error, torch.AcceleratorError | WorkerLost) or self.model.backend.is_lost():
            raise error
