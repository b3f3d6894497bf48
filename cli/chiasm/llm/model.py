"""`LLM`: runs a model in this process, with no server."""

import gc
import json
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal, Self, overload

from chiasm.launcher import prepare
from chiasm.llm.keywords import read_keywords
from chiasm.llm.messages import as_messages
from chiasm.llm.replies import Delta, Reply
from chiasm_core.collector import gc_paused
from chiasm_core.errors import RequestError, SetupError

Conversation = str | Sequence[Mapping[str, Any]]


class LLM:
    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        """`settings` are the flags of `chiasm serve`, such as dtype="bfloat16" or max_model_len=4096."""
        given = read_keywords(settings | ({"model": os.fspath(model)} if model else {}))
        with gc_paused(freeze=False):
            try:
                from chiasm.llm.runtime import Runtime
            except ModuleNotFoundError as error:
                raise SetupError(f"LLM needs {error.name}. Install Chiasm with its `all` extra.") from error
            self._runtime = Runtime(*prepare(given))
        self._stop = weakref.finalize(self, self._runtime.stop)

    @overload
    def chat(self, messages: Conversation, *, stream: Literal[False] = False, **fields: Any) -> Reply: ...

    @overload
    def chat(
        self, messages: Iterable[Conversation], *, stream: Literal[False] = False, **fields: Any
    ) -> list[Reply]: ...

    @overload
    def chat(
        self, messages: Conversation | Iterable[Conversation], *, stream: Literal[True], **fields: Any
    ) -> Iterator[Delta]: ...

    def chat(self, messages: Any, *, stream: bool = False, **fields: Any) -> Any:
        """Answers one conversation, or many together. `fields` are those of a chat completion.

        A single conversation that fails raises RequestError. Among many, it raises when its reply is read.
        """
        is_one = isinstance(messages, str) or (
            isinstance(messages, Sequence) and any(isinstance(item, Mapping) for item in messages)
        )
        if not is_one and (isinstance(messages, Mapping) or not isinstance(messages, Iterable)):
            raise TypeError("chat takes a string, a list of messages, or a list of such conversations.")
        conversations = [messages] if is_one else messages
        if stream:
            fields = {"stream": True, "stream_options": {"include_usage": True}} | fields
            return self._outcomes(Delta, conversations, fields, is_one)
        replies = sorted(self._outcomes(Reply, conversations, fields, is_one), key=lambda reply: reply.index)
        return replies[0] if is_one else replies

    def close(self) -> None:
        """Cancels the running requests and frees the model."""
        self._stop()
        gc.collect()  # the services hold reference cycles

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _outcomes(
        self, kind: type[Reply | Delta], conversations: Iterable[Any], fields: dict[str, Any], is_one: bool
    ) -> Iterator[Any]:
        json.dumps(fields)  # fields that are not JSON raise here, and not once for each conversation
        bodies = (self._body(conversation, fields) for conversation in conversations)
        with closing(self._runtime.run_all(bodies)) as results:
            for index, result in results:
                if is_one and isinstance(result, RequestError):
                    raise result
                yield kind(index, result)

    def _body(self, conversation: Any, fields: dict[str, Any]) -> bytes | RequestError:
        try:
            messages = as_messages(conversation, self._runtime.settings.max_body_bytes)
            return json.dumps(fields | {"messages": messages}).encode()
        except RequestError as error:
            return error
        except TypeError as error:
            return RequestError(f"{error}.", "messages")
