"""Chooses each step's work. There are no phases: a step has next tokens, and a budget for prompts."""

from dataclasses import dataclass, field

from chiasm_decoder.cache.manager import KVCacheManager
from chiasm_decoder.scheduling.places import Admission, Places
from chiasm_decoder.scheduling.sequence import Chunk, Sequence
from chiasm_decoder.scheduling.turns import Turns, is_overdue

# While more rows are on their way, a shorter chunk is not worth reading the weights for.
SHORTEST_EARLY_CHUNK = 256
# A step may score this many of the prompts' tokens, or one for each place. Each has a row of logits.
SCORED_TOKENS = 64
LONG_PROMPT_STEPS = 8  # a prompt that needs more budgets than this is long
LONG_PROMPT_SHARE = 3 / 8  # of the budget, for long prompts while others run, so that steps stay short


@dataclass
class SchedulerOutput:
    chunks: list[Chunk] = field(default_factory=list)
    # Turned away: they counted on blocks that have gone, and have no rows to compute them again.
    missing_rows: list[Sequence] = field(default_factory=list)
    preempted: bool = False

    @property
    def empty(self) -> bool:
        """Nothing will change until a sequence comes or goes, or gets rows."""
        return not (self.chunks or self.missing_rows or self.preempted)


class Scheduler:
    def __init__(self, cache: KVCacheManager, step_tokens: int, max_sequences: int) -> None:
        self.cache = cache
        self.step_tokens = step_tokens
        self.long_prompt = LONG_PROMPT_STEPS * step_tokens
        self.scoring_cost = -(-step_tokens // max(SCORED_TOKENS, max_sequences))  # of the budget, a token
        self.places = Places(cache, max_sequences)
        self.waiting, self.running = self.places.waiting, self.places.running
        self.turns = Turns()

    @property
    def preemptions(self) -> int:
        return self.places.preemptions

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.places.remove(sequence)

    def schedule(self) -> SchedulerOutput:
        """Gives each answer its next token, admits what there is room for, and divides the budget."""
        chunks, unplanned, preemptions = [], [], self.preemptions
        for sequence in list(self.running):
            if sequence.num_new_tokens == 1 and (chunk := self._plan(sequence, 0, False)):
                chunks.append(chunk)
            else:
                unplanned.append(sequence)
        admission = Admission(unplanned)
        if self.waiting and self.preemptions == preemptions:
            self.places.admit(admission)
        if prompts := [each for each in admission.unplanned if each.tables and each.num_new_tokens]:
            chunks += self._plan_prompts(prompts, admission.awaited, len(chunks))
        preempted = self.preemptions > preemptions
        if preempted:
            chunks = [chunk for chunk in chunks if chunk.sequence.tables]
        return SchedulerOutput(chunks, admission.missing_rows, preempted)

    def commit(self, chunk: Chunk, accepted: int) -> int:
        """The chunk has run, and so many of its draft were right. Returns how many tokens now stand."""
        if self.cache.states and accepted < len(chunk.draft):
            return 0  # the new state has read a wrong guess, so the next step starts from the old one
        self.cache.commit(chunk.sequence, chunk.end + accepted)
        if chunk.sequence.rows:
            chunk.sequence.free_passed_rows()
        return chunk.end + accepted - chunk.start

    def _plan_prompts(
        self, prompts: list[Sequence], awaited: dict[Sequence, int], answers: int
    ) -> list[Chunk]:
        """A prompt that a shorter one waits for is as urgent as that one."""
        chunks: list[Chunk] = []
        budget, for_long = self.step_tokens, self._budget_for_long_prompts(answers)
        work = {each: min(each.num_new_tokens, awaited.get(each, each.num_new_tokens)) for each in prompts}
        for prompt in self.turns.order(work):
            is_long = (
                min(prompt.prefill_tokens, awaited.get(prompt, prompt.prefill_tokens)) > self.long_prompt
            )
            allowance = min(budget, for_long) if is_long and not is_overdue(prompt) else budget
            if chunk := self._plan(prompt, allowance, budget == self.step_tokens):
                chunks.append(chunk)
                # Next tokens ride free, so that they never starve a prompt.
                cost = (
                    (chunk.end - chunk.start) * self._token_cost(prompt) if prompt.num_new_tokens > 1 else 0
                )
                budget -= cost
                for_long -= cost if is_long else 0
            if budget <= 0:
                break
        if chunks:
            self.turns.record(prompts, [chunk.sequence for chunk in chunks])
        return chunks

    def _budget_for_long_prompts(self, answers: int) -> int:
        if all(each.prefill_tokens > self.long_prompt or each.incoming for each in self.running):
            return self.step_tokens
        return max(int(LONG_PROMPT_SHARE * self.step_tokens), answers, self.scoring_cost)

    def _plan(self, sequence: Sequence, budget: int, is_first: bool) -> Chunk | None:
        """Its chunk, with the room for it. `is_first` says that no prompt has drawn on the budget yet."""
        if not sequence.tables:  # it has just been preempted
            return None
        start, end = sequence.num_computed_tokens, self._chunk_end(sequence, budget, is_first)
        if end <= start or not self.places.make_room(sequence, end):
            return None
        unscored = sequence.unscored
        scored = range(max(start, unscored.start), min(end, unscored.stop)) if unscored else unscored
        return Chunk(sequence, start, end, (), sequence.state, sequence.next_state, scored)

    def _chunk_end(self, sequence: Sequence, budget: int, is_first: bool) -> int:
        """How far this step can take a sequence."""
        start, new = sequence.num_computed_tokens, sequence.num_new_tokens
        if new == 1 and start >= sequence.prompt_length:
            return start + 1
        end = start + (1 if new == 1 else min(new, budget // self._token_cost(sequence)))
        if end <= start:
            return start
        if self.cache.states:
            end = min(end, self.cache.states.next_snapshot(sequence, start) or end)
        if lacking := sequence.spans_without_rows(start, end):
            end = lacking[0].position
            if lacking[0].tile in sequence.incoming and end - start < SHORTEST_EARLY_CHUNK:
                return start
        for span in sequence.spans_within(end - 1, end):
            if span.bidirectional and start < end < span.end:  # its rows must see each other
                end = span.end if is_first and span.position <= start else span.position
        return end

    def _token_cost(self, sequence: Sequence) -> int:
        return self.scoring_cost if sequence.unscored else 1
