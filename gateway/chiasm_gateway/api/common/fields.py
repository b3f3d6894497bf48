"""The pieces that the bodies of requests are made of."""

from typing import Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
)

from chiasm_core.errors import RequestError
from chiasm_gateway.conversation import Role, Schema, Tool

TOOL_NAME = r"^[a-zA-Z0-9_.-]{1,128}$"


def role_of(name: Literal["system", "developer", "user", "assistant", "tool"]) -> Role:
    return "system" if name == "developer" else name


def within(setting: str, count: int, what: str, info: ValidationInfo) -> None:
    limit = getattr(info.context, setting, None)
    if limit and count > limit:
        raise ValueError(f"{count} {what} are more than the limit of {limit} (--{setting.replace('_', '-')})")


def at_most(setting: str, what: str) -> BeforeValidator:
    """Counts a list before its items are looked at."""

    def count(value: Any, info: ValidationInfo) -> Any:
        within(setting, len(value) if isinstance(value, list) else 0, what, info)
        return value

    return BeforeValidator(count)


def or_string(kind: Any, meaning: Any) -> BeforeValidator:
    """Lets a field of this `kind` be a string, which stands for `meaning(string)`."""
    return BeforeValidator(
        lambda v: meaning(v) if isinstance(v, str) else v, json_schema_input_type=kind | str
    )


def only(kind: type) -> BeforeValidator:
    """For a field whose name other servers use for something else: any other type counts as empty."""
    return BeforeValidator(lambda value: value if isinstance(value, kind) else kind())


def refused(reason: str) -> BeforeValidator:
    """For a field that cannot be ignored, since the answer would only look like what was asked for."""

    def check(value: Any) -> None:
        if value:
            raise ValueError(reason)

    return BeforeValidator(check)


class Fields(BaseModel):
    """Unknown fields are ignored, and null means the default: clients send plenty of both."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value


class Function(Fields):
    name: str = Field(pattern=TOOL_NAME)
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False

    def tool(self, where: str) -> Tool:
        schema = Schema(self.parameters, f"{where}.parameters")
        if self.parameters.get("type", "object") != "object":
            raise RequestError("a function's parameters must be a schema of type object.", schema.where)
        return Tool(self.name, self.description, schema, self.strict)


class SchemaFields(Fields):
    name: str | None = None
    value: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


def answer_schema(kind: str, fields: SchemaFields | None, where: str) -> Schema | None:
    if kind == "text":
        return None
    if kind == "json_object":
        return Schema({"type": "object"}, where)
    if not fields or fields.value is None:
        raise RequestError("a format of type json_schema needs this field.", f"{where}.schema")
    return Schema(fields.value, f"{where}.schema", bool(fields.strict))
