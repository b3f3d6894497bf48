"""The settings of the commands that call a running server: `ask`, `chat`, `batch`, `convert` and `bench`."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AnyHttpUrl, BeforeValidator, ByteSize, Field, PositiveFloat, PositiveInt
from pydantic_settings import BaseSettings, NoDecode

from chiasm.flags import POSITIONAL
from chiasm_core.settings import Common, Size, Words

# Unlike Words, these are not split at commas and spaces, which JSON and paths contain.
Lines = Annotated[list[str], NoDecode, BeforeValidator(lambda v: v.splitlines() if isinstance(v, str) else v)]


def api_url(text: str) -> str:
    return str(AnyHttpUrl(text)).rstrip("/").removesuffix("/v1") + "/v1"


def extra_fields(value: Any) -> Any:
    fields = json.loads(value) if isinstance(value, str) else value
    if isinstance(fields, dict) and (own := fields.keys() & {"messages", "model", "stream"}):
        raise ValueError(f"the command sets `{min(own)}` itself")
    return fields


class ClientSettings(BaseSettings):
    model_config = Common.model_config

    request_seconds: PositiveFloat = 600
    """The timeout of one request."""


class ModelSettings(ClientSettings):
    url: Annotated[str, AfterValidator(api_url)] = "http://127.0.0.1:8000"
    """The server's URL, with or without /v1."""
    api_key: str | None = Field(None, pattern=r"^[!-~]+$", repr=False)
    """The API key, sent as a bearer token."""
    model: str | None = None
    """The model to ask. Default: the server's."""
    extra_body: Annotated[dict[str, Any], NoDecode, BeforeValidator(extra_fields)] = {}
    """JSON with further fields for each request, such as {"top_k": 20}. They override the other flags."""
    max_file_bytes: Size = ByteSize(96 * 2**20)
    """The largest image, PDF or piped input to read. The size of a video file is limited by the server."""


class ResumableSettings(ModelSettings):
    concurrency: PositiveInt = 8
    """The most requests in flight."""
    retries: int = Field(5, ge=0)
    """How many times a request is retried after a lost connection or a 5xx."""
    busy_seconds: PositiveFloat = 600
    """How long a request keeps retrying while the server answers 429."""
    redo_changed: bool = False
    """Rerun requests that have changed since they were answered, and move their results to a .old file."""


class QuestionSettings(ModelSettings):
    system: str | None = None
    """The system prompt."""
    detail: Literal["auto", "low", "high"] = "auto"
    """OpenAI's image detail: low uses the fewest tiles, and high splits an image into many."""
    max_tiles: PositiveInt | None = None
    """The most tiles for one image or page. Too few make small print unreadable. Default: the server's."""
    fps: PositiveFloat | None = None
    """Frames to sample from each second of a video. Default: the model's."""
    num_frames: PositiveInt | None = None
    """The most frames to sample from a video. Default: the model's."""
    video_start: float | None = Field(None, ge=0)
    """Skip a video's frames before this second."""
    video_end: PositiveFloat | None = None
    """Skip a video's frames after this second."""
    max_tokens: PositiveInt = 1024
    """The most tokens to generate for an answer."""
    allow_cut_off: bool = False
    """Accept an answer that is cut off at --max-tokens, which is otherwise a failure."""
    temperature: float = Field(0, ge=0, le=2)
    """The sampling temperature. The default, 0, is greedy decoding."""
    reasoning_effort: str | None = None
    """How much a reasoning model thinks: none, low, medium or high. Default: its chat template's."""

    @property
    def video_fields(self) -> dict[str, object]:
        """The fields of a `video_url` part that the flags set."""
        fields = {"detail": self.detail, "fps": self.fps, "num_frames": self.num_frames}
        fields |= {"start": self.video_start, "end": self.video_end}
        return {name: value for name, value in fields.items() if value is not None}

    @property
    def upload_lifetime(self) -> float:
        """The seconds for which an uploaded video may be needed."""
        return self.request_seconds


class AskSettings(QuestionSettings):
    question: Annotated[str, POSITIONAL, Field(min_length=1)]
    """What to ask. Text that is piped to the command is put before it."""
    files: Annotated[list[str], POSITIONAL, NoDecode] = []
    """Images, PDFs and videos, as paths or URLs."""


class ChatSettings(QuestionSettings):
    files: Annotated[list[str], POSITIONAL, NoDecode] = []
    """Images, PDFs and videos for the first message, as paths or URLs."""

    @property
    def upload_lifetime(self) -> float:
        return 86400


