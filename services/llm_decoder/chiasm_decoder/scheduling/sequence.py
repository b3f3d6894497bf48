"""One answer in the making."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from chiasm_core.protocol.keys import BLOCK_TOKENS, adapted_scope, block_key, block_keys, root_key
from chiasm_core.protocol.messages import Finish, GenerateRequest, SamplingParams, Span, Token

if TYPE_CHECKING:
    from torch import Tensor

    from chiasm_decoder.runner.sampling.grammar import Matcher

NO_STATE = -1  # as a slot to read, the state before the first token


@dataclass(eq=False)
class Sequence:
    scope: str
    tokens: list[int]  # the prompt, then the answer so far
    prompt_length: int
    spans: list[Span]
    sampling: SamplingParams
    keys: list[bytes]  # of the full blocks of `tokens`
    tenant: str = ""
    adapter: str = ""
    turn_ends: list[int] = field(default_factory=list)
    top_prompt_logprobs: int | None = None  # None if none are asked for, or they have been sent
    prompt_logprobs: list[Token] = field(default_factory=list)  # so far, from the second token on
    request_id: str = ""  # the same for all choices of one request
    matcher: "Matcher | None" = None
    pending_row: int | None = None  # its next token's, in a draw that is still on the device
    listed: np.ndarray | None = None  # the sampling's allowed tokens, as a mask

    # Tiles, by key. A tile's rows are held from their arrival until prefill has passed them.
    rows: dict[str, "Tensor"] = field(default_factory=dict)
    first_rows: dict[str, int] = field(default_factory=dict)  # where `rows` has only a part of a tile
    incoming: set[str] = field(default_factory=set)  # being fetched
    deferred: set[str] = field(default_factory=set)  # fetched when prefill reaches them, to bound memory

    # Its claim on the steps.
    prefill_tokens: int = 0  # that it had to compute when it was last admitted
    passed_over: int = 0  # turns in a row at which it was its tenant's oldest prompt, and got nothing

    # Its place in the caches.
    tables: list[list[int]] = field(default_factory=list)  # block numbers, for each kind of layer
    num_computed_tokens: int = 0  # whose keys and values are in the blocks
    cached_tokens: int | None = None  # of the prompt, when it was first admitted
    state: int = NO_STATE  # the slot of the recurrent layers' state after the computed tokens
    next_state: int = NO_STATE  # the slot that the next step writes
    snapshot_points: list[int] = field(default_factory=list)  # where in the prompt the state is kept
    answer_snapshot: bytes = b""  # the key of the latest one that was kept after the prompt

    @classmethod
    def of(cls, request: GenerateRequest) -> "Sequence":
        scope, tokens = adapted_scope(request.scope, request.adapter), request.prompt + request.emitted
        return cls(
            scope,
            tokens,
            len(request.prompt),
            request.spans,
            request.sampling,
            block_keys(scope, tokens, request.spans),
            request.tenant,
            request.adapter,
            request.turn_ends,
            None if request.emitted else request.prompt_logprobs,  # they went with the first token
            request_id=request.request_id,
        )

    @property
    def length(self) -> int:
        """Of its tokens, with one that is pending."""
        return len(self.tokens) + (self.pending_row is not None)

    @property
    def num_new_tokens(self) -> int:
        """Those not yet computed: one, once the prompt has been."""
        return self.length - self.num_computed_tokens

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed for the prompt's log-probabilities."""
        if self.top_prompt_logprobs is None:
            return range(0)
        return range(len(self.prompt_logprobs), self.prompt_length - 1)

    @property
    def reusable_keys(self) -> list[bytes]:
        """A token whose logits are wanted is always computed."""
        first_wanted = self.unscored.start if self.unscored else len(self.tokens) - 1
        return self.keys[: first_wanted // BLOCK_TOKENS]

    @cached_property
    def grid_shift(self) -> int:
        """How far positions after the prompt lag behind slots: a grid takes only its longer side of them."""
        return sum(span.positions_saved for span in self.spans)

    @cached_property
    def tile_ends(self) -> dict[str, int]:
        """The position after each tile's last use."""
        return {span.tile: span.end for span in self.spans}

    def left(self, context: int) -> int:
        """How many more tokens it may be given."""
        return min(context, self.prompt_length + self.sampling.max_tokens) - len(self.tokens)

    def finish(self, context: int) -> Finish | None:
        """Why its latest token is its last, if it is."""
        if self.tokens[-1] in self.sampling.stop_tokens:
            return "stop"
        if (matcher := self.matcher) and (matcher.complete or matcher.error):
            return "stop" if matcher.complete else "error"
        return "length" if self.left(context) <= 0 else None

    def allowed(self, vocabulary: int) -> np.ndarray | None:
        """The tokens that its grammar and its list let come next, as a mask. None if it has neither."""
        if self.sampling.allowed_tokens and self.listed is None:
            self.listed = np.zeros(vocabulary, bool)
            self.listed[self.sampling.allowed_tokens] = True
        if not self.matcher:
            return self.listed
        return self.matcher.allowed if self.listed is None else self.matcher.allowed & self.listed

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if self.matcher and token not in self.sampling.stop_tokens:
            self.matcher.advance([token])
        if len(self.tokens) % BLOCK_TOKENS == 0:
            previous = self.keys[-1] if self.keys else root_key(self.scope)
            spans = self.spans_within(len(self.tokens) - BLOCK_TOKENS, len(self.tokens))
            self.keys.append(block_key(previous, self.tokens[-BLOCK_TOKENS:], spans))

    def spans_within(self, start: int, end: int) -> list[Span]:
        if start >= self.prompt_length:
            return []
        return [span for span in self.spans if span.position < end and span.end > start]

    def spans_without_rows(self, start: int, end: int) -> list[Span]:
        """Those whose rows it would need for [start, end), and does not hold."""

        def holds(span: Span) -> bool:
            first, needed = self.first_rows.get(span.tile, 0), span.embeddings_from(start)
            return first <= needed.start and needed.stop <= first + len(self.rows.get(span.tile, ()))

        return [span for span in self.spans_within(start, end) if not holds(span)]

    def can_get_rows_from(self, position: int) -> bool:
        lacking = {span.tile for span in self.spans_without_rows(position, self.prompt_length)}
        return lacking <= self.incoming | self.deferred

    def rows_under(self, span: Span, start: int, end: int) -> "Tensor":
        """The rows that stand at [start, end), which lies within the span."""
        first = span.embeddings_from(start).start - self.first_rows.get(span.tile, 0)
        return self.rows[span.tile][first : first + end - start]

    def receive_rows(self, tile: str, rows: "Tensor") -> None:
        """Takes all of a tile's rows."""
        self.incoming.discard(tile)
        self.deferred.discard(tile)
        self.first_rows.pop(tile, None)
        self.rows[tile] = rows
        self.free_passed_rows()

    def free_passed_rows(self) -> None:
        for tile in [tile for tile in self.rows if self.tile_ends.get(tile, 0) <= self.num_computed_tokens]:
            del self.rows[tile]


@dataclass(eq=False, slots=True)
class Chunk:
    """The tokens [start, end) of a sequence, computed in one step, and then those guessed to follow."""

    sequence: Sequence
    start: int
    end: int
    draft: tuple[int, ...] = ()
    # For recurrent layers: the slot that holds their state at `start`, and another that gets it after the
    # last token. The first is only read, so a step can be run again.
    state_in: int = NO_STATE
    state_out: int = NO_STATE
    scored: range = range(0)  # its positions whose logits give the log-probability of the prompt's next token

    @property
    def tokens(self) -> list[int]:
        """A pending one stands as 0."""
        return [*(self.sequence.tokens[self.start : self.end] or [0]), *self.draft]

    @property
    def samples(self) -> bool:
        return self.end == self.sequence.length
