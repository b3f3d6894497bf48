import math

import numpy as np
import pytest
import transformers
from hypothesis import assume, example, given, settings
from hypothesis.strategies import sampled_from

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import RequestError
from chiasm_core.families import load_geometry
from chiasm_core.families.cpu_bound import cpu_bound
from tests.support import tiny_glm_ocr
from tests.support.oracle import Oracle
from tests.support.preprocessing import normalized, sizes
from tests.support.requests import noise
from tests.support.stack import served
from tests.support.tiny_pixtral import write

LEAST = 112**2


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glm_ocr")
    write(folder, "config.json", {"model_type": "glm_ocr"})
    write(
        folder,
        "preprocessor_config.json",
        {"size": {"shortest_edge": LEAST, "longest_edge": 2 * 28**2 * 6144}},
    )
    return Checkpoint.open(str(folder))


@pytest.mark.parametrize(("published", "kernels"), [(True, True), (False, False)], ids=["published", "saved"])
def test_answers_match_transformers(tmp_path, published, kernels):
    folder = tiny_glm_ocr.glm_ocr(tmp_path, published=published)
    with served(folder, kernels=kernels, step_tokens=23, max_batch_tiles=3) as client:
        Oracle(folder).check_all_paths(client, ((70, 40), (200, 300), (5, 12)))


@settings(max_examples=15)
@given(sizes, sampled_from(["low", "auto"]))
@example((1, 1), "auto")
@example((3, 500), "auto")
@example((1500, 1100), "auto")
def test_tokens_and_pixels_match_transformers(full_size, size, detail):
    assume(max(size) < 190 * min(size))
    geometry, image = load_geometry(full_size, {"max_pixels": 1000**2}), noise(*size)
    layout = geometry.plan(size, detail, 1)
    [tile] = geometry.cut(image, layout)
    most = 2 * (512**2 if detail == "low" else 1000**2)
    processor = transformers.Glm46VImageProcessorPil(size={"shortest_edge": LEAST, "longest_edge": most})
    expected = processor(image)
    assert np.array_equal(
        processor.patchify(normalized(tile, processor), 14, 2, 2)[0], expected["pixel_values"]
    )
    assert list(layout.pieces[0].grid) == (expected["image_grid_thw"][0, 1:] // 2).tolist()
    assert geometry.accepts(tile.size)


def test_size_counts_both_frames_and_max_pixels_only_the_image(full_size):
    def area(overrides):
        return math.prod(load_geometry(full_size, overrides).plan((4032, 3024), "auto", None).tiles[0])

    assert area({"max_pixels": 10**6}) == area({"size": {"longest_edge": 2 * 10**6}}) < 10**6
    assert 2.2e6 < area(cpu_bound(full_size, {})) < 2.4e6 < 4.7e6 < area({})


def test_an_aspect_past_200_is_refused(full_size):
    with pytest.raises(RequestError, match="200 times"):
        load_geometry(full_size, {}).plan((1, 300), "auto", None)
