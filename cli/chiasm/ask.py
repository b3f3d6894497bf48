"""`chiasm ask`: one question, with its answer streamed to the terminal."""

import asyncio
import json
import os
import re
import sys
import threading
from contextlib import AsyncExitStack
from pathlib import Path

from chiasm.client import Caller, Failure, Json, chunks
from chiasm.client_settings import AskSettings
from chiasm.questions import HEAD, PDF, attached, chat_body, inline_part, media_type, url_part
from chiasm.terminal import cancel_on_termination, explained, printable

URL = re.compile(r"(https?://|file://|data:)", re.IGNORECASE)
PART = re.compile(r"messages\[0\]\.content\[(\d+)\]")


def read_stdin(settings: AskSettings) -> tuple[str, list[Json]]:
    """What was piped to the command: its text, or else a content part for the image, PDF or video."""
    if not sys.stdin or sys.stdin.isatty() or {"/dev/stdin", "/dev/fd/0"} & set(settings.files):
        return "", []
    words = "chiasm: waiting for standard input to end. If nothing is piped in, add </dev/null."
    (notice := threading.Timer(5, print, [words], {"file": sys.stderr})).start()
    try:
        data = sys.stdin.buffer.read(settings.max_file_bytes + 1)
    except OSError:  # nohup leaves it open for writing only
        return "", []
    finally:
        notice.cancel()
    if len(data) > settings.max_file_bytes:
        limit = settings.max_file_bytes.human_readable()
        raise Failure(f"the piped input is larger than {limit} (--max-file-bytes)")
    if media_type(data[:HEAD]) not in (None, PDF) or data.startswith(b"%PDF-"):  # text may mention %PDF-
        return "", [inline_part(data, settings)]
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").rstrip(), []
    except UnicodeError:
        raise Failure("the piped input is not UTF-8 text, an image, a PDF or a video") from None


async def run(settings: AskSettings, piped_text: str, piped_parts: list[Json]) -> None:
    cancel_on_termination()
    caller = Caller(settings.api_key, settings.request_seconds)
    async with caller.http, AsyncExitStack() as uploads:
        parts = [
            url_part(name, settings)
            if URL.match(name)
            else await uploads.enter_async_context(attached(Path(name), settings, caller))
            for name in settings.files
        ]
        model = {"model": settings.model} if settings.model else {}
        question = f"{piped_text}\n\n{settings.question}" if piped_text else settings.question
        body = chat_body(question, parts + piped_parts, settings) | model | {"stream": True}
        await stream(body, settings, caller)


async def stream(body: Json, settings: AskSettings, caller: Caller) -> None:
    last, finish = "", None
    try:
        async with caller.call(f"{settings.url}/chat/completions", json.dumps(body).encode()) as reply:
            async for chunk in chunks(reply):
                for choice in chunk.get("choices") or []:
                    text = printable((choice.get("delta") or {}).get("content") or "")
                    text = text if last else text.lstrip()
                    print(text, end="", flush=True)
                    last, finish = text or last, choice.get("finish_reason") or finish
    finally:
        if last and not last.endswith("\n"):
            print(flush=True)
    if finish != "stop" and not (finish == "length" and settings.allow_cut_off):
        cause = "by --max-tokens, or by the model's context" if finish == "length" else f"({finish})"
        raise Failure(f"the answer was cut off {cause}")


def ask(settings: AskSettings) -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    names = {str(place): name[:200] for place, name in enumerate([*settings.files, "the piped input"])}
    try:
        if os.path.isfile(settings.question):  # noqa: PTH113  (Path.is_file raises for a long question)
            raise Failure(f'the question comes first: chiasm ask "What is this?" {settings.question}')
        asyncio.run(run(settings, *read_stdin(settings)))
    except asyncio.CancelledError:
        sys.exit(143)
    except Failure as failure:
        failure.args = (PART.sub(lambda part: names.get(part[1], part[0]), str(failure)),)
        sys.exit(f"chiasm: {explained(failure)}")
    except BrokenPipeError:  # as after `| head`; Python would flush once more on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
