"""A request's state inside the engine, and the chunk of it that one step computes."""

from array import array
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from chiasm_core.protocol.keys import BLOCK_TOKENS, adapted_scope, block_key, block_keys, root_key
from chiasm_core.protocol.messages import GenerateRequest, Span, Token
from chiasm_decoder.cache.blocks import NO_STATE, Allocation
from chiasm_decoder.scheduling.embeddings import PromptEmbeddings
from chiasm_decoder.scheduling.prompt_lookup import PromptLookup

NOTHING = range(0)


class Grammar(Protocol):
    """The parser of a structured output, as the scheduler sees it."""

    is_complete: bool  # no token may follow

    @property
    def error(self) -> str: ...

    def accept(self, token: int) -> None: ...


class Sequence:
    """One choice of a request (vLLM's Request). From `Scheduler.add` on, only the scheduler changes it."""

    def __init__(self, request: GenerateRequest, grammar: Grammar | None = None) -> None:
        self.request = request
        self.sampling = request.sampling
        self.priority = request.priority
        self.prompt_length = len(request.prompt)
        # The scheduler caps this at the context.
        self.max_length = self.prompt_length + self.sampling.max_tokens
        self.grammar = grammar
        self.status: Literal["waiting", "running", "finished"] = "waiting"
        self.tokens = request.prompt + request.emitted  # the prompt, then the output so far
        self.embeddings = PromptEmbeddings(request.spans)
        self.allocation = Allocation(block_keys(self._scope(), self.tokens, request.spans))
        self.num_computed_tokens = 0  # whose keys and values are in the cache
        self.num_pending_tokens = 0  # that the step in flight adds, if its whole draft is accepted
        self.lookup: PromptLookup | None = None  # from the first step that has room for a draft
        self.head_draft: list[int] = []  # a trained head's guess at what follows `tokens`
        # The prompt tokens that a repetition penalty counts. Converting them would slow the sequence's start.
        self.penalized_prompt = array("i", request.prompt if self.sampling.repetition_penalty != 1 else ())
        self.cached_tokens: int | None = None  # the prefix cache hit when it first started
        # The prompt's logprobs from its second token on. None if not requested, or already sent.
        is_scored = request.prompt_logprobs is not None and not request.emitted
        self.prompt_logprobs: list[Token] | None = [] if is_scored else None
        # With pooling: the vectors that its chunks have given, and the first position still to give one.
        pooling = request.pooling
        self.pooled: list[np.ndarray] = []
        self.next_pooled = self.prompt_length - 1 if pooling and pooling.method == "last" else 0
        self.bidirectional = bool(pooling and pooling.bidirectional)

    @property
    def spans(self) -> list[Span]:
        return self.embeddings.spans

    @property
    def num_new_tokens(self) -> int:
        """The tokens that the next steps must compute before one can sample: 1 while decoding."""
        return 1 if self.num_pending_tokens else len(self.tokens) - self.num_computed_tokens

    @property
    def is_prefilling(self) -> bool:
        """Whether it has yet to get its first token, or to catch up after a preemption or a failover."""
        return len(self.tokens) == self.prompt_length or self.num_new_tokens > 1

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed for the prompt's log-probabilities, or for pooling."""
        if self.request.pooling:
            return range(self.next_pooled, self.prompt_length)
        if self.prompt_logprobs is None:
            return NOTHING
        return range(len(self.prompt_logprobs), self.prompt_length - 1)

    @property
    def num_reusable_blocks(self) -> int:
        """The longest prefix cache hit allowed: a token whose logits are needed is always computed."""
        if self.bidirectional:  # a prefix's keys and values depend on what follows it
            return 0
        return (self.unscored.start if self.unscored else len(self.tokens) - 1) // BLOCK_TOKENS

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if (length := len(self.tokens)) % BLOCK_TOKENS == 0:
            keys, spans = self.allocation.keys, self.embeddings.spans_within(length - BLOCK_TOKENS, length)
            previous = keys[-1] if keys else root_key(self._scope())
            keys.append(block_key(previous, self.tokens[-BLOCK_TOKENS:], spans))

    def _scope(self) -> str:
        return adapted_scope(self.request.scope, self.request.adapter)


@dataclass(eq=False, slots=True)
class Chunk:
    """The tokens [start, end) of a sequence that one step computes, followed by draft tokens to verify."""

    sequence: Sequence
    start: int
    end: int
    draft: tuple[int, ...] = ()
    # For recurrent layers: the slot that holds their state at `start`, and the slot that gets it after the
    # last token. The first is only read, so a failed step can be run again.
    state_in: int = NO_STATE
    state_out: int = NO_STATE
    # The positions whose logits give the next prompt token's log-probability, or whose vectors are pooled.
    scored: range = NOTHING
    from_hint: bool = False  # the draft is from the request's hint
    samples: bool = field(init=False)  # it reaches its sequence's end, so the step samples the next token

    def __post_init__(self) -> None:
        sequence = self.sequence
        is_last = self.end == len(sequence.tokens) + sequence.num_pending_tokens
        self.samples = is_last and not sequence.request.pooling
