"""The content parts of a message in chat completions and responses: text, images, videos and files."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from chiasm_core.errors import RequestError
from chiasm_core.families.geometry import Detail
from chiasm_gateway.api.common.fields import STRING_OR_EMPTY, Fields, or_string, refused
from chiasm_gateway.conversation import BY_NAME, MAX_PAGE, Attachment, VideoOptions
from chiasm_gateway.media.sources.reader import SCHEME

DetailField = Literal["auto", "low", "high", "original"]
DETAILS: dict[str, Detail] = {"auto": "auto", "low": "low", "high": "high", "original": "high"}
MAX_COUNT = 10**9  # of frames, seconds or pixels
PAGE_RANGE = re.compile(r"\s*([0-9]{1,5})\s*(?:[-\u2013]\s*([0-9]{1,5})\s*)?")
OR_MINUS_ONE = BeforeValidator(lambda value: None if value == -1 else value)  # in vLLM, -1 means unset
Fps = Annotated[Annotated[float, Field(ge=1e-6, le=1e6)] | None, OR_MINUS_ONE]
NumFrames = Annotated[Annotated[int, Field(ge=1, le=MAX_COUNT)] | None, OR_MINUS_ONE]


def refuse_audio(kind: Any) -> Any:
    if kind in ("input_audio", "audio_url", "audio"):
        raise ValueError("this server takes text, images, videos and PDFs, and no audio. Send a transcript")
    return kind


def as_url(data: str) -> str:
    """Makes a data URL of bare base64. A URL is returned as it is."""
    return data if SCHEME.match(data) else "data:;base64," + data


class VideoFields(Fields):
    """The fields that choose which frames are sampled from a video."""

    fps: Fps = None
    num_frames: NumFrames = Field(None, validation_alias=AliasChoices("num_frames", "max_frames"))
    start: float | None = Field(None, ge=0, le=MAX_COUNT)
    end: float | None = Field(None, gt=0, le=MAX_COUNT)
    fixed_times: bool | None = None
    frames_indices: tuple[Annotated[int, Field(ge=0, le=MAX_COUNT)], ...] | None = None

    @model_validator(mode="before")
    @classmethod
    def _not_in_text(cls, value: Any) -> Any:
        """In a text part, a `start` or an `end` is some client's own field, and is ignored."""
        if isinstance(value, dict) and value.get("text") is not None:
            return {name: field for name, field in value.items() if name not in ("start", "end")}
        return value

    def options(self) -> VideoOptions:
        return VideoOptions(**{name: getattr(self, name) for name in VideoFields.model_fields})


class MediaIo(Fields):
    image: Annotated[Any, refused("this is not supported. Convert the image before sending it")] = None
    video: VideoFields = VideoFields()


class VideoDefaults(Fields):
    """The top-level fields that set the frame sampling for all of a request's videos."""

    media_io_kwargs: MediaIo = MediaIo()
    for_processor: VideoFields = Field(VideoFields(), validation_alias=AliasChoices("mm_processor_kwargs"))
    fps: Fps = None
    num_frames: NumFrames = None

    def video_options(self) -> VideoOptions:
        outermost = VideoOptions(self.fps, self.num_frames)
        return self.media_io_kwargs.video.options().over(self.for_processor.options()).over(outermost)


def page_numbers(value: Any) -> Any:
    """Takes one number, or ranges as a print dialog does: "1-3, 7"."""
    if not isinstance(value, str):
        return [value] if isinstance(value, int) else value
    pages: list[int] = []
    for entry in value.split(",", MAX_PAGE):
        found = PAGE_RANGE.fullmatch(entry)
        if not found or not (numbers := range(int(found[1]), int(found[2] or found[1]) + 1)):
            raise ValueError(f"{entry[:20]!r} is neither a page's number nor a range such as 2-5")
        if len(pages := pages + list(numbers)) > MAX_PAGE:
            raise ValueError(f"these are more than {MAX_PAGE} pages")
    return pages


PageNumbers = Annotated[tuple[Annotated[int, Field(ge=1, strict=True)], ...], BeforeValidator(page_numbers)]


class FileFields(VideoFields):
    pages: PageNumbers = Field((), min_length=1)
    file_id: str = ""
    file_data: str = ""
    file_url: str = ""
    detail: DetailField = "auto"

    def document(self, where: str) -> Attachment:
        if sum(map(bool, (self.file_id, self.file_data, self.file_url))) != 1:
            raise RequestError("a file needs exactly one of file_id, file_data and file_url.", where)
        source = self.file_id or self.file_url or as_url(self.file_data)
        detail, uploaded = DETAILS[self.detail], bool(self.file_id)
        return Attachment(
            source, detail, where, uploaded, document=True, options=self.options(), pages=self.pages
        )


class ImageField(Fields):
    url: str
    detail: DetailField = "auto"


class VideoField(VideoFields):
    url: str = ""
    data: str = ""
    file_id: str = ""
    detail: DetailField = "auto"

    def video(self, where: str, outer: VideoOptions) -> Attachment:
        if sum(map(bool, (self.url, self.data, self.file_id))) != 1:
            raise RequestError("a video needs exactly one of url, data and file_id.", where)
        source, options = self.url or self.file_id or as_url(self.data), self.options().over(outer)
        detail, uploaded = DETAILS[self.detail], bool(self.file_id)
        return Attachment(source, detail, where, uploaded, video=True, options=options)


