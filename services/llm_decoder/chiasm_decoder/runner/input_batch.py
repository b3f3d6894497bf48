"""The runner's state for each running sequence, kept across steps so that no step rereads a context."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from chiasm_decoder.runner.thinking_budget import ThinkingState
from chiasm_decoder.scheduling.sequence import Sequence

if TYPE_CHECKING:  # the engine runs without llguidance
    from chiasm_decoder.runner.sampling.grammar import Grammars

Upload = Callable[[np.ndarray], Tensor]


def count_tokens(tokens: list[int], prompt_length: int, vocabulary: int) -> np.ndarray:
    """For the penalties: twice each token's count in the output, plus 1 if the prompt has it."""
    counts = 2 * np.bincount(np.array(tokens[prompt_length:], int), minlength=vocabulary).astype(np.int32)
    counts[tokens[:prompt_length]] |= 1
    return counts


def initial_counts(sequence: Sequence, vocabulary: int) -> np.ndarray:
    """`count_tokens` for a sequence that starts, leaving out a prompt that none of its penalties counts."""
    counts, in_prompt = (
        count_tokens(sequence.tokens[sequence.prompt_length :], 0, vocabulary),
        np.zeros(vocabulary, bool),
    )
    in_prompt[np.asarray(sequence.penalized_prompt)] = True
    counts |= in_prompt
    return counts


@dataclass(slots=True)
class SequenceState:
    slot: int  # its row of InputBatch's `settings` and `token_counts`
    is_penalized: bool
    allowed: np.ndarray | None = None  # [vocabulary] its `allowed_tokens`, as a mask
    num_counted: int = 0  # of its tokens, in that row
    thinking: ThinkingState | None = None  # of its thinking budget, after `num_thinking_read` tokens
    num_thinking_read: int = 0


def forced_token(sequence: Sequence, state: SequenceState, draft: tuple[int, ...]) -> int | None:
    """The token that the sequence's thinking budget forces after `draft`, if any."""
    if not (budget := sequence.sampling.thinking_budget):
        return None
    unread = sequence.tokens[max(state.num_thinking_read, sequence.prompt_length) :]
    state.thinking = (state.thinking or ThinkingState.initial(budget)).after(budget, unread)
    state.num_thinking_read = len(sequence.tokens)
    return state.thinking.after(budget, draft).forced_token(budget)


@dataclass(slots=True)
class SamplingMetadata:
    """Describes each row of the logits that a step samples from. Each draft token adds a row."""

    sequences: list[Sequence]
    drafts: list[tuple[int, ...]]  # the draft tokens that come between the sequence's tokens and this row
    settings: np.ndarray  # InputBatch.settings
    slots: np.ndarray  # each row's index into `settings`
    masks: dict[int, np.ndarray] = field(default_factory=dict)  # by row, the tokens that may come next
    penalized: list[int] = field(default_factory=list)  # the rows that have a penalty
    adjusted: list[int] = field(default_factory=list)  # the rows that have a logit bias or may ban tokens
    token_counts: Tensor | None = None  # [penalized, vocabulary], as `count_tokens` gives them

    def tokens(self, row: int) -> list[int]:
        tokens, draft = self.sequences[row].tokens, self.drafts[row]
        return [*tokens, *draft] if draft else tokens


@dataclass(slots=True)
class Rows:
    """The part of the sampling metadata that stays the same while the batch does."""

    sequences: list[Sequence]
    states: list[SequenceState]
    slots: np.ndarray
    penalized: list[int]
    adjusted: list[int]
    masked: list[int]  # the rows with allowed tokens, a grammar or a thinking budget


