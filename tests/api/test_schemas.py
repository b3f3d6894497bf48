"""Which JSON a schema's grammar accepts, and which JSON the validator accepts."""

import json
import math
import random
import re
import sys
from decimal import Decimal
from enum import Enum, IntEnum
from typing import Annotated
from uuid import UUID

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import StringConstraints, TypeAdapter

from chiasm_gateway.structured import compile_job as job
from chiasm_gateway.structured.grammar import lark_grammar
from chiasm_gateway.structured.json_rules import json_body
from chiasm_gateway.structured.validate_job import violation

BYTES = LLTokenizer("byte")
ID = 1234567890123456789
WORD_LIMIT = r"^(\S+\s+){0,99}\S+$"


def prepared(schema, strict):
    [result] = json.loads(job.prepare(json.dumps([[schema, strict]]).encode()))
    return result


def matcher(schema, strict=True):
    reduced, error = prepared(schema, strict)
    assert not error
    return LLMatcher(BYTES, lark_grammar(json_body(json.loads(reduced)), {}), log_level=0)


def accepts(start, text):
    """Step by step, as a decoder goes, since llguidance can fail while it computes a mask."""
    walker = start.deep_copy()
    for byte in text.encode():
        allowed = walker.compute_logit_bias()
        assert not walker.is_error()
        if not allowed[byte]:
            return False
        walker.consume_token(byte)
    return walker.is_accepting()


def broken(schema, text):
    return violation(json.dumps(schema).encode(), text.encode())


def spelled(values):
    return [json.dumps(value, ensure_ascii=False) for value in values]


def string(pattern, **more):
    return {"type": "string", "pattern": pattern, **more}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def of(annotation):
    return TypeAdapter(annotation).json_schema()


TREE = record(id={"const": ID}) | {"properties": {"id": {"const": ID}, "kids": {"items": {"$ref": "#"}}}}
ENFORCED = {
    "int64": (
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        [0, -(2**63), 2**63 - 1],
        [2**63, -(2**63) - 1],
    ),
    "uint64": ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, [0, 2**64 - 1], [-1, 2**64]),
    "float64": (
        {"type": "number", "minimum": -sys.float_info.max, "maximum": sys.float_info.max},
        [0, -1.5, 6.02e23, 1e-07],
        [10**309],
    ),
    "open bound": (
        {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5},
        [0.5, 0.4, 0.001],
        [0, 0.0, 0.51],
    ),
    "tiny": ({"type": "number", "exclusiveMinimum": 0, "maximum": 1e-20}, [1e-30], [0, 1e-19]),
    "draft 4": ({"type": "number", "maximum": 100, "exclusiveMaximum": True}, [99.9, -3], [100, 100.0]),
    "fraction": ({"type": "number", "minimum": 0.001, "maximum": 0.25}, [0.2, 0.25], [0.26, 0]),
    "id": ({"enum": [ID, "a", None, 1e-07, [ID]]}, [ID, "a", None, 1e-07, [ID]], [ID + 1, ID - 21]),
    "id in a tree": (
        TREE,
        [{"id": ID, "kids": [{"id": ID}, {"id": ID, "kids": []}]}],
        [{"id": ID, "kids": [{"id": ID + 1}]}, {"kids": []}],
    ),
    "id in a union": (
        {"anyOf": [record(a={"type": "string"}, b={"const": 1}), record(a={"const": ID}, b=True)]},
        [{"a": "x", "b": 1}, {"a": ID, "b": [{}]}],
        [{"a": "x", "b": 2}, {"a": 1, "b": 1}],
    ),
    "id in a map": ({"additionalProperties": {"const": ID}}, [{}, {"é\n": ID, "b": ID}, 3], [{"a": 1}]),
    "keys of an enum": (of(dict[Enum("Key", {"a": "a", "b": "b"}), bool]), [{"a": True}, {}], [{"c": True}]),
    "keys of a format": (of(dict[UUID, int]), [{str(UUID(int=1)): 1}], [{"a": 1}]),
    "keys of a length": (
        of(dict[Annotated[str, StringConstraints(max_length=2)], int]),
        [{"ab": 1}],
        [{"abc": 1}],
    ),
    "keys of a pattern": ({"propertyNames": string("^x-")}, [{"x-a": 1}], [{"a": 1}]),
    "keys that are numbers": (of(dict[IntEnum("Key", {"a": 1}), int]), [{"1": 1}], [{"2": 1}]),
    "keys that are not numbers": ({"propertyNames": {"maxLength": 1}}, [{"1": 1}], [{"12": 1}]),
    "zod's optional": ({"anyOf": [{"not": {}}, {"const": 1}]}, [1], [2]),
    "zod's date": (string(r"^\d{4}-(?:0[1-9]|1[0-2])-\d\d$", format="date"), ["2024-02-28"], ["2024-02-30"]),
    "brackets": (string(r"^[^[\]]+$"), ["ab"], ["a[", "]"]),
    "braces": (string(r"^{[a-z]{2}}$"), ["{ab}"], ["ab", "{a}"]),
    "boundaries": (string(r"\bok\b", maxLength=6), ["ok", "a ok.", "éok"], ["oks", "book"]),
    "boundary at a mark": (string(r".*\b\$\d"), ["a$1"], ["$1", " $1"]),
    "class": (string(r"^[\w-.&~\D]\/\_[^]$"), ["-/_\n", "é/_a"], ["-/_"]),
    "escapes": (
        string(r"\A(?<a>\u00e9)\ud83e\udd8a\x41\p{Lu}[[:digit:]]\Z"),
        ["é🦊AÉ1"],
        ["é🦊Aé1", "é🦊AÉ1\n"],
    ),
    "word limit": (string(WORD_LIMIT, minLength=1, maxLength=1000), ["a b"], ["a " * 100 + "a", "a" * 1001]),
    "date": ({"format": "date"}, ["2024-02-29"], ["2023-02-29"]),
    "uri": ({"format": "uri"}, ["http://[::1]/a"], ["a b"]),
    "cents": ({"multipleOf": 0.01, "exclusiveMinimum": 0.005}, [0.07, 19.99], [0.071]),
    "tuple": ({"items": [{"const": 1}], "additionalItems": False}, [[1]], [[1, 1], [2]]),
    "definitions anywhere": (
        {"$id": "urn:a", "items": {"$ref": "urn:a#/parts/b"}, "parts": {"b": string("^{$", format="other")}},
        [["{"]],
        [["a"]],
    ),
    "far limit": ({"type": "array", "maxItems": 2**31 - 1}, [[1]], [1]),
}


