"""Qwen2-VL (MinerU 2.5), LightOnOCR, PaddleOCR-VL and GLM-4.6V, served and compared with transformers."""

import json

import pytest
import torch
import transformers

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.checkpoint.tokenizer import load_tokenizer
from chiasm_core.families import load_geometry
from tests.support import tiny_ocr, tiny_qwen
from tests.support.oracle import Oracle
from tests.support.requests import noise, user
from tests.support.stack import served
from tests.support.video_oracle import VideoOracle
from tests.support.videos import LOSSLESS, film, scenes, video

# In patches of 4 pixels, LightOnOCR makes these 15 x 9, 5 x 15 and 3 x 3, so each loses a row and a column.
SIZES = ((70, 40), (100, 300), (9, 12))


def oracle_of(folder, family):
    if family != "lighton_ocr":
        return Oracle(folder)
    # The Auto classes would build a Mistral 3 with a random tower.
    model_class = transformers.LightOnOcrForConditionalGeneration
    return Oracle(folder, model_class.from_pretrained(folder, dtype=torch.float32))


@pytest.mark.parametrize("family", ["qwen2_vl", "lighton_ocr", "paddleocr_vl", "glm4v"])
def test_answers_match_transformers_with_and_without_kernels(tmp_path, family):
    folder = getattr(tiny_ocr, family)(tmp_path)
    oracle = oracle_of(folder, family)
    with served(folder, kernels=True, step_tokens=23, max_batch_tiles=3) as client:
        oracle.check_all_paths(client, SIZES)
        assert client.chat(user(video(film(scenes(4), **LOSSLESS)), "What happens?"))["choices"]
    with served(folder, kernels=False) as client:
        oracle.check(client, [("user", [noise(50, 30)])])  # no text part, as LightOnOCR is prompted
    if family == "paddleocr_vl":
        assert not torch.equal(oracle.model.lm_head.weight, oracle.model.get_input_embeddings().weight)


def test_qwen2_vl_reads_a_video_as_transformers_does(tmp_path):
    folder = tiny_ocr.qwen2_vl(tmp_path)
    branch = "'<|vision_start|><|video_pad|><|vision_end|>' if p.type == 'video' else p.text"
    template = tiny_qwen.TEMPLATE.replace("p.text", branch)
    oracle = VideoOracle(folder, template)
    barred = dict.fromkeys([oracle.model.config.image_token_id, oracle.model.config.video_token_id], -100)
    turns = [("user", [film(scenes(37), **LOSSLESS), "Compare\n", noise(30, 40)])]
    with served(folder, step_tokens=71, chat_template=template) as client:
        oracle.check(client, turns, {"logit_bias": barred}, fps=2)


def test_lighton_ocr_stretches_an_image_that_is_too_thin_for_one_token(tmp_path):
    geometry = load_geometry(Checkpoint.open(str(tiny_ocr.lighton_ocr(tmp_path))), {})
    layout = geometry.plan((900, 1), "auto", None)
    assert (layout.tiles, layout.pieces[0].count) == (((60, 8),), 7)
    assert geometry.accepts(layout.tiles[0])


def test_lighton_ocr_keeps_qwens_pre_tokenizer_although_it_calls_itself_mistral3(tmp_path):
    path = tiny_ocr.lighton_ocr(tmp_path) / "tokenizer.json"
    content = json.loads(path.read_text())
    # transformers replaces the regex only in a vocabulary of more than 100,000 tokens.
    content["model"]["vocab"] |= {f"word{n}": n for n in range(1000, 101_000)}
    path.write_text(json.dumps(content))
    split = load_tokenizer(tmp_path).backend_tokenizer.pre_tokenizer.pre_tokenize_str
    assert [word for word, _ in split("iPhone's")] == ["iPhone", "'s"]


def test_paddleocr_vl_enlarges_a_thin_image_as_transformers_does(tmp_path):
    folder = tiny_ocr.paddleocr_vl(tmp_path)
    geometry = load_geometry(Checkpoint.open(str(folder)), {})
    processor = transformers.PaddleOCRVLImageProcessorPil.from_pretrained(folder)
    [[_, rows, columns]] = processor(noise(300, 5))["image_grid_thw"]
    assert geometry.plan((300, 5), "auto", None).tiles == ((4 * columns, 4 * rows),)


def test_glm4v_keeps_its_boxes_separates_its_reasoning_and_calls_tools(tmp_path):
    folder = tiny_ocr.glm4v(tmp_path)
    token = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids
    parameters = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    function = {"name": "switch", "parameters": parameters | {"additionalProperties": False}}
    with served(folder) as client:

        def answer(biases, **fields):
            biases = {token(word): bias for word, bias in biases.items()}
            return client.chat(user("Well?"), logit_bias=biases, **fields)["choices"][0]["message"]

        assert answer({"<|begin_of_box|>": 100}, max_tokens=1)["content"] == "<|begin_of_box|>"
        thought = answer({"<think>": 100}, max_tokens=1)
        assert not thought["content"]
        tools = [{"type": "function", "function": function}]
        options = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200}
        [call] = answer({"<think>": -100}, tools=tools, **options)["tool_calls"]
    assert call["function"]["name"] == "switch"
    assert json.loads(call["function"]["arguments"]) in ({"on": True}, {"on": False})
