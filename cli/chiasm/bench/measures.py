"""From replies to one figure."""

from statistics import median

from chiasm.bench.trial import Reply
from chiasm.client import Failure


def first_token(replies: list[Reply]) -> float:
    return median(reply.wait for reply in replies)


def total_time(replies: list[Reply]) -> float:
    return sum(reply.last - reply.sent for reply in replies)


def tokens_per_second(replies: list[Reply]) -> float:
    """Each stream's first token is prefill's work, and is left out."""
    if not any(reply.gap for reply in replies):
        raise Failure("no answer was streamed in more than one piece")
    seconds = max(reply.last for reply in replies) - min(reply.first for reply in replies)
    return sum(reply.completion_tokens - 1 for reply in replies) / seconds


def own_cost(replies: list[Reply]) -> float:
    """The first reply is long, and says what one token costs. The others are one token each."""
    return first_token(replies[1:]) - 1 / tokens_per_second(replies[:1])


def share_in_time(replies: list[Reply], wait: float, gap: float) -> float:
    return sum(reply.wait <= wait and reply.gap <= gap for reply in replies) / len(replies)


def goodput(replies: list[Reply], wait: float, gap: float) -> float:
    seconds = max(reply.last for reply in replies) - min(reply.sent for reply in replies)
    return share_in_time(replies, wait, gap) * len(replies) / seconds
