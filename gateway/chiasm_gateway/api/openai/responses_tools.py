"""The tools of /v1/responses. The model sees each as a function, and the reply restores the tool's type."""

import json
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field, ValidatorFunctionWrapHandler, WrapValidator

from chiasm_gateway.api.common.fields import Fields
from chiasm_gateway.api.common.tools import TOOL_NAME, Function, ToolChoice, skip_hosted_tool
from chiasm_gateway.api.openai.builtin_tools import BUILTINS
from chiasm_gateway.conversation import Schema, Tool

# The beginnings of the types of tool that OpenAI runs itself.
HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "clock", "programmatic")


def qualified(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class CustomFormat(Fields):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class FunctionTool(Function):
    type: Literal["function"]


class CustomTool(Fields):
    """A tool that takes free text. The model sees a function with one string parameter, `input`."""

    type: Literal["custom"]
    name: str = Field(pattern=TOOL_NAME)
    description: str = ""
    format: CustomFormat = CustomFormat()

    def tool(self, where: str) -> Tool:
        text: dict[str, Any] = {"type": "string"}
        if self.format.type == "grammar" and self.format.syntax == "regex":
            text["pattern"] = f"^(?:{self.format.definition})$"
        elif self.format.type == "grammar":
            text["description"] = f"Text that follows this grammar:\n{self.format.definition}"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return Tool(self.name, self.description, Schema(parameters, f"{where}.format"), strict=True)


class Environment(Fields):
    type: str = "local"
    skills: list[dict[str, Any]] = Field([])


class OtherTool(Fields):
    """A tool that OpenAI defines, and that either OpenAI or the caller runs."""

    type: str
    execution: str = "server"  # of tool_search and video_read
    environment: Environment | str = Environment()  # a computer's is a string

    @property
    def is_hosted(self) -> bool:
        if self.type in ("tool_search", "video_read"):
            return self.execution == "server"
        if self.type == "shell" and isinstance(self.environment, Environment):
            return self.environment.type != "local"
        return self.type.startswith(HOSTED)

    def tool(self, where: str) -> Tool:
        builtin = BUILTINS[self.type]
        description = builtin.description
        if isinstance(self.environment, Environment) and self.environment.skills:
            skills = json.dumps(self.environment.skills, ensure_ascii=False)
            description += f"\nTo use one of these skills, first read the SKILL.md at its path: {skills}"
        return Tool(self.type, description, Schema(builtin.parameters, where), strict=True)


class Namespace(Fields):
    type: Literal["namespace"]
    name: str = Field(pattern=TOOL_NAME)
    description: str = ""
    tools: "list[AnyTool]"


def by_type(value: Any, _: ValidatorFunctionWrapHandler) -> Any:
    """Picks a tool's class. A tagged union would refuse unknown types, and put the tag in `param`."""
    kinds: dict[str, type[Fields]] = {"function": FunctionTool, "custom": CustomTool, "namespace": Namespace}
    kind = value.get("type") if isinstance(value, dict) else None
    return kinds.get(str(kind), OtherTool).model_validate(value)


AnyTool = Annotated[FunctionTool | CustomTool | Namespace | OtherTool, WrapValidator(by_type)]
Namespace.model_rebuild()


def count_tools(tools: list[AnyTool]) -> int:
    return sum(count_tools(tool.tools) if isinstance(tool, Namespace) else 1 for tool in tools)


@dataclass(frozen=True)
class CatalogEntry:
    tool: Tool  # under its qualified name
    name: str
    namespace: str
    type: str  # function, custom, or one of BUILTINS


class ToolCatalog:
    """A request's tools as a flat list of functions."""

    def __init__(self, tools: list[AnyTool]) -> None:
        self.entries: list[CatalogEntry] = []
        self.notes: list[str] = []  # for the reply: tools that were skipped, grammars that are not enforced
        self._add(tools, "tools", None)

    def called(self, name: str) -> CatalogEntry:
        return next(entry for entry in self.entries if entry.tool.name == name)

    def chosen(self, namespace: str, name: str) -> str:
        """The qualified name of the tool that `tool_choice` names. A unique name needs no namespace."""
        matches = [entry.tool.name for entry in self.entries if entry.name == name]
        return matches[0] if len(matches) == 1 and not namespace else qualified(namespace, name)

    def _add(self, tools: list[AnyTool], path: str, outer: Namespace | None) -> None:
        for t, given in enumerate(tools):
            where = f"{path}[{t}]"
            if isinstance(given, OtherTool) and (given.is_hosted or given.type not in BUILTINS):
                self.notes.append(skip_hosted_tool(given.type, given.is_hosted, where))
            elif isinstance(given, Namespace):
                self._add(given.tools, f"{where}.tools", given)
            else:
                self._add_function(given, where, outer)

    def _add_function(
        self, given: FunctionTool | CustomTool | OtherTool, where: str, outer: Namespace | None
    ) -> None:
        tool, namespace = given.tool(where), outer.name if outer else ""
        name = tool.name
        if outer:
            description = "\n".join(filter(None, [outer.description, tool.description]))
            tool = replace(tool, name=qualified(namespace, tool.name), description=description)
        if isinstance(given, CustomTool) and given.format.type == "grammar" and given.format.syntax == "lark":
            self.notes.append(f"{where}: The model is shown this grammar, and is not held to it.")
        self.entries.append(CatalogEntry(tool, name, namespace, given.type))


class AllowedTool(Fields):
    type: str
    name: str = ""
    namespace: str = ""


class ResponsesToolChoice(Fields):
    type: Literal[
        "none", "auto", "required", "function", "custom", "shell", "apply_patch", "allowed_tools"
    ] = "auto"
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: list[AllowedTool] = Field([])

    def choice(self, catalog: ToolCatalog) -> ToolChoice:
        if self.type in ("function", "custom"):
            return ToolChoice("function", [catalog.chosen(self.namespace, self.name)])
        if self.type in BUILTINS:
            return ToolChoice("function", [self.type])
        if self.type != "allowed_tools":
            return ToolChoice(self.type)
        names = [catalog.chosen(t.namespace, t.name) for t in self.tools if t.type in ("function", "custom")]
        namespaces = {tool.name for tool in self.tools if tool.type == "namespace"}
        inside = [entry.tool.name for entry in catalog.entries if entry.namespace in namespaces]
        return ToolChoice(self.mode, names + inside + [t.type for t in self.tools if t.type in BUILTINS])

    def echo(self) -> Any:
        return self.type if self.type in ("none", "auto", "required") else self.model_dump(exclude_unset=True)
