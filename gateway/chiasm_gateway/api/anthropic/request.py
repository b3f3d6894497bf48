"""The body of /v1/messages."""

import json
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from chiasm_core.errors import RequestError
from chiasm_gateway.api.anthropic.blocks import Blocks, Turn
from chiasm_gateway.api.anthropic.builtin_tools import BUILTINS, HOSTED
from chiasm_gateway.api.common.fields import Fields, at_most, refused
from chiasm_gateway.api.common.generation import Generation, StopStrings
from chiasm_gateway.api.common.tools import TOOL_NAME, Function, ToolChoice, skip_hosted_tool
from chiasm_gateway.conversation import Attachment, Chat, Message, Schema, Tool

# Claude Code's first system block differs in every request, so it would defeat the prefix cache.
BILLING = "x-anthropic-billing-header"


class ToolFields(Fields):
    type: str = "custom"  # any other type is one of Anthropic's built-in tools
    name: str = Field("", pattern=TOOL_NAME)
    description: str = ""
    input_schema: dict[str, Any] = Field({})
    input_examples: list[dict[str, Any]] = Field([])
    strict: bool = False
    cache_control: Any = None

    @property
    def is_function(self) -> bool:
        return self.type == "custom" or self.type in BUILTINS

    def tool(self, where: str) -> Tool:
        if not self.name:
            raise RequestError("a tool needs a name.", f"{where}.name")
        description, parameters = BUILTINS.get(self.type, (self.description, self.input_schema))
        if self.input_examples:
            description += f"\nExample inputs: {json.dumps(self.input_examples, ensure_ascii=False)}"
        function = Function(
            name=self.name, description=description, parameters=parameters, strict=self.strict
        )
        return function.tool(where, "input_schema")


class MessagesToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def choice(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("function", [self.name])
        return ToolChoice("required" if self.type == "any" else self.type)


class OutputFormat(Fields):
    type: Literal["json_schema"] = "json_schema"
    value: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesRequest(Generation):
    messages: Annotated[list[Turn], Field(min_length=1), at_most("max_messages", "messages")]
    system: Blocks = Field([])
    max_tokens: int | None = Field(None, ge=0)  # 0 only fills the prefix cache
    stop: StopStrings = Field([], validation_alias=AliasChoices("stop_sequences", "stop"))
    tools: Annotated[list[ToolFields], at_most("max_tools", "tools")] = Field([])
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the beta API's name for output_config.format
    cache_control: Any = None
    container: Annotated[Any, refused("this server runs no code. Leave this out")] = None
    mcp_servers: Annotated[Any, refused("this server calls no MCP server. Send its tools in `tools`")] = None
    prompt_logprobs: Annotated[Any, refused("send this to one of OpenAI's routes")] = None
    thread: Annotated[Any, refused("this server keeps no conversations. Send all of `messages`")] = None
    compaction: Annotated[Any, refused("this server does not compact. Ask the model for a summary")] = None

    @property
    def effort(self) -> str | None:
        return (self.output_config.effort or super().effort) if self.thinks else None

    @property
    def thinks(self) -> bool:
        """Unlike in the other APIs, thinking is off unless the request turns it on."""
        return super().effort not in (None, "none") if super().thinks is None else bool(super().thinks)

    @property
    def asks_for_caching(self) -> bool:
        blocks = [block for turn in self.messages for block in turn.content]
        return bool(self.cache_control) or any(
            item.cache_control for items in (self.system, self.tools, blocks) for item in items
        )

    @cached_property
    def notes(self) -> list[str]:
        """The reply's notes on hosted tools that were skipped."""
        others = [(f"tools[{t}]", tool.type) for t, tool in enumerate(self.tools) if not tool.is_function]
        return [skip_hosted_tool(kind, kind.startswith(HOSTED), where) for where, kind in others]

    def chat(self) -> Chat:
        _ = self.notes  # refuses a tool that can be neither shown nor skipped
        tools = [tool.tool(f"tools[{t}]") for t, tool in enumerate(self.tools) if tool.is_function]
        chat = self.build_chat(self._messages(), tools, self.tool_choice.choice(), self._schema())
        last = chat.messages[-1]
        if last.role == "assistant" and not last.calls:  # in this API the answer continues that message
            chat = replace(chat, options=replace(chat.options, ending="open"))
        if self.output_limit == 0:  # a decoder must sample one token, which the reply leaves out
            chat = replace(chat, sampling=replace(chat.sampling, max_tokens=1))
        return replace(chat, parallel_calls=False) if self.tool_choice.disable_parallel_tool_use else chat

    def _messages(self) -> list[Message[Attachment]]:
        parts = [
            part
            for b, block in enumerate(self.system)
            if block.text != "" and not (block.text or "").startswith(BILLING)
            for part in block.parts(f"system[{b}]")
        ]
        if all(isinstance(part, str) for part in parts):  # many templates would glue the blocks together
            parts = ["\n".join(map(str, parts))] if parts else []
        messages = [Message("system", parts)] if parts else []
        messages += [m for t, turn in enumerate(self.messages) for m in turn.messages(f"messages[{t}]")]
        if len(messages) > 1 and messages[-1] == Message[Attachment]("assistant", [""]):
            messages.pop()
        return messages

    def _schema(self) -> Schema | None:
        if self.output_config.format:
            return Schema(self.output_config.format.value, "output_config.format.schema")
        return Schema(self.output_format.value, "output_format.schema") if self.output_format else None