@pytest.mark.parametrize("name", ENFORCED)
def test_a_strict_schema_is_enforced_exactly(name):
    schema, good, bad = ENFORCED[name]
    start, texts = matcher(schema), spelled(good + bad)
    assert [text for text in texts if accepts(start, text)] == spelled(good)
    assert [text for text in texts if not broken(schema, text)] == spelled(good)


LOOP = {"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"b": {"$ref": "#/$defs/a", "type": "object"}}}}}
VALIDATED = {
    "uniqueItems": ({"uniqueItems": True}, [1, True, {"a": 1}], [{"a": 1}, {"a": 1.0}]),
    "not": ({"not": {"oneOf": [{"type": "integer"}, {"minimum": 0}]}}, 1, -1),
    "contains": ({"contains": {"const": 1}}, [2, 1], [2]),
    "dependentRequired": (
        {"properties": {"a": True}, "dependencies": {"a": ["b"]}},
        {"a": 1, "b": 1},
        {"a": 1},
    ),
    "if": (
        record(a=True) | {"if": record(a={"const": 1}), "then": {"required": ["b"]}},
        {"a": 1, "b": 1},
        {"a": 1},
    ),
    "look-around": (string(r"^(?=.*\d)\w{2}$"), "a1", "ab"),
    "back-reference": (string(r"^(a|b)\1$"), "aa", "ab"),
    "minLength": (string(r"^(\w+\W*){1,100}$", minLength=100), "a" * 100, "a"),
    "maxProperties": (
        {"properties": dict.fromkeys("abc", True), "maxProperties": 2},
        {},
        dict.fromkeys("abc"),
    ),
    "disjoint": ({"patternProperties": {"a": {"minimum": 1}, "b": {"maximum": 2}}}, {"ab": 1}, {"ab": 3}),
    "circular": (LOOP, {"b": {}}, {"b": 1}),
}


@pytest.mark.parametrize("cause", VALIDATED)
def test_an_unenforceable_keyword_is_validated_and_refused_only_if_strict(cause):
    schema, *values = VALIDATED[cause]
    start, (good, bad) = matcher(schema, strict=False), spelled(values)
    assert accepts(start, good) and accepts(start, bad)
    assert not broken(schema, good) and broken(schema, bad)
    assert cause in prepared(schema, strict=True)[1]


@pytest.mark.parametrize(
    "pattern", [r"^\s*(?:\S+\s+){0,49}\S*\s*$", r"^(?:\b\w+\b[\s,.]*){1,250}$", r"^(?:\w+\s+){0,99}\w+\s*$"]
)
def test_any_word_limit_beside_a_length_is_accepted_and_can_be_decoded(pattern):
    schema = string(pattern, minLength=1, maxLength=1000)
    assert accepts(matcher(schema), '"a tall tower"')
    assert "maxLength" in broken(schema, json.dumps("a" * 1001))


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"oneOf": [{"type": "integer"}, {"minimum": 0}]}, "1"),
        (string(r"^(?!a)", format="email"), '"a@b.c"'),
        ({"format": "colour", "contentEncoding": "base64", "x-rule": 1}, '"?"'),
    ],
)
def test_ignored_and_approximated_keywords_are_not_validated(schema, text):
    assert not broken(schema, text)


