"""Every setting. Each is a flag (`--max-pixels`) and a variable (`CHIASM_MAX_PIXELS`)."""

import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AnyHttpUrl,
    BeforeValidator,
    ByteSize,
    DirectoryPath,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from chiasm_core.machine import container_budgets

DTYPE_ALIASES = {"half": "float16", "float": "float32"}
# Settings whose defaults are raised on a GPU, unless the user sets them.
GROWING = ("max_sequences", "max_queued_sequences", "max_queued_tiles", "max_queued_bytes", "max_requests")
QUANTIZATIONS = ("int8", "int4", "fp8")
REPEATED = object()  # put in a field's Annotated to let the flag of a non-list field take several values


def split_words(value: Any) -> Any:
    parts = [value] if isinstance(value, str) else value
    return [word for part in parts for word in re.findall(r"[^,\s]+", str(part))]


def split_adapters(value: Any) -> Any:
    """Parse --lora's NAME=PATH entries into a dict. A path may contain spaces."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = json.loads(value)
    if isinstance(value, dict):
        return value
    places: dict[str, str] = {}
    for part in [value] if isinstance(value, str) else value:
        for entry in re.split(r"[,\s]+(?=[^,\s=]+=)", part.strip()):
            name, _, place = (word.strip() for word in entry.partition("="))
            if not name or not place or name in places:
                raise ValueError(f"{entry!r} is not NAME=PATH with a name of its own")
            places[name] = os.path.expanduser(place)  # noqa: PTH111 - a Path would drop the ./ of a folder
    return places


def parse_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def model_entries(value: Any) -> Any:
    """Normalise `models`. An entry may be only a model's name, and a setting may be spelled with dashes."""
    if not isinstance(entries := parse_json(value), list):
        return entries
    return [
        {name.replace("-", "_"): v for name, v in entry.items()}
        if isinstance(entry, dict)
        else {"model": entry}
        for entry in entries
    ]


Listed = BeforeValidator(split_words)
JsonObject = Annotated[dict[str, Any], NoDecode, BeforeValidator(parse_json)]
Words = Annotated[list[str], NoDecode, Listed]
Urls = Annotated[list[AnyHttpUrl], NoDecode, Listed]
Port = Annotated[int, Field(ge=1, le=65535)]
Size = Annotated[ByteSize, Field(gt=0)]
Dtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"], BeforeValidator(lambda v: DTYPE_ALIASES.get(v, v))
]


class Common(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="CHIASM_", env_ignore_empty=True, use_attribute_docstrings=True, hide_input_in_errors=True
    )

    model: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    """The model, as a Hugging Face name or a local folder."""
    models: Annotated[Sequence[dict[str, Any]], NoDecode, BeforeValidator(model_entries)] = []
    """Several models, as a JSON list. Each entry has a `model` and any settings of its own."""
    config: Path | None = None
    """A YAML file of flags, which may list `models`. Flags on the command line override it."""
    revision: str | None = None
    """A branch, tag or commit of the model."""
    load_format: Literal["auto", "dummy"] = "auto"
    """dummy serves the model's config with random weights, for measuring speed and memory."""
    runner: Literal["auto", "generate", "pooling"] = "auto"
    """auto reads from the model's files whether it generates, embeds or reranks. pooling makes any embed."""
    lora: Annotated[dict[str, str], NoDecode, BeforeValidator(split_adapters), REPEATED] = {}
    """NAME=PATH of a PEFT adapter, which requests choose by `model`. PATH may be a Hugging Face name."""
    allowed_lora_path: DirectoryPath | None = None
    """A folder from which --operator-key may load adapters while serving."""
    max_loras: PositiveInt = 16
    """The most adapters loaded from --allowed-lora-path at a time. Decoders reserve their memory."""
    max_lora_rank: PositiveInt = 16
    """The highest rank of an adapter from --allowed-lora-path. Those of --lora may have any."""
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: Port = 8000
    """The port to listen on."""
    redis_url: str | None = Field(None, pattern=r"^(redis|rediss|unix)://")
    """A Redis in which replicas share image embeddings. Without it, each encoder has its own cache."""
    cache_seconds: PositiveInt = 86400
    """How long a cache entry is kept after its last use."""
    secret: str | None = Field(None, pattern=r"^[!-~]+$", repr=False)
    """The token with which gateways authenticate to encoders and decoders. `chiasm serve` generates one."""
    max_model_len: PositiveInt | None = None
    """The context length, in prompt and output tokens together. Default: the model's."""
    mm_processor_kwargs: JsonObject = {}
    """JSON that overrides the checkpoint's image processor settings."""
    max_queued_bytes: Size = ByteSize(2**30)
    """The request data that one process holds at a time, beyond which it answers 429. More with a GPU."""
    drain_seconds: PositiveInt = 60
    """How long running requests get to finish after SIGTERM."""
    send_seconds: PositiveFloat = 30
    """How long a peer may stall in sending its request or reading its answer."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """How much to log."""

    def model_post_init(self, _: Any) -> None:
        """Lowers default budgets to fit the container. A plain assignment would mark them as the user's."""
        for name, most in container_budgets().items():
            if name in type(self).model_fields and name not in self.model_fields_set:
                self.__dict__[name] = ByteSize(min(most, getattr(self, name)))


