"""The servers to measure, and the client that sends a trial to one of them and times the streams."""

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from pydantic import TypeAdapter

from chiasm.bench.synthetic import VideoForm
from chiasm.bench.trials import Request, Timing
from chiasm.client import Client, gather_or_cancel, stream_chunks
from chiasm.client_settings import BenchSettings, api_url
from chiasm.flags import flag
from chiasm_core.errors import SetupError

T = TypeVar("T")
parse_form = TypeAdapter(VideoForm).validate_python


@dataclass(frozen=True)
class Target:
    name: str
    url: str
    low_url: str | None = None
    model: str | None = None
    key: str | None = field(default=None, repr=False)
    fields: dict[str, Any] = field(default_factory=dict)
    low_fields: dict[str, Any] = field(default_factory=dict)
    video_form: VideoForm | None = None


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value


def read_targets(settings: BenchSettings) -> list[Target]:
    names = [pair.partition("=")[0] for pair in settings.target]

    def by_name(setting: str, what: str, parse: Callable[[str], T]) -> dict[str, T]:
        values: dict[str, T] = {}
        for pair in getattr(settings, setting):
            name, _, text = pair.partition("=")
            if not (name and text) or name not in names or name in values:
                raise SetupError(f"{flag(setting)} takes NAME={what}, once for a NAME that --target gives.")
            try:
                values[name] = parse(text)
            except ValueError:
                raise SetupError(f"{flag(setting)}: what follows {name}= is not a valid {what}.") from None
        return values

    urls = by_name("target", "URL", api_url)
    options: dict[str, dict[str, Any]] = {
        "low_url": by_name("low_target", "URL", api_url),
        "model": by_name("target_model", "MODEL", str),
        "key": by_name("target_key", "KEY", str),
        "fields": by_name("target_fields", "JSON object", json_object),
        "low_fields": by_name("low_fields", "JSON object", json_object),
        "video_form": by_name("video_form", "FORM (clip, frames, images or range)", parse_form),
    }
    return [Target(n, url, **{k: v[n] for k, v in options.items() if n in v}) for n, url in urls.items()]


class TargetClient(Client):
    def __init__(self, target: Target, timeout: float) -> None:
        super().__init__("", target.key, timeout)  # a target may have two URLs, so each call gives one
        self.target = target
        self.models: dict[str, str] = {}  # the default model at each URL

    async def send(self, waves: list[list[Request]]) -> list[Timing]:
        timings: list[Timing] = []
        for requests in waves:
            wave = [request.with_video_as(self.target.video_form) for request in requests]
            bodies = [await self._encode(request) for request in wave]  # before any timing starts
            sessions = {request.session: asyncio.Lock() for request in wave if request.session is not None}
            timings += await gather_or_cancel(map(partial(self._in_turn, sessions), wave, bodies))
        return timings

    async def _in_turn(self, sessions: dict[int, asyncio.Lock], request: Request, body: bytes) -> Timing:
        async with nullcontext() if request.session is None else sessions[request.session]:  # which is FIFO
            return await self._time_request(request, body)

    def _url(self, request: Request) -> str:
        return (request.low_detail and self.target.low_url) or self.target.url

    async def _model(self, url: str) -> str:
        if url not in self.models:
            async with Client(url, self.target.key, self.timeout) as client:
                self.models[url] = await client.default_model("--target-model")
        return self.models[url]

    async def _encode(self, request: Request) -> bytes:
        body = {
            "model": self.target.model or await self._model(self._url(request)),
            "messages": (self.target.fields.get("keep_images") and request.whole_history) or request.messages,
            "max_tokens": request.tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        body |= request.fields | self.target.fields | (self.target.low_fields if request.low_detail else {})
        return json.dumps({name: value for name, value in body.items() if value is not None}).encode()

    async def _time_request(self, request: Request, body: bytes) -> Timing:
        await asyncio.sleep(request.delay)
        usage: dict[str, Any] = {}
        times, pieces = [], 0
        sent = time.perf_counter()
        async with self.post(f"{self._url(request)}/chat/completions", body) as response:
            async for chunk in stream_chunks(response):
                now = time.perf_counter()
                usage = chunk.get("usage") or usage
                for choice in chunk.get("choices") or []:
                    delta = choice.get("delta") or {}
                    text = any(delta.get(name) for name in ("content", "reasoning", "reasoning_content"))
                    pieces += text
                    if text or choice.get("finish_reason"):  # a chunk with only the role holds no token
                        times.append(now)
        tokens = usage.get("completion_tokens") or pieces
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        last = times[-1] if tokens > 1 else times[0]
        return Timing(sent, times[0], last, usage.get("prompt_tokens"), tokens, cached)
