import numpy as np
import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis.strategies import integers, sampled_from

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.families import load_geometry
from tests.support import tiny
from tests.support.oracle import Oracle, conversation
from tests.support.preprocessing import normalized, sizes
from tests.support.requests import noise
from tests.support.stack import served

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def smolvlm():
    checkpoint = Checkpoint.open(SMOLVLM)
    return load_geometry(checkpoint, {}), transformers.AutoProcessor.from_pretrained(checkpoint.folder)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_answers_match_transformers(tmp_path, stored, kernels):
    folder = tiny.idefics3(tmp_path, dtype=stored)
    with served(folder, kernels=kernels, step_tokens=23, max_batch_tiles=3) as client:
        Oracle(folder).check_all_paths(client)


def test_smolvlm2_answers_match_transformers(tmp_path):
    config = tiny.idefics3(tmp_path) / "config.json"
    config.write_text(config.read_text().replace("idefics3", "smolvlm").replace("Idefics3", "SmolVLM"))
    oracle = Oracle(tmp_path)
    assert isinstance(oracle.model, transformers.SmolVLMForConditionalGeneration)
    with served(tmp_path) as client:
        oracle.check_all_paths(client)


def test_splitting_can_be_turned_off(tiny_model):
    with served(tiny_model, mm_processor_kwargs='{"do_image_splitting": false}') as client:
        reply = Oracle(tiny_model).check(client, conversation(), do_image_splitting=False)
    assert reply["usage"]["image_tiles"]["total"] == 3


@settings(max_examples=12)
@given(sizes, sampled_from(["low", "high"]))
@example((1, 1), "low")
@example((4000, 4000), "high")
@example((22, 3), "high")
@example((1, 4000), "high")
def test_tokens_and_pixels_match_transformers(smolvlm, size, detail):
    geometry, processor = smolvlm
    image = noise(*size)
    expected = processor(text="<image>", images=[image], do_image_splitting=detail == "high")
    layout = geometry.plan(size, detail, None)
    assert processor.tokenizer.encode(layout.text) == expected["input_ids"][0]
    pixels = [normalized(tile, geometry.processor) for tile in geometry.cut(image, layout)]
    assert np.array_equal(pixels, expected["pixel_values"][0])


@given(sizes, integers(1, 20))
def test_max_tiles_caps_the_layout_and_leaves_smaller_layouts_unchanged(smolvlm, size, most):
    geometry, _ = smolvlm
    free, capped = geometry.plan(size, "high", None), geometry.plan(size, "high", most)
    assert 1 <= len(capped.tiles) <= most
    assert capped == free or len(free.tiles) > most
