"""The HTTP client that `ask`, `batch` and `bench` use to call an OpenAI-compatible server."""

import asyncio
import io
import json
from collections.abc import AsyncIterator, Coroutine, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, BinaryIO, Self, TypeVar

import aiohttp

Json = dict[str, Any]
T = TypeVar("T")


class RequestFailed(Exception):
    """A request produced no usable answer. The message is for the user."""

    status = 0  # the HTTP status, if there is one
    headers: Mapping[str, str] = {}


class UnreadableInput(RequestFailed):
    """A file or a line could not be made into a request."""


class ConnectionLost(RequestFailed):
    """The connection could not be made, or broke."""


class HTTPError(RequestFailed):
    def __init__(self, response: aiohttp.ClientResponse, text: str) -> None:
        self.status, self.headers, self.body = response.status, response.headers, text
        with suppress(ValueError):
            self.body = json.loads(text)
        super().__init__(f"HTTP {self.status}: {error_message(self.body) or response.reason}")


def error_message(body: Any) -> str:
    """The message in an error's body, cut to one line because a proxy may send a whole HTML page."""
    for name in ("error", "message"):
        body = body.get(name, body) if isinstance(body, dict) else body
    return " ".join(str(body).split())[:500]


class Client:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.url, self.timeout = url, timeout
        self.is_chiasm = False  # known once the models have been listed
        self.http = aiohttp.ClientSession(
            # No keep-alive: reusing a connection races with the server's idle timeout.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=timeout),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.http.close()

    @asynccontextmanager
    async def request(self, method: str, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield a 200 response. Parse it inside the block, where a malformed body raises RequestFailed."""
        try:
            async with self.http.request(method, self.url + path, allow_redirects=False, **options) as reply:
                if reply.status != 200:
                    raise HTTPError(reply, await reply.text(errors="replace"))
                yield reply
        except TimeoutError:
            raise RequestFailed(f"no whole answer in {self.timeout:g} s (--request-seconds)") from None
        except aiohttp.ClientSSLError as error:
            raise RequestFailed(str(error)) from None
        except aiohttp.ClientConnectorError as error:
            raise ConnectionLost(f"no server answers at {error.host}:{error.port}") from None
        except aiohttp.ClientError as error:
            raise ConnectionLost(f"the connection broke off ({type(error).__name__})") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise RequestFailed(f"the answer is not in OpenAI's form ({type(error).__name__})") from None

    def post(self, path: str, body: bytes) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self.request("POST", path, data=io.BytesIO(body), headers={"Content-Type": "application/json"})

    @asynccontextmanager
    async def uploaded(self, file: BinaryIO, seconds: float) -> AsyncIterator[str]:
        """Stream a file to /v1/files, yield its id, and delete it. It expires if this process is killed."""
        lifetime = str(int(min(max(seconds, 3600), 30 * 86400)))  # the range that OpenAI's API allows
        expiry = {"expires_after[anchor]": "created_at", "expires_after[seconds]": lifetime}
        form = aiohttp.FormData({"purpose": "user_data"} | expiry)
        form.add_field("file", file, filename="video")
        # With expect100, a server that refuses the size says so before the file is sent.
        async with self.request("POST", "/files", data=form, expect100=True) as response:
            file_id = str(json.loads(await response.read())["id"])
        try:
            yield file_id
        finally:
            with suppress(RequestFailed):  # a failed delete must not discard the answer
                async with self.request("DELETE", f"/files/{file_id}"):
                    pass

    async def describe_models(self) -> dict[str, Json]:
        """The entries of /v1/models, by name."""
        async with self.request("GET", "/models") as response:
            models = {str(model["id"]): model for model in json.loads(await response.read())["data"]}
        self.is_chiasm = any(model.get("owned_by") == "chiasm" for model in models.values())
        return models

    async def list_models(self) -> dict[str, str]:
        """Map each model's name to the fingerprint of its weights, or to "" if the server reports none."""
        return {
            name: str(model.get("fingerprint") or "")
            for name, model in (await self.describe_models()).items()
        }

    async def default_model(self, flag: str) -> str:
        if not (models := await self.list_models()):
            raise RequestFailed(f"the server lists no model, so name one with {flag}")
        return next(iter(models))


async def stream_chunks(response: aiohttp.ClientResponse) -> AsyncIterator[Json]:
    """Yield the chunks of a streamed chat completion, and raise if it ends without a finish_reason."""
    finished = False
    async for line in response.content:
        if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
            continue
        chunk = json.loads(line[5:])
        if chunk.get("error"):
            raise RequestFailed(f"the stream broke off: {error_message(chunk)}")
        finished = finished or any(choice.get("finish_reason") for choice in chunk.get("choices") or [])
        yield chunk
    if not finished:
        raise RequestFailed("the stream ended with no finish_reason")


async def gather_or_cancel(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like asyncio.gather, but the first exception cancels the other coroutines before it is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
