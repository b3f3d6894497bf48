"""The ways in which a request can say what form its answer must have."""

import json
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, ValidationInfo

from chiasm_core.errors import RequestError
from chiasm_gateway.api.common.body import replace_surrogates
from chiasm_gateway.api.common.fields import Fields, SchemaFields, answer_schema, refused, within
from chiasm_gateway.conversation import Constraint, Schema

ANY_OBJECT = {"type": "object"}
SPACING = "white space in JSON is at most a space, or a newline and its indent. Leave this out"


def parsed(value: Any, info: ValidationInfo) -> Any:
    """vLLM takes a schema as text too."""
    if not isinstance(value, str):
        return value
    within("max_schema_bytes", len(value), "bytes", info)
    try:
        return replace_surrogates(json.loads(value), getattr(info.context, "max_json_depth", len(value)))
    except RecursionError:
        raise ValueError("this schema is nested deeper than the limit (--max-json-depth)") from None


SchemaField = Annotated[dict[str, Any] | None, BeforeValidator(parsed, json_schema_input_type=dict | str)]


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: SchemaFields | None = None
    beside: dict[str, Any] | None = Field(None, alias="schema")  # where llama.cpp takes one

    def answer_schema(self) -> Schema | None:
        if self.type != "text" and self.beside is not None and not self.json_schema:
            return Schema(self.beside or ANY_OBJECT, "response_format.schema")
        return answer_schema(self.type, self.json_schema, "response_format.json_schema")


class StructuredOutputs(Fields):
    value: SchemaField = Field(None, alias="json")
    json_object: bool = False
    choice: list[str] | None = None
    regex: str = ""
    grammar: str = ""
    structural_tag: Annotated[Any, refused("this is not supported. Send `tools` or a `grammar`")] = None
    disable_additional_properties: Annotated[
        Any, refused("this is not supported. Put `additionalProperties: false` in the schema")
    ] = None
    whitespace_pattern: Annotated[Any, refused(SPACING)] = None
    disable_any_whitespace: Annotated[Any, refused(SPACING)] = None


class ConstraintFields(Fields):
    response_format: ResponseFormat = ResponseFormat()
    # vLLM's, and SGLang's names for two of them
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: SchemaField = None
    guided_choice: list[str] | None = None
    guided_regex: str = Field("", validation_alias=AliasChoices("guided_regex", "regex"))
    guided_grammar: str = Field("", validation_alias=AliasChoices("guided_grammar", "ebnf"))
    # Ollama's
    format: Annotated[SchemaField, BeforeValidator(lambda v: ANY_OBJECT if v == "json" else v or None)] = None
    # llama.cpp's
    json_schema: SchemaField = None
    grammar: str = ""

    def form(self, standard: Schema | None) -> Schema | Constraint | None:
        """The one that the request asks for. `standard` is from the route's own field for a schema."""
        outputs = self.structured_outputs
        schemas = {
            "structured_outputs.json": outputs.value,
            "structured_outputs.json_object": ANY_OBJECT if outputs.json_object else None,
            "format": self.format,
            "guided_json": self.guided_json,
            "json_schema": ANY_OBJECT if self.json_schema == {} else self.json_schema,
        }
        choices = {"structured_outputs.choice": outputs.choice, "guided_choice": self.guided_choice}
        regexes = {"structured_outputs.regex": outputs.regex, "guided_regex": self.guided_regex}
        grammars = {
            "structured_outputs.grammar": outputs.grammar,
            "guided_grammar": self.guided_grammar,
            "grammar": self.grammar,
        }
        forms: list[Schema | Constraint] = [*filter(None, [standard, self.response_format.answer_schema()])]
        forms += [Schema(value, where) for where, value in schemas.items() if value is not None]
        if any(form.value != ANY_OBJECT for form in forms):  # beside a schema, that asks only for JSON
            forms = [form for form in forms if form.value != ANY_OBJECT]
        forms += [Constraint("choice", value, where) for where, value in choices.items() if value is not None]
        forms += [Constraint("regex", value, where) for where, value in regexes.items() if value]
        forms += [Constraint("grammar", value, where) for where, value in grammars.items() if value]
        # Clients that serve several servers send the same one in each spelling.
        if others := [form for form in forms if form.value != forms[0].value]:
            reason = f"an answer can be held to one form, and {forms[0].where} gives another."
            raise RequestError(reason, others[0].where)
        return forms[0] if forms else None
