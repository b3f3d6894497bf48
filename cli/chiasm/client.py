"""Calls to an OpenAI-style server, with every way that they fail as a `Failure`."""

import io
import json
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, BinaryIO

import aiohttp

Json = dict[str, Any]


class Failure(Exception):
    """A request got no answer that can be used."""


class Unreadable(Failure):
    """No request can be made of a file."""


class Lost(Failure):
    """The connection could not be made, or broke."""


class Refusal(Failure):
    def __init__(self, response: aiohttp.ClientResponse, text: str) -> None:
        self.status, self.headers = response.status, response.headers
        try:
            self.body = json.loads(text)
        except ValueError:
            self.body = text
        super().__init__(f"HTTP {self.status}: {words_of(self.body) or response.reason}")


def words_of(body: Any) -> str:
    """What an error says, on one line. A proxy may send a whole page."""
    for name in ("error", "message"):
        body = body.get(name, body) if isinstance(body, dict) else body
    return " ".join(str(body).split())[:500]


class Caller:
    def __init__(self, key: str | None, seconds: float) -> None:
        self.seconds = seconds
        self.http = aiohttp.ClientSession(
            # A connection for each request: servers drop idle ones after different times.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=seconds),
            headers={"Authorization": f"Bearer {key}"} if key else {},
        )

    @asynccontextmanager
    async def request(self, method: str, url: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        """Read the answer inside, where one of the wrong form is a Failure too."""
        try:
            async with self.http.request(method, url, allow_redirects=False, **options) as response:
                if response.status != 200:
                    raise Refusal(response, await response.text(errors="replace"))
                yield response
        except TimeoutError:
            raise Failure(f"no whole answer in {self.seconds:g} s (--request-seconds)") from None
        except aiohttp.ClientSSLError as error:
            raise Failure(str(error)) from None
        except aiohttp.ClientConnectorError as error:
            raise Lost(f"no server answers at {error.host}:{error.port}") from None
        except aiohttp.ClientError as error:
            raise Lost(f"the connection broke off ({type(error).__name__})") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Failure(f"the answer is not in OpenAI's form ({type(error).__name__})") from None

    def call(
        self, url: str, body: bytes | None = None
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """A POST of JSON if there is a body, or else a GET."""
        data = body and aiohttp.BytesIOPayload(io.BytesIO(body), content_type="application/json")
        return self.request("POST" if body else "GET", url, data=data)

    async def upload(self, url: str, file: BinaryIO, seconds: float) -> str:
        """Stream a file to /v1/files and return its id. It expires, in case this process is killed."""
        lifetime = str(int(min(max(seconds, 3600), 30 * 86400)))  # the range that OpenAI's API allows
        expiry = {"expires_after[anchor]": "created_at", "expires_after[seconds]": lifetime}
        form = aiohttp.FormData({"purpose": "user_data"} | expiry)
        form.add_field("file", file, filename="video")
        # With expect100, a server that refuses the size says so before it is sent the file.
        async with self.request("POST", f"{url}/files", data=form, expect100=True) as response:
            return str(json.loads(await response.read())["id"])

    async def delete(self, url: str, file_id: str) -> None:
        with suppress(Failure):  # an answer about the file is good all the same
            async with self.request("DELETE", f"{url}/files/{file_id}"):
                pass

    async def list_models(self, url: str) -> dict[str, str]:
        """The fingerprint of each model's weights, by name. It is empty if the server reports none."""
        async with self.call(f"{url}/models") as response:
            models = json.loads(await response.read())["data"]
            return {str(model["id"]): str(model.get("fingerprint") or "") for model in models}

    async def first_model(self, url: str, flag: str) -> str:
        if not (models := await self.list_models(url)):
            raise Failure(f"it lists no model, so name one with {flag}")
        return next(iter(models))


async def chunks(response: aiohttp.ClientResponse) -> AsyncIterator[Json]:
    """A streamed chat completion, which must reach its finish."""
    finished = False
    async for line in response.content:
        if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
            continue
        chunk = json.loads(line[5:])
        if chunk.get("error"):
            raise Failure(f"the stream broke off: {words_of(chunk)}")
        finished = finished or any(choice.get("finish_reason") for choice in chunk.get("choices") or [])
        yield chunk
    if not finished:
        raise Failure("the stream ended with no finish_reason")