@pytest.mark.parametrize(
    ("schema", "why"),
    [
        ({"properties": {"a": {"minLength": "3"}}}, "#/properties/a/minLength must be a count"),
        ({"items": 3}, "#/items must be a schema"),
        (string("(a"), "#/pattern is not a regular expression"),
        ({"not": {"$ref": "other.json"}}, "nothing is fetched"),
        ({"type": "number", "exclusiveMinimum": 1, "maximum": 1}, "Unsatisfiable"),
    ],
)
def test_an_invalid_schema_is_refused_even_if_it_is_not_strict(schema, why):
    assert why in prepared(schema, strict=False)[1]


def test_leading_zeros_are_limited_where_0_is_out_of_range():
    start = matcher({"type": "number", "exclusiveMinimum": 0})
    assert accepts(start, f"0.{'0' * 11}1") and not accepts(start, f"0.{'0' * 12}1")


def test_a_number_cannot_start_out_of_range_and_rely_on_its_exponent():
    allowed = matcher({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}).compute_logit_bias()
    assert [digit for digit in "0123456789" if allowed[ord(digit)]] == ["0"]


def test_numbers_are_accepted_exactly_within_their_bounds():
    rng = random.Random(0)

    def number():
        whole = rng.choice([0, 0, 1, 9, 10, 99, 100, rng.randrange(2000), 2**63 + rng.randrange(3)])
        fraction = rng.choice(["", "", ".0", ".5", ".05", ".99", ".50", f".{rng.randrange(999)}"])
        return rng.choice(["", "-"]) + str(whole) + (fraction if whole < 2**53 else "")

    for _ in range(50):
        ends = sorted([number(), number()], key=Decimal)
        keywords = [rng.choice([end.lower(), f"exclusive{end}", None]) for end in ("Minimum", "Maximum")]
        bounds = {key: json.loads(end) for key, end in zip(keywords, ends, strict=True) if key}
        schema = {"type": rng.choice(["integer", "number"])} | bounds
        reduced, error = prepared(schema, strict=True)
        start, oracle = None if error else matcher(schema), jsonschema.Draft202012Validator(schema)
        near = [repr(math.nextafter(float(end), way)) for end in ends for way in (-math.inf, math.inf)]
        for text in [*ends, *near, *(number() for _ in range(12)), "1e2", "9.9e-2", "-1e1"]:
            is_valid = oracle.is_valid(json.loads(text))
            is_plain = re.fullmatch(r"-?\d+" if schema["type"] == "integer" else r"[^e]{1,12}", text)
            if start and accepts(start, text):
                assert is_valid, (schema, text)
            elif (
                is_plain
                and not re.fullmatch(r"-0[.0]*", text)
                and (error or "%lark" in json_body(json.loads(reduced)))
            ):
                assert not is_valid, (schema, text)


def test_json_sampled_from_a_grammar_with_exact_numbers_is_valid():
    rng = random.Random(0)

    def schema(depth):
        leaves = [
            {"enum": [ID, 0.5, "a"]},
            {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 0.2},
        ]
        if not depth:
            return rng.choice([*leaves, string("^[ab]$"), {"type": ["null", "boolean"]}])
        a, b, c = (schema(rng.randrange(depth)) for _ in range(3))
        return rng.choice(
            [
                record(a=a, b=b, c=c) | {"required": rng.sample("abc", rng.randrange(4))},
                {"type": "array", "prefixItems": [a], "items": b, "minItems": 1, "maxItems": 3},
                {"anyOf": [a, b]},
                {"allOf": [record(a=a, b=True) | {"additionalProperties": False}, record(b=b)]},
            ]
        )

    for sampled in (schema(3) for _ in range(25)):
        walker, text = matcher(sampled), b""
        while not walker.is_stopped():
            token = rng.choice([n for n, allowed in enumerate(walker.compute_logit_bias()) if allowed])
            walker.consume_token(token)
            text += bytes([token] * (token < 256))
        assert not walker.is_error()
        assert jsonschema.Draft202012Validator(sampled).is_valid(json.loads(text)), (sampled, text)
