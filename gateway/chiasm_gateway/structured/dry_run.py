"""Dry-runs grammars in llguidance, to learn which of them a decoder can enforce."""

import itertools
import json
import random
import re
from functools import cache, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from chiasm_gateway.structured.dialects import Json

WALKS, STEPS = 3, 12
FUEL = 100_000  # for one mask: half of a decoder's, whose vocabulary is larger


def matcher_of(grammar: str) -> LLMatcher:
    return LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


def grammar_error(grammar: str, subject: str = "JSON") -> str:
    """The reason why llguidance refuses a grammar, or "" if it takes it."""
    matcher = matcher_of(grammar)
    matcher.compute_bitmask()  # fails if no text can meet the grammar
    message = matcher.get_error().replace("NoExtensionBias", f"no {subject} can meet it")
    reason = re.split(r"\n +\d+ \||<non-verbose/>|\n +while processing", message)[0]
    reason = re.sub(r"(?s).*(failed to compile JSON schema: |regex parse error:.*\nerror: )", "", reason)
    return " ".join(reason.split())[:400]


@cache
def vocabulary() -> tuple[LLTokenizer, list[bytes]]:
    """A small vocabulary with tokens as long as a model's, since a mask's cost grows with their length."""
    runs = [start + letter * 16 for start in ("", " ", '"') for letter in "aA0 -.é"]
    pairs = map("".join, itertools.product('aA0 .,-"', repeat=2))
    long = (word.encode() for word in (*runs, *pairs))
    words = list(dict.fromkeys([*(bytes([byte]) for byte in range(255)), *long]))
    tokenizer: LLTokenizer = LLTokenizer.from_tiktoken(  # type: ignore[attr-defined]
        encoder={word: token for token, word in enumerate(words)},
        special_tokens={"<end>": len(words)},
        pattern="(?s:.)",
        eos_token=len(words),
    )
    return tokenizer, words


@lru_cache(1024)
def _can_walk(schema: str) -> bool:
    tokenizer, words = vocabulary()
    limits = LLParserLimits(verbose_errors=False, step_lexer_fuel=FUEL)
    grammar = f'%llguidance {{"no_forcing": true}}\nstart: %json {schema}'
    rng = random.Random(0)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    for _ in range(WALKS):
        for step in range(STEPS):
            allowed = matcher.compute_logit_bias()
            if matcher.is_error():
                return "Unsatisfiable" in matcher.get_error()  # the whole schema may still be satisfiable
            printable = [n for n, word in enumerate(words) if allowed[n] and word.isascii()]
            if not (options := [n for n in printable if b'"' not in words[n][not step :]]):
                break
            matcher.consume_token(rng.choice(options))
        matcher.reset()
    return True


def can_enforce_string(rules: Json) -> bool:
    """Samples a few strings: a pattern with a length may compile, and then run out of fuel mid-answer."""
    return _can_walk(json.dumps(rules | {"type": "string"}))
