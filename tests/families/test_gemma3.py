import json

import numpy as np
import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis.strategies import integers, sampled_from
from safetensors import safe_open

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_core.families import load_geometry
from tests.support.oracle import Oracle, conversation
from tests.support.preprocessing import normalized, sizes
from tests.support.requests import cached_tokens, noise
from tests.support.stack import Stack, served
from tests.support.tiny_gemma3 import PAN_AND_SCAN, gemma3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return gemma3(tmp_path_factory.mktemp("gemma3"))


@pytest.fixture(scope="module")
def geometry(folder):
    return load_geometry(Checkpoint.open(str(folder)), {})


@pytest.fixture(scope="module")
def processor(folder):
    return transformers.AutoProcessor.from_pretrained(folder)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("images", [{}, PAN_AND_SCAN], ids=["whole", "pan-and-scan"])
def test_answers_match_transformers(folder, images, kernels):
    options = {"kernels": kernels, "step_tokens": 23, "max_batch_tiles": 3}
    with served(folder, mm_processor_kwargs=images, **options) as client:
        Oracle(folder).check_all_paths(client, **images)
    assert len(client.stack.sequences[0].spans) == (8 if images else 3)


@pytest.mark.parametrize("kernels", [True, False])
def test_an_image_longer_than_the_step_and_the_window_gives_transformers_answers(tmp_path, kernels):
    folder = gemma3(tmp_path, text={"sliding_window": 7})
    with served(folder, kernels=kernels, step_tokens=5) as client:
        Oracle(folder).check_all_paths(client)


@pytest.mark.parametrize(
    ("old", "prefix"), [(True, "language_model.model."), (False, "model.language_model.")]
)
def test_both_generations_of_checkpoint_give_transformers_answers(tmp_path, old, prefix):
    folder = gemma3(
        tmp_path, vision={"vision_use_head": True}, dtype=torch.bfloat16, save_original_format=old
    )
    with safe_open(folder / "model.safetensors", "pt") as file:
        assert f"{prefix}embed_tokens.weight" in set(file.keys())
    if old:
        config = json.loads((folder / "config.json").read_text())
        for name in ("rope_parameters", "layer_types", "hidden_activation", "tie_word_embeddings"):
            del config["text_config"][name]
        del config["tie_word_embeddings"]
        config["text_config"] |= {
            "sliding_window_pattern": 3,
            "rope_scaling": {"rope_type": "linear", "factor": 8},
        }
        (folder / "config.json").write_text(json.dumps(config))
    with served(folder) as client:
        Oracle(folder).check(client, conversation())


def test_sliding_layers_free_the_blocks_behind_their_window_and_prefixes_are_still_reused(folder):
    turns, oracle, held = conversation(), Oracle(folder), []
    with served(folder, step_tokens=23) as client:
        blocks = client.stack.decoders[0].engine.cache
        commit = blocks.commit

        def watched(*chunk):
            commit(*chunk)
            held.append({pool.window: pool.size - pool.available for pool in blocks.pools})

        blocks.commit = watched
        first = oracle.check(client, turns)
        longer = oracle.check(
            client, [*turns, ("assistant", ["Small."]), ("user", [noise(9, 9), "And now?"])]
        )
        branch = oracle.check(client, [*turns[:2], ("user", ["Never mind."])])
    assert max(step[24] for step in held) <= 3 < 10 < max(step[None] for step in held)
    assert cached_tokens(longer) > first["usage"]["prompt_tokens"] - 16
    assert cached_tokens(branch) > 100


def test_float16_is_refused_at_start(folder):
    with Stack(folder, dtype="float16") as stack, pytest.raises(SetupError, match="overflow float16"):
        stack.decoder()


@pytest.mark.parametrize(
    ("size", "crops"),
    [((1024, 512), 2), ((511, 400), 2), ((510, 400), 0), ((1024, 255), 0), ((2048, 256), 4)],
)
def test_crop_counts_match_known_values(geometry, size, crops):
    assert len(geometry.plan(size, "high", None).tiles) == 1 + crops
    assert len(geometry.plan(size[::-1], "high", None).tiles) == 1 + crops
    assert len(geometry.plan(size, "auto", None).tiles) == 1


@settings(max_examples=25)
@given(sizes, sampled_from(["low", "high"]))
@example((1, 1), "high")
@example((22, 3), "high")
@example((301, 1001), "high")
@example((3999, 700), "high")
@example((4000, 4000), "high")
def test_tokens_and_pixels_match_transformers(geometry, processor, size, detail):
    image, layout = noise(*size), geometry.plan(size, detail, None)
    expected = processor(text=geometry.marker, images=[image], do_pan_and_scan=detail == "high")
    assert processor.tokenizer.encode(layout.text) == expected["input_ids"][0]
    pixels = [normalized(tile, geometry.processor) for tile in geometry.cut(image, layout)]
    assert np.array_equal(pixels, expected["pixel_values"])


@given(sizes, integers(1, 6))
@example((2048, 256), 2)
@example((2048, 256), 4)
def test_max_tiles_caps_the_layout_and_leaves_smaller_layouts_unchanged(geometry, size, most):
    free, capped = geometry.plan(size, "high", None), geometry.plan(size, "high", most)
    assert 2 != len(capped.tiles) <= most
    assert capped == free or len(free.tiles) > most


@pytest.mark.parametrize(
    "overrides",
    [
        {"do_pan_and_scan": "no"},
        {"pan_and_scan_min_crop_size": 0},
        {"pan_and_scan_max_num_crops": 2.5},
        {"pan_and_scan_min_ratio_to_activate": "wide"},
        {"size": {"height": 64, "width": 64}},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(folder, overrides):
    with pytest.raises(SetupError, match=next(iter(overrides))):
        load_geometry(Checkpoint.open(str(folder)), overrides)
