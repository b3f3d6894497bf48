"""The results of `LLM.chat`."""

from dataclasses import dataclass
from typing import Any

from chiasm_core.errors import RequestError

Json = dict[str, Any]


@dataclass(frozen=True)
class Result:
    """One request's reply, or its error, which is raised when the reply is read."""

    index: int  # of the conversation, the input or the pair
    _result: Json | RequestError

    @property
    def error(self) -> RequestError | None:
        return self._result if isinstance(self._result, RequestError) else None

    @property
    def raw(self) -> Json:
        if isinstance(self._result, RequestError):
            raise self._result
        return self._result

    @property
    def usage(self) -> Json:
        return self.raw.get("usage") or {}


class Outcome(Result):
    """One conversation's completion or chunk."""

    @property
    def text(self) -> str:
        return self._message.get("content") or ""

    @property
    def reasoning(self) -> str:
        return self._message.get("reasoning_content") or ""

    @property
    def tool_calls(self) -> list[Json]:
        return self._message.get("tool_calls") or []

    @property
    def finish_reason(self) -> str | None:
        return self._choice.get("finish_reason")

    @property
    def _choice(self) -> Json:
        return next(iter(self.raw["choices"]), {})

    @property
    def _message(self) -> Json:
        return self._choice.get("message") or self._choice.get("delta") or {}

    def __str__(self) -> str:
        return self.text


class Reply(Outcome):
    """A whole answer. With `n`, the choices after the first are in `raw`."""

    @property
    def message(self) -> Json:
        """The assistant's message, to append to the conversation for the next turn."""
        return self._message


class Delta(Outcome):
    """A piece of a streamed answer. A conversation's last Delta has its `usage`."""

    @property
    def choice(self) -> int:
        return int(self._choice.get("index", 0))
