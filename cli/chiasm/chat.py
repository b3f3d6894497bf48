"""`chiasm chat`: a conversation in the terminal, to which files can be added along the way."""

import asyncio
import importlib
import os
import shlex
import signal
import sys
from contextlib import AsyncExitStack, suppress

from chiasm.ask import content_part, name_files_in, print_answer
from chiasm.client import Client, Json, RequestFailed
from chiasm.client_settings import ChatSettings
from chiasm.content_parts import chat_body
from chiasm.terminal import exit_on_failure, one_line

HELP = """/file PATH_OR_URL...  add pictures, PDFs or videos to your next message
/clear                forget the conversation
/exit                 leave, as does Ctrl-D. Ctrl-C stops an answer."""


def say(message: str) -> None:
    print(message, file=sys.stderr)


class Conversation:
    def __init__(self, settings: ChatSettings, client: Client, uploads: AsyncExitStack) -> None:
        self.settings, self.client, self.uploads = settings, client, uploads
        self.history: list[Json] = []
        self.attached: list[tuple[str, Json]] = []  # the next message's files: each name and content part

    async def attach(self, names: list[str]) -> None:
        for name in names:
            self.attached.append((name, await content_part(name, self.settings, self.client, self.uploads)))
            say(f"Added {one_line(name)} to your next message.")

    async def ask(self, question: str) -> None:
        """Streams the answer. A turn that fails or is stopped is left out of the history."""
        body = chat_body(question, [part for _, part in self.attached], self.settings)
        *system, message = body["messages"]
        body["messages"] = [*system, *self.history, message]
        try:
            with name_files_in(len(body["messages"]) - 1, [name for name, _ in self.attached]):
                reply, finish = await print_answer(self.client, body, self.settings.model)
        except RequestFailed as error:
            if self.attached and 400 <= error.status < 429 and error.status != 401:
                self.attached = []  # or a file that the server refuses would fail every later message too
                error.args = (f"{str(error).rstrip('.')}. The message and its files were dropped",)
            raise
        self.history += [message, reply]
        self.attached = []
        if finish == "length":
            say("The answer was cut off by --max-tokens, or by the model's context.")

    async def handle(self, line: str) -> None:
        command, _, rest = line.partition(" ")
        if command == "/file" and rest.strip():
            await self.attach(split_names(rest.strip()))
        elif line == "/clear":
            self.history, self.attached = [], []
            await self.uploads.aclose()
        elif command.startswith("/") and command[1:].isalpha():
            say(HELP)
        elif line:
            await self.ask(line)


def split_names(text: str) -> list[str]:
    """File names as a shell would read them, which is how terminals quote a file that is dropped on them."""
    with suppress(ValueError):
        return [text] if os.path.isfile(os.path.expanduser(text)) else shlex.split(text)  # noqa: PTH111, PTH113
    return [text]


@exit_on_failure()
def chat(settings: ChatSettings) -> None:
    interactive, failed = sys.stdin.isatty(), False
    if interactive:
        importlib.import_module("readline")  # gives input() line editing and history
        say(HELP)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(143))  # exiting normally deletes the uploads

    async def start() -> Conversation:
        client = await stack.enter_async_context(
            Client(settings.url, settings.api_key, settings.request_seconds)
        )
        await client.list_models()  # so that a wrong URL or key shows before the first question is typed
        conversation = Conversation(settings, client, await stack.enter_async_context(AsyncExitStack()))
        await conversation.attach(settings.files)
        return conversation

    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        try:
            conversation = runner.run(start())
            while True:
                try:
                    if (line := input("> " if interactive else "").strip()) in ("/exit", "/quit"):
                        break
                    runner.run(conversation.handle(line))
                except EOFError:
                    break
                except KeyboardInterrupt:
                    if not interactive:
                        raise
                    say("")
                except RequestFailed as error:
                    failed = True
                    say(f"chiasm: {one_line(str(error)).rstrip('.')}.")
        finally:
            runner.run(stack.aclose())
    if failed and not interactive:
        sys.exit(1)
