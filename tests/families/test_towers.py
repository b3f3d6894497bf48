"""The towers of Gemma 4, InternVL and GLM-OCR, from images to embeddings."""

from functools import cache, partial

import pytest
import torch

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.checkpoint.adapters import open_adapters
from chiasm_core.compute.backend import choose_backend
from chiasm_core.compute.weights import Weights
from chiasm_core.families import load_geometry
from chiasm_core.protocol.messages import Tile
from chiasm_encoder.towers import gemma4, load_encoders, qwen
from tests.support import lora, tiny_gemma4, tiny_glm_ocr, tiny_internvl
from tests.support.oracle import Oracle
from tests.support.requests import noise
from tests.support.towers import distance, load_encoder

BUILDERS = {
    "gemma4 small": partial(tiny_gemma4.gemma4, kind="small"),
    "gemma4 dense": tiny_gemma4.gemma4,
    "gemma4 unified": partial(tiny_gemma4.gemma4, kind="unified"),
    "internvl": tiny_internvl.internvl,
    "internvl large": partial(tiny_internvl.internvl, vision=tiny_internvl.LARGE_TOWER),
    "glm_ocr": tiny_glm_ocr.glm_ocr,
}
IMAGES = [noise(70, 40), noise(31, 90), noise(12, 12), noise(400, 4)]
each = pytest.mark.parametrize("name", BUILDERS)


@torch.inference_mode()
def expected_embeddings(oracle):
    inputs = oracle.inputs([("user", IMAGES)])
    given = [inputs[x] for x in ("pixel_values", "image_position_ids", "image_grid_thw") if x in inputs]
    embeddings = oracle.model.get_image_features(*given).pooler_output
    return torch.cat([part.view(-1, part.shape[-1]) for part in embeddings])


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """A model's folder, the images' tiles, and transformers' embeddings for them."""

    @cache
    def case(name):
        folder = BUILDERS[name](tmp_path_factory.mktemp("model"))
        geometry = load_geometry(Checkpoint.open(str(folder)), {})
        tiles = [x for image in IMAGES for x in geometry.cut(image, geometry.plan(image.size, "auto", None))]
        return (
            folder,
            [Tile(*tile.size, tile.tobytes()) for tile in tiles],
            expected_embeddings(Oracle(folder)),
        )

    return case


@each
@pytest.mark.parametrize("kernels", [True, False])
def test_embeddings_match_transformers_in_a_batch_and_alone(case, name, kernels):
    folder, tiles, expected = case(name)
    encoder = load_encoder(folder, kernels=kernels)
    assert distance(encoder(tiles), expected) < 2e-5
    assert distance([encoder([tile])[0] for tile in tiles], expected) < 2e-5


@each
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"dtype": "bfloat16", "kernels": False}, 0.1),
        ({"dtype": "bfloat16"}, 0.1),
        ({"dtype": "float16"}, 0.02),
        ({"quantization": "int8"}, 0.1),
    ],
    ids=str,
)
def test_lower_precision_gives_nearly_the_same_embeddings(case, name, options, tolerance):
    folder, tiles, expected = case(name)
    encoder = load_encoder(folder, **options)
    assert 1e-4 < distance(embeddings := encoder(tiles), expected) < tolerance
    if encoder.backend.low_precision_matmul:  # its rounding would magnify any batch dependence
        assert torch.equal(embeddings[-1], encoder(tiles[-1:])[0])


@each
def test_embeddings_match_peft_with_an_adapter_on_every_layer(case, name, tmp_path):
    folder, tiles, untuned = case(name)
    layers = [
        layer
        for layer, module in Oracle(folder).model.named_modules()
        if isinstance(module, torch.nn.Linear)
        and not any(x in layer for x in ("language", "audio", "lm_head"))
    ]
    expected = expected_embeddings(lora.adapter(folder, tmp_path, layers))
    checkpoint, adapters = Checkpoint.open(str(folder)), open_adapters({"tuned": str(tmp_path)})
    weights = Weights(checkpoint, "vision", choose_backend("cpu", threads=1))
    _, adapted = load_encoders(weights, load_geometry(checkpoint, {}), adapters).values()
    assert distance(adapted(tiles), expected) < 1e-4
    assert distance(adapted(tiles), untuned) > 0.01


def without_clipping(tower, patch):
    patch(gemma4.ClippedLinear, "__call__", lambda layer, x: layer.linear(x))


def without_standardising(tower, patch):
    tower.standard = []


def without_rotation(tower, patch):
    for module in (gemma4, qwen):
        patch(module, "rotate", lambda *_: None)


def with_the_tables_exchanged(tower, patch):
    tower.by_row, tower.by_column = tower.by_column, tower.by_row


def with_scaled_scores(tower, patch):
    for block in tower.blocks:
        block.gains[0] /= block.gains.shape[-1] ** 0.5


def without_qk_norms(tower, patch):
    for block in tower.blocks:
        block.qk_norms = []


def without_layer_scales(tower, patch):
    for block in tower.blocks:
        block.attention_scale = block.mlp_scale = torch.ones_like(block.mlp_scale)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("gemma4 small", without_clipping),
        ("gemma4 dense", without_standardising),
        ("gemma4 dense", without_rotation),
        ("gemma4 dense", with_the_tables_exchanged),
        ("gemma4 dense", with_scaled_scores),
        ("gemma4 unified", with_the_tables_exchanged),
        ("internvl", without_layer_scales),
        ("internvl large", without_qk_norms),
        ("glm_ocr", without_qk_norms),
        ("glm_ocr", without_rotation),
    ],
)
def test_the_comparison_with_transformers_fails_when_a_feature_is_disabled(case, name, spoil, monkeypatch):
    folder, tiles, expected = case(name)
    encoder = load_encoder(folder)
    spoil(encoder.tower, monkeypatch.setattr)
    assert distance(encoder(tiles), expected) > 0.01
