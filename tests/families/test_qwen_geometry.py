import math
from functools import cache

import numpy as np
import pytest
import transformers
from hypothesis import assume, example, given, settings
from hypothesis.strategies import integers, sampled_from, tuples

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import RequestError, SetupError
from chiasm_core.families import load_geometry
from chiasm_core.families.cpu_bound import cpu_bound
from chiasm_core.families.geometry import Piece
from tests.support import tiny_qwen
from tests.support.preprocessing import normalized, sizes
from tests.support.requests import noise
from tests.support.tiny_pixtral import write

# The patch, and the bounds in the spelling that each family publishes.
PUBLISHED = {
    "qwen2_5_vl": (14, {"min_pixels": 56**2, "max_pixels": 3584**2}),
    "qwen3_vl": (16, {"size": {"shortest_edge": 256**2, "longest_edge": 4096**2}}),
}
both = pytest.mark.parametrize("model_type", PUBLISHED)


def describe(folder, model_type, **images):
    patch, bounds = PUBLISHED[model_type]
    write(folder, "config.json", {"model_type": model_type, "vision_config": {"patch_size": patch}})
    settings = tiny_qwen.describe_images(model_type, {"patch_size": patch}) | bounds | images
    write(folder, "preprocessor_config.json", settings)
    return Checkpoint.open(str(folder))


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    return cache(lambda model_type: describe(tmp_path_factory.mktemp(model_type), model_type))


def tile_of(checkpoint, size, detail="auto", /, **overrides):
    return load_geometry(checkpoint, overrides).plan(size, detail, None).tiles[0]


@settings(max_examples=25)
@given(sizes, sampled_from(list(PUBLISHED)), sampled_from(["low", "auto", "high"]))
@example((1, 1), "qwen2_5_vl", "auto")
@example((70, 98), "qwen2_5_vl", "auto")  # halves round to even
@example((4000, 20), "qwen3_vl", "low")
@example((1, 200), "qwen3_vl", "auto")
@example((1500, 1100), "qwen2_5_vl", "high")
def test_tokens_and_pixels_match_transformers(full_size, size, model_type, detail):
    assume(max(size) <= 200 * min(size))
    checkpoint, image = full_size(model_type), noise(*size)
    geometry = load_geometry(checkpoint, {"max_pixels": 1000**2})
    layout = geometry.plan(size, detail, 1)
    [tile] = geometry.cut(image, layout)

    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(checkpoint.folder)
    bounds = dict(processor.size) | {"longest_edge": 512**2 if detail == "low" else 1000**2}
    expected = processor(image, size=bounds)
    patches, *_ = processor.patchify(normalized(tile, processor), processor.patch_size, 2, 2)
    assert np.array_equal(patches, expected["pixel_values"])
    rows, columns = (expected["image_grid_thw"][0, 1:] // 2).tolist()
    assert layout.pieces == (Piece(0, 0, rows * columns, (rows, columns)),)
    assert layout.text == "<|image_pad|>" * (rows * columns)


@pytest.mark.parametrize(
    ("model_type", "size", "tile"),
    [
        ("qwen3_vl", (640, 480), (640, 480)),
        ("qwen3_vl", (1920, 1080), (1920, 1088)),
        ("qwen3_vl", (4032, 3024), (4032, 3008)),
        ("qwen2_5_vl", (640, 480), (644, 476)),
        ("qwen2_5_vl", (1920, 1080), (1932, 1092)),
        ("qwen2_5_vl", (4032, 3024), (4032, 3024)),
    ],
)
def test_a_picture_keeps_its_size_under_the_published_bounds(full_size, model_type, size, tile):
    assert tile_of(full_size(model_type), size) == tile


@given(tuples(integers(1, 200), integers(1, 90)), integers(1, 3000), integers(64, 3000))
@example((200, 90), 1, 64)
@example((200, 1), 3000, 3000)
def test_an_encoder_accepts_whatever_a_gateway_plans(full_size, shape, one_side, other_side):
    least, most = sorted([one_side**2, other_side**2])
    geometry = load_geometry(full_size("qwen3_vl"), {"min_pixels": least, "max_pixels": most})
    aspect, short = shape
    for size in [(aspect * short, short), (short, aspect * short), (aspect * short, aspect * short)]:
        for detail in ("low", "auto"):
            assert geometry.accepts(geometry.plan(size, detail, None).tiles[0])


@pytest.mark.parametrize("tile", [(0, 32), (16, 32), (32, 48), (4096, 4128)])
def test_a_tile_size_that_preprocessing_cannot_produce_is_rejected(full_size, tile):
    assert not load_geometry(full_size("qwen3_vl"), {}).accepts(tile)


@both
def test_either_spelling_of_a_bound_overrides_either_spelling_in_the_checkpoint(full_size, model_type):
    checkpoint, side = full_size(model_type), 448
    assert tile_of(checkpoint, (900, 900), max_pixels=450**2) == (side, side)
    assert tile_of(checkpoint, (900, 900), size={"longest_edge": 450**2}) == (side, side)
    assert tile_of(checkpoint, (10, 10), min_pixels=440**2) == (side, side)
    assert tile_of(checkpoint, (10, 10), size={"shortest_edge": 440**2}) == (side, side)


def test_max_pixels_holds_even_below_the_checkpoints_min_pixels(full_size):
    assert math.prod(tile_of(full_size("qwen3_vl"), (64, 64), max_pixels=128**2)) == 128**2


def test_low_detail_holds_even_below_min_pixels(full_size):
    assert tile_of(full_size("qwen3_vl"), (64, 64), "low", min_pixels=1024**2) == (512, 512)


@pytest.mark.parametrize("size", [(201, 1), (10, 2001)])
def test_an_aspect_past_200_is_refused(full_size, size):
    with pytest.raises(RequestError, match=f"{size[0]} x {size[1]}.* 200 times"):
        tile_of(full_size("qwen3_vl"), size)


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"patch_size": 8}, "cannot set patch_size"),
        *(({"size": size}, "sets size") for size in (32, None, {"height": 8, "width": 8})),
        *(({"max_pixels": area}, "max_pixels must be") for area in (0, -1, "32", 1.5, True)),
        ({"size": {"longest_edge": 1024}}, "areas in pixels"),
        ({"min_pixels": 9000, "max_pixels": 8000}, "min_pixels, 9000, is above"),
    ],
    ids=str,
)
def test_bad_processor_kwargs_are_refused_at_start(full_size, overrides, named):
    with pytest.raises(SetupError, match=named):
        load_geometry(full_size("qwen3_vl"), overrides)


