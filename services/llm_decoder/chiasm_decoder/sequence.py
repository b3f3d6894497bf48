"""One answer in the making."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from chiasm_core.keys import BLOCK_TOKENS, block_key, block_keys, root_key
from chiasm_core.messages import Generate, Sampling, Span

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor

    from chiasm_decoder.grammar import Matcher


@dataclass(eq=False)
class Sequence:
    scope: str
    tokens: list[int]  # the prompt, then the answer so far
    prompt_length: int
    spans: list[Span]
    sampling: Sampling
    keys: list[bytes]  # of the full blocks of `tokens`
    tenant: str = ""
    rows: dict[str, "Tensor"] = field(default_factory=dict)  # by tile key, held until the end
    tables: list[list[int]] = field(default_factory=list)  # block numbers, for each kind of layer
    num_computed: int = 0  # tokens whose keys and values are in the blocks
    cached_tokens: int | None = None  # of the prompt, when it was first admitted
    matcher: "Matcher | None" = None

    @classmethod
    def of(cls, request: Generate) -> "Sequence":
        tokens = request.prompt + request.emitted
        keys = block_keys(request.scope, tokens, request.spans)
        return cls(
            request.scope, tokens, len(request.prompt), request.spans, request.sampling, keys, request.tenant
        )

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def allowed(self) -> "ndarray | None":
        """Which tokens may come next, as a mask over the vocabulary. None if any may."""
        return self.matcher.allowed if self.matcher else None

    @property
    def reusable_keys(self) -> list[bytes]:
        """The last token is always computed, since its logits are what is wanted."""
        return self.keys[: (len(self.tokens) - 1) // BLOCK_TOKENS]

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

    def tiles_missing_from(self, position: int) -> list[str]:
        needed = (span.tile for span in self.spans_within(position, len(self.tokens)))
        return [tile for tile in dict.fromkeys(needed) if tile not in self.rows]


@dataclass(frozen=True)
class Chunk:
    """The tokens [start, end) of a sequence, computed in one step."""

    sequence: Sequence
    start: int
    end: int

    @property
    def samples(self) -> bool:
        return self.end == len(self.sequence.tokens)
