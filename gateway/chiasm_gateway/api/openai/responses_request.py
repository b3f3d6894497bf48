"""The body of /v1/responses."""

import json
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from chiasm_core.errors import RequestError
from chiasm_gateway.api.common.constraints import TextFormat
from chiasm_gateway.api.common.fields import (
    STRING_OR_EMPTY,
    Fields,
    at_most,
    check_limit,
    or_string,
    refused,
    role_of,
)
from chiasm_gateway.api.common.generation import Generation
from chiasm_gateway.api.common.parts import InputPart
from chiasm_gateway.api.openai import responses_tools
from chiasm_gateway.api.openai.builtin_tools import as_function_item
from chiasm_gateway.api.openai.responses_tools import AnyTool, OtherTool, ResponsesToolChoice, ToolCatalog
from chiasm_gateway.conversation import Attachment, Call, Chat, Message

NO_CONVERSATIONS = (
    "this server has no Conversations API. Send `previous_response_id`, or the turns in `input`"
)

CallType = Literal["function_call", "custom_tool_call"]
OutputType = Literal["function_call_output", "custom_tool_call_output"]
Parts = Annotated[
    list[InputPart], or_string(list[InputPart], lambda text: [{"type": "input_text", "text": text}])
]


def contents(parts: list[InputPart], where: str) -> list[str | Attachment]:
    return [part.content(f"{where}[{p}]") for p, part in enumerate(parts)] or [""]


class InputItem(Fields):
    type: Literal["message", "reasoning", "item_reference", CallType, OutputType] = "message"
    id: Annotated[str, STRING_OR_EMPTY] = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = Field([])
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str = "{}"
    input: str = ""  # of a custom_tool_call
    output: Parts = Field([])
    summary: Parts = Field([])

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, value: Any) -> Any:
        """An item with only an id is a reference. A built-in tool's item becomes a function's."""
        if not isinstance(value, dict):
            return value
        is_reference = {name for name, field in value.items() if field is not None} == {"id"}
        return value | {"type": "item_reference"} if is_reference else as_function_item(value)

    def thought(self) -> str:
        return "\n\n".join(part.text for part in self.content or self.summary if part.text)

    def message(self, where: str) -> Message[Attachment]:
        if self.type in ("function_call_output", "custom_tool_call_output"):
            return Message("tool", contents(self.output, f"{where}.output"), call_id=self.call_id)
        if self.type in ("function_call", "custom_tool_call"):
            if not self.name:
                raise RequestError(f"a {self.type} needs a name.", where)
            custom = json.dumps({"input": self.input}, ensure_ascii=False)
            name = responses_tools.qualified(self.namespace, self.name)
            call = Call(self.call_id, name, self.arguments if self.type == "function_call" else custom)
            return Message("assistant", [""], [call])
        if not self.role or not (self.content or self.role == "assistant"):
            raise RequestError("a message needs a role and content.", where)
        return Message(role_of(self.role), contents(self.content, f"{where}.content"))


def messages_of(items: dict[str, InputItem]) -> list[Message[Attachment]]:
    """Merges the reasoning, text and call items of each assistant turn into one message for the template.

    `items` are by the name that errors give each.
    """
    messages: list[Message[Attachment]] = []
    thoughts: list[str] = []  # the reasoning items since the last message
    for where, item in items.items():
        if item.type == "reasoning":
            thoughts.append(item.thought())
            continue
        message = item.message(where)
        if message.calls and messages and messages[-1].role == "assistant":
            messages[-1].calls.extend(message.calls)
        else:
            messages.append(message)
        if thoughts and message.role == "assistant":
            thought = "\n\n".join(filter(None, [messages[-1].reasoning, *thoughts]))
            messages[-1] = replace(messages[-1], reasoning=thought)
        thoughts = []
    return messages


class Text(Fields):
    format: TextFormat = TextFormat()


class ResponsesRequest(Generation):
    previous_response_id: str = ""
    store: bool | None = None
    conversation: Annotated[Any, refused(NO_CONVERSATIONS)] = None
    prompt: Annotated[Any, refused("this server keeps no prompts. Send `instructions` and `input`")] = None
    background: Annotated[Any, refused("this is not supported. Wait, stream, or send a batch")] = None
    input: Annotated[
        list[InputItem],
        at_most("max_messages", "items"),
        or_string(list[InputItem], lambda text: [{"role": "user", "content": text}]),
    ] = Field([])
    instructions: str | None = None
    text: Text = Text()
    tools: Annotated[list[AnyTool], at_most("max_tools", "tools")] = Field([])
    tool_choice: Annotated[
        ResponsesToolChoice, or_string(ResponsesToolChoice, lambda mode: {"type": mode})
    ] = ResponsesToolChoice()
    include: list[str] = Field([])
    metadata: dict[str, Any] = Field({})

    @field_validator("tools")
    @classmethod
    def _count_in_namespaces(cls, tools: list[AnyTool], info: ValidationInfo) -> list[AnyTool]:
        check_limit("max_tools", responses_tools.count_tools(tools), "tools", info)
        return tools

    @cached_property
    def catalog(self) -> ToolCatalog:
        return ToolCatalog(self.tools)

    def chat(self, history: list[InputItem], items: list[InputItem]) -> Chat:
        """`history` is what `previous_response_id` stands for, and `items` is `input` with no references."""
        named = {f"previous_response_id[{i}]": item for i, item in enumerate(history)}
        messages = messages_of(named | {f"input[{i}]": item for i, item in enumerate(items)})
        if self.instructions:
            messages.insert(0, Message("system", [self.instructions]))
        if not messages:
            raise RequestError("there is no message to answer.", "input")
        logprobs = bool(self.top_logprobs) or "message.output_text.logprobs" in self.include
        schema = self.text.format.output_schema("text.format", self.text.format)
        tools = [entry.tool for entry in self.catalog.entries]
        return self.build_chat(messages, tools, self.tool_choice.choice(self.catalog), schema, logprobs)

    def echo(self) -> dict[str, Any]:
        """The request's fields that the response object repeats."""
        names = "instructions max_output_tokens metadata parallel_tool_calls temperature top_logprobs top_p"
        return self.model_dump(include=set(names.split())) | {
            "text": self.text.model_dump(by_alias=True, exclude_none=True),
            "tools": [
                tool.model_dump(exclude_unset=isinstance(tool, OtherTool))
                for tool in self.tools
                if not (isinstance(tool, OtherTool) and tool.is_hosted)
            ],
            "tool_choice": self.tool_choice.echo(),
        }
