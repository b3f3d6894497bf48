"""Translates Anthropic's content blocks into the pipeline's messages."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from chiasm_core.errors import RequestError
from chiasm_gateway.api.common.fields import Fields, or_string, refused
from chiasm_gateway.api.common.parts import as_url
from chiasm_gateway.conversation import Attachment, Call, Message

Part = str | Attachment


def as_text_block(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def enclosed(heading: str, parts: list[Part], ending: str) -> list[Part]:
    """Merges the two texts into the first and last part, since separate text parts are joined by newlines."""
    parts = [*parts]
    if heading:
        parts.insert(0, heading + str(parts.pop(0)) if parts and isinstance(parts[0], str) else heading)
    if ending:
        parts.append(str(parts.pop()) + ending if parts and isinstance(parts[-1], str) else ending)
    return parts


class Source(Fields):
    type: Literal["base64", "url", "file", "text", "content"]
    data: str | None = None
    url: str | None = None
    file_id: str | None = None
    content: "Annotated[list[Block] | None, or_string(list[Block], as_text_block)]" = None

    def parts(self, where: str, document: bool) -> list[Part]:
        match self.type:
            case "base64" if self.data is not None:
                return [Attachment(as_url(self.data), "auto", where, document=document)]
            case "url" if self.url is not None:
                return [Attachment(self.url, "auto", where, document=document)]
            case "file" if self.file_id is not None:
                return [Attachment(self.file_id, "auto", where, uploaded=True, document=document)]
            case "text" if self.data is not None:
                return [self.data]
            case "content" if self.content is not None:
                return parts_of(self.content, f"{where}.source.content")
        needed = {"url": "url", "file": "file_id", "content": "content"}.get(self.type, "data")
        raise RequestError(f"a source of type {self.type} needs the field {needed}.", f"{where}.source")


class Citations(Fields):
    enabled: Annotated[Any, refused("this server gives no citations. Leave this out")] = None


class Transformations(Fields):
    oversized_image: Literal["downsize"] = "downsize"


ContentType = Literal["text", "image", "document", "search_result", "tool_reference"]


class Block(Fields):
    type: Literal[ContentType, "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str | None = None
    source: Source | None = None
    origin: str = ""  # a search result's `source`
    title: str = ""
    context: str = ""
    citations: Citations = Citations()
    transformations: Transformations = Transformations()
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field({})
    tool_use_id: str = ""
    tool_name: str = ""
    content: "Annotated[list[Block], or_string(list[Block], as_text_block)]" = Field([])
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"
    cache_control: Any = None

    @model_validator(mode="before")
    @classmethod
    def _resolve_shared_names(cls, value: Any) -> Any:
        """`source` is a URL in a search result, and `citations` in a text block is earlier output."""
        if isinstance(value, dict) and value.get("type") == "search_result":
            return value | {"source": None, "origin": value.get("source")}
        if isinstance(value, dict) and value.get("type") == "text":
            return value | {"citations": None}
        return value

    def parts(self, where: str) -> list[Part]:
        heading = "".join(f"{line}\n" for line in (self.title, self.origin, self.context) if line)
        match self.type:
            case "text" if self.text is not None:
                return [self.text]
            case "image" if self.source:
                return self.source.parts(where, document=False)
            case "document" if self.source:
                ending = "\n\n" if self.source.type in ("text", "content") else ""
                return enclosed(heading, self.source.parts(where, document=True), ending)
            case "search_result":
                return enclosed(heading, parts_of(self.content, f"{where}.content"), "\n\n")
            case "tool_reference":
                return [self.tool_name]
            case "text" | "image" | "document":
                needed = "text" if self.type == "text" else "source"
                raise RequestError(f"a block of type {self.type} needs the field {needed}.", where)
        raise RequestError(f"a block of type {self.type} cannot be here.", where)

    def call(self, where: str) -> Call:
        if not self.name:
            raise RequestError("a tool_use needs a name.", where)
        return Call(self.id, self.name, json.dumps(self.input, ensure_ascii=False))

    def result(self, where: str) -> Message[Attachment]:
        parts = parts_of(self.content, f"{where}.content") or [""]
        heading = "Error: " if self.is_error or self.status == "failed" else ""
        return Message("tool", enclosed(heading, parts, ""), call_id=self.tool_use_id)


Source.model_rebuild()
Blocks = Annotated[list[Block], or_string(list[Block], as_text_block)]


def parts_of(blocks: list[Block], where: str) -> list[Part]:
    return [part for b, block in enumerate(blocks) for part in block.parts(f"{where}[{b}]")]


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Blocks

    def messages(self, where: str) -> list[Message[Attachment]]:
        """The turn as messages. Each tool result in a user's turn becomes a message, and comes first."""
        results: list[Message[Attachment]] = []
        parts: list[Part] = []
        calls: list[Call] = []
        thoughts: list[str] = []
        for b, block in enumerate(self.content):
            path = f"{where}.content[{b}]"
            match self.role, block.type:
                case "user", "tool_result":
                    results.append(block.result(path))
                case "assistant", "tool_use":
                    calls.append(block.call(path))
                case "assistant", "thinking" | "redacted_thinking":
                    thoughts.append(block.thinking)
                case _:
                    parts += block.parts(path)
        if results and not parts:
            return results
        if not parts and self.role != "assistant":
            raise RequestError(f"a {self.role} message needs content.", where)
        thought = "\n\n".join(filter(None, thoughts))
        return [*results, Message(self.role, parts or [""], calls, reasoning=thought)]
