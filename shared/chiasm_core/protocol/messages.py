"""The messages that the services exchange. They are the same objects in one process and over HTTP."""

import secrets
import struct
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal

PROTOCOL = 3
# A tile's embeddings, on the wire and in the store, are this header and then the values in row-major order.
EMBEDDINGS_HEADER = struct.Struct("<8sII")  # the dtype's name, the number of embeddings, and their width


class Priority(IntEnum):
    """How urgent a request is. As in vLLM, the lower value goes first. All but LIVE is background work."""

    LIVE = 0  # a client is waiting for it
    BATCH = 1  # a line of the Batch API, which waits while any live request has yet to get its first token
    IDLE = 2  # it only fills caches, and runs only on a decoder that has nothing else to do


@dataclass(frozen=True)
class ReplicaStatus:
    """What a ready replica serves. Over HTTP it is the answer to /ready."""

    fingerprint: str
    dtype: str  # with the quantisation, if any: float32+int8
    adapters: list[str] = field(default_factory=list)  # their fingerprints
    context: int | None = None  # a decoder's maximum sequence length
    queue_capacity: int = 0  # sequences that a decoder on a GPU accepts; gateways size their queues by it
    protocol: int = PROTOCOL
    instance: str = field(default_factory=lambda: secrets.token_hex(8))  # differs after a restart


@dataclass(frozen=True)
class LoadAdapter:
    """Asks a replica to load a LoRA adapter, unless it has it. The answer is the replica's new status."""

    path: str  # relative to --allowed-lora-path
    fingerprint: str
    keep: list[str]  # the fingerprints of the adapters that must not give up their slots


@dataclass(frozen=True)
class Tile:
    """What the vision tower encodes as one item: a crop of an image, a whole image, or video frames."""

    width: int
    height: int
    pixels: bytes  # uint8 [frames, height, width, 3]
    is_embeddings: bool = False  # `pixels` holds a client's own embeddings, as float32 [height, width]
    frames: int = 1  # of a video, where the tower takes several together


@dataclass(frozen=True)
class EncodeRequest:
    """Gives an encoder the pixels of tiles, by key."""

    scope: str  # see keys.scope_key
    tiles: dict[str, Tile]
    tenant: str = ""  # tenants are served round-robin
    adapter: str = ""  # the fingerprint of a LoRA adapter that changes the tower or the projector
    priority: Priority = Priority.LIVE


@dataclass(frozen=True)
class TileKeys:
    """Names tiles, to ask which of them an encoder has or to ask for their embeddings."""

    keys: list[str]
    tenant: str = ""
    priority: Priority = Priority.LIVE


@dataclass(frozen=True)
class EmbeddingsFrame:
    """One item of an encoder's stream of embeddings. An empty one is a heartbeat."""

    needs_pixels: list[str] = field(default_factory=list)  # in the first frame: tiles that are not cached
    tile: str = ""
    size: int = 0  # of `data`, in bytes
    data: Any = None  # a buffer with that tile's embeddings. On the wire it follows the frame's line of JSON.
    error: str = ""  # only on the wire, where it stands for an Unprocessable error


@dataclass(frozen=True)
class Span:
    """A run of `count` placeholder tokens, replaced by a tile's embeddings from `first_embedding` on."""

    position: int  # of its first token in the prompt, like the offset of vLLM's PlaceholderRange
    tile: str  # the tile's key, which does the job of vLLM's mm_hash
    first_embedding: int
    count: int
    bidirectional: bool = False  # its tokens attend to each other in both directions
    grid: tuple[int, int] | None = None  # its height and width in tokens, for models with M-RoPE
    # A video's grids may share their spatial positions. Each then has a `time`, and only the last advances.
    time: int = 0
    advance: int | None = None  # how far RoPE positions advance after the grid; default: its longer side

    @property
    def end(self) -> int:
        return self.position + self.count

    @property
    def positions_saved(self) -> int:
        """How many fewer RoPE positions than tokens the span takes."""
        if not self.grid:
            return 0
        return self.count - (max(self.grid) if self.advance is None else self.advance)

    def embeddings_from(self, position: int) -> range:
        """The indices of the tile's embeddings that the span uses from token `position` on."""
        return range(
            self.first_embedding + max(0, position - self.position), self.first_embedding + self.count
        )


