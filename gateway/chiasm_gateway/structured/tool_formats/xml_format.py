"""The grammar of Qwen3.5's tool calls: <function=NAME> holds <parameter=KEY> elements of unquoted text."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from chiasm_gateway.structured.dialects import MALFORMED, Json
from chiasm_gateway.structured.flatten import (
    Option,
    Unenforceable,
    constants,
    keys_of,
    named_keys,
    schema_of,
    types,
    without_annotations,
)
from chiasm_gateway.structured.json_rules import json_body
from chiasm_gateway.structured.patterns import ANY, regex
from chiasm_gateway.structured.rules import RuleBuilder, excluding
from chiasm_gateway.structured.schemas import GUIDANCE
from chiasm_gateway.structured.tool_formats.format import Arguments, ToolFormat, enforcer, tagged_format
from chiasm_gateway.structured.tool_formats.xml_parser import (
    INLINE_ENDS,
    LINE_ENDS,
    NEXT_TAGS,
    ValueType,
    XmlParser,
    quoted,
)
from chiasm_gateway.structured.tool_formats.xml_strings import unquoted_string


def one_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(json.dumps, texts))})"


class XmlRules(RuleBuilder):
    """Builds one tool's rules, and the types by which its parser reads each value.

    A value whose closing tag is missing ends with the next `<parameter=` or `</function>`. That tag is then
    part of the value's rule, so the rules for keys and for the call's end take it as optional.
    """

    def __init__(self, schema: Json, pythonic: bool, strict: bool = False) -> None:
        super().__init__(schema)
        self.pythonic = pythonic
        self.strict = strict
        self.types: dict[str | None, ValueType] = {}  # by key; None stands for the keys that are not named
        self.values: dict[str, tuple[str, ValueType] | None] = {}  # by schema
        self.untyped = replace(self._type_of([[]]), enforced=False)

    def enforced(self) -> Arguments:
        options = [option for option in self.flattener.options(self.root) if "object" in types(option)]
        if not (starts := list(filter(None, map(self._object, options)))):
            raise Unenforceable("no call can meet it")
        return self._arguments(self.add("arguments", " | ".join(starts)))

    def loose(self) -> Arguments:
        """Allows any key with any text, which is still read by whatever types the schema gives."""
        start = f"({self._other_key([])} {self._text(regex(ANY))})*"
        with suppress(Unenforceable, *MALFORMED):
            for option in self.flattener.options(self.root):
                for key in named_keys(option):
                    with suppress(*MALFORMED):
                        value_type = self._type_of(self.flattener.options(schema_of(key, option)))
                        self.types[key] = replace(value_type, enforced=False)
        return self._arguments(start)

    def _arguments(self, start: str) -> Arguments:
        named = {key: value_type for key, value_type in self.types.items() if key is not None}
        return Arguments(start, self.rules, partial(XmlParser, named, self.types.get(None, self.untyped)))

    def _object(self, option: Option) -> str | None:
        keys, required, is_open = keys_of(option)
        values = {key: value for key in keys if (value := self._parameter(key, option))}
        if not required <= set(values):
            return None
        if unwritable := [key for key in keys if "\n" in key]:
            raise Unenforceable(f"this model's tool-call format cannot write the key {unwritable[0][:100]!r}")
        members = [self._key(f'"<parameter="? {json.dumps(key)}') + f" {values[key]}" for key in values]
        other = self._parameter(None, option) if is_open else None
        return self.any_order(members, len(required), other and f"{self._other_key(keys)} {other}")

    def _parameter(self, key: str | None, option: Option) -> str | None:
        """The rule for a parameter's value and closing tag."""
        schema = without_annotations(schema_of(key, option))
        text = json.dumps(schema)
        self.flattener.charge(len(text))
        if text not in self.values:
            self.values[text] = self._value(self.flattener.options(schema))
        if not (found := self.values[text]):
            return None
        rule, value_type = found
        earlier = self.types.get(key, value_type)
        if (earlier.kinds, earlier.enforced) != (value_type.kinds, value_type.enforced):
            raise Unenforceable(f"its options give {str(key)[:100]!r} types that bare text cannot tell apart")
        self.types[key] = replace(value_type, literals={**earlier.literals, **value_type.literals})
        return rule

    def _value(self, options: list[Option]) -> tuple[str, ValueType] | None:
        if [] in options:
            return self._text(regex(ANY)), self.untyped
        value_type = self._type_of(options)
        texts = [json.dumps(text) for text, meaning in value_type.literals.items() if meaning[0] != '"']
        schemas = []
        for option in options:
            allowed = types(option)
            if "string" in allowed and (string := unquoted_string(option, value_type.kinds)):
                texts.append(string)
            if kinds := sorted(allowed & {"integer", "number", "array", "object"}):
                schemas.append({"allOf": [*option, {"type": kinds}]})
        rules = [self._text(" | ".join(f"({text})" for text in texts))] if texts else []
        if schemas:
            schema = self.flattener.standalone({"anyOf": schemas}) | {"x-guidance": GUIDANCE}
            body = self.add("json", json_body(schema, any_order=not self.strict))
            rules.append(f"{body} {self.add('END', one_of([*LINE_ENDS, *INLINE_ENDS]))}")
        return (self.add("value", " | ".join(rules)), value_type) if rules else None

    def _type_of(self, options: list[Option]) -> ValueType:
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
        return ValueType(frozenset(kinds), literals)

    def _text(self, terminal: str) -> str:
        """Text up to and including the first tag that ends a value. A newline before the tag is not text."""
        text = self.add("TEXT", terminal)
        line, inline = self.add("END", one_of(LINE_ENDS)), self.add("END", one_of(INLINE_ENDS))
        body = rf"{text} {line} | ({text} & /((?s:.*)[^\n])?/) {inline} | ({text} & /()/) {one_of(NEXT_TAGS)}"
        return self.add("text", body, "[lazy]")

    def _key(self, terminal: str) -> str:
        return self.add("KEY", rf'"\n"? {terminal} ">" "\n"?')

    def _other_key(self, keys: list[str]) -> str:
        """Without its `<parameter=` a key must be a word, or a stray sentence would be taken for one."""
        text, word = (
            excluding(key, [*map(json.dumps, keys)]) for key in (r"/[^<>\n]+/", "/[0-9A-Z_a-z.-]+/")
        )
        return self._key(f'("<parameter=" {text} | {word})')


def xml_format(added: Mapping[str, int], pythonic: bool) -> ToolFormat:
    """A `pythonic` template writes True, False and None."""
    return tagged_format(
        added,
        head=lambda name: json.dumps(f"<function={name}>\n"),
        tail=r"/\n?<\/function>/?",
        name=re.compile(rb"<function=([\w.-]+)>\n"),
        enforce=enforcer(lambda schema, strict: XmlRules(schema, pythonic, strict).enforced()),
        fallback=lambda schema: XmlRules(json.loads(schema), pythonic).loose(),
    )
