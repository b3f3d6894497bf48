"""Qwen3.5's calls: <function=NAME> holds <parameter=KEY> elements of bare text, typed by the schema."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from chiasm_gateway.structured.dialects import MALFORMED, Json
from chiasm_gateway.structured.flat import (
    Flattener,
    Option,
    constants,
    keys_of,
    named,
    remembered,
    schema_of,
    types,
    without_notes,
)
from chiasm_gateway.structured.json_rules import json_body
from chiasm_gateway.structured.patterns import ANY, regex
from chiasm_gateway.structured.schemas import OPTIONS
from chiasm_gateway.structured.tool_formats.format import (
    Arguments,
    ToolFormat,
    Unenforceable,
    rule_name,
    tagged,
)
from chiasm_gateway.structured.tool_formats.xml_parser import (
    CALL_END,
    KEY_END,
    KEY_START,
    VALUE_END,
    Value,
    XmlParser,
    quoted,
)
from chiasm_gateway.structured.tool_formats.xml_strings import bare_string

NAME = re.compile(rb"<function=([\w.-]+)>\n")
END = json.dumps(VALUE_END)
UNORDERED = 64  # llguidance remembers which parameters have come in the bits of one integer
JSON_TYPES = {"integer", "number", "array", "object"}


class Parameters:
    """Builds one tool's rules, and what its reader must know."""

    def __init__(self, schema: str, pythonic: bool) -> None:
        """A `pythonic` template writes True, False and None."""
        self.root: Json = json.loads(schema)
        del self.root["x-guidance"]
        self.flat = Flattener(self.root, len(schema))
        self.pythonic = pythonic
        self.rules: dict[str, str] = {}
        self.values: dict[str | None, Value] = {}  # None stands for every key that is not named
        self.known: dict[str, tuple[str, Value] | None] = {}  # by schema
        self.untyped = replace(self._reading([[]]), enforced=False)

    def enforced(self) -> Arguments:
        options = [option for option in self.flat.options(self.root) if "object" in types(option)]
        if not (starts := list(filter(None, map(self._object, options)))):
            raise Unenforceable("no call can meet it")
        return self._arguments(self._rule("arguments", " | ".join(starts)))

    def loose(self) -> Arguments:
        """Any keys with any text, which is read by whatever types the schema does give."""
        start = f"({self._other_key([])} {self._bare(regex(ANY))})*"
        with suppress(Unenforceable, *MALFORMED):
            for option in self.flat.options(self.root):
                for key in named(option):
                    with suppress(*MALFORMED):
                        reading = self._reading(self.flat.options(schema_of(key, option)))
                        self.values[key] = replace(reading, enforced=False)
        return self._arguments(start)

    def _arguments(self, start: str) -> Arguments:
        values = {key: value for key, value in self.values.items() if key is not None}
        return Arguments(start, self.rules, partial(XmlParser, values, self.values.get(None, self.untyped)))

    def _object(self, option: Option) -> str | None:
        """None if no object meets the option."""
        keys, required, is_open = keys_of(option)
        others = ""
        if is_open and (value := self._parameter(None, option)):
            others = self._rule("others", f"({self._other_key(keys)} {value})*")

        elements = []
        for key in keys:
            if KEY_END in key:
                raise Unenforceable(f"this model's call syntax cannot write the key {key[:100]!r}")
            if value := self._parameter(key, option):
                elements.append(f"{json.dumps(KEY_START + key + KEY_END)} {value} {others}")
            elif key in required:
                return None
        ordered = [f"({element}){'?' * (n >= len(required))}" for n, element in enumerate(elements)]
        unordered = self._any_order(elements[:UNORDERED], min(len(required), UNORDERED))
        return " ".join([others, unordered, *ordered[UNORDERED:]])

    def _any_order(self, elements: list[str], required: int) -> str:
        """Each at most once, and the first `required` of them surely."""
        if not elements:
            return '""'
        name = rule_name("unordered", f"{required} {elements}")
        steps = [f"{element} {name}::set_bit({n}) %if bit_clear({n})" for n, element in enumerate(elements)]
        end = f'"" %if is_ones([0:{required}])' if required else '""'
        self.rules[f"{name}::_"] = body = "\n  | ".join([*steps, end])
        self.flat.spend(len(body) // 8)
        return f"{name}::0"

    def _parameter(self, key: str | None, option: Option) -> str | None:
        """The rule for its value and closing tag, or None if it can have no value."""
        schema = without_notes(schema_of(key, option))
        text = json.dumps(schema)
        self.flat.spend(len(text))
        if text not in self.known:
            self.known[text] = self._value(self.flat.options(schema))
        if not (found := self.known[text]):
            return None
        rule, value = found
        earlier = self.values.get(key, value)
        if (earlier.kinds, earlier.enforced) != (value.kinds, value.enforced):
            raise Unenforceable(f"its options give {str(key)[:100]!r} types that bare text cannot tell apart")
        self.values[key] = replace(value, literals={**earlier.literals, **value.literals})
        return rule

    def _value(self, options: list[Option]) -> tuple[str, Value] | None:
        if [] in options:
            return self._bare(regex(ANY)), self.untyped
        value = self._reading(options)
        texts = [json.dumps(text) for text, meaning in value.literals.items() if meaning[0] != '"']
        schemas = []
        for option in options:
            allowed = types(option)
            if "string" in allowed and (string := bare_string(option, value.kinds)):
                texts.append(string)
            if kinds := sorted(allowed & JSON_TYPES):
                schemas.append({"allOf": [*option, {"type": kinds}]})
        rules = [self._bare(" | ".join(f"({text})" for text in texts))] if texts else []
        if schemas:
            schema = self.flat.standalone({"anyOf": schemas}) | {"x-guidance": OPTIONS}
            rules.append(f"{self._rule('json', json_body(schema))} {END}")
        return (self._rule("value", " | ".join(rules)), value) if rules else None

    def _reading(self, options: list[Option]) -> Value:
        kinds: set[str] = set()
        words: list[str] = []
        scalars: list[bool | None] = []
        for option in options:
            allowed, listed = types(option), constants(option)
            kinds |= {"number" if kind == "integer" else kind for kind in allowed - {"boolean", "null"}}
            if "null" in allowed:
                scalars.append(None)
            if "boolean" in allowed:
                scalars += [value for value in listed or (True, False) if isinstance(value, bool)]
            if "string" in allowed:
                words += [value for value in listed or () if isinstance(value, str)]
        literals = {json.dumps(scalar): json.dumps(scalar) for scalar in scalars}
        if self.pythonic or "string" not in kinds:
            literals |= {str(scalar): json.dumps(scalar) for scalar in scalars}
        if literals or "number" in kinds:
            literals |= {word: quoted(word) for word in words}
        return Value(frozenset(kinds), literals)

    def _bare(self, text: str) -> str:
        """Text up to the first closing tag, with that tag."""
        return self._rule("bare", f"({text}) {END}", "[lazy]")

    def _other_key(self, keys: list[str]) -> str:
        unnamed = f" & ~({' | '.join(map(json.dumps, keys))})" if keys else ""
        return self._rule("KEY", rf'"{KEY_START}" (/[^<>\n]+/{unnamed}) {json.dumps(KEY_END)}')

    def _rule(self, prefix: str, body: str, attributes: str = "") -> str:
        name = rule_name(prefix, body)
        if name + attributes not in self.rules:
            self.flat.spend(len(body))
            self.rules[name + attributes] = body
        return name


def xml_format(added: Mapping[str, int], example: str) -> ToolFormat:
    pythonic = "<parameter=flag>\nTrue" in example

    def enforced(schema: str) -> Arguments:
        return Parameters(schema, pythonic).enforced()

    def guided_by(schema: str) -> Arguments:
        return Parameters(schema, pythonic).loose()

    def head(name: str) -> str:
        return r'"\n"? ' + json.dumps(f"<function={name}>\n")

    return tagged(added, head, json.dumps(CALL_END), NAME, remembered(enforced), guided_by)
