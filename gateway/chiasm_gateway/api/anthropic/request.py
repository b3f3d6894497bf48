"""The body of /v1/messages."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from chiasm_core.errors import RequestError
from chiasm_gateway.api.anthropic.blocks import Blocks, Turn
from chiasm_gateway.api.common.fields import TOOL_NAME, Fields, at_most, refused
from chiasm_gateway.api.common.generation import Generation, measure_stops
from chiasm_gateway.api.common.peers import note_once
from chiasm_gateway.api.openai.responses_tools import SKIPPED
from chiasm_gateway.conversation import Attachment, Chat, Message, Schema, Tool

# Claude Code's first system block differs in every request, so no prefix would ever be found again.
BILLING = "x-anthropic-billing-header"
EFFORTS = {4096: "low", 16384: "medium"}  # for budgets of thought below these


class ToolFields(Fields):
    type: str = "custom"  # any other is one that Anthropic runs or describes
    name: str = Field("", pattern=TOOL_NAME)
    description: str = ""
    input_schema: dict[str, Any] = Field({})
    strict: bool = False
    cache_control: Any = None

    def tool(self, where: str) -> Tool:
        if not self.name:
            raise RequestError("a tool needs a name.", f"{where}.name")
        schema = Schema(self.input_schema, f"{where}.input_schema")
        if self.input_schema.get("type", "object") != "object":
            raise RequestError("a tool's input must have a schema of type object.", schema.where)
        return Tool(self.name, self.description, schema, self.strict)


class MessagesToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def choice(self) -> tuple[str, list[str] | None]:
        if self.type == "tool":
            return "function", [self.name]
        return "required" if self.type == "any" else self.type, None


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: int | None = Field(None, ge=0)

    def effort(self) -> str | None:
        if self.budget_tokens is None:
            return None
        return next((effort for below, effort in EFFORTS.items() if self.budget_tokens < below), "high")


class OutputFormat(Fields):
    type: Literal["json_schema"] = "json_schema"
    value: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesRequest(Generation):
    messages: Annotated[list[Turn], Field(min_length=1), at_most("max_messages", "messages")]
    system: Blocks = Field([])
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: list[str] = Field([])
    tools: Annotated[list[ToolFields], at_most("max_tools", "tools")] = Field([])
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # its older place
    cache_control: Any = None
    container: Annotated[Any, refused("this server runs no code. Leave this out")] = None
    mcp_servers: Annotated[Any, refused("this server calls no MCP server. Send its tools in `tools`")] = None
    prompt_logprobs: Annotated[Any, refused("send this to one of OpenAI's routes")] = None

    _measure_sequences = field_validator("stop_sequences")(measure_stops)

    @property
    def thinks(self) -> bool:
        return self.thinking.type != "disabled" or bool(self.chat_template_kwargs.enable_thinking)

    @property
    def asks_for_caching(self) -> bool:
        blocks = [block for turn in self.messages for block in turn.content]
        return bool(self.cache_control) or any(
            item.cache_control for items in (self.system, self.tools, blocks) for item in items
        )

    def chat(self) -> Chat:
        effort = (self.output_config.effort or self.thinking.effort()) if self.thinks else None
        chat = self.free_chat(self._messages(), self.max_tokens, effort=effort, schema=self._schema())
        options = replace(chat.options, kwargs={"enable_thinking": self.thinks} | chat.options.kwargs)
        last = chat.messages[-1]
        if last.role == "assistant" and not last.calls:  # in this API it is the beginning of the answer
            options = replace(options, ending="open")
        chat = replace(chat, stop=self.stop_sequences or chat.stop, options=options)
        chat = self.with_tools(chat, self._tools(), *self.tool_choice.choice())
        return replace(chat, parallel_calls=False) if self.tool_choice.disable_parallel_tool_use else chat

    def _messages(self) -> list[Message[Attachment]]:
        parts = [
            part
            for b, block in enumerate(self.system)
            if block.text != "" and not (block.text or "").startswith(BILLING)
            for part in block.parts(f"system[{b}]")
        ]
        messages = [Message("system", parts)] if parts else []
        messages += [m for t, turn in enumerate(self.messages) for m in turn.messages(f"messages[{t}]")]
        if len(messages) > 1 and messages[-1] == Message[Attachment]("assistant", [""]):
            messages.pop()
        return messages

    def _schema(self) -> Schema | None:
        if self.output_config.format:
            return Schema(self.output_config.format.value, "output_config.format.schema")
        return Schema(self.output_format.value, "output_format.schema") if self.output_format else None

    def _tools(self) -> list[Tool]:
        for tool in self.tools:
            if tool.type != "custom":
                note_once(SKIPPED, tool.type)
        return [tool.tool(f"tools[{t}]") for t, tool in enumerate(self.tools) if tool.type == "custom"]

    def notes(self) -> list[str]:
        others = [(t, tool.type) for t, tool in enumerate(self.tools) if tool.type != "custom"]
        return [f"tools[{t}]: {SKIPPED % kind[:64]}" for t, kind in others]
