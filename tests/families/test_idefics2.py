import numpy as np
import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis.strategies import sampled_from

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_core.families import load_geometry
from tests.support.oracle import Oracle
from tests.support.preprocessing import normalized, sizes
from tests.support.requests import noise
from tests.support.stack import served
from tests.support.tiny_idefics2 import idefics2

SPLIT = {"do_image_splitting": True}
PUBLISHED = {"size": {"shortest_edge": 378, "longest_edge": 980}}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return idefics2(tmp_path_factory.mktemp("idefics2"))


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    """The same weights as `whole`."""
    return idefics2(tmp_path_factory.mktemp("idefics2"), images=SPLIT)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("splitting", ["whole", "split"])
def test_answers_match_transformers(request, splitting, kernels):
    folder = request.getfixturevalue(splitting)
    with served(folder, kernels=kernels, step_tokens=23, max_batch_tiles=3) as client:
        Oracle(folder).check_all_paths(client, sizes=((70, 40), (31, 90), (19, 14)))


def test_adjacent_tiles_share_a_fence_token_when_splitting_is_on(whole, split):
    turns = [("user", ["See", noise(50, 30), noise(9, 33), "", noise(3, 3), "<b>", noise(22, 3), "and say"])]
    with served(whole, mm_processor_kwargs=SPLIT) as client:
        assert Oracle(split).check(client, turns)["usage"]["image_tiles"]["total"] == 20


def test_sharded_16_bit_weights_give_transformers_answers(tmp_path):
    folder = idefics2(tmp_path, dtype=torch.bfloat16, max_shard_size="60KB")
    with served(folder) as client:
        reply = Oracle(folder).check(client, [("user", [noise(50, 30), "What is it?"])])
    assert reply["usage"]["image_tiles"]["total"] == 1


@settings(max_examples=15)
@given(sizes, sampled_from(["low", "high"]))
@example((1, 1), "low")
@example((3, 3), "high")
@example((22, 3), "high")
@example((1, 4000), "low")
@example((4000, 4000), "high")
def test_tokens_and_pixels_match_transformers(whole, size, detail):
    geometry, image = load_geometry(Checkpoint.open(str(whole)), PUBLISHED), noise(*size)
    processor = transformers.AutoProcessor.from_pretrained(whole, **PUBLISHED)
    processor.image_processor.do_image_splitting = detail == "high" and min(size) > 1
    expected = processor(text="<image>", images=[image], do_pad=False)
    layout = geometry.plan(size, detail, None)
    assert processor.tokenizer.encode(layout.text) == expected["input_ids"][0]
    tiles = geometry.cut(image, layout)
    assert tuple(tile.size for tile in tiles) == layout.tiles
    for tile, pixels in zip(tiles, expected["pixel_values"][0], strict=True):
        assert geometry.accepts(tile.size)
        assert np.array_equal(normalized(tile, geometry.processor), pixels)


@pytest.mark.parametrize(
    ("size", "detail", "most", "tiles"),
    [
        ((90, 60), "auto", None, 5),
        ((90, 60), "low", None, 1),
        ((90, 60), "high", 5, 5),
        ((90, 60), "high", 4, 1),
        ((90, 1), "high", None, 1),
    ],
)
def test_an_image_is_split_only_if_asked_allowed_and_possible(split, size, detail, most, tiles):
    assert len(load_geometry(Checkpoint.open(str(split)), {}).plan(size, detail, most).tiles) == tiles


@pytest.mark.parametrize(
    "overrides",
    [
        {"do_image_splitting": "no"},
        {"do_resize": False},
        {"size": None},
        {"size": {"height": 20, "width": 20}},
        {"size": {"shortest_edge": 2, "longest_edge": 40}},
        {"size": {"shortest_edge": 50, "longest_edge": 40}},
        {"size": {"shortest_edge": 12, "longest_edge": "40"}},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(whole, overrides):
    with pytest.raises(SetupError, match=next(iter(overrides))):
        load_geometry(Checkpoint.open(str(whole)), overrides)
