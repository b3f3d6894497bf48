import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chiasm_core.settings import Api
from chiasm_gateway.api.common.body import escape_non_ascii
from tests.support.requests import content, noise, picture, saved, user

SETTINGS = Api()
VALUES = st.recursive(
    st.text() | st.integers(), lambda v: st.lists(v) | st.dictionaries(st.text(), v), max_leaves=8
)
MEGABYTE = 2**20


@given(VALUES, st.booleans(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_narrowing_keeps_the_meaning(value, escaped, encoding):
    raw, _ = escape_non_ascii(json.dumps(value, ensure_ascii=escaped).encode(encoding), SETTINGS)
    assert json.loads(raw) == value
    assert raw.isascii() or encoding != "utf-8"


def post_all(client, raw, count):
    """The replies, and the most memory that Python held meanwhile."""

    def post(_):
        pieces = (raw[start : start + MEGABYTE] for start in range(0, len(raw), MEGABYTE))
        return client.http.post("/v1/chat/completions", content=pieces)

    tracemalloc.start()
    try:
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(post, range(count))), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("escaped", "apart"), [(False, False), (True, False), (False, True)])
def test_one_emoji_does_not_multiply_a_flood_of_text(client, escaped, apart):
    text = "word " * (4 * MEGABYTE)
    message = user(text, "😀") if apart else user(text + "😀")
    raw = json.dumps(client.body(message), ensure_ascii=escaped).encode()
    replies, peak = post_all(client, raw, 5)
    assert [reply.json()["error"]["code"] for reply in replies] == ["context_length_exceeded"] * 5
    assert peak < (5 + 4) * len(raw) * 1.15  # the bodies, and the copies of the one being parsed


def test_nor_the_image_beside_it(client):
    image = saved(noise(40, 40), "JPEG")
    large = user(picture(image + bytes(15 * MEGABYTE)), "😀?")
    raw = json.dumps(client.body(large), ensure_ascii=False).encode()
    [reply], peak = post_all(client, raw, 1)
    assert content(reply.json()) == content(client.chat(user(picture(image), "😀?")))
    assert peak < 4.5 * len(raw)
