"""What a reply says, whether it is a chat completion or a response."""

from chiasm.batch.jobs import CHAT, COMPLETIONS, RESPONSES
from chiasm.client import Json

FINISHED = ("stop", "tool_calls", "function_call", "completed")
AT_THE_LIMIT = ("length", "max_output_tokens")


def cut_off(path: str, answer: Json) -> str | None:
    """What ended the answer, unless it is whole."""
    if path != RESPONSES:
        ends = [choice["finish_reason"] for choice in answer["choices"]] or ["no choices"]
    else:
        ends = [(answer.get("incomplete_details") or {}).get("reason") or answer["status"]]
    return next((str(end) for end in ends if end not in FINISHED), None)


def said(path: str, answer: Json) -> tuple[list[str], list[Json]]:
    """The text of each choice, and the calls to tools."""
    if path == COMPLETIONS:
        return [choice.get("text") or "" for choice in answer["choices"]], []
    if path == CHAT:
        messages = [choice.get("message") or {} for choice in answer["choices"]]
        calls = [call.get("function") for message in messages for call in message.get("tool_calls") or []]
        return [message.get("content") or message.get("refusal") or "" for message in messages], calls
    items = answer.get("output") or []
    parts = [part for item in items if item["type"] == "message" for part in item["content"]]
    calls = [item for item in items if item["type"].endswith("_call")]
    return ["".join(part.get("text") or part.get("refusal") or "" for part in parts)], calls
