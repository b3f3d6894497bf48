"""DeepSeek-OCR 2, served and compared with transformers, and the ban on repeated n-grams that it needs."""

import random
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors import safe_open

from benchmarks import published_shapes as published
from chiasm_core.checkpoint import Checkpoint
from chiasm_core.checkpoint.native_config import from_deepseek_ocr2
from chiasm_core.errors import SetupError
from chiasm_core.families import load_geometry
from chiasm_core.protocol.messages import NgramBan, SamplingParams
from chiasm_decoder.model.shapes import ExpertsShape
from chiasm_decoder.runner.sampling.host import banned
from chiasm_encoder.towers import deepseek_ocr2 as tower
from chiasm_encoder.towers import sam
from tests.support.oracle import Oracle
from tests.support.requests import noise, user
from tests.support.stack import served
from tests.support.text_proofs import changing_the_shape, check_disagrees
from tests.support.tiny_deepseek import as_published, deepseek_ocr2

SIZES = ((200, 90), (31, 90), (96, 96))  # two crops, and then two images that are not cropped


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return Oracle(deepseek_ocr2(tmp_path_factory.mktemp("deepseek"), save_original_format=False))


@pytest.fixture(scope="module")
def client(oracle):
    with served(oracle.folder, step_tokens=100) as client:
        yield client


def test_answers_match_transformers_with_and_without_kernels(oracle, client):
    oracle.check_all_paths(client, SIZES)
    with served(oracle.folder, kernels=False) as plain:
        oracle.check(plain, [("user", [noise(100, 130), "Free OCR."])])


def test_deepseeks_own_release_gives_the_answer_of_its_conversion(tmp_path):
    folder = as_published(tmp_path / "published", tmp_path / "converted")
    with safe_open(folder / "model.safetensors", "pt") as file:
        assert {
            "model.view_seperator",
            "model.sam_model.net_2.weight",
            "model.layers.1.mlp.experts.7.up_proj.weight",
        } <= {*file.keys()}
    with served(folder) as client:
        Oracle(tmp_path / "converted").check(
            client, [("user", [noise(300, 200), "Read it, s'il vous plaît."])], {"max_tokens": 3}
        )


def test_a_release_with_latent_attention_is_refused_by_name():
    config = published.deepseek_ocr2()
    config["language_config"]["use_mla"] = True
    with pytest.raises(SetupError, match="use_mla"):
        from_deepseek_ocr2(config)


def test_a_changed_spot_encodes_only_its_crop_and_the_overview(client):
    image = noise(288, 192, seed=20)
    assert client.chat(user(image), max_tokens=1)["usage"]["image_tiles"]["encoded"] == 7
    image.paste((255, 0, 0), (30, 30, 50, 50))
    assert client.chat(user(image), max_tokens=1)["usage"]["image_tiles"]["encoded"] == 2


def test_low_detail_a_tile_limit_and_a_thin_image_give_usable_layouts(oracle):
    geometry = load_geometry(Checkpoint.open(str(oracle.folder)), {})
    limits = [("auto", None), ("low", None), ("auto", 2), ("auto", 3)]
    assert [len(geometry.plan((288, 192), *limit).tiles) for limit in limits] == [7, 1, 1, 3]
    layout = geometry.plan((2000, 1), "auto", None)
    assert tuple(tile.size for tile in geometry.cut(noise(2000, 1), layout)) == layout.tiles


def test_task_tokens_reach_the_model_and_other_control_tokens_stay_text(oracle, client):
    token = transformers.AutoTokenizer.from_pretrained(oracle.folder).convert_tokens_to_ids
    text = "<|grounding|>Locate <|ref|>it<|/ref|>.<|User|><eos>"
    reply = client.chat(user(text, noise(20, 20)), max_tokens=1, logit_bias={token("<|det|>"): 100})
    prompt = client.stack.sequences[-1].request.prompt
    assert prompt[:2] == token(["<bos>", "<image>"]) and prompt[258:260] == token(["Ċ", "<|grounding|>"])
    assert {*token(["<|ref|>", "<|/ref|>"])} <= {*prompt} and not {*token(["<|User|>", "<eos>"])} & {*prompt}
    assert reply["choices"][0]["message"]["content"] == "<|det|>"


def test_a_loop_is_broken_by_default_unless_it_is_of_table_cells_or_the_request_says_otherwise(
    oracle, client
):
    token = transformers.AutoTokenizer.from_pretrained(oracle.folder).convert_tokens_to_ids

    def answer(word, **fields):
        bias = {token(word): 100, token("b"): 60}
        return client.chat(user("Go"), max_tokens=33, logit_bias=bias, **fields)["choices"][0]["message"][
            "content"
        ]

    assert answer("a") == "a" * 30 + "baa"
    assert answer("<td>") == "<td>" * 33
    assert (
        answer("a", vllm_xargs={"ngram_size": 0}) == answer("a", allowed_token_ids=[token("a")]) == "a" * 33
    )
    assert answer("a", vllm_xargs={"ngram_size": 20, "window_size": 50}) == "a" * 20 + "b" + "a" * 12


@pytest.mark.parametrize(
    "xargs", [{"ngram_size": 91}, {"window_size": 10**6}, {"ngram_size": "many"}, {"other": 1}]
)
def test_bad_settings_of_the_ban_are_refused_by_name(client, xargs):
    response = client.post(user("Go"), vllm_xargs=xargs)
    assert (response.status_code, response.json()["error"]["param"]) == (
        400,
        f"vllm_xargs.{next(iter(xargs))}",
    )


def test_the_ban_is_transformers_no_repeat_ngram_size_over_the_answers_last_tokens():
    generator = random.Random(0)
    for _ in range(300):
        size, window, prompt = generator.randint(1, 4), generator.randint(4, 12), generator.randint(1, 6)
        tokens = generator.choices(range(3), k=prompt + generator.randint(0, 16))
        recent = torch.tensor([tokens[prompt:][-window:]], dtype=torch.long)
        scores = transformers.NoRepeatNGramLogitsProcessor(size)(recent, torch.zeros(1, 3))[0]
        found = banned(SamplingParams(1, ngram_ban=NgramBan(size, window, [2])), tokens, prompt)
        assert sorted(found) == [token for token in (0, 1) if scores[token] < 0]


def renormalised(shape):
    def changed(part):
        return replace(part, renormalise=True) if isinstance(part, ExpertsShape) else part

    return replace(shape, layers=[replace(x, feed_forward=changed(x.feed_forward)) for x in shape.layers])


def without_the_mask(patch):
    call = tower.Block.__call__
    patch.setattr(tower.Block, "__call__", lambda block, x, angles, mask: call(block, x, angles, mask.tril()))


SWITCHES = {
    "routing-weights": changing_the_shape(renormalised),
    "relative-positions": lambda patch: patch.setattr(
        sam, "by_distance", lambda table, side: table.new_zeros(side, side, table.shape[1])
    ),
    "patches-that-see-each-other": without_the_mask,
}


@pytest.mark.parametrize("feature", SWITCHES)
def test_the_comparison_with_transformers_fails_when_a_feature_is_disabled(oracle, feature, monkeypatch):
    SWITCHES[feature](monkeypatch)
    check_disagrees(oracle)
