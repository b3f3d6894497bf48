import numpy as np
import pytest
import transformers

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_core.families import load_geometry
from tests.support.oracle import Oracle
from tests.support.requests import noise
from tests.support.stack import served
from tests.support.tiny_llava import llava
from tests.support.tiny_pixtral import change


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return llava(tmp_path_factory.mktemp("llava"))


def test_answers_match_transformers(folder):
    oracle = Oracle(folder)
    with served(folder, step_tokens=23, max_batch_tiles=2) as client:
        oracle.check_all_paths(client)
        assert client.stack.sequences[-1].tokens[0] == oracle.model.config.text_config.bos_token_id


@pytest.mark.parametrize("size", [(5, 900), (2000, 7)])
def test_the_middle_of_a_very_thin_image_is_within_a_level_of_transformers(folder, size):
    geometry, image = load_geometry(Checkpoint.open(str(folder)), {}), noise(*size)
    [tile] = geometry.cut(image, geometry.plan(size, "auto", None))
    processor = transformers.CLIPImageProcessorPil.from_pretrained(folder)
    [expected] = processor(image, do_rescale=False, do_normalize=False)["pixel_values"]
    assert np.abs(np.asarray(tile, float).transpose(2, 0, 1) - expected).max() <= 1


def test_padding_to_a_square_is_refused(tmp_path):
    change(llava(tmp_path), "processor_config.json", "image_processor", do_pad=True)
    with pytest.raises(SetupError, match="do_pad"):
        load_geometry(Checkpoint.open(str(tmp_path)), {})
