"""The body of /v1/chat/completions."""

import secrets
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from chiasm_core.errors import RequestError
from chiasm_core.families.geometry import Detail
from chiasm_core.messages import Sampling
from chiasm_gateway.conversation import Chat, ImageUrl, Message, Role

ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
DETAILS: dict[str, Detail] = {"auto": "auto", "low": "low", "high": "high", "original": "high"}
UNLIMITED = 2**31 - 1


def within(setting: str, count: int, what: str, info: ValidationInfo) -> None:
    limit = getattr(info.context, setting, None)
    if limit and count > limit:
        raise ValueError(f"{count} {what} are more than the limit of {limit} (--{setting.replace('_', '-')})")


class Fields(BaseModel):
    """Unknown fields are ignored, and null means the default: clients send plenty of both."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value


class ImageField(Fields):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class Part(Fields):
    type: Literal["text", "image_url", "refusal"]
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[
        ImageField | None,
        BeforeValidator(
            lambda v: {"url": v} if isinstance(v, str) else v, json_schema_input_type=ImageField | str
        ),
    ] = None

    @model_validator(mode="after")
    def _has_its_field(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"a part of type {self.type} needs the field {self.type}")
        return self

    def content(self, where: str) -> str | ImageUrl:
        if self.type == "image_url" and self.image_url:
            return ImageUrl(self.image_url.url, DETAILS[self.image_url.detail], where)
        return str(getattr(self, self.type))


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[Part],
        BeforeValidator(
            lambda v: [{"type": "text", "text": v}] if isinstance(v, str) else v,
            json_schema_input_type=list[Part] | str,
        ),
    ] = []

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if not self.content and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self


class StreamOptions(Fields):
    include_usage: bool = False


class ResponseFormat(Fields):
    type: Literal["text"]


class ChatRequest(Fields):
    model: str | None = None
    messages: list[ChatMessage] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1, le=UNLIMITED)
    min_p: float = Field(0, ge=0, le=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    n: int = Field(1, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    stop: Annotated[
        list[str],
        BeforeValidator(lambda v: [v] if isinstance(v, str) else v, json_schema_input_type=list[str] | str),
    ] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    ignore_eos: bool = False
    cache_salt: str = Field("", max_length=1024)
    max_tiles: int | None = Field(None, ge=1)
    # Ignoring these would give an answer that only looks like what was asked for.
    response_format: ResponseFormat | None = None
    tools: list[Any] = []
    functions: list[Any] = []

    @field_validator("messages", mode="before")
    @classmethod
    def _count_messages(cls, value: Any, info: ValidationInfo) -> Any:
        within("max_messages", len(value) if isinstance(value, list) else 0, "messages", info)
        return value

    @field_validator("n")
    @classmethod
    def _count_choices(cls, value: int, info: ValidationInfo) -> int:
        within("max_choices", value, "choices", info)
        return value

    @field_validator("stop")
    @classmethod
    def _measure_stops(cls, value: list[str], info: ValidationInfo) -> list[str]:
        within("max_stop_strings", len(value), "stop strings", info)
        within("max_stop_length", max(map(len, value), default=0), "characters", info)
        return list(filter(None, value))

    @field_validator("tools", "functions")
    @classmethod
    def _no_tools(cls, value: list[Any]) -> list[Any]:
        if value:
            raise ValueError("tool calls are not supported")
        return value

    def chat(self) -> Chat:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("needs `logprobs` to be true.", "top_logprobs")
        messages = [
            Message(
                ROLES[message.role],
                [part.content(f"messages[{m}].content[{p}]") for p, part in enumerate(message.content)]
                or [""],
            )
            for m, message in enumerate(self.messages)
        ]
        sampling = Sampling(
            max_tokens=self.max_completion_tokens or self.max_tokens or UNLIMITED,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self.logit_bias,
            seed=secrets.randbits(63) if self.seed is None else self.seed % 2**63,
            top_logprobs=self.top_logprobs if self.logprobs else None,
        )
        return Chat(messages, sampling, self.n, self.stop, self.ignore_eos, self.cache_salt, self.max_tiles)
