"""The base class of request bodies, and the validators that their fields share."""

from typing import Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationInfo, model_validator

from chiasm_gateway.conversation import Role

OpenAiRole = Literal["system", "developer", "user", "assistant", "tool"]


class Fields(BaseModel):
    """A JSON object in which unknown fields are ignored and null means the default. Clients send both."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value


def role_of(name: OpenAiRole) -> Role:
    return "system" if name == "developer" else name


def check_limit(setting: str, count: int, what: str, info: ValidationInfo) -> None:
    """Refuses a `count` above the server setting of that name. The settings are the validation's context."""
    limit = getattr(info.context, setting, None)
    if limit and count > limit:
        raise ValueError(f"{count} {what} are more than the limit of {limit} (--{setting.replace('_', '-')})")


def at_most(setting: str, what: str) -> BeforeValidator:
    """Limits a list's length by a server setting, before time is spent on validating its items."""

    def count(value: Any, info: ValidationInfo) -> Any:
        check_limit(setting, len(value) if isinstance(value, list) else 0, what, info)
        return value

    return BeforeValidator(count)


def or_string(kind: Any, expand: Any) -> BeforeValidator:
    """Lets a field of type `kind` be given as a string, which is short for `expand(string)`."""
    return BeforeValidator(
        lambda v: expand(v) if isinstance(v, str) else v, json_schema_input_type=kind | str
    )


def refused(reason: str) -> BeforeValidator:
    """Refuses any value but an empty one, for a field that would give a wrong answer if it were ignored."""

    def check(value: Any) -> None:
        if value:
            raise ValueError(reason)

    return BeforeValidator(check)


# For a string field whose name other servers use for something else: any other type counts as empty.
STRING_OR_EMPTY = BeforeValidator(lambda value: value if isinstance(value, str) else "")
