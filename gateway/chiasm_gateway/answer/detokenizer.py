"""Incremental detokenization: turns an answer's bytes into the text that may be sent so far."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Holds back an incomplete UTF-8 character, and any text that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str], keeps_stop: bool = False, keeps_space: bool = False) -> None:
        """Without `keeps_space` one leading space is dropped: it belongs to the template's "Assistant:"."""
        self.stops = stops
        self.keeps_stop = keeps_stop
        self.space = "" if keeps_space else " "
        self.may_stop = True  # False until the request's min_tokens have been generated
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.held = ""
        self.gap = ""  # characters to strip from the start, such as the newlines after reasoning
        self.begun = False
        self.stop_string: str | None = None  # the one that ended the answer

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def add(self, data: bytes, last: bool = False) -> str:
        text = self.held + self.decoder.decode(data, last)
        if not self.begun and (text := text.lstrip(self.gap)):
            text, self.begun = text.removeprefix(self.space), True
        if not self.stops:
            return text
        if self.may_stop and (found := self._new_stops(text)):
            start, self.stop_string = min(found)
            return text[: start + len(self.stop_string) if self.keeps_stop else start]
        open_ended = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self.stops))
        safe = len(text) if last else next(open_ended, len(text))
        self.held = text[safe:]
        return text[:safe]

    def _new_stops(self, text: str) -> list[tuple[int, str]]:
        """The start and the text of each stop string that ends in the newly added text."""
        starts = ((text.find(stop, max(0, len(self.held) - len(stop) + 1)), stop) for stop in self.stops)
        return [(start, stop) for start, stop in starts if start >= 0]


class ReasoningDetokenizer:
    """Strips each reasoning block's label and surrounding whitespace, and parts blocks by a blank line."""

    def __init__(self) -> None:
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.label = ""  # cleared once the block is known to begin with it or not
        self.held = ""
        self.begun = False
        self.separator = ""

    def open(self, label: str) -> None:
        self.separator = "\n\n" if self.begun else self.separator
        self.label, self.held, self.begun = label, "", False

    def add(self, data: bytes, last: bool) -> str:
        text = self.held + self.decoder.decode(data, last)
        if self.label and self.label.startswith(text):
            self.held = text
            return ""
        text, self.label = text.removeprefix(self.label), ""
        if not self.begun and (text := text.lstrip()):
            text, self.begun = self.separator + text, True
        stripped = text.rstrip()
        self.held = text[len(stripped) :]
        return stripped
