"""The gateway's own form of a request. Every API's body is converted to a `Chat`."""

from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, TypeVar

from chiasm_core.families.geometry import Detail
from chiasm_core.protocol.messages import SamplingParams

Kind = Literal["query", "document"]  # the two sides of a search, which a reranker's template takes as roles
Role = Literal["system", "user", "assistant", "tool", Kind]
Side = Literal["left", "right"]  # the end of a text that truncation cuts
# How the prompt ends: with the generation prompt, after the last message's end-of-turn token, or before it.
Ending = Literal["new_turn", "closed", "open"]
Image = TypeVar("Image")

UNLIMITED = 2**31 - 1  # the `max_tokens` of a request that sets none
MAX_PAGE = 10_000  # the most pages of a PDF from which a request names some
BY_NAME = "uuid:"  # the `source` of an attachment for which the request gives only a uuid


@dataclass(frozen=True)
class VideoOptions:
    """Which of a video's frames the model sees. A field that is None takes the model's default."""

    fps: float | None = None
    num_frames: int | None = None
    start: float | None = None  # in seconds
    end: float | None = None
    fixed_times: bool | None = None  # take the frames at multiples of 1 / fps, wherever the window lies
    frames_indices: tuple[int, ...] | None = None  # each listed frame's index in a video of `fps`

    def over(self, defaults: "VideoOptions") -> "VideoOptions":
        return replace(defaults, **{name: value for name, value in vars(self).items() if value is not None})


@dataclass(frozen=True)
class Attachment:
    """An image, a video or a PDF, as the request refers to it. Nothing has been read yet."""

    source: str  # a URL, or a file's id
    detail: Detail
    where: str  # the field that errors name, such as messages[0].content[1]
    uploaded: bool = False
    document: bool = False  # it may be a PDF or a video
    video: bool = False
    options: VideoOptions = VideoOptions()
    uuid: str = ""  # the client's cache key for the file
    pages: tuple[int, ...] = ()  # of a PDF or a TIFF, counted from 1; empty for all
    # Set if the file holds precomputed embeddings: their image size or grid, as numbers or as a file's URL.
    embeds: dict[str, list[int] | str] | None = None


@dataclass(frozen=True)
class Schema:
    value: dict[str, Any]
    where: str
    strict: bool = False  # refuse a keyword that constrained decoding cannot enforce


@dataclass(frozen=True)
class Constraint:
    """A structured output constraint other than a JSON schema. It covers the answer's whole text."""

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
    reasoning: str = ""  # an assistant's, before its parts


@dataclass(frozen=True)
class TemplateOptions:
    kwargs: dict[str, Any] = field(default_factory=dict)  # for the chat template
    effort: str | None = None  # the reasoning effort
    ending: Ending = "new_turn"
    add_special_tokens: bool | None = None  # None adds them unless the template has written the BOS token


@dataclass(frozen=True)
class BarePrompt:
    """A completion prompt, to which no chat template is applied."""

    value: str | list[int]  # text, in which special tokens are parsed, or token ids
    add_special_tokens: bool = True  # such as BOS, if the prompt is text


@dataclass(frozen=True)
class Chat:
    """A request for generated text: messages or a bare prompt, with all that shapes the answer."""

    messages: list[Message[Attachment]]
    sampling: SamplingParams
    choices: int = 1  # OpenAI's `n`
    stop: list[str] = field(default_factory=list)
    ignore_eos: bool = False
    cache_salt: str = ""
    max_tiles: int | None = None
    schema: Schema | None = None  # of the answer's text
    tools: list[Tool] = field(default_factory=list)  # those that the answer may call
    must_call: bool = False
    parallel_calls: bool = True
    model: str = ""  # a served model name or a LoRA adapter's name
    skip_special_tokens: bool = True
    options: TemplateOptions = field(default_factory=TemplateOptions)
    constraint: Constraint | None = None  # never set together with `schema`
    bare: BarePrompt | None = None  # in place of messages
    include_stop: bool = False  # the answer keeps the string or token that ended it
    bad_words: list[str] = field(default_factory=list)
    ngram_ban: dict[str, Any] = field(default_factory=dict)  # fields of NgramBan, which override the model's
    prompt_logprobs: int | None = None  # top tokens to give for each prompt token; None gives none
    prompt_copies: int = 1  # how many prompts' log-probabilities the reply holds in all
    processor_kwargs: dict[str, Any] = field(default_factory=dict)  # these override --mm-processor-kwargs
    video: VideoOptions = VideoOptions()  # the defaults for every video part
    keep_images: int | None = None  # the model sees from this many to twice as many, less one, of the latest
    thinking_budget: int | None = None  # the most tokens of reasoning
    budget_message: str = ""  # is forced into the reasoning when that budget is spent
    prediction: str | None = None  # the client's guess at the answer, from which tokens are drafted

    @property
    def attachments(self) -> list[Attachment]:
        return [part for message in self.messages for part in message.parts if isinstance(part, Attachment)]

    @property
    def has_grammar(self) -> bool:
        return bool(self.schema or self.constraint or self.tools)

    @property
    def continues(self) -> bool:
        """Whether the answer continues the request's own text, and does not begin a new turn."""
        return self.bare is not None or self.options.ending != "new_turn"


@dataclass(frozen=True)
class Input:
    """One thing to embed, or one side of a pair to score."""

    messages: list[Message[Attachment]]
    where: str
    kind: Kind | None = None
    tokens: list[int] = field(default_factory=list)  # in place of messages
    max_tokens: int = 0  # of its text, beyond which it is cut; 0 for no limit
    instructed: bool = True  # the request's instruction applies to it


@dataclass(frozen=True)
class Pooling:
    """The options of a request for embeddings or scores. One that is None follows the checkpoint."""

    chat: Chat  # with no messages: the model's name, the cache's salt, and how images and videos are read
    instruction: str | None = None
    ending: Ending | None = None
    add_special_tokens: bool | None = None
    max_tokens: int | None = None  # of each prompt
    truncation_side: Side | None = None  # None refuses a prompt that is too long
    dimensions: int | None = None
    activation: bool | None = None  # whether vectors are normalised, and a reranker's logit gets its sigmoid


@dataclass(frozen=True)
class Usage:
    choices: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int  # counted in completion_tokens too
    encoded_tiles: int
    total_tiles: int
    hint_accepted: int = 0  # draft tokens from the prediction, or from a PDF's text layer
    hint_rejected: int = 0
