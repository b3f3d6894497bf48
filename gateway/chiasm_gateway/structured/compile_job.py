"""Makes users' schemas and constraints into what a decoder can enforce."""

import json
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from chiasm_gateway.sandbox import JobRefused
from chiasm_gateway.structured.constraints import as_lark
from chiasm_gateway.structured.dialects import BadSchema, Json, normalised
from chiasm_gateway.structured.dry_run import can_hold_string, fault, matcher_of
from chiasm_gateway.structured.gbnf import BadGrammar
from chiasm_gateway.structured.json_rules import approximated, json_body
from chiasm_gateway.structured.relaxing import RELAXATIONS
from chiasm_gateway.structured.schemas import holdable, rewrite, without

# llguidance recurses along $refs. What fits in this stack is safe in a decoder's larger one.
STACK_BYTES = 2**20
STRING_RULES = ("minLength", "maxLength", "format", "pattern")  # in the order in which they give way
NOT_STRICT = "Leave `strict` out, and the finished answer is validated instead."


def in_small_stack(work: Callable[[], Any]) -> bytes:
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        return json.dumps(thread.submit(work).result()).encode()


def with_cheap_strings(schema: Json, unheld: set[str]) -> Json:
    def visit(part: Json) -> Json:
        rules = {key: part[key] for key in STRING_RULES if key in part}
        if not ("pattern" in rules or ("format" in rules and len(rules) > 1)) or can_hold_string(rules):
            return part
        choices = [(key,) for key in rules] + [STRING_RULES[:2], STRING_RULES]
        dropped = next(keys for keys in choices if can_hold_string(without(rules, *keys)))
        if "pattern" in dropped:
            unheld.add("one of its patterns")
        elif "minLength" in dropped and rules.get("minLength", 0) > 1:  # the others are seldom broken
            unheld.add("minLength beside a pattern")
        return without(part, *dropped)

    result: Json = rewrite(schema, visit)
    return result


def looser(schema: Json) -> Iterator[Json]:
    """Each relaxation alone, and then more and more of them together."""
    yield from (rewrite(schema, relax) for relax in RELAXATIONS)
    for relax in RELAXATIONS:
        yield (schema := rewrite(schema, relax))


def held(schema: Json, strict: bool) -> tuple[Json, str]:
    """What to decode a normalised schema with, and why even that cannot be enforced."""
    faults: dict[str, str] = {}

    def fault_of(candidate: Json) -> str:
        if (text := json.dumps(candidate)) not in faults:
            faults[text] = fault(f"start: {json_body(candidate)}")
        return faults[text]

    schema, unheld = holdable(schema)
    schema = with_cheap_strings(schema, unheld)
    if strict and unheld:
        return schema, f"{', '.join(sorted(unheld))} cannot be held while decoding. {NOT_STRICT}"
    if not fault_of(schema):
        return schema, ""
    reason = fault_of(simpler := rewrite(schema, approximated))
    if not reason:
        return simpler, ""
    if strict or "atisfiable" in reason or "no JSON can meet it" in reason:
        return schema, reason
    relaxed = next((candidate for candidate in looser(simpler) if not fault_of(candidate)), None)
    return (schema, reason) if relaxed is None else (relaxed, "")


def prepare(data: bytes) -> bytes:
    """Takes a JSON list of schemas, each with its strictness.

    Gives for each the schema to decode with, which is nothing if it cannot be read, and its fault.
    """

    def one(schema: Json, strict: bool) -> tuple[str, str]:
        try:
            result, reason = held(normalised(schema), strict)
        except BadSchema as error:
            return "", str(error)[-400:]
        return json.dumps(result), reason

    return in_small_stack(lambda: [one(*pair) for pair in json.loads(data)])


def faults(data: bytes) -> bytes:
    """Takes a JSON list of grammars. Gives what is wrong with each, which is nothing for a good one."""
    return in_small_stack(lambda: [fault(grammar) for grammar in json.loads(data)])


def constraint(data: bytes) -> bytes:
    """Takes its kind and value. Gives it as a rule's body, and whether its text may begin with a blank."""

    def work() -> tuple[str, bool]:
        try:
            grammar = as_lark(*json.loads(data))
        except BadGrammar as error:
            raise JobRefused(str(error)) from None
        nested = f"%lark {{\n{grammar}\n}}"
        # On its own first, where a stray brace cannot end it and its lines keep their numbers.
        if reason := fault(grammar, "text") or fault(f"start: {nested}", "text"):
            raise JobRefused(reason)
        allowed = matcher_of(grammar).compute_logit_bias()
        return nested, any(allowed[byte] for byte in b" \n")

    return in_small_stack(work)
