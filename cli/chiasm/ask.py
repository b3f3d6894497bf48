"""`chiasm ask`: one question, with its answer streamed to the terminal."""

import asyncio
import json
import os
import re
import sys
from pathlib import Path

from chiasm.client import Caller, Failure, Json, chunks
from chiasm.client_settings import AskSettings
from chiasm.questions import chat_body, file_part, url_part
from chiasm.terminal import explained, printable

URL = re.compile(r"(https?://|file://|data:)", re.IGNORECASE)
PART = re.compile(r"messages\[0\]\.content\[(\d+)\]")


def request(settings: AskSettings) -> Json:
    if os.path.isfile(settings.question):  # noqa: PTH113  (Path.is_file raises for a long question)
        raise Failure(f'the question comes first: chiasm ask "What is this?" {settings.question}')
    parts = [url_part(f, settings) if URL.match(f) else file_part(Path(f), settings) for f in settings.files]
    model = {"model": settings.model} if settings.model else {}
    return chat_body(settings.question, parts, settings) | model | {"stream": True}


async def stream(body: Json, settings: AskSettings) -> None:
    caller, last, finish = Caller(settings.api_key, settings.request_seconds), "", None
    try:
        async with (
            caller.http,
            caller.call(f"{settings.url}/chat/completions", json.dumps(body).encode()) as reply,
        ):
            async for chunk in chunks(reply):
                for choice in chunk.get("choices") or []:
                    text = printable((choice.get("delta") or {}).get("content") or "")
                    text = text if last else text.lstrip()
                    print(text, end="", flush=True)
                    last, finish = text or last, choice.get("finish_reason") or finish
    finally:
        if last and not last.endswith("\n"):
            print(flush=True)
    if finish != "stop":
        cause = "by --max-tokens, or by the model's context" if finish == "length" else f"({finish})"
        raise Failure(f"the answer was cut off {cause}")


def ask(settings: AskSettings) -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    names = {str(place): name[:200] for place, name in enumerate(settings.files)}
    try:
        asyncio.run(stream(request(settings), settings))
    except Failure as failure:
        failure.args = (PART.sub(lambda part: names.get(part[1], part[0]), str(failure)),)
        sys.exit(f"chiasm: {explained(failure)}")
    except BrokenPipeError:  # as after `| head`; Python would flush once more on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