class ConvertSettings(ResumableSettings):
    inputs: Annotated[list[Path], POSITIONAL, NoDecode] = []
    """PDFs, pictures, and folders of them."""
    out: Path
    """The folder for the Markdown files. If it holds an earlier run, that run resumes."""
    recipe: str | None = None
    """The prompt, resolution and markup to use, such as docling or plain. Default: by the model's name."""
    prompt: str | None = None
    """What to ask about each page. Default: the recipe's."""
    pdf_dpi: int | None = Field(None, ge=36, le=600)
    """The resolution at which a PDF's pages are rendered. Default: the recipe's."""
    max_tokens: PositiveInt | None = None
    """The most tokens to generate for a page. Default: the recipe's."""
    request_seconds: PositiveFloat = 3600
    """The timeout of one page."""


class BatchSettings(QuestionSettings, ResumableSettings):
    input: Annotated[Path, POSITIONAL]
    """A JSONL file in OpenAI's batch format; or an image, a PDF, a video, or a folder of those."""
    out: Path | None = None
    """The results file, JSONL or .csv. If it exists, the run resumes. Default: INPUT.results.jsonl."""
    prompt: str | None = None
    """What to ask about each file."""
    json_schema: Path | None = None
    """A file with the JSON schema that the answers to --prompt must follow."""
    per_page: bool = False
    """Send one request for each page of a PDF or TIFF."""
    pdf_dpi: int = Field(150, ge=36, le=600)
    """The resolution at which --per-page renders a PDF's pages."""
    max_page_edge: PositiveInt | None = None
    """The most pixels on the longer side of a PDF's page under --per-page."""

    @property
    def upload_lifetime(self) -> float:
        return 2 * self.busy_seconds + (self.retries + 1) * self.request_seconds


class BenchSettings(ClientSettings):
    target: Words = ["chiasm=http://127.0.0.1:8000"]
    """NAME=URL for each server to measure. The first is compared with the best of the others."""
    target_model: Lines = []
    """NAME=MODEL, the model to ask a target for. Default: the first that it lists."""
    target_key: Words = Field([], repr=False)
    """NAME=KEY, a target's API key."""
    target_fields: Lines = []
    """NAME=JSON, fields to set in a target's requests. A null removes the field."""
    low_fields: Lines = []
    """NAME=JSON, fields to add to requests with `detail: low`, for a target that ignores `detail`."""
    low_target: Words = []
    """NAME=URL, a second server for requests with `detail: low`, if a request cannot turn off splitting."""
    video_form: Words = []
    """NAME=FORM, how a target is sent a video: clip (an MP4), frames (a list of JPEGs), images (a part for
    each frame) or range (the whole recording, with a start and an end). Default: the workload's."""
    workload: Words = []
    """WORKLOAD[:REPEATS][@NAME+NAME], of chat-1x64, chat-1x1000, chat-8x64, chat-8x1000, prompt, tile,
    photo, screenshot, agent, overhead, conversation, document, mix, sliding-images, clip and window.
    Default: all but the last three. sliding-images needs a GPU, and the others a server that takes video."""
    repeats: PositiveInt = 3
    """Trials of each workload on each target."""
    seed: int = 0
    """The seed of image layouts, prompt lengths and arrival times."""
    answer_tokens: int = Field(64, ge=2)
    """Output tokens for each request of the chat workloads."""
    agent_seconds: float = Field(0, ge=0)
    """How long the agent of the `agent` workload acts between two steps. That time is not measured."""
    arrivals: PositiveInt = 20
    """The number of requests in the mix workload."""
    arrival_rate: PositiveFloat = 0.4
    """The mix workload's mean requests a second."""
    mix_detail: Literal["low", "high"] = "low"
    """Whether the mix workload's images are one tile (low) or split (high)."""
    sliding_users: PositiveInt = 30
    """The concurrent users of the sliding-images workload."""
    sliding_turns: PositiveInt = 8
    """The requests that each of those users sends, one after another."""
    sliding_text_tokens: PositiveInt = 8000
    """The tokens of text in each of those requests."""
    sliding_answer_tokens: int = Field(1024, ge=2)
    """Output tokens for each of those requests."""
    sliding_width: int = Field(2400, ge=20)
    """The width of their images, in pixels. The height is 9/20 of it."""
    first_token_seconds: PositiveFloat = 5
    """The longest time to first token (TTFT) that counts towards goodput."""
    between_token_seconds: PositiveFloat = 0.2
    """The longest mean time per output token (TPOT) that counts towards goodput."""
    rest_seconds: float = Field(1.5, ge=0)
    """The pause before each trial, which lets the previous target become idle. vLLM spins for a second."""
    merge: Lines = []
    """Combine the JSON files of earlier runs into one report, and measure nothing."""
    out: Path | None = None
    """Write OUT.json, OUT.md and OUT.png. Default: bench-DATE-TIME."""
