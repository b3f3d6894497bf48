import pytest

from tests.support import tiny_qwen
from tests.support.oracle import Oracle, conversation
from tests.support.requests import noise, turn
from tests.support.stack import served


@pytest.mark.parametrize("model_type", tiny_qwen.MODEL_TYPES)
@pytest.mark.parametrize(("published", "kernels"), [(True, True), (False, False)], ids=["published", "saved"])
def test_answers_match_transformers(tmp_path, model_type, published, kernels):
    folder = tiny_qwen.qwen(tmp_path, model_type, published=published, max_shard_size="300KB")
    with served(folder, kernels=kernels, step_tokens=23, max_batch_tiles=3) as client:
        oracle = Oracle(folder)
        oracle.check_all_paths(client)
        oracle.check(client, [("system", ["Be brief."]), *conversation(((1, 1), (300, 200), (400, 2)))])


def test_the_bounds_on_an_images_area_can_be_moved(tmp_path):
    folder = tiny_qwen.qwen(tmp_path, "qwen2_5_vl")
    with served(folder, mm_processor_kwargs={"min_pixels": 1000, "max_pixels": 2000}) as client:
        Oracle(folder).check(client, conversation(), size={"shortest_edge": 1000, "longest_edge": 2000})
        own = {"mm_processor_kwargs": {"size": {"shortest_edge": 500, "longest_edge": 900}}}
        Oracle(folder).check(client, conversation(), own, **own["mm_processor_kwargs"])
        refused = client.post(turn("user", noise(200, 200)), mm_processor_kwargs={"max_pixels": 40_000})
        assert "Start it with the same values" in refused.json()["error"]["message"]


def test_the_refusal_of_a_too_thin_image_names_its_message_part(tmp_path):
    with served(tiny_qwen.qwen(tmp_path)) as client:
        body = {"messages": [turn("user", noise(20, 20), "and", noise(402, 2))]}
        reply = client.http.post("/v1/chat/completions", json=body)
    assert reply.status_code == 400
    assert reply.json()["error"]["param"] == "messages[0].content[2]"
    assert "402 x 2" in reply.json()["error"]["message"]