class Compute(Common):
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """auto, cpu, cuda or cuda:N."""
    dtype: Dtype = "auto"
    """The compute dtype. auto is bfloat16 on a GPU, or for a bfloat16 model on a CPU where it is faster."""
    quantization: Literal["int8", "int4", "fp8"] | None = None
    """int8, int4 or fp8: quantise the weights as they load. A quantised checkpoint needs no flag."""
    threads: PositiveInt | None = None
    """CPU threads for each replica, or each of its workers. Default: one for each core."""
    kernels: bool = True
    """Use the native CPU kernels, or on a GPU Triton's kernels and CUDA graphs, and not plain torch."""
    memory_fraction: float = Field(0.9, gt=0, le=1)
    """The share of the device's free memory that a replica may take."""
    stall_seconds: PositiveFloat = 10
    """A replica whose work makes no progress for this long is unhealthy."""

    @field_validator("quantization", mode="before")
    @classmethod
    def _name_the_format(cls, value: Any) -> Any:
        if value in ("none", "compressed-tensors"):  # the checkpoint's config says the second by itself
            return None
        if value and value not in QUANTIZATIONS:
            raise ValueError(
                f"{value} is not supported. Choose one of {', '.join(QUANTIZATIONS)}, or leave this out: "
                "a checkpoint that is already quantised needs no flag"
            )
        return value


class EncoderSettings(Compute):
    port: Port = 8001
    """The port to listen on."""
    max_batch_tiles: PositiveInt | None = None
    """The vision tower's batch size, in tiles. Default: what fits on a GPU, up to 16, and 1 on a CPU."""
    max_queued_tiles: PositiveInt = 512
    """Tiles that may wait at one encoder, beyond which it answers 429. More on a GPU."""
    cache_bytes: Size = ByteSize(256 * 2**20)
    """The size of an encoder's own cache, used when there is no Redis."""
    quantize_tower: bool = True
    """Apply --quantization to the vision tower and the projector too."""