Video = Annotated[VideoField | None, or_string(VideoField, lambda url: {"url": url})]


def unbatched(value: Any) -> Any:
    """Removes the batch dimension that transformers' processors put around an image's size or grid."""
    return value[0] if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list) else value


Numbers = Annotated[list[Annotated[int, Field(ge=1, le=MAX_COUNT)]] | str | None, BeforeValidator(unbatched)]


class EmbedsField(Fields):
    image_embeds: str
    image_sizes: Numbers = None
    image_grid_thw: Numbers = None

    def embeddings(self, where: str) -> Attachment:
        given = self.model_dump(exclude={"image_embeds"}, exclude_none=True)
        facts = {name: as_url(value) if isinstance(value, str) else value for name, value in given.items()}
        return Attachment(as_url(self.image_embeds), "auto", where, embeds=facts)


Embeds = Annotated[EmbedsField | None, or_string(EmbedsField, lambda data: {"image_embeds": data})]

# For each type of part that a uuid can stand for: the field, and the field within it, that holds its URL.
SOURCE_FIELDS = {
    "image_url": ("image_url", "url"),
    "video_url": ("video_url", "url"),
    "input_video": ("input_video", "url"),
    "file": ("file", "file_url"),
    "image_embeds": ("image_embeds", "image_embeds"),
    "input_image": ("image_url", ""),
    "input_file": ("file_url", ""),
}
SOURCES = {"url", "data", "file_id", "file_data", "file_url", *(outer for outer, _ in SOURCE_FIELDS.values())}


def has_source(fields: dict[str, Any]) -> bool:
    values = [fields.get(name) for name in SOURCES]
    return any(has_source(value) if isinstance(value, dict) else value for value in values)


class Part(Fields):
    """A content part. With a `uuid`, it may leave out a file that was sent under that uuid before."""

    uuid: Annotated[str, STRING_OR_EMPTY] = ""
    text: str | None = None
    refusal: str | None = None
    video_url: Video = None
    input_video: Video = None
    image_embeds: Embeds = None

    @model_validator(mode="before")
    @classmethod
    def _fill_in_missing_source(cls, value: Any) -> Any:
        if not isinstance(value, dict) or not value.get("uuid") or has_source(value):
            return value
        outer, inner = SOURCE_FIELDS.get(str(value.get("type")), ("", ""))
        beside = value[outer] if isinstance(value.get(outer), dict) else {}
        return value | {outer: beside | {inner: BY_NAME} if inner else BY_NAME} if outer else value

    def content(self, where: str) -> str | Attachment:
        content = self._content(where)
        return content if isinstance(content, str) else replace(content, uuid=self.uuid)

    def _content(self, where: str) -> str | Attachment:
        raise NotImplementedError


class ChatPart(Part, VideoFields):
    """A content part of /v1/chat/completions."""

    type: Annotated[
        Literal["text", "image_url", "video_url", "input_video", "file", "image_embeds", "refusal"],
        BeforeValidator(refuse_audio),
    ]
    image_url: Annotated[ImageField | None, or_string(ImageField, lambda url: {"url": url})] = None
    file: FileFields | None = None

    @model_validator(mode="after")
    def _has_its_field(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"a part of type {self.type} needs the field {self.type}")
        return self

    def _content(self, where: str) -> str | Attachment:
        match value := getattr(self, self.type):
            case EmbedsField():
                return value.embeddings(where)
            case ImageField():
                return Attachment(value.url, DETAILS[value.detail], where)
            case VideoField():
                return value.video(where, self.options())
            case FileFields():
                return value.document(where)
        return str(value)


TextType = Literal["input_text", "output_text", "refusal", "reasoning_text", "summary_text"]
MediaType = Literal["input_image", "input_video", "video_url", "input_file", "image_embeds"]


class InputPart(Part, FileFields):
    """A content part of /v1/responses."""

    type: Annotated[Literal[TextType, MediaType], BeforeValidator(refuse_audio)]
    image_url: str = ""

    def _content(self, where: str) -> str | Attachment:
        if self.type == "image_embeds":
            if not self.image_embeds:
                raise RequestError("a part of type image_embeds needs the field image_embeds.", where)
            return self.image_embeds.embeddings(where)
        if self.type == "input_file":
            return self.document(where)
        if self.type == "input_image":
            if bool(self.image_url) == bool(self.file_id):
                raise RequestError("an image needs exactly one of image_url and file_id.", where)
            return Attachment(self.image_url or self.file_id, DETAILS[self.detail], where, bool(self.file_id))
        if self.type in ("input_video", "video_url"):
            beside = VideoField(url=self.file_url, data=self.file_data, file_id=self.file_id)
            field = self.video_url or self.input_video or beside
            if field.detail == "auto":
                field = field.model_copy(update={"detail": self.detail})
            return field.video(where, self.options())
        if (text := self.refusal if self.type == "refusal" else self.text) is None:
            raise RequestError(f"a part of type {self.type} needs its text.", where)
        return text