class InputBatch:
    def __init__(self, size: int, vocabulary: int, grammars: "Grammars | None" = None) -> None:
        self.size = size
        self.vocabulary = vocabulary
        self.grammars = grammars
        self.states: dict[Sequence, SequenceState] = {}
        self.rows: Rows | None = None  # of the last step
        # temperature, top_k, top_p, min_p, and the repetition, presence and frequency penalties
        self.settings = np.zeros((size, 7))
        self.token_counts: Tensor | None = (
            None  # [size, vocabulary] beside the logits, from the first penalty on
        )

    def sampling_metadata(
        self, sequences: list[Sequence], drafts: list[tuple[int, ...]], upload: Upload
    ) -> SamplingMetadata:
        if not (self.rows and self.rows.sequences == sequences):
            self.rows = self._rows_of(sequences)
        rows, constrained, forced = self.rows, {}, dict[int, int]()
        metadata = SamplingMetadata(
            sequences, drafts, self.settings, rows.slots, penalized=rows.penalized, adjusted=rows.adjusted
        )
        for row in rows.masked:
            sequence, state = sequences[row], rows.states[row]
            if state.allowed is not None:
                metadata.masks[row] = state.allowed
            if (token := forced_token(sequence, state, drafts[row])) is not None:
                forced[row] = token
            if sequence.grammar:
                constrained[row] = sequence.grammar, drafts[row]
        if constrained and self.grammars:
            for row, mask in zip(constrained, self.grammars.masks(constrained.values()), strict=True):
                metadata.masks[row] = mask & metadata.masks[row] if row in metadata.masks else mask
                if row in forced and not mask[forced[row]]:
                    del forced[row]  # a tool call or a character must be finished first
        for row, token in forced.items():
            metadata.masks[row] = np.arange(self.vocabulary) == token
        if metadata.penalized:
            metadata.token_counts = self._token_counts(rows, drafts, upload)
        return metadata

    def _rows_of(self, sequences: list[Sequence]) -> Rows:
        if not all(map(self.states.__contains__, sequences)):
            self._add(sequences)
        states = [self.states[each] for each in sequences]
        penalized = [row for row, state in enumerate(states) if state.is_penalized]
        masked = [
            row
            for row, each in enumerate(sequences)
            if each.grammar or each.sampling.allowed_tokens or each.sampling.thinking_budget
        ]
        samplings = enumerate(each.sampling for each in sequences)
        adjusted = [row for row, x in samplings if x.logit_bias or x.min_tokens or x.bad_words or x.ngram_ban]
        return Rows(
            sequences, states, np.array([state.slot for state in states]), penalized, adjusted, masked
        )

    def _add(self, sequences: list[Sequence]) -> None:
        """Gives the new ones of `sequences` the slots of those that have finished or been preempted."""
        self.states = {each: state for each, state in self.states.items() if each.status == "running"}
        free = set(range(self.size)).difference(state.slot for state in self.states.values())
        for sequence in (each for each in sequences if each not in self.states):
            sampling = sequence.sampling
            penalties = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
            state = self.states[sequence] = SequenceState(free.pop(), penalties != (1, 0, 0))
            top_k = sampling.top_k if sampling.top_k > 0 else np.inf
            top_p = sampling.top_p if sampling.top_p < 1 else np.inf
            self.settings[state.slot] = sampling.temperature, top_k, top_p, sampling.min_p, *penalties
            if sampling.allowed_tokens:
                state.allowed = np.zeros(self.vocabulary, bool)
                state.allowed[sampling.allowed_tokens] = True

    def _token_counts(self, rows: Rows, drafts: list[tuple[int, ...]], upload: Upload) -> Tensor:
        """Counts the tokens that have come since the last step, and returns the penalized rows' counts."""
        vocabulary, slots = self.vocabulary, upload(rows.slots[rows.penalized])
        if self.token_counts is None:
            self.token_counts = slots.new_empty(self.size, vocabulary, dtype=torch.int32)

        def add(counts: Tensor, flat_indices: list[int]) -> Tensor:
            if flat_indices:
                indices = upload(np.array(flat_indices))
                counts.view(-1).index_add_(0, indices, counts.new_full(indices.shape, 2))
            return counts

        new: list[int] = []
        try:
            for row in rows.penalized:
                sequence, state = rows.sequences[row], rows.states[row]
                tokens = sequence.tokens
                if state.num_counted and state.num_counted == len(tokens) - 1:  # the usual case
                    new.append(state.slot * vocabulary + tokens[-1])
                elif state.num_counted:
                    for token in tokens[state.num_counted :]:
                        new.append(state.slot * vocabulary + token)
                else:
                    self.token_counts[state.slot] = upload(initial_counts(sequence, vocabulary))
                state.num_counted = len(tokens)
            add(self.token_counts, new)
        except Exception:
            self.rows, self.states = None, {}  # so that the step's next attempt counts from scratch
            raise
        pairs = enumerate(rows.penalized if any(drafts) else ())
        drafted = [index * vocabulary + token for index, row in pairs for token in drafts[row]]
        return add(self.token_counts[slots], drafted)
