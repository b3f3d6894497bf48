"""The settings of `chiasm ask` and `chiasm batch`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    AnyHttpUrl,
    ByteSize,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from pydantic_settings import BaseSettings, NoDecode

from chiasm.flags import POSITIONAL
from chiasm_core.settings import Common, Size


def api_url(text: str) -> str:
    return str(AnyHttpUrl(text)).rstrip("/").removesuffix("/v1") + "/v1"


class ClientSettings(BaseSettings):
    model_config = Common.model_config

    url: Annotated[str, AfterValidator(api_url)] = "http://127.0.0.1:8000"
    """The server, with or without /v1."""
    api_key: str | None = Field(None, pattern=r"^[!-~]+$", repr=False)
    """The key to show the server."""
    model: str | None = None
    """The model to ask for. Default: the server's."""
    detail: Literal["auto", "low", "high"] = "auto"
    """How finely pictures are cut: auto, low or high."""
    max_tiles: PositiveInt | None = None
    """The most tiles that one picture or page is cut into. Default: the server's."""
    fps: PositiveFloat | None = None
    """Frames to take from each second of a video. Default: the model's."""
    num_frames: PositiveInt | None = None
    """The most frames to take from a video. Default: the model's."""
    video_start: NonNegativeFloat | None = None
    """The second of a video to start at."""
    video_end: PositiveFloat | None = None
    """The second of a video to end at."""
    max_tokens: PositiveInt = 1024
    """The longest answer."""
    allow_cut_off: bool = False
    """Accept an answer that ends at --max-tokens. Otherwise it is a failure."""
    temperature: float = Field(0, ge=0, le=2)
    """0, the default, takes the likeliest token each time."""
    reasoning_effort: str | None = None
    """How much a model that can think does so: none, low, medium or high. Default: as its template says."""
    max_file_bytes: Size = ByteSize(96 * 2**20)
    """A larger picture or PDF is not read. Only the server limits a video."""
    request_seconds: PositiveFloat = 600
    """A request that takes longer has failed."""

    @property
    def upload_lifetime(self) -> float:
        """The seconds for which an uploaded video may be needed."""
        return self.request_seconds


class AskSettings(ClientSettings):
    question: Annotated[str, POSITIONAL, Field(min_length=1)]
    """What to ask."""
    files: Annotated[list[str], POSITIONAL, NoDecode] = []
    """Pictures, PDFs and videos, as paths or URLs."""


class BatchSettings(ClientSettings):
    input: Annotated[Path, POSITIONAL]
    """A JSONL file in OpenAI's batch format; or a picture, a PDF, a video, or a folder of those."""
    out: Path | None = None
    """The results, which a second run completes: JSONL, or a spreadsheet if it ends in .csv.
    Default: INPUT.results.jsonl."""
    prompt: str | None = None
    """What to ask about each file."""
    json_schema: Path | None = None
    """A file with the JSON schema that the answers about files must follow."""
    per_page: bool = False
    """Ask about each page of a PDF or TIFF by itself."""
    pdf_dpi: int = Field(150, ge=36, le=600)
    """The resolution at which --per-page draws a PDF's pages."""
    concurrency: PositiveInt = 8
    """The most requests at a time."""
    retries: NonNegativeInt = 5
    """How often a request is sent again after a lost connection or a 5xx."""
    busy_seconds: PositiveFloat = 600
    """How long a request waits for a server that answers 429."""
    redo_changed: bool = False
    """Move aside the results of requests that have changed, and run those again."""

    @property
    def upload_lifetime(self) -> float:
        return 2 * self.busy_seconds + (self.retries + 1) * self.request_seconds
