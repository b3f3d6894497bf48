"""Grammars, which say what tokens an answer may go on with. llguidance does the parsing."""

import asyncio
import base64
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.checkpoint.tokenizer import MARKERS, UNMARKED_CONTROL, load_tokenizer
from chiasm_core.errors import RequestError
from chiasm_core.protocol.messages import GenerateRequest

log = logging.getLogger(__name__)

# The defaults bound the work of compiling and of each mask. Verbose errors would quote the answer.
LIMITS = LLParserLimits(verbose_errors=False)
COMPILED = 32  # grammars kept, since agents send the same ones again and again
MISTRAL_END = 2


def free_tags(described: dict[str, Any], placeholder: int | None) -> None:
    """llguidance bars every added <…> token from text. Those like Gemma's <table> become ordinary words."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    def is_tag(token: dict[str, Any]) -> bool:
        word = token["content"]
        is_control = token["special"] or word in MARKERS or UNMARKED_CONTROL.fullmatch(word)
        return word.startswith("<") and word.endswith(">") and not is_control and token["id"] != placeholder

    vocabulary = described["model"]["vocab"]
    if not isinstance(vocabulary, dict):  # a unigram model's, whose ids are places in a list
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
        eos_token=MISTRAL_END,
    )
    return tokenizer


class Matcher:
    """One answer's place in its grammar. Only `advance` changes it."""

    def __init__(self, parser: LLMatcher, ends: list[int], stop_tokens: list[int], vocabulary: int) -> None:
        self.parser = parser
        self.ends = ends  # llguidance's idea of the stop tokens, which the request's replace
        self.stop_tokens = stop_tokens
        self.vocabulary = vocabulary
        self.allowed = np.empty(0, bool)  # [vocabulary]
        self.complete = False  # nothing may follow
        self.error = ""

    def advance(self, tokens: list[int]) -> None:
        for token in tokens:
            self.parser.consume_token(token)
        if not self.parser.is_stopped():
            bits = np.frombuffer(self.parser.compute_bitmask(), np.uint8)
            self.allowed = np.unpackbits(bits, count=self.vocabulary, bitorder="little").view(bool)
            self.allowed[self.ends] = False
            self.allowed[self.stop_tokens] = self.parser.is_accepting()
        self.error = self.parser.get_error().partition("\n")[0][:300]
        self.complete = self.parser.is_stopped() and not self.error
        if not (self.error or self.complete or self.allowed.any()):
            self.error = "no token can follow"


class Grammars:
    def __init__(self, checkpoint: Checkpoint, vocabulary: int) -> None:
        self.vocabulary = vocabulary
        self.threads = ThreadPoolExecutor(2, "grammar")
        self.compiled = lru_cache(COMPILED)(self._compile)
        self.tokenizer: LLTokenizer | None = None
        try:
            self.tokenizer = read_tokenizer(checkpoint)
        except Exception as error:
            log.warning(
                "Structured output and tools are off: llguidance cannot read the tokenizer: %s", error
            )

    async def matcher(self, request: GenerateRequest) -> Matcher:
        """A matcher that has read what the request has emitted."""
        return await asyncio.wrap_future(self.threads.submit(self._matcher, request))

    def _compile(self, grammar: str) -> tuple[LLMatcher, list[int]]:
        if not self.tokenizer:
            raise RequestError("This model's tokenizer does not allow structured output or tools.")
        ends = [token for token in self.tokenizer.eos_tokens if token < self.vocabulary]
        return LLMatcher(self.tokenizer, grammar, log_level=0, limits=LIMITS), ends

    def _matcher(self, request: GenerateRequest) -> Matcher:
        parser, ends = self.compiled(request.sampling.grammar)
        matcher = Matcher(parser.deep_copy(), ends, request.sampling.stop_tokens, self.vocabulary)
        matcher.advance(request.emitted)
        if matcher.error or matcher.complete:
            reason = matcher.error or "it allows nothing more"
            raise RequestError(f"The schema cannot be enforced: {reason}", code="invalid_schema")
        return matcher
