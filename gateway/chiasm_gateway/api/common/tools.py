"""What the APIs' tool definitions have in common. The model is shown every tool as a function."""

from dataclasses import dataclass
from typing import Any

from pydantic import Field

from chiasm_core.errors import RequestError
from chiasm_gateway.api.common.fields import Fields
from chiasm_gateway.api.common.peers import warn_once
from chiasm_gateway.conversation import Schema, Tool

TOOL_NAME = r"^[a-zA-Z0-9_.-]{1,128}$"
STRING = {"type": "string"}
INTEGER = {"type": "integer"}
SKIPPED = "Skipped the tool of type %s, since this server runs no tools itself."


class Function(Fields):
    name: str = Field(pattern=TOOL_NAME)
    description: str = ""
    parameters: dict[str, Any] = Field({})
    strict: bool = False

    def tool(self, where: str, field: str = "parameters") -> Tool:
        schema = Schema(self.parameters, f"{where}.{field}")
        if self.parameters.get("type", "object") != "object":
            raise RequestError("a function's parameters must be a schema of type object.", schema.where)
        return Tool(self.name, self.description, schema, self.strict)


@dataclass(frozen=True)
class ToolChoice:
    """A request's `tool_choice`, in whichever API it came."""

    mode: str = "auto"  # none, auto, required, or function for exactly one call
    names: list[str] | None = None  # the only tools that may be called

    @property
    def must_call(self) -> bool:
        return self.mode in ("required", "function")

    def select(self, tools: list[Tool]) -> list[Tool]:
        """The tools that the answer may call."""
        known = {tool.name for tool in tools}
        if len(known) < len(tools):
            raise RequestError("two tools have the same name.", "tools")
        allowed = known if self.names is None else set(self.names)
        if unknown := allowed - known:
            raise RequestError(f"no tool is named {min(unknown)[:128]!r}.", "tool_choice")
        if self.must_call and not allowed:
            raise RequestError("a call is required, but there is no tool to call.", "tool_choice")
        return [tool for tool in tools if tool.name in allowed and self.mode != "none"]


def object_schema(*required: str, **properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": [*required],
        "additionalProperties": False,
    }


def skip_hosted_tool(kind: str, is_hosted: bool, where: str) -> str:
    """Returns the reply's note on a tool that the model is not shown.

    Only a tool that the API's provider would run can be skipped. Without one that the caller runs, an agent
    would finish successfully having done nothing.
    """
    if not is_hosted:
        raise RequestError(
            f"this server cannot show the model a tool of type {kind[:64]!r}. Declare it as a function, "
            "with the parameters that the model was trained on.",
            f"{where}.type",
            "unsupported_parameter",
        )
    warn_once(SKIPPED, kind)
    return f"{where}: {SKIPPED % kind[:64]}"
