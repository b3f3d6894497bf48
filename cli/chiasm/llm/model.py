"""`LLM`: runs a model in this process, with no server."""

import gc
import json
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal, Self, overload

from chiasm.launcher import prepare
from chiasm.llm.keywords import read_keywords
from chiasm.llm.messages import as_messages
from chiasm.llm.replies import Delta, Json, Reply, Result
from chiasm.llm.search import Embedding, Score, as_input, is_one_input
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
        conversations, limit = [messages] if is_one else messages, self._runtime.settings.max_body_bytes

        def body(conversation: Any) -> Json:
            return {"messages": as_messages(conversation, limit)}

        if stream:
            fields = {"stream": True, "stream_options": {"include_usage": True}} | fields
            return self._results("chat", Delta, body, conversations, fields, is_one)
        replies = in_order(self._results("chat", Reply, body, conversations, fields, is_one))
        return replies[0] if is_one else replies

    def embed(self, inputs: Any, **fields: Any) -> Any:
        """An `Embedding` for one input, or a list of them for many. `fields` are those of /v1/embeddings.

        An input is a string, an image, a path, a content part, or a list of those within the list of inputs.
        """
        is_one, limit = is_one_input(inputs), self._runtime.settings.max_body_bytes
        fields |= {"encoding_format": "base64", "embed_dtype": "float32", "endianness": "little"}

        def body(given: Any) -> Json:
            return {"input": [as_input(given, "input", limit)]}

        found = in_order(
            self._results("embed", Embedding, body, [inputs] if is_one else inputs, fields, is_one)
        )
        return found[0] if is_one else found

    def score(self, pairs: Iterable[tuple[Any, Any]], **fields: Any) -> list[Score]:
        """Scores each (query, document). `fields` are those of /score."""
        limit = self._runtime.settings.max_body_bytes

        def body(pair: tuple[Any, Any]) -> Json:
            sides = zip(("queries", "documents"), pair, strict=True)
            return {name: [as_input(side, name, limit)] for name, side in sides}

        return in_order(self._results("score", Score, body, pairs, fields, is_one=False))

    def rerank(self, query: Any, documents: Iterable[Any], top_n: int = 0, **fields: Any) -> list[Score]:
        """The documents' scores, the best first. It raises RequestError if any document fails."""
        each = [documents] if is_one_input(documents) else documents
        scores = self.score(((query, document) for document in each), **fields)
        return sorted(scores, key=lambda found: -found.score)[: top_n or None]

    def close(self) -> None:
        """Cancels the running requests and frees the model."""
        self._stop()
        gc.collect()  # the services hold reference cycles

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _results(
        self,
        method: str,
        kind: type[Result],
        body: Callable[[Any], Json],
        items: Iterable[Any],
        fields: Json,
        is_one: bool,
    ) -> Iterator[Any]:
        json.dumps(fields)  # fields that are not JSON raise here, and not once for each item
        bodies = (serialized(body, item, fields) for item in items)
        with closing(self._runtime.run_all(method, bodies)) as results:
            for index, result in results:
                if is_one and isinstance(result, RequestError):
                    raise result
                yield kind(index, result)


def serialized(body: Callable[[Any], Json], item: Any, fields: Json) -> bytes | RequestError:
    own: Json = {}
    try:
        return json.dumps(fields | (own := body(item))).encode()
    except RequestError as error:
        return error
    except TypeError as error:
        return RequestError(f"{error}.", next(iter(own), None))


def in_order(results: Iterable[Any]) -> list[Any]:
    return sorted(results, key=lambda result: result.index)
