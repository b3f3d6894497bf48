"""Structured output: the fields that constrain an answer to a schema, choices, a regex or a grammar."""

import json
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, ValidationInfo

from chiasm_core.errors import RequestError
from chiasm_gateway.api.common.body import replace_surrogates
from chiasm_gateway.api.common.fields import Fields, check_limit, refused
from chiasm_gateway.conversation import Constraint, Schema

ANY_OBJECT = {"type": "object"}
NO_SPACING = refused("white space in JSON is at most a space, or a newline and its indent. Leave this out")
NO_CLOSING = refused("this is not supported. Put `additionalProperties: false` in the schema")


def parse_schema(value: Any, info: ValidationInfo) -> Any:
    """Parses a schema that was sent as a JSON string, which vLLM allows."""
    if not isinstance(value, str):
        return value
    check_limit("max_schema_bytes", len(value), "bytes", info)
    try:
        return replace_surrogates(json.loads(value), getattr(info.context, "max_json_depth", len(value)))
    except RecursionError:
        raise ValueError("this schema is nested deeper than the limit (--max-json-depth)") from None


JsonSchema = Annotated[
    dict[str, Any] | None, BeforeValidator(parse_schema, json_schema_input_type=dict | str)
]


class NamedSchema(Fields):
    name: str | None = None
    value: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class TextFormat(NamedSchema):
    """A response's `text.format`."""

    type: Literal["text", "json_object", "json_schema"] = "text"

    def output_schema(self, where: str, given: NamedSchema) -> Schema | None:
        if self.type != "json_schema":
            return Schema(ANY_OBJECT, where) if self.type == "json_object" else None
        if given.value is None:
            raise RequestError("a format of type json_schema needs this field.", f"{where}.schema")
        return Schema(given.value, f"{where}.schema", bool(given.strict))


class ResponseFormat(TextFormat):
    """Chat's `response_format`. OpenAI nests the schema in `json_schema`, and llama.cpp does not."""

    json_schema: NamedSchema | None = None

    def requested(self) -> Schema | None:
        if self.type != "text" and self.value is not None and not self.json_schema:
            return Schema(self.value or ANY_OBJECT, "response_format.schema")
        return self.output_schema("response_format.json_schema", self.json_schema or NamedSchema())


class StructuredOutputs(Fields):
    value: JsonSchema = Field(None, alias="json")
    json_object: bool = False
    choice: list[str] | None = None
    regex: str = ""
    grammar: str = ""
    structural_tag: Annotated[Any, refused("this is not supported. Send `tools` or a `grammar`")] = None
    disable_additional_properties: Annotated[Any, NO_CLOSING] = None
    whitespace_pattern: Annotated[Any, NO_SPACING] = None
    disable_any_whitespace: Annotated[Any, NO_SPACING] = None


class ConstraintFields(Fields):
    response_format: ResponseFormat = ResponseFormat()
    # vLLM's, and SGLang's names for two of them
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: JsonSchema = None
    guided_choice: list[str] | None = None
    guided_regex: str = Field("", validation_alias=AliasChoices("guided_regex", "regex"))
    guided_grammar: str = Field("", validation_alias=AliasChoices("guided_grammar", "ebnf"))
    # Ollama's
    format: Annotated[JsonSchema, BeforeValidator(lambda v: ANY_OBJECT if v == "json" else v or None)] = None
    # llama.cpp's
    json_schema: JsonSchema = None
    grammar: str = ""

    def constraint(self, standard: Schema | None) -> Schema | Constraint | None:
        """The request's one constraint. `standard` is the schema in the API's own field, if it has one."""
        outputs = self.structured_outputs
        schemas = {
            "structured_outputs.json": outputs.value,
            "structured_outputs.json_object": ANY_OBJECT if outputs.json_object else None,
            "format": self.format,
            "guided_json": self.guided_json,
            "json_schema": ANY_OBJECT if self.json_schema == {} else self.json_schema,
        }
        found: list[Schema | Constraint] = [*filter(None, [standard, self.response_format.requested()])]
        found += [Schema(value, where) for where, value in schemas.items() if value is not None]
        found = [one for one in found if one.value != ANY_OBJECT] or found  # a schema overrides JSON mode
        for kind in ("choice", "regex", "grammar"):
            values = {f"structured_outputs.{kind}": getattr(outputs, kind)}
            values |= {name: getattr(self, name, None) for name in (f"guided_{kind}", kind)}
            found += [Constraint(kind, v, where) for where, v in values.items() if v not in (None, "")]
        # A client that supports several servers may send the same constraint under each one's name.
        if others := [one for one in found if one.value != found[0].value]:
            reason = f"an answer can be held to one form, and {found[0].where} gives another."
            raise RequestError(reason, others[0].where)
        return found[0] if found else None
