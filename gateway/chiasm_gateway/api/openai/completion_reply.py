"""The reply of /v1/completions, whole or as server-sent events."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import dataclass, field

from chiasm_core.protocol.messages import Token
from chiasm_gateway.answer.choices import Answer, Delta
from chiasm_gateway.api.common.replies import Json, chunk_events, prompt_logprobs, spelling, token_usage
from chiasm_gateway.api.openai.completion_request import CompletionRequest

CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def count_characters(data: bytes) -> int:
    """The number of characters that begin in these UTF-8 bytes."""
    return len(data.translate(None, CONTINUATION_BYTES))


@dataclass
class Choice:
    """The part of one choice that has not been sent yet."""

    answer: Answer
    index: int
    texts: list[str] = field(default_factory=list)
    scores: list[tuple[object, ...]] = field(default_factory=list)  # each token's values of the COLUMNS
    finish: str | None = None
    extras: Json = field(default_factory=dict)
    offset: int = 0  # in characters, of the next token in the choice's text

    def echo(self) -> None:
        answer, bare = self.answer, self.answer.chat.bare
        prompt, prompter = answer.request.prompt, answer.prompter
        text = bare.value if bare and isinstance(bare.value, str) else prompter.detokenize(prompt)
        self.texts, self.offset = [text], len(text)
        if answer.chat.sampling.top_logprobs is None:
            return
        start = len(text)  # counted from the end, since the first tokens may be ones that the tokenizer added
        for token in reversed([Token(prompt[0]), *answer.sequences.scored_prompt]):
            start = max(0, start - count_characters(prompter.bytes_of(token.id)))
            self._score(token, start)
        self.scores.reverse()

    def add(self, delta: Delta) -> None:
        answer = self.answer
        self.texts.append(delta.text)
        self.finish = delta.finish
        if answer.chat.sampling.top_logprobs is None:
            return
        # Evaluation harnesses drop the last entry to get the prompt's, so the EOS token needs an entry too.
        for token in [delta.stop_token] if delta.stop_token else delta.tokens:
            self._score(token, self.offset)
            if not (answer.chat.skip_special_tokens and answer.prompter.is_special(token.id)):
                self.offset += count_characters(answer.prompter.bytes_of(token.id))

    def take(self) -> Json:
        columns = {name: [score[c] for score in self.scores] for c, name in enumerate(COLUMNS)}
        choice = {
            "index": self.index,
            "text": "".join(self.texts),
            "logprobs": None if self.answer.chat.sampling.top_logprobs is None else columns,
            "finish_reason": self.finish,
        } | self.extras
        self.texts, self.scores, self.extras = [], [], {}
        return choice

    def _score(self, token: Token, offset: int) -> None:
        """Adds a token's entry. Its top logprobs include itself. Of tokens with equal text the best wins."""
        prompter, most = self.answer.prompter, self.answer.chat.sampling.top_logprobs
        top: dict[str, float | None] = {}
        for other, logprob in [*token.top[:most], (token.id, token.logprob)]:
            top.setdefault(spelling(prompter, other), logprob)
        is_first = token.logprob is None
        self.scores.append((spelling(prompter, token.id), token.logprob, None if is_first else top, offset))


class CompletionReply:
    def __init__(self, answers: Sequence[Answer], body: CompletionRequest) -> None:
        self.answers = answers  # one for each prompt
        self.body = body
        self.head = {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": body.model,
        }

    async def whole(self) -> Json:
        choices = [
            choice.take() async for batch in self._updated_choices() for choice in batch if choice.finish
        ]
        choices.sort(key=lambda choice: choice["index"])
        return self.head | {
            "choices": choices,
            "usage": token_usage(*(answer.usage for answer in self.answers)),
        }

    def events(self) -> AsyncGenerator[bytes, None]:
        return chunk_events(self._chunks())

    async def _chunks(self) -> AsyncGenerator[list[Json], None]:
        include_usage = self.body.stream_options.include_usage
        head = self.head | ({"usage": None} if include_usage else {})
        async for batch in self._updated_choices():
            yield [head | {"choices": [choice.take()]} for choice in batch]
        if include_usage:
            yield [head | {"choices": [], "usage": token_usage(*(answer.usage for answer in self.answers))}]

    async def _updated_choices(self) -> AsyncGenerator[Iterable[Choice], None]:
        """Batches of choices with new output. The prompts run at once, but are reported one after another."""
        for number, answer in enumerate(self.answers):
            extras = await prompt_logprobs(answer, self.body.prompt_logprobs)
            choices = [Choice(answer, number * self.body.n + c, extras=extras) for c in range(self.body.n)]
            for choice in choices if self.body.echo else ():
                await asyncio.to_thread(choice.echo)
            async for batch in answer.deltas():
                for delta in batch:
                    choices[delta.choice].add(delta)
                yield [choices[c] for c in dict.fromkeys(delta.choice for delta in batch)]
