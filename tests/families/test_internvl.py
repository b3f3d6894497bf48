import numpy as np
import pytest
import transformers
from hypothesis import assume, example, given, settings
from hypothesis.strategies import integers, sampled_from

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_core.families import load_geometry
from tests.support import tiny_internvl
from tests.support.oracle import Oracle, conversation
from tests.support.preprocessing import normalized, sizes
from tests.support.requests import noise, tiles, user
from tests.support.stack import served
from tests.support.tiny_pixtral import write


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    folder = tmp_path_factory.mktemp("internvl")
    write(folder, "config.json", {"model_type": "internvl"})
    write(
        folder, "preprocessor_config.json", {"size": {"height": 448, "width": 448}, "crop_to_patches": False}
    )
    return Checkpoint.open(str(folder))


@pytest.mark.parametrize("release", tiny_internvl.RELEASES)
@pytest.mark.parametrize(("published", "kernels"), [(True, True), (False, False)], ids=["published", "saved"])
def test_answers_match_transformers(tmp_path, release, published, kernels):
    folder = tiny_internvl.internvl(tmp_path, release, published=published)
    with served(folder, kernels=kernels, step_tokens=23, max_batch_tiles=3) as client:
        Oracle(folder).check_all_paths(client)


def test_splitting_can_be_turned_off(tmp_path):
    folder, whole = tiny_internvl.internvl(tmp_path), {"crop_to_patches": False}
    with served(folder, mm_processor_kwargs=whole) as client:
        assert tiles(Oracle(folder).check(client, conversation(), **whole)) == (3, 3)


def test_a_changed_spot_costs_one_tile_and_the_overview(tmp_path):
    before = noise(150, 100)
    after = before.copy()
    after.paste("white", (70, 20, 80, 30))
    with served(tiny_internvl.internvl(tmp_path)) as client:
        assert [tiles(client.chat(user(image))) for image in (before, after)] == [(7, 7), (2, 7)]


@settings(max_examples=12)
@given(sizes, sampled_from(["low", "auto", "high"]))
@example((4000, 4), "auto")
@example((1500, 1500), "high")
@example((500, 500), "auto")
def test_tokens_and_pixels_match_transformers(full_size, size, detail):
    assume(size[0] not in (1, 3))  # transformers would take the width for the channels
    geometry, image = load_geometry(full_size, {}), noise(*size)
    layout = geometry.plan(size, detail, None)
    processor = transformers.GotOcr2ImageProcessorPil.from_pretrained(full_size.folder)
    expected = processor(image, crop_to_patches=detail != "low")["pixel_values"]
    assert np.array_equal([normalized(tile, processor) for tile in geometry.cut(image, layout)], expected)
    assert layout.text == "<img>" + "<IMG_CONTEXT>" * 256 * len(expected) + "</img>"


@given(sizes, integers(1, 20), integers(1, 12))
def test_max_tiles_caps_the_layout(full_size, size, most, least):
    geometry = load_geometry(full_size, {"min_patches": least})
    capped = geometry.plan(size, "auto", most)
    assert 1 <= len(capped.tiles) <= most
    assert capped == geometry.plan(size, "auto", None) or most <= 12


@pytest.mark.parametrize(
    "overrides",
    [{"size": 8}, {"crop_to_patches": "no"}, {"max_patches": 0}, {"max_patches": 2.5}, {"min_patches": 13}],
    ids=str,
)
def test_bad_processor_kwargs_are_refused_at_start(full_size, overrides):
    with pytest.raises(SetupError, match=next(iter(overrides))):
        load_geometry(full_size, overrides)
