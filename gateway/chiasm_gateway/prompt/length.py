"""Refuses prompts that exceed the context length, as early and as cheaply as possible."""

from collections.abc import Callable, Sequence

from chiasm_core.errors import RequestError
from chiasm_core.families.geometry import Layout
from chiasm_gateway.conversation import Chat

SLICE = 32_768  # characters to tokenize at a time
MAX_TEXT_CHARACTERS = 2**24  # characters; more than any model's context holds


def too_long(tokens: int | str, context: int) -> RequestError:
    return RequestError(
        f"This model's maximum context length is {context} tokens (--max-model-len), but the prompt has "
        f"{tokens} and the answer needs at least one. Send less text, fewer images or a lower `detail`.",
        "messages",
        "context_length_exceeded",
    )


def refuse_too_much_text(chat: Chat, context: int) -> None:
    """Bounds memory, since rendering copies the text several times at up to four bytes a character."""
    texts = [tool.description for tool in chat.tools]
    for message in chat.messages:
        texts += [message.reasoning, *(call.arguments for call in message.calls)]
        texts += [part for part in message.parts if isinstance(part, str)]
    if (length := sum(map(len, texts))) > MAX_TEXT_CHARACTERS:
        raise too_long(f"{length} characters", context)


def refuse_early(
    text: str, layouts: Sequence[Layout], encode: Callable[[str], list[int]], context: int
) -> None:
    """Refuses a prompt that is certainly too long, tokenizing only as much as it takes to know."""
    least = sum(piece.count for layout in layouts for piece in layout.pieces)
    for start in range(0, len(text) if len(text) > SLICE else 0, SLICE):
        if least < context:
            least += max(0, len(encode(text[start : start + SLICE])) - 16)  # a slice may split a word
    if least >= context:
        raise too_long(f"at least {least}", context)