@dataclass(frozen=True)
class ThinkingBudget:
    """Limits an answer's reasoning to `tokens`. After those, `message` and then `closers[0]` are forced."""

    tokens: int
    opener: int
    closers: list[int]  # each ends a reasoning block
    begun: bool  # the prompt has opened a block
    reopens: bool = False  # the opener counts anywhere, and not only at the answer's start
    blanks: list[int] = field(default_factory=list)  # whitespace, which may come before that first opener
    message: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class NgramBan:
    """Masks a token that would repeat a run of `size` tokens from among the answer's last `window`."""

    size: int
    window: int = 100
    exempt: list[int] = field(default_factory=list)  # tokens that are never masked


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
    min_tokens: int = 0  # the stop tokens are masked until the answer has this many tokens
    # The last token of each is masked when the answer so far ends with the ones before it.
    bad_words: list[list[int]] = field(default_factory=list)
    allowed_tokens: list[int] = field(default_factory=list)  # empty: all
    thinking_budget: ThinkingBudget | None = None
    ngram_ban: NgramBan | None = None


PoolingMethod = Literal["last", "mean", "all"]  # the last token's vector, all tokens' mean, or each token's


@dataclass(frozen=True)
class PoolingParams:
    method: PoolingMethod
    bidirectional: bool = False  # every token of the prompt attends to every other


@dataclass(frozen=True)
class GenerateRequest:
    """One sequence for a decoder. It holds all that is needed to continue an answer on another decoder."""

    scope: str  # see keys.scope_key
    prompt: list[int]
    spans: list[Span]
    sampling: SamplingParams
    emitted: list[int] = field(default_factory=list)  # by an earlier attempt, which this one continues
    tenant: str = ""
    adapter: str = ""  # the fingerprint of its LoRA adapter
    turn_ends: list[int] = field(default_factory=list)  # where a later prompt may diverge from this one
    encoders: dict[str, str] = field(default_factory=dict)  # the URL of each tile's encoder, if any is ready
    encoder_seconds: float = 5  # of silence, after which an encoder counts as lost
    # Asks for log-probabilities of the prompt's tokens, with this many top ones. `max_tokens` may be 0.
    prompt_logprobs: int | None = None
    request_id: str = ""  # the same for all choices of one request, which are scheduled as a group
    pooling: PoolingParams | None = None  # asks a pooling model for the prompt's vectors; `max_tokens` is 0
    priority: Priority = Priority.LIVE
    hint: list[int] = field(
        default_factory=list
    )  # text that the answer may repeat, which is only drafted from


@dataclass(slots=True)  # not frozen, which would slow down making one for every token
class Token:
    id: int
    logprob: float | None = None
    top: list[tuple[int, float]] = field(default_factory=list)
    rank: int | None = None  # of a prompt's token in the whole vocabulary, from 1


# Why a decoder could not get a prompt's image embeddings. The gateway then sends the request again.
Retry = Literal[
    "evicted",  # the KV blocks that covered an image were evicted, so its embeddings were never fetched
    "encoder_lost",  # the encoder `lost_encoder` failed
    "no_encoder",  # a tile is in no cache, and the request names no encoder for it
]
Finish = Literal["stop", "length", "error", Retry]


@dataclass(slots=True)
class GenerateOutput:
    """One item of a decoder's stream. The last has `finish` set."""

    tokens: list[Token] = field(default_factory=list)
    cached_tokens: int = 0
    finish: Finish | None = None
    needs_pixels: list[str] = field(default_factory=list)  # tiles whose encoders wait for their pixels
    lost_encoder: str = ""  # with `encoder_lost`, its URL
    error: str = ""
    # With `prompt_logprobs`, the prompt's tokens from the second on. They all come with the first output.
    prompt: list[Token] = field(default_factory=list)
    pooled: bytes = b""  # with `pooling`, the vectors as little-endian float32. They come with the finish.
    # How many draft tokens from the request's `hint` were accepted and rejected since the last output.
    hint_accepted: int = 0
    hint_rejected: int = 0


@dataclass(frozen=True)
class MatchRequest:
    """Asks a decoder how many of a prompt's leading blocks are in its prefix cache."""

    blocks: list[bytes]  # from keys.block_keys


@dataclass(frozen=True)
class MatchResponse:
    blocks: int
    sequences: int  # running or waiting
    full: bool  # a new sequence would have to wait
