import pytest
from transformers import AutoProcessor, AutoTokenizer

from chiasm_core.checkpoint import Checkpoint
from chiasm_gateway.media import preprocessing
from tests.support.requests import noise, picture, saved, tiles, user
from tests.support.stack import served


@pytest.fixture(scope="module")
def client(tiny_model):
    with served(tiny_model) as client:
        yield client


def tokenize(client, *messages, **fields):
    return client.http.post("/tokenize", json={"messages": messages} | fields)


@pytest.mark.parametrize("fields", [{}, {"max_tiles": 3}, {"tools": [{"function": {"name": "f"}}]}])
def test_it_tells_what_the_request_then_costs(client, fields):
    message = user(noise(90, 60), "and", picture(noise(20, 50), "low"))
    cost, reply = tokenize(client, message, **fields).json(), client.chat(message, **fields)
    assert (cost["count"], cost["tiles"], cost["fits"]) == (
        reply["usage"]["prompt_tokens"],
        tiles(reply)[1],
        True,
    )
    assert cost["tokens"] == client.stack.sequences[-1].tokens[: cost["count"]]


def test_it_lists_each_page_without_decoding_or_running_anything(client, monkeypatch):
    monkeypatch.setattr(preprocessing, "decode", None)
    before = len(client.stack.sequences)
    pages = saved(noise(90, 60), "TIFF", save_all=True, append_images=[noise(30, 90)])
    place = {"param": "messages[0].content[1]"}
    assert tokenize(client, user("Look:", picture(pages))).json()["images"] == [
        place | {"page": 1, "width": 90, "height": 60, "tiles": 7, "tokens": 112},
        place | {"page": 2, "width": 30, "height": 90, "tiles": 4, "tokens": 64},
    ]
    assert len(client.stack.sequences) == before


def test_it_counts_past_the_context(client):
    short, long = (tokenize(client, user("a" * length)).json() for length in (1, 50_001))
    assert (long["count"] - short["count"], long["fits"], long["max_model_len"]) == (50_000, False, 2048)


def test_it_stops_counting_somewhere(client, monkeypatch):
    monkeypatch.setattr("chiasm_gateway.serving.pipeline.MAX_COUNTED_TOKENS", 10_000)
    message = tokenize(client, user("a" * 100_000)).json()["error"]["message"]
    assert "length is 2048 tokens" in message and "at least 10000" in message


def test_it_refuses_what_chat_refuses(client):
    assert tokenize(client).json()["error"]["param"] == "messages"
    assert tokenize(client, user("Hi"), model="other").status_code == 404
    assert tokenize(client, user(picture(b"not an image"))).status_code == 400


def test_tokenizer_info_has_the_special_tokens_and_template_that_lm_eval_reads(client, tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    info = client.http.get("/tokenizer_info").json()
    assert info["eos_token"] == tokenizer.eos_token
    assert info["chat_template"] == AutoProcessor.from_pretrained(tiny_model).chat_template


def test_the_model_list_names_the_weights_by_their_fingerprint(client, tiny_model):
    [model] = client.http.get("/v1/models").json()["data"]
    assert model["fingerprint"] == Checkpoint.open(str(tiny_model)).fingerprint
