"""The sandbox job that validates a finished answer, under a time limit for slow patterns and unions."""

import json
import math
import signal
import sys
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from typing import Any, NoReturn

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from chiasm_gateway.structured.dialects import Json, normalised
from chiasm_gateway.structured.dry_run import matcher_of
from chiasm_gateway.structured.patterns import ATOM, FORMATS
from chiasm_gateway.structured.schemas import OWN_FORMATS

SECONDS = 2  # of processor time
DEEPEST = 5000  # calls, of which each level of an answer takes several
AS_JAVASCRIPT = {r"\b": r"(?a:\b)", r"\B": r"(?a:\B)", "$": r"\Z"}

Errors = Iterator[ValidationError]


class OutOfTime(BaseException):
    """Not an `Exception`, so that no library catches it."""


class DecimalFloat(float):
    """A float that keeps its decimal digits, for an exact `multipleOf`."""

    def __init__(self, digits: str) -> None:
        self.digits = digits


@lru_cache(1024)
def compiled(pattern: str) -> regex.Pattern[str]:
    spelled = AS_JAVASCRIPT | ({"$": "$"} if regex.search(r"\(\?[a-z]*m", pattern) else {})
    return regex.compile("".join(spelled.get(atom, atom) for atom in ATOM.findall(pattern)))


def pattern(_: Any, expected: str, value: Any, schema: Json) -> Errors:
    if isinstance(value, str) and not compiled(expected).search(value):
        yield ValidationError(f"{value!r} does not match {expected}")


def pattern_properties(validator: Any, by_pattern: Json, value: Any, schema: Json) -> Errors:
    for key in value if isinstance(value, dict) else ():
        for expected, part in by_pattern.items():
            if compiled(expected).search(key):
                yield from validator.descend(value[key], part, path=key)


def additional_properties(validator: Any, part: Any, value: Any, schema: Json) -> Errors:
    patterns = [*map(compiled, schema.get("patternProperties", ()))]
    for key in value if isinstance(value, dict) else ():
        if key in schema.get("properties", ()) or any(found.search(key) for found in patterns):
            continue
        if part is False:
            yield ValidationError(f"{key!r} is not allowed")
        else:
            yield from validator.descend(value[key], part, path=key)


def is_number_of(names: Any, number: int) -> bool:
    """Whether a key schema asks for this number. One with only string keywords would allow null too."""
    return bool(names.is_valid(number) and not names.is_valid(None))


def property_names(validator: Any, names: Any, value: Any, schema: Json) -> Errors:
    """zod and pydantic describe a key such as "1" as a number."""
    for key in value if isinstance(value, dict) else ():
        if not (regex.fullmatch("-?[0-9]+", key) and is_number_of(validator.evolve(schema=names), int(key))):
            yield from validator.descend(key, names)


def has_format(text: str, name: str) -> bool:
    if name in OWN_FORMATS:
        text = text.upper().replace("23:59:60", "23:59:59")
    if regex.fullmatch(FORMATS[name], text):
        return True
    if name in OWN_FORMATS:
        return False
    matcher = matcher_of(f'start: %json {{"type": "string", "format": "{name}"}}')  # which knows rarer forms
    return matcher.consume_tokens([*json.dumps(text).encode()]) and matcher.is_accepting()


def string_format(_: Any, name: str, value: Any, schema: Json) -> Errors:
    if isinstance(value, str) and not has_format(value, name):
        yield ValidationError(f"{value!r} is not a {name}")


def multiple_of(_: Any, step: float, value: Any, schema: Json) -> Errors:
    """Checks in decimal, where 0.07 is a multiple of 0.01."""
    if isinstance(value, DecimalFloat):
        exact = Fraction(value.digits) if value and math.isfinite(value) else Fraction(0)
    elif type(value) is int:
        exact = Fraction(value)
    else:
        return
    if exact % Fraction(repr(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step!r}")


def unique_items(_: Any, unique: bool, value: Any, schema: Json) -> Errors:
    """Checks by hashing, since jsonschema compares every pair of objects."""

    def frozen(item: Any) -> Any:
        if isinstance(item, dict):
            return frozenset((key, frozen(part)) for key, part in item.items())
        return (isinstance(item, bool), tuple(map(frozen, item)) if isinstance(item, list) else item)

    if isinstance(value, list) and len(set(map(frozen, value))) < len(value):
        yield ValidationError("an item is repeated")


KEYWORDS = {
    "pattern": pattern,
    "patternProperties": pattern_properties,
    "additionalProperties": additional_properties,
    "propertyNames": property_names,
    "format": string_format,
    "multipleOf": multiple_of,
    "uniqueItems": unique_items,
}
Exact = validators.extend(Draft202012Validator, KEYWORDS)
Approximate = validators.extend(Exact, {"oneOf": Exact.VALIDATORS["anyOf"]})


@lru_cache(64)
def read(schema: bytes) -> Json:
    return normalised(json.loads(schema))


def violation(schema: bytes, answer: bytes) -> str:
    try:
        value = json.loads(answer, parse_float=DecimalFloat)
    except ValueError as error:
        return f"is not JSON: {error}"
    first = next(Approximate(read(schema), registry=Registry()).iter_errors(value), None)
    # Within `not` and `if`, reading oneOf as anyOf can fail an answer that is right.
    if not first or Exact(read(schema), registry=Registry()).is_valid(value):
        return ""
    found = best_match([first])
    message = found.message if len(found.message) <= 300 else f"{found.message[:150]}…{found.message[-150:]}"
    return f"breaks its schema's `{found.validator or 'false'}` at {found.json_path[:200]}: {message}"


def run(data: bytes, schema_size: int) -> bytes:
    """`data` is a schema followed by an answer. Returns how the answer breaks it, which may be empty."""

    def give_up(*_: object) -> NoReturn:
        raise OutOfTime

    sys.setrecursionlimit(DEEPEST)
    sys.set_int_max_str_digits(0)
    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
    try:
        return violation(data[:schema_size], data[schema_size:]).encode(errors="replace")
    except (OutOfTime, RecursionError):
        return f"could not be validated in {SECONDS} s. Simplify its schema's patterns and unions".encode()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
