"""Sends a trial to one target, and times the streams."""

import asyncio
import io
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from chiasm.bench.targets import Target
from chiasm.bench.trial import Failure, Reply, Request


class Client:
    def __init__(self, target: Target, seconds: float) -> None:
        self.target, self.seconds = target, seconds
        self.models: dict[str, str] = {}
        self.http = aiohttp.ClientSession(
            # A connection for each request: servers drop idle ones after different times.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=seconds),
            headers={"Authorization": f"Bearer {target.key}"} if target.key else {},
        )

    async def play(self, waves: list[list[Request]]) -> list[Reply]:
        replies: list[Reply] = []
        for wave in waves:
            bodies = [await self._encode(request) for request in wave]  # before any clock starts
            try:
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(self._ask(*pair)) for pair in zip(wave, bodies, strict=True)]
            except* Failure as failures:
                raise failures.exceptions[0] from None
            replies += [task.result() for task in tasks]
        return replies

    def _url(self, request: Request) -> str:
        return self.target.low_url if request.low_detail else self.target.url

    async def _model(self, url: str) -> str:
        if url not in self.models:
            async with self._call("GET", f"{url}/models") as response:
                listed = json.loads(await response.read())["data"]
                if not listed:
                    raise Failure("it lists no model, so name one with --target-model")
                self.models[url] = listed[0]["id"]
        return self.models[url]

    async def _encode(self, request: Request) -> bytes:
        body = {
            "model": self.target.model or await self._model(self._url(request)),
            "messages": request.messages,
            "max_tokens": request.tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        body |= self.target.fields | (self.target.low_fields if request.low_detail else {})
        return json.dumps({name: value for name, value in body.items() if value is not None}).encode()

    async def _ask(self, request: Request, body: bytes) -> Reply:
        await asyncio.sleep(request.delay)
        payload = aiohttp.BytesIOPayload(io.BytesIO(body), content_type="application/json")
        usage: dict[str, Any] = {}
        times, pieces, finished = [], 0, False
        sent = time.perf_counter()
        async with self._call("POST", f"{self._url(request)}/chat/completions", payload) as response:
            async for line in response.content:
                now = time.perf_counter()
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                chunk = json.loads(line[5:])
                if chunk.get("error"):
                    raise Failure(f"the stream broke off: {chunk['error']}")
                usage = chunk.get("usage") or usage
                for choice in chunk.get("choices") or []:
                    delta = choice.get("delta") or {}
                    text = any(delta.get(name) for name in ("content", "reasoning", "reasoning_content"))
                    pieces += text
                    finished = finished or bool(choice.get("finish_reason"))
                    if text or choice.get("finish_reason"):  # a chunk with only the role is no token
                        times.append(now)
        if not finished:
            raise Failure("the stream ended with no finish_reason")
        tokens = usage.get("completion_tokens") or pieces
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        last = times[-1] if tokens > 1 else times[0]
        return Reply(sent, times[0], last, usage.get("prompt_tokens"), tokens, cached)

    @asynccontextmanager
    async def _call(
        self, method: str, url: str, data: object = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self.http.request(method, url, data=data, allow_redirects=False) as response:
                if response.status != 200:
                    raise Failure(f"HTTP {response.status}: {await response.text(errors='replace')}")
                yield response
        except TimeoutError:
            raise Failure(f"no whole answer in {self.seconds:g} s (--request-seconds)") from None
        except aiohttp.ClientError as error:
            raise Failure(str(error) or type(error).__name__) from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Failure(f"the answer is not in OpenAI's form ({type(error).__name__})") from None
