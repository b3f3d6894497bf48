"""`chiasm ask`: sends one question and streams its answer to the terminal."""

import asyncio
import json
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

from chiasm.client import Client, Json, RequestFailed, stream_chunks
from chiasm.client_settings import AskSettings, QuestionSettings
from chiasm.content_parts import HEAD, PDF, attach, chat_body, check_size, inline_part, media_type, url_part
from chiasm.terminal import cancel_on_termination, exit_on_failure, printable

URL = re.compile(r"(https?://|file://|data:)", re.IGNORECASE)


def read_stdin(settings: AskSettings) -> tuple[str, list[Json]]:
    """What was piped to the command: its text, or else a content part for the image, PDF or video."""
    if not sys.stdin or sys.stdin.isatty() or {"/dev/stdin", "/dev/fd/0"} & set(settings.files):
        return "", []
    words = "chiasm: waiting for standard input to end. If nothing is piped in, add </dev/null."
    (notice := threading.Timer(5, print, [words], {"file": sys.stderr})).start()
    try:
        data = check_size(sys.stdin.buffer.read(settings.max_file_bytes + 1), "the piped input", settings)
        if media_type(data[:HEAD]) not in (None, PDF) or data.startswith(b"%PDF-"):  # text may mention %PDF-
            return "", [inline_part(data, settings)]
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").rstrip(), []
    except OSError:  # nohup leaves standard input open for writing only
        return "", []
    except UnicodeError:
        raise RequestFailed("the piped input is not UTF-8 text, an image, a PDF or a video") from None
    finally:
        notice.cancel()


async def content_part(
    name: str, settings: QuestionSettings, client: Client, uploads: AsyncExitStack
) -> Json:
    """The content part for a path or a URL. A large video stays uploaded until `uploads` is closed."""
    if URL.match(name):
        return url_part(name, settings)
    return await uploads.enter_async_context(attach(Path(name).expanduser(), settings, client))


@contextmanager
def name_files_in(message: int, names: list[str]) -> Iterator[None]:
    """Where the server's error names a content part of this message, put the user's name for the file."""
    try:
        yield
    except RequestFailed as error:
        by_index = {str(index): name[:200] for index, name in enumerate(names)}
        part = rf"messages\[{message}\]\.content\[(\d+)\]"
        error.args = (re.sub(part, lambda found: by_index.get(found[1], found[0]), str(error)),)
        raise


async def send_question(settings: AskSettings, piped_text: str, piped_parts: list[Json]) -> None:
    cancel_on_termination()
    client = Client(settings.url, settings.api_key, settings.request_seconds)
    async with client, AsyncExitStack() as uploads:
        parts = [await content_part(name, settings, client, uploads) for name in settings.files]
        question = f"{piped_text}\n\n{settings.question}" if piped_text else settings.question
        body = chat_body(question, parts + piped_parts, settings)
        with name_files_in(len(body["messages"]) - 1, [*settings.files, "the piped input"]):
            _, finish = await print_answer(client, body, settings.model)
    if finish != "stop" and not (finish == "length" and settings.allow_cut_off):
        cause = "by --max-tokens, or by the model's context" if finish == "length" else f"({finish})"
        raise RequestFailed(f"the answer was cut off {cause}")


async def print_answer(client: Client, body: Json, model: str | None) -> tuple[Json, str | None]:
    """Stream the answer to standard output, and return the assistant's message and its finish_reason."""
    body = body | {"stream": True} | ({"model": model} if model else {})
    content, reasoning, last, finish = "", "", "", None
    try:
        async with client.post("/chat/completions", json.dumps(body).encode()) as response:
            async for chunk in stream_chunks(response):
                for choice in chunk.get("choices") or []:
                    delta = choice.get("delta") or {}
                    content += (text := delta.get("content") or "")
                    reasoning += delta.get("reasoning_content") or delta.get("reasoning") or ""
                    text = printable(text if last else text.lstrip())
                    print(text, end="", flush=True)
                    last, finish = text or last, choice.get("finish_reason") or finish
    finally:
        if last and not last.endswith("\n"):
            print(flush=True)
    message = {"role": "assistant", "content": content}
    return message | ({"reasoning_content": reasoning} if reasoning else {}), finish


@exit_on_failure()
def ask(settings: AskSettings) -> None:
    if os.path.isfile(settings.question):  # noqa: PTH113  (Path.is_file raises for a long question)
        raise RequestFailed(f'the question comes first: chiasm ask "What is this?" {settings.question}')
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        asyncio.run(send_question(settings, *read_stdin(settings)))
    except BrokenPipeError:  # as after `| head`. Python flushes stdout again on exit, so redirect it.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
