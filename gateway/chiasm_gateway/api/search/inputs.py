"""The forms that an input, a query or a document may take, and the fields that all these routes share."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, StrictInt, ValidationInfo, model_validator

from chiasm_core.errors import RequestError
from chiasm_core.protocol.messages import SamplingParams
from chiasm_gateway.api.common.fields import Fields, at_most, check_limit, or_string, refused
from chiasm_gateway.api.common.generation import VIDEO_KWARGS, field_names
from chiasm_gateway.api.common.parts import ChatPart, VideoDefaults, as_url
from chiasm_gateway.api.common.peers import check_unknown_fields
from chiasm_gateway.api.common.replies import Json
from chiasm_gateway.api.openai.chat_request import ChatMessage
from chiasm_gateway.conversation import Attachment, Chat, Input, Kind, Message, Pooling, Side, Usage

# A string that is nothing but a file. Its base64 as text would give a meaningless vector.
DATA_URL = re.compile(r"data:(image/[\w.+-]+|video/[\w.+-]+|application/pdf);base64,[\w+/=\s-]++\Z", re.ASCII)
Parts = Annotated[list[ChatPart], or_string(list[ChatPart], lambda text: [{"type": "text", "text": text}])]
Strings = Annotated[list[str], or_string(list[str], lambda text: [text])]


def is_list_of(value: Any, kind: Any, key: str = "") -> bool:
    first: Any = value[0] if isinstance(value, list) and value else None
    return isinstance(first, kind) and (not key or key in value[0])


class Item(Fields):
    """A string, token ids, a content part, a conversation, vLLM's {content}, or {text, image, video}."""

    content: Parts = Field([])
    text: str | None = None
    image: Strings = Field([])
    video: Strings = Field([])
    messages: Annotated[list[ChatMessage], at_most("max_messages", "messages")] = Field([])
    tokens: list[StrictInt] = Field([])

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if isinstance(value, str) and DATA_URL.match(value):
            return {"content": [{"type": "file", "file": {"file_data": value}}]}
        if isinstance(value, str):
            return {"text": value}
        if isinstance(value, list):
            is_chat, is_ids = is_list_of(value, dict, "role"), is_list_of(value, int)
            return {"messages" if is_chat else "tokens" if is_ids else "content": value}
        return {"content": [value]} if isinstance(value, dict) and "type" in value else value

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        plain = self.text is not None or self.image or self.video
        if sum(map(bool, (plain, self.content, self.messages, self.tokens))) != 1:
            raise ValueError("this needs a string, or `content`, or any of `text`, `image` and `video`")
        return self

    def input(self, where: str, kind: Kind | None = None) -> Input:
        if self.tokens:
            return Input([], where, kind, self.tokens)
        if self.messages:
            return Input([x.message(f"{where}[{n}]") for n, x in enumerate(self.messages)], where, kind)
        parts = [part.content(f"{where}.content[{n}]") for n, part in enumerate(self.content)]
        for name, sources in (("video", self.video), ("image", self.image)):  # in the order of Qwen's models
            for n, source in enumerate(sources):
                parts.append(
                    Attachment(as_url(source), "auto", f"{where}.{name}[{n}]", video=name == "video")
                )
        return Input([Message("user", parts if self.text is None else [*parts, self.text])], where, kind)


def as_items(value: Any, info: ValidationInfo) -> Any:
    """Takes one item or a list. A list of token ids or of messages is one item."""
    is_one = not isinstance(value, list) or is_list_of(value, int) or is_list_of(value, dict, "role")
    check_limit("max_messages", 1 if is_one else len(value), "inputs", info)
    return [value] if is_one else value


Items = Annotated[list[Item], BeforeValidator(as_items)]


class PoolingFields(VideoDefaults):
    model: str | None = None
    instruction: str | None = Field(None, validation_alias=AliasChoices("instruction", "instruct"))
    chat_template_kwargs: dict[Literal["instruction", "instruct"], str] = Field({})
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Side = "right"
    truncate: bool | Literal["NONE", "START", "END"] = False  # Jina's field, and Cohere's
    add_special_tokens: bool | None = None
    use_activation: bool | None = Field(
        None, validation_alias=AliasChoices("use_activation", "activation", "normalize", "normalized")
    )
    cache_salt: str = Field("", max_length=1024)
    max_tiles: int | None = Field(None, ge=1)
    mm_processor_kwargs: dict[str, Any] = Field({})
    stream: Annotated[Any, refused("this route does not stream")] = None

    @model_validator(mode="before")
    @classmethod
    def _check_unknown_fields(cls, value: Any) -> Any:
        if isinstance(value, dict):
            check_unknown_fields(value, field_names(cls))
        return value

    def pooling(self) -> Pooling:
        if (most := self.truncate_prompt_tokens) == 0:
            raise RequestError("give at least 1, or -1 for the model's context.", "truncate_prompt_tokens")
        side: Side | None = "left" if self.truncate == "START" else self.truncation_side
        kwargs = {
            k: v for k, v in self.mm_processor_kwargs.items() if k not in VIDEO_KWARGS and v is not None
        }
        chat = Chat(
            [],
            SamplingParams(max_tokens=0),
            model=self.model or "",
            cache_salt=self.cache_salt,
            max_tiles=self.max_tiles,
            processor_kwargs=kwargs,
            video=self.video_options(),
        )
        return Pooling(
            chat,
            instruction=next(iter(self.chat_template_kwargs.values()), self.instruction),
            truncation_side=side if most or self.truncate not in (False, "NONE") else None,
            max_tokens=None if most == -1 else most,
            add_special_tokens=self.add_special_tokens,
            activation=self.use_activation,
        )


def usage_fields(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "total_tokens": usage.prompt_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "image_tiles": {"total": usage.total_tiles, "encoded": usage.encoded_tiles},
    }
