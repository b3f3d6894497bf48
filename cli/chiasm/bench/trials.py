"""A trial's requests, the timings of their responses, and the metrics computed from those."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import fmean, median
from typing import Any

from chiasm.bench.synthetic import VideoForm, Window
from chiasm.client import RequestFailed

Message = dict[str, Any]


@dataclass(frozen=True)
class Request:
    messages: list[Message]
    tokens: int = 1
    delay: float = 0  # seconds from the start of its wave
    video: Window | None = None  # put before the only message's text, in the form that the target takes
    fields: dict[str, Any] = field(default_factory=dict)
    # The messages with every image, for a target that drops the old ones itself, by `keep_images`.
    whole_history: list[Message] | None = None
    session: int | None = None  # a session's requests are sent in order, each when the last has ended

    def with_video_as(self, form: VideoForm | None) -> "Request":
        if not self.video:
            return self
        [message], (parts, fields) = self.messages, self.video.content_parts(form)
        content = [*parts, {"type": "text", "text": message["content"]}]
        return replace(self, messages=[message | {"content": content}], video=None, fields=fields)

    @property
    def low_detail(self) -> bool:
        parts = [part for m in self.messages if isinstance(m["content"], list) for part in m["content"]]
        return any(part["image_url"]["detail"] == "low" for part in parts if "image_url" in part)


@dataclass(frozen=True)
class Timing:
    """When a request was sent and its first and last tokens came, on one monotonic clock."""

    sent: float
    first: float
    last: float
    prompt_tokens: int | None
    completion_tokens: int
    cached_tokens: int | None = None

    @property
    def ttft(self) -> float:
        return self.first - self.sent

    @property
    def tpot(self) -> float:
        return (self.last - self.first) / max(1, self.completion_tokens - 1)


@dataclass(frozen=True)
class Metric:
    """A row of the report: `measure` is applied to the timings of a slice of a trial's requests."""

    title: str
    unit: str
    measure: Callable[[list[Timing]], float]
    requests: slice
    more_is_better: bool = False


@dataclass(frozen=True)
class Trial:
    """Waves of requests, sent one wave after another. A wave's requests, or its sessions, are concurrent."""

    waves: list[list[Request]]
    metrics: list[Metric]


def median_ttft(timings: list[Timing]) -> float:
    return median(timing.ttft for timing in timings)


def mean_ttft(timings: list[Timing]) -> float:
    return fmean(timing.ttft for timing in timings)


def mean_tpot_ms(timings: list[Timing]) -> float:
    return 1000 * fmean(timing.tpot for timing in timings)


def requests_per_second(timings: list[Timing]) -> float:
    return len(timings) / (max(timing.last for timing in timings) - min(timing.sent for timing in timings))


def total_time(timings: list[Timing]) -> float:
    return sum(timing.last - timing.sent for timing in timings)


def tokens_per_second(timings: list[Timing]) -> float:
    """Decode throughput. Each stream's first token comes from prefill, so it is left out."""
    if not any(timing.tpot for timing in timings):
        raise RequestFailed("no answer was streamed in more than one piece")
    seconds = max(timing.last for timing in timings) - min(timing.first for timing in timings)
    return sum(timing.completion_tokens - 1 for timing in timings) / seconds


def serving_overhead(timings: list[Timing]) -> float:
    """The TTFT of cached requests less one decode step, which the first, longer answer measures."""
    return median_ttft(timings[1:]) - 1 / tokens_per_second(timings[:1])


def slo_attainment(timings: list[Timing], max_ttft: float, max_tpot: float) -> float:
    return sum(timing.ttft <= max_ttft and timing.tpot <= max_tpot for timing in timings) / len(timings)


def goodput(timings: list[Timing], max_ttft: float, max_tpot: float) -> float:
    return slo_attainment(timings, max_ttft, max_tpot) * requests_per_second(timings)