class DecoderSettings(Compute):
    port: Port = 8002
    """The first port. Each replica on a machine takes the next free one."""
    decoders: PositiveInt = 1
    """Decoder replicas on this machine."""
    kv_cache_tokens: PositiveInt | None = None
    """The size of the KV cache, in tokens. Default: what fits on a GPU, and up to two contexts on a CPU."""
    memory_bytes: Size | None = None
    """The device memory that one decoder may take, in place of --memory-fraction."""
    max_sequences: PositiveInt = 64
    """Sequences that one decoder runs at a time. On a GPU, as many as its memory suits, up to 512."""
    max_queued_sequences: PositiveInt = 256
    """Sequences that one decoder holds, running or waiting, beyond which it answers 429. More on a GPU."""
    step_tokens: PositiveInt | None = None
    """The token budget of one engine step. Default: 256 on a CPU, and 2048 or 4096 on a GPU."""
    tensor_parallel_size: PositiveInt = 1
    """Tensor parallelism: the number of workers over which every layer is sharded."""
    pipeline_parallel_size: PositiveInt = 1
    """Pipeline parallelism: the number of stages, each with --tensor-parallel-size workers."""
    speculate: int = Field(8, ge=0, le=32)
    """Speculative decoding: the most draft tokens for one sequence in a step. 0 turns it off."""
    draft_head: str | None = None
    """Also draft with a trained head: `mtp` for the model's own, or the name of a Gemma 4 assistant."""

    @property
    def workers(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size


class Api(Common):
    served_model_name: Words = []
    """The names that requests may give as `model`. Default: MODEL as typed."""
    chat_template: str | None = None
    """A Jinja template, or a file that holds one, in place of the checkpoint's."""
    generation_config: Literal["auto", "none"] = "auto"
    """auto follows the checkpoint's generation_config.json where a request does not say otherwise."""
    override_generation_config: JsonObject = {}
    """JSON that overrides fields of generation_config.json, such as {"temperature": 0.2}."""
    default_chat_template_kwargs: JsonObject = {}
    """JSON for the chat template, such as {"enable_thinking": false}. A request's own values win."""
    api_key: Words = Field([], repr=False)
    """NAME:KEY or KEY. Requests must carry one of these as a bearer token."""
    operator_key: str | None = Field(None, pattern=r"^[!-~]+$", repr=False)
    """The bearer token that loads adapters and sees key names in /metrics. It must differ from API keys."""
    share_caches: bool = False
    """Share caches between API keys. Cache hits in `usage` can then reveal what another key has sent."""
    allowed_origins: Annotated[Words, AfterValidator(lambda urls: [u.rstrip("/").lower() for u in urls])] = []
    """Web origins whose pages may call the API (CORS)."""
    allowed_hosts: Words = []
    """Host names under which a server with no API key answers, besides its addresses and localhost."""
    allowed_media_hosts: Words = []
    """Hosts, addresses or networks that images may be fetched from although they are not public."""
    allowed_media_path: DirectoryPath | None = None
    """A folder whose files requests may name by file:// URL."""
    files_url: str | None = None
    """A folder or fsspec URL for uploaded files. Default: a folder in the user's data directory."""
    max_stored_bytes: Size = ByteSize(10 * 2**30)
    """The storage quota for the uploaded files of each API key name."""
    named_media_bytes: Size = ByteSize(256 * 2**20)
    """Memory for the files that clients name with a `uuid`, used when there is no Redis."""
    store_responses: bool = True
    """Keep the input and output of /v1/responses for later turns, unless a request has `store: false`."""
    stored_response_seconds: PositiveInt = 3600
    """How long a stored response is kept after its last use."""
    stored_response_bytes: Size = ByteSize(512 * 2**20)
    """Each gateway's memory for stored responses, used when there is no Redis. API keys share it equally."""
    enable_mm_embeds: bool = False
    """Accept `image_embeds` parts, and return an image's embeddings at /v1/encode."""
    fetch_seconds: PositiveFloat = 15
    """The time allowed for one image download, redirects included."""
    max_body_bytes: Size = ByteSize(128 * 2**20)
    """The largest request, counting the images that it names by URL."""
    max_image_bytes: Size = ByteSize(96 * 2**20)
    """The largest image, PDF or other uploaded file that is not a video."""
    max_pixels: PositiveInt = 250_000_000
    """The most pixels in one image."""
    max_images: PositiveInt = 256
    """The most images in one request. Each page of a TIFF or PDF counts."""
    max_tiles: PositiveInt | None = None
    """The most tiles for one image. An image that needs more is processed at a lower resolution."""
    max_pdf_pages: PositiveInt = 100
    """The most pages in one PDF."""
    pdf_dpi: int = Field(150, ge=36, le=600)
    """The resolution at which a PDF's pages are rendered."""
    pdf_seconds: PositiveFloat = 20
    """The time allowed for opening a PDF, and for rendering each page."""
    pdf_bytes: Size = ByteSize(2 * 2**30)
    """Memory for each process that reads a PDF."""
    max_video_bytes: Size = ByteSize(2**30)
    """The largest video. One in a data URL must also fit in --max-body-bytes."""
    max_video_frames: int = Field(768, ge=1, le=10_000)
    """The most frames that are sampled from one video."""
    video_seconds: PositiveFloat = 120
    """The time allowed for opening a video, and for decoding each 32 of its frames."""
    video_bytes: Size = ByteSize(3 * 2**30)
    """Memory for each process that reads a video."""
    video_disk_bytes: Size = ByteSize(8 * 2**30)
    """Temporary disk space for the videos of all requests, beyond which the gateway answers 429."""
    max_tools: PositiveInt = 512
    """The most tools in one request."""
    max_schema_bytes: Size = ByteSize(512 * 2**10)
    """The largest total size of a request's JSON schemas."""
    max_messages: PositiveInt = 2048
    """The most messages in one request."""
    max_json_depth: int = Field(64, ge=8, le=200)
    """The deepest nesting of a request's JSON."""
    max_json_values: PositiveInt = 200_000
    """The most values in a request's JSON."""
    max_choices: PositiveInt = 32
    """The largest `n`."""
    max_stop_strings: PositiveInt = 32
    """The most stop strings in one request."""
    max_stop_length: PositiveInt = 1024
    """The most characters in one stop string."""
    max_requests: PositiveInt = 256
    """Requests that one gateway holds at a time, beyond which it answers 429. More if decoders have GPUs."""
    decode_bytes: Size = ByteSize(4 * 2**30)
    """Memory for decoding images, across all requests."""
    failover_seconds: PositiveFloat = 60
    """How long a request waits for a replica to come back before it gets a 503."""
    probe_seconds: PositiveFloat = 5
    """A replica that does not answer health probes for this long is treated as down."""

    @property
    def model_names(self) -> list[str]:
        return self.served_model_name or [self.model]

    @field_validator("served_model_name")
    @classmethod
    def _differ_from_adapters(cls, names: list[str], info: ValidationInfo) -> list[str]:
        if both := set(names or [info.data.get("model", "")]) & set(info.data.get("lora", {})):
            raise ValueError(f"{both.pop()} names both the model and a --lora adapter")
        return names

    @model_validator(mode="after")
    def _resolve_media_path(self) -> Self:
        if self.allowed_media_path:
            self.allowed_media_path = Path(self.allowed_media_path).resolve()
        return self


class GatewaySettings(Api):
    encoder_urls: Urls = [AnyHttpUrl("http://127.0.0.1:8001")]
    """The encoders' URLs. A host name that resolves to several addresses is one replica for each."""
    decoder_urls: Urls = [AnyHttpUrl("http://127.0.0.1:8002")]
    """The decoders' URLs. A host name that resolves to several addresses is one replica for each."""
    own_port: Port | None = None
    """A private loopback port for a gateway that shares --port with others. --gateways sets it."""
    sibling_ports: Annotated[list[Port], NoDecode, Listed] = []
    """The --own-port of each gateway that shares --port, so that /metrics can include them all."""
    replica_metrics: bool = False
    """Include the metrics at --encoder-urls and --decoder-urls in /metrics. `chiasm serve` turns this on."""


class ServeSettings(Api, EncoderSettings, DecoderSettings):
    port: Port = 8000
    """The port to listen on."""
    encoders: PositiveInt = 1
    """Encoder replicas."""
    gateways: PositiveInt = 1
    """Gateway processes, which share --port, for when one keeps a whole core busy. Linux only."""

    @field_validator("gateways")
    @classmethod
    def _can_share(cls, gateways: int, info: ValidationInfo) -> int:
        if gateways > 1 and sys.platform != "linux":
            raise ValueError("only Linux balances a port's connections among processes")
        if gateways > 1 and (info.data.get("files_url") or "").startswith("memory:"):
            raise ValueError("with --files-url in memory, each gateway would see only its own uploads")
        return gateways
