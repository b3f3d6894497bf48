"""A request as the pipeline sees it, whichever API it came by."""

from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, TypeVar

from chiasm_core.families.geometry import Detail
from chiasm_core.protocol.messages import SamplingParams

Role = Literal["system", "user", "assistant", "tool"]
# After the last message a prompt begins the assistant's turn, or has nothing. An open one lacks even its end.
Ending = Literal["new_turn", "closed", "open"]
Image = TypeVar("Image")

UNLIMITED = 2**31 - 1  # the `max_tokens` of a request that sets none
BY_NAME = "uuid:"  # the source of an attachment of which the request has only the uuid


@dataclass(frozen=True)
class VideoOptions:
    """Which of a video's frames the model sees. What is None is left to the model's own rule."""

    fps: float | None = None
    num_frames: int | None = None
    start: float | None = None  # in seconds
    end: float | None = None
    fixed_times: bool | None = None  # take the frames at multiples of 1 / fps, wherever the window lies
    frames_indices: tuple[int, ...] | None = None  # where a list's frames lay in a video of `fps`

    def over(self, defaults: "VideoOptions") -> "VideoOptions":
        return replace(defaults, **{name: value for name, value in vars(self).items() if value is not None})


@dataclass(frozen=True)
class Attachment:
    """An image, a video or a PDF, as the request names it."""

    source: str  # a URL, or a file's id
    detail: Detail
    where: str  # such as messages[0].content[1]
    uploaded: bool = False
    document: bool = False  # it may be a PDF or a video
    video: bool = False
    options: VideoOptions = VideoOptions()
    uuid: str = ""  # the client's name for it
    # Set if the file holds an image's rows: the size or grid that came beside it, as numbers or a file's URL.
    embeds: dict[str, list[int] | str] | None = None


@dataclass(frozen=True)
class Schema:
    value: dict[str, Any]
    where: str
    strict: bool = False  # refuse a keyword that cannot be held while decoding


@dataclass(frozen=True)
class Constraint:
    """What the whole of an answer's text must be, where that is not JSON."""

    kind: Literal["choice", "regex", "grammar"]
    value: str | list[str]  # the choices, a regular expression, or a grammar in GBNF or Lark
    where: str


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema
    strict: bool = False

    @property
    def function(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "parameters": self.parameters.value}


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Message(Generic[Image]):
    role: Role
    parts: list[str | Image]
    calls: list[Call] = field(default_factory=list)  # an assistant's, after its parts
    call_id: str = ""  # of the call that a tool's message answers
    thought: str = ""  # an assistant's, before its parts


@dataclass(frozen=True)
class TemplateOptions:
    kwargs: dict[str, Any] = field(default_factory=dict)  # for the chat template
    effort: str | None = None  # of reasoning
    ending: Ending = "new_turn"


@dataclass(frozen=True)
class BarePrompt:
    """A prompt that no template is applied to."""

    value: str | list[int]  # text, in which control tokens count as such, or token ids
    add_special_tokens: bool = True  # to text


@dataclass(frozen=True)
class Chat:
    messages: list[Message[Attachment]]
    sampling: SamplingParams
    choices: int = 1
    stop: list[str] = field(default_factory=list)
    ignore_eos: bool = False
    cache_salt: str = ""
    max_tiles: int | None = None
    schema: Schema | None = None  # of the answer's text
    tools: list[Tool] = field(default_factory=list)  # those that the answer may call
    must_call: bool = False
    parallel_calls: bool = True
    model: str = ""  # a name of the model, or an adapter's
    skip_special_tokens: bool = True
    options: TemplateOptions = field(default_factory=TemplateOptions)
    constraint: Constraint | None = None  # never beside a schema
    bare: BarePrompt | None = None  # in place of messages
    include_stop: bool = False  # the answer keeps the string or token that ended it
    bad_words: list[str] = field(default_factory=list)
    prompt_logprobs: int | None = None  # top tokens at each place of the prompt; None scores nothing
    prompt_copies: int = 1  # how many such prompts the request's reply holds the scores of
    processor_kwargs: dict[str, Any] = field(default_factory=dict)  # over --mm-processor-kwargs
    video: VideoOptions = VideoOptions()  # for videos whose parts do not say

    @property
    def attachments(self) -> list[Attachment]:
        return [part for message in self.messages for part in message.parts if isinstance(part, Attachment)]

    @property
    def has_grammar(self) -> bool:
        return bool(self.schema or self.constraint or self.tools)

    @property
    def continues(self) -> bool:
        """Whether the answer goes on from the request's own text, and not from the opening of a turn."""
        return self.bare is not None or self.options.ending != "new_turn"


@dataclass(frozen=True)
class Usage:
    choices: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int  # of the completion's
    encoded_tiles: int
    total_tiles: int
