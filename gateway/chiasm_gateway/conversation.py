"""A request as the pipeline sees it, whichever API it came by."""

from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from chiasm_core.families.geometry import Detail
from chiasm_core.messages import Sampling

Role = Literal["system", "user", "assistant"]
Image = TypeVar("Image")


@dataclass(frozen=True)
class ImageUrl:
    url: str
    detail: Detail
    where: str  # such as messages[0].content[1]


@dataclass(frozen=True)
class Message(Generic[Image]):
    role: Role
    parts: list[str | Image]


@dataclass(frozen=True)
class Chat:
    messages: list[Message[ImageUrl]]
    sampling: Sampling
    choices: int = 1
    stop: list[str] = field(default_factory=list)
    ignore_eos: bool = False
    cache_salt: str = ""
    max_tiles: int | None = None


@dataclass(frozen=True)
class Usage:
    choices: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    encoded_tiles: int
    total_tiles: int
