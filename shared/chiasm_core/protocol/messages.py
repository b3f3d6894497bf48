"""What the services say to each other. wire.py carries these; the engines use them as they are."""

import secrets
from dataclasses import dataclass, field
from typing import Any, Literal

PROTOCOL = 3


@dataclass(frozen=True)
class ReplicaStatus:
    """A ready replica's answer to /ready."""

    fingerprint: str
    dtype: str  # with the quantisation, if any: float32+int8
    adapters: list[str] = field(default_factory=list)  # their fingerprints
    context: int | None = None  # a decoder's
    queue_capacity: int = 0  # sequences that a decoder on a GPU accepts; gateways size their queues by it
    protocol: int = PROTOCOL
    instance: str = field(default_factory=lambda: secrets.token_hex(8))  # differs after a restart


@dataclass(frozen=True)
class Tile:
    width: int
    height: int
    pixels: bytes  # uint8 [frames, height, width, 3]
    is_embeddings: bool = False  # `pixels` holds a client's own embeddings, as float32 [height, width]
    frames: int = 1  # of a video, where the tower takes several together


@dataclass(frozen=True)
class EncodeRequest:
    """Gives an encoder pixels. It answers with the Tiles that this call caused to be encoded."""

    scope: str
    tiles: dict[str, Tile]
    tenant: str = ""  # tenants are served in turn
    adapter: str = ""  # the fingerprint of one that changes the tower or the projector


@dataclass(frozen=True)
class TileKeys:
    """Names tiles, to ask which of them an encoder has or to ask for their rows."""

    keys: list[str]
    tenant: str = ""


@dataclass(frozen=True)
class EmbeddingsFrame:
    """One line of an encoder's stream of rows. An empty one shows only that the encoder lives."""

    needs_pixels: list[str] = field(default_factory=list)  # in the first: tiles that it has no pixels for
    tile: str = ""
    size: int = 0  # of `data`, in bytes
    data: Any = None  # a buffer with that tile's embeddings. On the wire it follows the frame's line of JSON.
    error: str = ""  # only on the wire, where it stands for an Unprocessable error


@dataclass(frozen=True)
class Span:
    """Positions [position, position + count) take a tile's rows from `first_embedding` on."""

    position: int
    tile: str
    first_embedding: int
    count: int
    bidirectional: bool = False
    grid: tuple[int, int] | None = None  # the lines and columns of its rows, where positions follow them
    # A video's grids may share their lines and columns. Each then has its time, and only the last advances.
    time: int = 0
    advance: int | None = None  # how far positions move on after the grid, if not by its longer side

    @property
    def end(self) -> int:
        return self.position + self.count

    @property
    def positions_saved(self) -> int:
        """How many fewer positions than slots it takes."""
        if not self.grid:
            return 0
        return self.count - (max(self.grid) if self.advance is None else self.advance)

    def embeddings_from(self, position: int) -> range:
        """The tile's rows that stand at `position` or after it."""
        return range(
            self.first_embedding + max(0, position - self.position), self.first_embedding + self.count
        )


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int
    stop_tokens: list[int] = field(default_factory=list)
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int = 0
    top_logprobs: int | None = None  # None: no log-probabilities at all
    grammar: str = ""  # that the answer must follow, in llguidance's Lark
    min_tokens: int = 0  # the stop tokens are barred until the answer has so many
    # The last token of each is barred when the answer so far ends with the ones before it.
    bad_words: list[list[int]] = field(default_factory=list)
    allowed_tokens: list[int] = field(default_factory=list)  # empty: all


@dataclass(frozen=True)
class GenerateRequest:
    scope: str
    prompt: list[int]
    spans: list[Span]
    sampling: SamplingParams
    emitted: list[int] = field(default_factory=list)  # by an earlier attempt, which this one continues
    tenant: str = ""
    adapter: str = ""  # its fingerprint
    turn_ends: list[int] = field(default_factory=list)  # positions at which a later prompt may part from this
    encoders: dict[str, str] = field(default_factory=dict)  # the URL of each tile's encoder, if any is ready
    encoder_seconds: float = 5  # of silence, after which one counts as lost
    # Asks for log-probabilities of the prompt's tokens, with so many top ones. `max_tokens` may then be 0.
    prompt_logprobs: int | None = None
    request_id: str = ""  # the same for all choices of one request, which share its places


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float | None = None
    top: list[tuple[int, float]] = field(default_factory=list)
    rank: int | None = None  # of a prompt's token among all, from 1


# Why a decoder could not get a prompt's image embeddings. The gateway then sends the request again.
Retry = Literal[
    "evicted",  # the KV blocks that covered an image were evicted, so its embeddings were never fetched
    "encoder_lost",  # the encoder `lost_encoder` failed
    "no_encoder",  # a tile is in no cache, and the request names no encoder for it
]
Finish = Literal["stop", "length", "error", Retry]


@dataclass(frozen=True)
class GenerateOutput:
    """One line of a decoder's stream. The last has `finish` set."""

    tokens: list[Token] = field(default_factory=list)
    cached_tokens: int = 0
    finish: Finish | None = None
    needs_pixels: list[str] = field(default_factory=list)  # tiles whose encoders wait for their pixels
    lost_encoder: str = ""  # with `encoder_lost`, its URL
    error: str = ""
    # If asked for, the prompt's tokens from the second on. They come all at once, with the first token.
    prompt: list[Token] = field(default_factory=list)


@dataclass(frozen=True)
class MatchRequest:
    """Asks a decoder how much of a prompt it holds."""

    blocks: list[bytes]


@dataclass(frozen=True)
class MatchResponse:
    blocks: int
    sequences: int  # running or waiting
    full: bool  # a new sequence would have to wait
