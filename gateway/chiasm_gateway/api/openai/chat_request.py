"""The body of /v1/chat/completions."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from chiasm_core.errors import RequestError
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
from chiasm_gateway.api.common.parts import ChatPart
from chiasm_gateway.api.common.tools import Function, ToolChoice
from chiasm_gateway.conversation import Attachment, Call, Chat, Message


class Named(Fields):
    name: str


class CalledFunction(Named):
    arguments: str = "{}"


class ToolCall(Fields):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[ChatPart], or_string(list[ChatPart], lambda text: [{"type": "text", "text": text}])
    ] = Field([])
    tool_calls: list[ToolCall] = Field([])
    tool_call_id: str = ""
    reasoning_content: Annotated[str, STRING_OR_EMPTY] = ""
    reasoning: Annotated[str, STRING_OR_EMPTY] = ""
    function_call: Annotated[Any, refused("this older form is not supported. Send `tool_calls`")] = None
    images: Annotated[Any, refused("send each image as an `image_url` part of `content`")] = None
    prefix: Annotated[Any, refused("send `continue_final_message` beside `messages`")] = None

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if not self.content and self.role not in ("assistant", "tool"):
            raise ValueError(f"a {self.role} message needs content")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant message can have tool_calls")
        return self

    def message(self, where: str) -> Message[Attachment]:
        parts = [part.content(f"{where}.content[{p}]") for p, part in enumerate(self.content)]
        calls = [Call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        thought = (self.reasoning_content or self.reasoning) if self.role == "assistant" else ""
        return Message(role_of(self.role), parts or [""], calls, self.tool_call_id, thought)


class StreamOptions(Fields):
    include_usage: bool = False


class PredictedText(Fields):
    type: Literal["text"] = "text"
    text: str


class Prediction(Fields):
    type: Literal["content"] = "content"
    content: Annotated[list[PredictedText], or_string(list[PredictedText], lambda text: [{"text": text}])]


class ChatTool(Fields):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Fields):
    function: Named


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field([])


class ChatToolChoice(Fields):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    function: Named = Named(name="")
    allowed_tools: AllowedTools = AllowedTools()

    def choice(self) -> ToolChoice:
        if self.type == "allowed_tools":
            return ToolChoice(self.allowed_tools.mode, [t.function.name for t in self.allowed_tools.tools])
        return ToolChoice(self.type, [self.function.name] if self.type == "function" else None)


OR_MODE = or_string(ChatToolChoice, lambda mode: {"type": mode})


class ChatRequest(Generation):
    messages: Annotated[list[ChatMessage], Field(min_length=1), at_most("max_messages", "messages")]
    n: int = Field(1, ge=1)
    logprobs: bool = False
    tile_map: bool = False
    prediction: Prediction | None = None
    stream_options: StreamOptions = StreamOptions()
    tools: Annotated[list[ChatTool], at_most("max_tools", "tools")] = Field([])
    tool_choice: Annotated[ChatToolChoice, OR_MODE] = ChatToolChoice(type="auto")
    functions: Annotated[Any, refused("this older form is not supported. Send `tools`")] = None

    @field_validator("n")
    @classmethod
    def _count_choices(cls, value: int, info: ValidationInfo) -> int:
        check_limit("max_choices", value, "choices", info)
        return value

    def chat(self) -> Chat:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("needs `logprobs` to be true.", "top_logprobs")
        messages = [message.message(f"messages[{m}]") for m, message in enumerate(self.messages)]
        tools = [tool.function.tool(f"tools[{t}].function") for t, tool in enumerate(self.tools)]
        chat = self.build_chat(messages, tools, self.tool_choice.choice(), logprobs=self.logprobs)
        prediction = "".join(part.text for part in self.prediction.content) if self.prediction else None
        return replace(chat, choices=self.n, prediction=prediction)
