"""Structured output: which tokens a grammar allows next. llguidance does the parsing."""

import asyncio
import base64
import json
import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.checkpoint.tokenizer import MARKERS, UNMARKED_CONTROL, load_tokenizer, markup_tokens
from chiasm_core.errors import RequestError
from chiasm_core.protocol.messages import GenerateRequest

log = logging.getLogger(__name__)

# The defaults bound the work of compiling and of each mask. Verbose errors would quote the answer.
LIMITS = LLParserLimits(verbose_errors=False)
CACHED_GRAMMARS = 32  # compiled, since agents send the same ones again and again
MISTRAL_EOS = 2


def free_tags(described: dict[str, Any], placeholder: int | None) -> None:
    """Makes added tokens like Gemma's <table> ordinary, since llguidance bans added <…> tokens in text."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    markup = markup_tokens({token["content"] for token in described["added_tokens"]})

    def is_tag(token: dict[str, Any]) -> bool:
        word = token["content"]
        is_special = token["special"] or word in MARKERS or UNMARKED_CONTROL.fullmatch(word)
        is_word = word.startswith("<") and word.endswith(">") and not is_special
        return (is_word or word in markup) and token["id"] != placeholder

    vocabulary = described["model"]["vocab"]
    if not isinstance(vocabulary, dict):  # a unigram model's, whose ids are indices of a list
        return
    alphabet = bytes_to_unicode() if "ByteLevel" in json.dumps(described["decoder"]) else None
    added, described["added_tokens"] = described["added_tokens"], []
    for token in added:
        word = token["content"]
        if not is_tag(token):
            described["added_tokens"].append(token)
        elif alphabet:
            word = "".join(alphabet[byte] for byte in word.encode())
        vocabulary.setdefault(word, token["id"])  # or the added tokens that remain would be numbered anew


def read_tokenizer(checkpoint: Checkpoint) -> LLTokenizer:
    if not checkpoint.mistral_prompts:
        loaded = load_tokenizer(checkpoint.folder)
        described = json.loads(loaded.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
        free_tags(described, getattr(checkpoint.config, "image_token_id", None))
        return LLTokenizer(json.dumps(described), eos_token=loaded.eos_token_id)
    tekken = checkpoint.read("tekken.json")
    controls, size = (tekken["config"][f"default_{name}"] for name in ("num_special_tokens", "vocab_size"))
    words = tekken["vocab"][: size - controls]
    tokenizer: LLTokenizer = LLTokenizer.from_tiktoken(  # type: ignore[attr-defined]
        encoder={base64.b64decode(word["token_bytes"]): controls + word["rank"] for word in words},
        special_tokens={f"<SPECIAL_{token}>": token for token in range(controls)},
        pattern=tekken["config"]["pattern"],
        eos_token=MISTRAL_EOS,
    )
    return tokenizer


class Matcher:
    """One sequence's position in its grammar."""

    def __init__(self, parser: LLMatcher, stop_tokens: list[int]) -> None:
        self.parser = parser
        self.stop_tokens = stop_tokens
        self.is_complete = False  # no token may follow

    @property
    def error(self) -> str:
        return self.parser.get_error().partition("\n")[0][:300]

    def accept(self, token: int) -> None:
        self.parser.consume_token(token)
        self.is_complete = self.parser.is_stopped() and not self.parser.is_error()

    def after(self, draft: tuple[int, ...]) -> LLMatcher:
        """The parser after `draft`. It is a copy, since llguidance cannot roll back every grammar."""
        if not draft:
            return self.parser
        parser = self.parser.deep_copy()
        parser.consume_tokens(list(draft))
        return parser


class Grammars:
    def __init__(self, checkpoint: Checkpoint, vocabulary: int) -> None:
        self.vocabulary = vocabulary
        self.threads = ThreadPoolExecutor(2, "grammar")
        self.executor = LLExecutor()
        self.compiled = lru_cache(CACHED_GRAMMARS)(self._compile)
        self.tokenizer: LLTokenizer | None = None
        try:
            self.tokenizer = read_tokenizer(checkpoint)
        except Exception as error:
            log.warning(
                "Structured output and tools are off: llguidance cannot read the tokenizer: %s", error
            )

    async def matcher(self, request: GenerateRequest) -> Matcher:
        """A matcher that has accepted the tokens that the request has emitted so far."""
        return await asyncio.wrap_future(self.threads.submit(self._matcher, request))

    def masks(self, requests: Iterable[tuple[Any, tuple[int, ...]]]) -> np.ndarray:
        """[requests, vocabulary]: the tokens that each Matcher allows after its draft, found in parallel."""
        assert self.tokenizer
        pairs = [(matcher.after(draft), matcher.stop_tokens) for matcher, draft in requests]
        bits = allocate_token_bitmask(len(pairs), self.tokenizer.vocab_size)
        fill_next_token_bitmask_par(self.executor, [(pair[0], row) for row, pair in enumerate(pairs)], bits)
        masks = np.unpackbits(bits.view(np.uint8), 1, self.vocabulary, "little").view(bool)
        # The request's stop tokens take the place of llguidance's.
        masks[:, [token for token in self.tokenizer.eos_tokens if token < self.vocabulary]] = False
        for mask, (parser, stop_tokens) in zip(masks, pairs, strict=True):
            mask[stop_tokens] = parser.is_accepting()
            if parser.is_error():
                mask[:] = False
        return masks

    def _compile(self, grammar: str) -> LLMatcher:
        if not self.tokenizer:
            raise RequestError("This model's tokenizer does not allow structured output or tools.")
        return LLMatcher(self.tokenizer, grammar, log_level=0, limits=LIMITS)

    def _matcher(self, request: GenerateRequest) -> Matcher:
        matcher = Matcher(self.compiled(request.sampling.grammar).deep_copy(), request.sampling.stop_tokens)
        for token in request.emitted:
            matcher.accept(token)
        if matcher.parser.is_stopped() or not self.masks([(matcher, ())]).any():
            reason = matcher.error or "it allows nothing more"
            raise RequestError(f"The schema cannot be enforced: {reason}", code="invalid_schema")
        return matcher
