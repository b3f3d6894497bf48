import json

import numpy as np
import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis.strategies import integers
from safetensors.torch import load_file, save_file

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_core.families import load_geometry
from tests.support.oracle import Oracle, conversation
from tests.support.preprocessing import normalized, sizes
from tests.support.requests import noise
from tests.support.stack import Stack, served
from tests.support.tiny_llava_next import llava_next

VARIANTS = {
    "clip-mistral": {},
    "clip-llama-several-layers": {"release": "llama3", "config": {"vision_feature_layer": [-1, 0, 2]}},
    "siglip-llama-ragged-edge": {
        "release": "vicuna",
        "tower": "siglip",
        "side": 18,
        "config": {"multimodal_projector_bias": False},
        "save_original_format": False,
    },
    "siglip-mistral-several-layers": {"tower": "siglip", "config": {"vision_feature_layer": [-3, -1]}},
}


@pytest.fixture(scope="module")
def standard(tmp_path_factory):
    """The published geometry: CLIP 336/14 and the standard pinpoints."""
    folder = llava_next(tmp_path_factory.mktemp("llava_next"), side=336, patch=14)
    checkpoint = Checkpoint.open(str(folder))
    return checkpoint, load_geometry(checkpoint, {}), transformers.AutoProcessor.from_pretrained(folder)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("variant", VARIANTS)
def test_answers_match_transformers(tmp_path, variant, kernels):
    folder = llava_next(tmp_path, **VARIANTS[variant])
    with served(folder, kernels=kernels, step_tokens=23, max_batch_tiles=3) as client:
        Oracle(folder).check_all_paths(client, sizes=((70, 40), (23, 90), (12, 12)))


def test_a_first_generation_checkpoint_gives_transformers_answers_even_for_slivers(tmp_path):
    folder = llava_next(tmp_path, text={"sliding_window": None}, dtype=torch.float16)
    weights = {
        name.replace("vision_model.", "").replace("vision_tower.", "vision_tower.vision_model."): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    assert {"image_newline", "language_model.lm_head.weight"} <= set(weights)
    weights["vision_tower.vision_model.embeddings.position_ids"] = torch.arange(17)[None]
    weights["language_model.model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(6)
    save_file(weights, folder / "model.safetensors")
    config, processor = (
        json.loads((folder / f"{name}config.json").read_text()) for name in ("", "processor_")
    )
    for name in ("rope_parameters", "head_dim", "hidden_act", "tie_word_embeddings"):
        del config["text_config"][name]
    config["text_config"]["rope_theta"] = 1e6
    files = {
        "config.json": config,
        "preprocessor_config.json": processor.pop("image_processor") | {"aspect_ratio_setting": "anyres"},
        "processor_config.json": processor,
        "chat_template.json": {"chat_template": (folder / "chat_template.jinja").read_text()},
    }
    (folder / "chat_template.jinja").unlink()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    with served(folder) as client:
        Oracle(folder).check(client, conversation(((499, 1), (1, 499), (22, 3))))


@pytest.mark.parametrize(
    ("size", "tokens", "transposed"),
    [
        ((161, 184), 1128, 1272),
        ((198, 176), 1272, 1128),
        ((342, 304), 1272, 1276),
        ((488, 183), 1458, 1488),
        ((2560, 1669), 2144, 2160),
        ((499, 1), 576, 624),
        ((1, 1), 1176, 1176),
        ((22, 3), 870, 696),
    ],
)
def test_token_counts_match_known_values(standard, size, tokens, transposed):
    layouts = [standard[1].plan(turned, "auto", None) for turned in (size, size[::-1])]
    assert [layout.text.count("<image>") for layout in layouts] == [tokens, transposed]


@settings(max_examples=20)
@given(sizes)
@example((1, 1))
@example((3, 3))
@example((22, 3))
@example((1, 4000))
@example((4000, 4000))
def test_tokens_and_pixels_match_transformers(standard, size):
    _, geometry, processor = standard
    image, layout = noise(*size), geometry.plan(size, "auto", None)
    expected = processor(text="<image>", images=[image])
    assert processor.tokenizer.encode(layout.text) == expected["input_ids"][0]
    pixels = [normalized(tile, geometry.processor) for tile in geometry.cut(image, layout)]
    assert np.array_equal(pixels, expected["pixel_values"][0])


@given(sizes, integers(1, 6))
def test_max_tiles_caps_the_layout_down_to_the_low_detail_grid(standard, size, most):
    geometry = standard[1]
    free, capped = geometry.plan(size, "high", None), geometry.plan(size, "high", most)
    assert len(capped.tiles) <= max(most, 3)
    assert capped == free or len(free.tiles) > most
    assert geometry.plan(size, "low", None) == geometry.plan(size, "high", 1)


def test_the_grids_can_be_overridden(standard):
    geometry = load_geometry(standard[0], {"image_grid_pinpoints": [[336, 336], [1008, 1008]]})
    assert [len(geometry.plan((2000, 2000), detail, None).tiles) for detail in ("low", "auto")] == [2, 10]


@pytest.mark.parametrize("pinpoints", [[], None, 336, [336, 336], [[336]], [[336, 300]], [[0, 336]]], ids=str)
def test_bad_grids_are_refused(standard, pinpoints):
    with pytest.raises(SetupError, match="image_grid_pinpoints"):
        load_geometry(standard[0], {"image_grid_pinpoints": pinpoints})


@pytest.mark.parametrize(
    "config",
    [
        {"vision_feature_select_strategy": "full"},
        {"vision_feature_layer": -5},
        {"image_grid_pinpoints": [[16, 16]]},
    ],
    ids=str,
)
def test_a_config_that_cannot_work_is_refused_by_name(tmp_path, config):
    with (
        Stack(llava_next(tmp_path, config=config)) as stack,
        pytest.raises(SetupError, match=next(iter(config))),
    ):
        stack.encoder()
