"""The gateway's Prometheus metrics."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from chiasm_core.telemetry import SECONDS, RequestRecord, current, note_stage
from chiasm_gateway.conversation import Usage

GEN_AI = ["gen_ai_operation_name", "gen_ai_request_model"]

FIRST_TOKEN = Histogram(
    "gen_ai_server_time_to_first_token_seconds", "From a request to its first token.", GEN_AI, buckets=SECONDS
)
PER_TOKEN = Histogram(
    "gen_ai_server_time_per_output_token_seconds",
    "The mean time between an answer's tokens, after the first.",
    GEN_AI,
    buckets=(0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5),
)
TOKENS = Counter("chiasm_tokens", "Tokens: prompt, cached (part of prompt) or completion.", ["kind", "model"])
TILES = Counter("chiasm_tiles", "Requests' tiles: encoded for the request, or reused.", ["kind", "model"])
DECODED = Counter("chiasm_images_decoded", "Images decoded and preprocessed.")
FRAMES_DECODED = Counter("chiasm_video_frames_decoded", "Video frames decoded and preprocessed.")
FAILOVERS = Counter(
    "chiasm_failovers", "Calls that lost their replica and were made again.", ["service", "model"]
)
READY = Gauge("chiasm_ready_replicas", "Replicas that this gateway can use.", ["service", "model"])
REQUESTS = Gauge("chiasm_gateway_requests", "Requests held, against --max-requests.")
BYTES = Gauge("chiasm_gateway_bytes", "Request data held, against --max-queued-bytes.")

# These name API keys and adapters, so /metrics shows them only to the operator's key.
BY_KEY = CollectorRegistry()
KEY_LABELS = ["kind", "model", "key"]
KEY_TOKENS = Counter("chiasm_key_tokens", "Tokens by API key name.", KEY_LABELS, registry=BY_KEY)
KEY_TILES = Counter("chiasm_key_tiles", "Tiles by API key name.", KEY_LABELS, registry=BY_KEY)


@contextmanager
def generating(model: str, asked: float, usage: Callable[[], Usage]) -> Iterator[None]:
    """Records an answer's latency and usage. Enter it at the first token; `asked` is when prefill began."""
    first, record = time.perf_counter(), current.get() or RequestRecord("", "chat")
    note_stage("prefill", max(0, first - asked - record.stages.get("encode", 0)))
    if not record.is_background:
        FIRST_TOKEN.labels(record.operation, model).observe(first - record.started)
    try:
        yield
    finally:
        used, seconds = usage(), time.perf_counter() - first
        note_stage("decode", seconds)
        if (gaps := used.completion_tokens / used.choices - 1) > 0 and not record.is_background:
            PER_TOKEN.labels(record.operation, model).observe(seconds / gaps)
        count_usage(model, record, used)


def count_usage(model: str, record: RequestRecord, used: Usage) -> None:
    """Adds a request's tokens and tiles to the counters and to its log line."""
    tokens = {
        "prompt": used.prompt_tokens,
        "cached": used.cached_tokens,
        "completion": used.completion_tokens,
    }
    tiles = {"encoded": used.encoded_tiles, "reused": used.total_tiles - used.encoded_tiles}
    owner = record.labels.get("model", model), record.labels.get("key", "")
    for counts, public, by_key in ((tokens, TOKENS, KEY_TOKENS), (tiles, TILES, KEY_TILES)):
        for kind, count in counts.items():
            public.labels(kind, model).inc(count)
            by_key.labels(kind, *owner).inc(count)
    record.counts.update(
        prompt_tokens=used.prompt_tokens,
        cached_tokens=used.cached_tokens,
        completion_tokens=used.completion_tokens,
        tiles=used.total_tiles,
        encoded_tiles=used.encoded_tiles,
    )