@pytest.mark.parametrize(
    ("name", "value"),
    [("do_resize", False), ("patch_size", 14), ("merge_size", 1), ("temporal_patch_size", 1)],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, name, value):
    with pytest.raises(SetupError, match=name):
        load_geometry(describe(tmp_path, "qwen3_vl", **{name: value}), {})


@both
def test_the_cpu_pixel_bound_shrinks_a_photo_but_not_a_screenshot(full_size, model_type):
    checkpoint = full_size(model_type)
    bound = cpu_bound(checkpoint, {"min_pixels": 100**2})
    assert 2e6 < math.prod(tile_of(checkpoint, (4032, 3024), **bound)) < 2.4e6
    for screen in [(1920, 1080), (1920, 1200)]:
        assert tile_of(checkpoint, screen, **bound) == tile_of(checkpoint, screen)


@pytest.mark.parametrize(
    "overrides",
    [{"max_pixels": 10**7}, {"max_pixels": 0}, {"size": {"longest_edge": 10**7}}, {"min_pixels": 10**7}],
    ids=str,
)
def test_a_users_max_pixels_overrides_the_cpu_pixel_bound(full_size, overrides):
    assert cpu_bound(full_size("qwen3_vl"), overrides) == {}


@pytest.mark.parametrize("published", [True, False])
def test_the_cpu_pixel_bound_never_raises_the_checkpoints_max_pixels(tmp_path, published):
    assert cpu_bound(Checkpoint.open(str(tiny_qwen.qwen(tmp_path, published=published))), {}) == {}


def test_the_cpu_pixel_bound_applies_only_to_families_with_max_pixels(tiny_model):
    assert cpu_bound(Checkpoint.open(str(tiny_model)), {}) == {}
