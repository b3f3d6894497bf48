import numpy as np
import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis.strategies import sampled_from

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_core.families import load_geometry
from tests.support import tiny_gemma4
from tests.support.oracle import Oracle, conversation
from tests.support.preprocessing import normalized, sizes
from tests.support.requests import noise
from tests.support.stack import served
from tests.support.tiny_pixtral import write


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma4")
    write(folder, "config.json", {"model_type": "gemma4", "vision_config": {}})
    write(folder, "processor_config.json", {"image_processor": {"max_soft_tokens": 280}})
    return Checkpoint.open(str(folder))


@pytest.mark.parametrize("kind", tiny_gemma4.KINDS)
@pytest.mark.parametrize(("published", "kernels"), [(True, True), (False, False)], ids=["published", "saved"])
def test_answers_match_transformers(tmp_path, kind, published, kernels):
    folder = tiny_gemma4.gemma4(tmp_path, kind, published=published)
    with served(folder, kernels=kernels, step_tokens=23, max_batch_tiles=3) as client:
        Oracle(folder).check_all_paths(client)


def test_the_largest_image_gets_bidirectional_attention_in_a_small_step(tmp_path):
    folder, kwargs = tiny_gemma4.gemma4(tmp_path), {"max_soft_tokens": 1120}
    with served(folder, mm_processor_kwargs=kwargs, step_tokens=23) as client:
        reply = Oracle(folder).check(client, conversation()[2:], **kwargs)
    assert reply["usage"]["prompt_tokens"] > 1000


@settings(max_examples=12)
@given(sizes, sampled_from([("low", 70), ("auto", 280), ("high", 280)]))
@example((4000, 4), ("auto", 280))
@example((4, 300), ("low", 70))
def test_tokens_and_pixels_match_transformers(full_size, size, choice):
    geometry, image, (detail, tokens) = load_geometry(full_size, {}), noise(*size), choice
    layout = geometry.plan(size, detail, 1)
    [tile] = geometry.cut(image, layout)
    processor = transformers.Gemma4ImageProcessorPil(max_soft_tokens=tokens)
    expected = processor(image)
    [count] = expected["num_soft_tokens_per_image"]
    patches = normalized(tile, processor).reshape(3, -1, 16, tile.width // 16, 16).transpose(1, 3, 2, 4, 0)
    assert np.array_equal(patches.reshape(-1, 768), expected["pixel_values"][0, : 9 * count])
    assert layout.text == "<|image>" + "<|image|>" * count + "<image|>"
    assert geometry.accepts(tile.size)


@pytest.mark.parametrize("tile", [(0, 48), (16, 48), (48, 48 * 281)])
def test_a_tile_size_that_preprocessing_cannot_produce_is_rejected(full_size, tile):
    assert not load_geometry(full_size, {}).accepts(tile)


@pytest.mark.parametrize(
    "overrides", [{"max_soft_tokens": 100}, {"max_soft_tokens": "70"}, {"size": 8}], ids=str
)
def test_bad_processor_kwargs_are_refused_at_start(full_size, overrides):
    with pytest.raises(SetupError, match=next(iter(overrides))):
        load_geometry(full_size, overrides)
