"""Streams a request's choices as deltas of reasoning, text and tool calls, and counts their usage."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from chiasm_core.protocol.messages import Token
from chiasm_gateway.answer.parsers import FinishReason, OutputParser
from chiasm_gateway.answer.tool_parser import ToolCallDelta
from chiasm_gateway.answer.validator import Validator
from chiasm_gateway.clients.sequences import Sequences
from chiasm_gateway.conversation import Chat, Usage
from chiasm_gateway.prompt.prompter import Prompter


@dataclass(slots=True)
class Delta:
    """What one generated token adds to a choice: reasoning, then text, then tool calls."""

    choice: int
    reasoning: str | None  # None outside a reasoning block
    text: str
    calls: list[ToolCallDelta]
    tokens: list[Token]  # excludes the stop token
    finish: FinishReason | None
    stop_token: Token | None = None


class Answer:
    """Reads each choice from its decoder in a task of its own, and parses it into deltas."""

    def __init__(
        self,
        chat: Chat,
        sequences: Sequences,
        prompter: Prompter,
        parsers: list[OutputParser],
        validator: Validator,
    ) -> None:
        self.chat = chat
        self.sequences = sequences
        self.request = sequences.request
        self.tiles = sequences.tiles
        self.prompter = prompter
        self.parsers = parsers
        self.validator = validator
        self.cached_tokens: dict[int, int] = {}
        self.completion_tokens = self.hint_accepted = self.hint_rejected = 0
        self.pending: list[Delta] = []
        self.transcript: list[Delta] = []  # with `keep_images`, all the deltas of the first choice
        self.failure: Exception | None = None
        self.updated = asyncio.Event()
        self.tasks = [asyncio.create_task(self._run(choice)) for choice in range(chat.choices)]

    @property
    def usage(self) -> Usage:
        return Usage(
            self.chat.choices,
            len(self.request.prompt),
            min(self.cached_tokens.values()),  # the other choices reuse what the first computed
            self.completion_tokens,
            sum(parser.reasoning_tokens for parser in self.parsers),
            len(self.tiles.encoded),
            sum(map(len, self.tiles.manifests.values())),
            self.hint_accepted,
            self.hint_rejected,
        )

    async def wait_for_first_token(self) -> None:
        """Waits for the first delta, or raises the error that came in its place."""
        await self.updated.wait()
        if self.failure:
            raise self.failure

    async def deltas(self) -> AsyncGenerator[list[Delta], None]:
        """Yields the deltas that have arrived since the last batch, until every choice has finished."""
        unfinished = self.chat.choices
        while unfinished:
            await self.updated.wait()
            self.updated.clear()
            batch, self.pending = self.pending, []
            unfinished -= sum(delta.finish is not None for delta in batch)
            if batch:
                yield batch
            if self.failure and not self.pending:
                raise self.failure

    async def close(self) -> None:
        for task in self.tasks:
            task.cancel()
        await asyncio.wait(self.tasks)
        await self.sequences.close()

    async def _run(self, choice: int) -> None:
        try:
            await self._generate(choice)
        except Exception as error:
            self.failure = self.failure or error
            self.updated.set()

    async def _generate(self, choice: int) -> None:
        sampling, parser, count = self.request.sampling, self.parsers[choice], 0
        keeps_stop_token = self.chat.include_stop and not self.chat.has_grammar
        async with aclosing(self.sequences.outputs(choice)) as updates:
            async for update in updates:
                self.cached_tokens.setdefault(choice, update.cached_tokens)
                self.hint_rejected += update.hint_rejected
                if not update.tokens:  # the request only scores its prompt
                    self._publish(Delta(choice, None, "", [], [], "length"))
                for index, token in enumerate(update.tokens):
                    self.completion_tokens += 1
                    self.hint_accepted += index < update.hint_accepted  # a stop string may drop the rest
                    count += 1
                    parser.text.may_stop = count > sampling.min_tokens
                    is_stop = token.id in sampling.stop_tokens
                    last = bool(update.finish) and token is update.tokens[-1]
                    reasoning, text, calls = parser.add(
                        None if is_stop and not keeps_stop_token else token.id, last
                    )
                    finish = parser.reason(update.finish if last else None)
                    if self.validator.schemas:
                        await self.validator.add(choice, text, calls, finish)
                    tokens, end = ([], token) if is_stop else ([token], None)
                    self._publish(Delta(choice, reasoning, text, calls, tokens, finish, end))
                    if finish:
                        return

    def _publish(self, delta: Delta) -> None:
        self.pending.append(delta)
        if self.chat.keep_images and delta.choice == 0:
            self.transcript.append(delta)
        self.updated.set()
