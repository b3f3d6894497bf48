"""The sandbox jobs that check users' schemas and constraints, and reduce them to what can be enforced."""

import json
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from chiasm_gateway.sandbox import JobRefused
from chiasm_gateway.structured.constraints import as_lark
from chiasm_gateway.structured.dialects import BadSchema, Json, normalised
from chiasm_gateway.structured.dry_run import can_enforce_string, grammar_error, matcher_of
from chiasm_gateway.structured.json_rules import approximated, json_body
from chiasm_gateway.structured.relaxing import RELAXATIONS
from chiasm_gateway.structured.schemas import enforceable_part, rewrite, without

# llguidance recurses along $refs. What fits in this stack is safe in a decoder's larger one.
STACK_BYTES = 2**20
STRING_RULES = ("minLength", "maxLength", "format", "pattern")  # in the order in which they are dropped
NOT_STRICT = "Leave `strict` out, and the finished answer is validated instead."


def in_small_stack(work: Callable[[], Any]) -> bytes:
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        return json.dumps(thread.submit(work).result()).encode()


def with_cheap_strings(schema: Json, unenforced: set[str]) -> Json:
    """Drops the string keywords that are too costly to enforce together."""

    def visit(part: Json) -> Json:
        rules = {key: part[key] for key in STRING_RULES if key in part}
        if not ("pattern" in rules or ("format" in rules and len(rules) > 1)) or can_enforce_string(rules):
            return part
        choices = [(key,) for key in rules] + [STRING_RULES[:2], STRING_RULES]
        dropped = next(keys for keys in choices if can_enforce_string(without(rules, *keys)))
        if "pattern" in dropped:
            unenforced.add("one of its patterns")
        elif "minLength" in dropped and rules.get("minLength", 0) > 1:  # the others are seldom broken
            unenforced.add("minLength beside a pattern")
        return without(part, *dropped)

    result: Json = rewrite(schema, visit)
    return result


def looser(schema: Json) -> Iterator[Json]:
    """Yields the schema under each relaxation alone, and then under more and more of them together."""
    yield from (rewrite(schema, relax) for relax in RELAXATIONS)
    for relax in RELAXATIONS:
        yield (schema := rewrite(schema, relax))


def decoding_schema(schema: Json, strict: bool) -> tuple[Json, str]:
    """Returns the schema to decode with, and the reason why even that cannot be enforced, or ""."""
    errors: dict[str, str] = {}

    def error_of(candidate: Json) -> str:
        if (text := json.dumps(candidate)) not in errors:
            errors[text] = grammar_error(f"start: {json_body(candidate)}")
        return errors[text]

    schema, unenforced = enforceable_part(schema)
    schema = with_cheap_strings(schema, unenforced)
    if strict and unenforced:
        return schema, f"{', '.join(sorted(unenforced))} cannot be enforced while decoding. {NOT_STRICT}"
    if not error_of(schema):
        return schema, ""
    reason = error_of(simpler := rewrite(schema, approximated))
    if not reason:
        return simpler, ""
    if strict or "atisfiable" in reason or "no JSON can meet it" in reason:
        return schema, reason
    relaxed = next((candidate for candidate in looser(simpler) if not error_of(candidate)), None)
    return (schema, reason) if relaxed is None else (relaxed, "")


def prepare(data: bytes) -> bytes:
    """Maps JSON pairs of a schema and `strict` to the fields of `Prepared`."""

    def one(schema: Json, strict: bool) -> tuple[str, str]:
        try:
            result, reason = decoding_schema(normalised(schema), strict)
        except BadSchema as error:
            return "", str(error)[-400:]
        return json.dumps(result), reason

    return in_small_stack(lambda: [one(*pair) for pair in json.loads(data)])


def errors(data: bytes) -> bytes:
    """Maps a JSON list of grammars to the error of each, which is "" for a valid one."""
    return in_small_stack(lambda: [grammar_error(grammar) for grammar in json.loads(data)])


def constraint(data: bytes) -> bytes:
    """Maps a constraint's kind and value to a rule's body, and whether its text may begin with a blank."""

    def work() -> tuple[str, bool]:
        grammar = as_lark(*json.loads(data))
        nested = f"%lark {{\n{grammar}\n}}"
        # Compiled alone first, so that a stray brace cannot end it and errors have its line numbers.
        if reason := grammar_error(grammar, "text") or grammar_error(f"start: {nested}", "text"):
            raise JobRefused(reason)
        allowed = matcher_of(grammar).compute_logit_bias()
        return nested, any(allowed[byte] for byte in b" \n")

    return in_small_stack(work)
