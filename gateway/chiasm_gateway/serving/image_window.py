"""`keep_images`: shows the model a window of a conversation's latest images, and predicts the next window.

Dropping an image changes the prompt from there on, so all that follows must be prefilled again. Images are
therefore dropped N at a time, and the prompt that a drop will give is prefilled while the agent acts.
"""

from dataclasses import replace
from itertools import count, takewhile

from chiasm_gateway.answer.choices import Delta
from chiasm_gateway.conversation import Attachment, Call, Chat, Message

OMITTED = "(image omitted)"  # for a message that had nothing else, since templates need some content


def is_image(part: str | Attachment) -> bool:
    """Files and videos stay, since they are what an agent works from and not what it has seen."""
    return isinstance(part, Attachment) and not (part.document or part.video)


def count_images(messages: list[Message[Attachment]]) -> int:
    return sum(is_image(part) for message in messages for part in message.parts)


def count_dropped(num_images: int, keep: int) -> int:
    """The multiple of `keep` that leaves from `keep` to 2 * `keep` - 1 images."""
    return max(0, num_images // keep - 1) * keep


def without_first_images(chat: Chat, num_dropped: int) -> Chat:
    indices, messages = count(), []
    for message in chat.messages:
        parts = [part for part in message.parts if not is_image(part) or next(indices) >= num_dropped]
        messages.append(message if parts == message.parts else replace(message, parts=parts or [OMITTED]))
    return replace(chat, messages=messages, keep_images=None)


def windowed(chat: Chat) -> Chat:
    """The request as the model sees it."""
    if not chat.keep_images:
        return chat
    return without_first_images(chat, count_dropped(count_images(chat.messages), chat.keep_images))


def assistant_message(deltas: list[Delta]) -> Message[Attachment]:
    calls: list[Call] = []
    for piece in (piece for delta in deltas for piece in delta.calls):
        earlier = "" if piece.first else calls.pop().arguments
        calls.append(Call(piece.id, piece.name, earlier + piece.arguments))
    reasoning = "".join(delta.reasoning or "" for delta in deltas)
    return Message("assistant", ["".join(delta.text for delta in deltas)], calls, reasoning=reasoning)


def next_window(chat: Chat, deltas: list[Delta]) -> Chat | None:
    """A request that prefills the next turn up to its new input, or None if that turn will drop no image.

    It assumes that the next turn sends this answer back, and adds as many images as this turn did.
    """
    if not chat.keep_images or chat.continues:
        return None
    latest_turn = list(takewhile(lambda message: message.role != "assistant", reversed(chat.messages)))
    num_images = count_images(chat.messages)
    num_dropped = count_dropped(num_images + max(1, count_images(latest_turn)), chat.keep_images)
    if num_dropped == count_dropped(num_images, chat.keep_images):
        return None
    # A template may render the answer differently once a user's message follows it, so one is stood in for.
    answer = assistant_message(deltas)
    results: list[Message[Attachment]] = [Message("tool", ["."], call_id=call.id) for call in answer.calls]
    following = replace(
        chat,
        messages=[*chat.messages, answer, *(results or [Message("user", ["."])])],
        sampling=replace(chat.sampling, max_tokens=1, min_tokens=0, top_logprobs=None),
        choices=1,
        prompt_logprobs=None,
    )
    return without_first_images(following, num_dropped)
