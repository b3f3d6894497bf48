"""Assembles a batch's results into its output file and its error file, and adds up their usage."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import IO, Any

import msgspec

from chiasm_gateway.api.batches.store import Progress, Result
from chiasm_gateway.api.common.replies import Json


def usage_counts(body: Any) -> Counter[str]:
    """A reply's token counts, under whichever API's names it gives them."""
    usage = (body.get("usage") or {}) if isinstance(body, dict) else {}
    inputs = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    outputs = usage.get("completion_tokens_details") or usage.get("output_tokens_details") or {}
    read_from_cache = usage.get("cache_read_input_tokens", 0)  # which Anthropic's `input_tokens` leaves out
    return Counter(
        input=usage.get("prompt_tokens", usage.get("input_tokens", usage.get("total_tokens", 0)))
        + read_from_cache,
        output=usage.get("completion_tokens", usage.get("output_tokens", 0)),
        cached=inputs.get("cached_tokens", read_from_cache),
        reasoning=outputs.get("reasoning_tokens", outputs.get("thinking_tokens", 0)),
    )


@dataclass
class BatchOutput:
    output_file: IO[bytes]
    error_file: IO[bytes]
    outcomes: dict[int, bool] = field(default_factory=dict)  # whether each line has succeeded, by number
    tokens: Counter[str] = field(default_factory=Counter)

    def add(self, results: Iterable[Result]) -> None:
        """Keeps each line's first result. A gateway that lost its lease unawares may have added another."""
        for result in results:
            if result.line not in self.outcomes:
                self.outcomes[result.line] = result.succeeded
                (self.output_file if result.succeeded else self.error_file).write(
                    bytes(result.record) + b"\n"
                )
                if result.succeeded:
                    self.tokens += usage_counts(msgspec.json.decode(result.record)["response"]["body"])

    @property
    def progress(self) -> Progress:
        completed = sum(self.outcomes.values())
        return Progress(completed, len(self.outcomes) - completed)

    @property
    def size(self) -> int:
        return self.output_file.tell() + self.error_file.tell()

    @property
    def usage(self) -> Json:
        return {
            "input_tokens": self.tokens["input"],
            "input_tokens_details": {"cached_tokens": self.tokens["cached"]},
            "output_tokens": self.tokens["output"],
            "output_tokens_details": {"reasoning_tokens": self.tokens["reasoning"]},
            "total_tokens": self.tokens["input"] + self.tokens["output"],
        }
