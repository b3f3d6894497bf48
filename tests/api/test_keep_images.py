"""`keep_images`: the window of images that the model sees, and the prefill of the next window."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chiasm_core.protocol.messages import Priority, SamplingParams
from chiasm_gateway.conversation import Attachment, Chat, Message
from chiasm_gateway.serving.image_window import OMITTED, windowed
from tests.api.test_tools import TOOLS
from tests.support.requests import cached_tokens, content, eventually, noise, picture, turn, user
from tests.support.script import scripted
from tests.support.thinking import xml_call

SCREENS = [picture(noise(40, 40, seed), "low") for seed in range(8)]


@given(st.lists(st.integers(0, 3), max_size=12), st.integers(1, 4))
def test_the_model_sees_the_latest_images_and_every_file_and_text(counts, keep):
    pdf = Attachment("pdf", "auto", "", document=True)
    turns = [[Attachment(f"{m}.{n}", "auto", "") for n in range(count)] for m, count in enumerate(counts)]
    messages = [Message("user", [pdf]), *(Message("user", parts or ["text"]) for parts in turns)]
    chat = Chat(messages, SamplingParams(1), keep_images=keep)
    images, (file, *seen) = chat.attachments[1:], windowed(chat).attachments
    assert file == pdf and min(keep, len(images)) <= len(seen) < 2 * keep
    assert seen == images[len(images) - len(seen) :] and (len(images) - len(seen)) % keep == 0
    for before, after in zip(messages, windowed(chat).messages, strict=True):
        assert after.parts == [OMITTED] or (after.parts and set(after.parts) <= set(before.parts))


def test_every_route_gives_the_answer_of_the_window_alone(gateway_with):
    client, urls = gateway_with("xml"), [screen["image_url"]["url"] for screen in SCREENS[:5]]
    routes = {
        "/v1/chat/completions": ("messages", "text", lambda url: {"type": "image_url", "image_url": url}),
        "/v1/responses": ("input", "input_text", lambda url: {"type": "input_image", "image_url": url}),
        "/v1/messages": (
            "messages",
            "text",
            lambda u: {"type": "image", "source": {"type": "url", "url": u}},
        ),
    }

    def usage(route, shown, **fields):
        name, text, part = routes[route]
        message = {"role": "user", "content": [*map(part, shown), {"type": text, "text": "Go."}]}
        found = client.http.post(route, json={name: [message], "max_tokens": 1} | fields).json()["usage"]
        return found.get("input_tokens") or found["prompt_tokens"], found["image_tiles"]["total"]

    for route in routes:
        assert usage(route, urls, keep_images=2) == usage(route, urls[2:])
    whole, window = user(*SCREENS[:5], "Go."), user(*SCREENS[2:5], "Go.")
    kept, plain = client.chat(whole, keep_images=2, logprobs=True), client.chat(window, logprobs=True)
    assert kept["choices"] == plain["choices"]
    counted = client.http.post("/tokenize", json={"messages": [whole], "keep_images": 2}).json()["count"]
    assert counted == plain["usage"]["prompt_tokens"]


@pytest.mark.parametrize("uses_tools", [False, True])
def test_a_turn_after_a_pause_prefills_only_what_is_new(gateway_with, uses_tools):
    client = gateway_with("xml")
    script = "Hm.</think>" + (xml_call("ping") if uses_tools else "I will click on the second button now.")
    fields = {"keep_images": 2, "max_tokens": 80, "ignore_eos": False, "cache_salt": str(uses_tools)}
    fields |= {"tools": TOOLS[-1:]} if uses_tools else {}
    history, computed, first = [user("Watch.", SCREENS[0])], [], len(client.stack.sequences)

    def fills():
        return [each for each in client.stack.sequences[first:] if each.priority == Priority.IDLE]

    for number, screen in enumerate(SCREENS[1:7], 1):
        with scripted(client, script):
            reply = client.chat(*history, **fields)
        computed.append(reply["usage"]["prompt_tokens"] - cached_tokens(reply))
        message = reply["choices"][0]["message"]
        if uses_tools:
            history += [message, turn("tool", screen) | {"tool_call_id": message["tool_calls"][0]["id"]}]
        else:
            history += [turn("assistant", content(reply)), user(screen)]
        expected = (number - 1) // 2  # the fourth and the sixth image each drop two
        eventually(lambda n=expected: [each.status for each in fills()] == ["finished"] * n)
    assert max(computed[3:]) <= max(computed[1:3]) + 16, computed
