from functools import cache

import pytest
import torch
import torch.nn.functional as F
import transformers

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.checkpoint.adapters import open_adapters
from chiasm_core.compute.backend import choose_backend
from chiasm_core.compute.weights import Weights
from chiasm_core.families import load_geometry
from chiasm_core.protocol.messages import Tile
from chiasm_encoder.towers import load_encoders, qwen, qwen2_5_vl, qwen3_vl
from tests.support import lora, tiny_qwen
from tests.support.oracle import Oracle
from tests.support.requests import noise
from tests.support.towers import distance, load_encoder

TOWERS = ["qwen2_5_vl", "qwen3_vl", "qwen3_5"]
# In tokens, with windows of 3 x 3: ragged both ways, whole windows, under one window, one row, one column.
SIZES = [(56, 40), (48, 72), (16, 16), (88, 8), (8, 32)]
TILES = [Tile(*size, noise(*size).tobytes()) for size in SIZES]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda model_type: tiny_qwen.qwen(tmp_path_factory.mktemp(model_type), model_type))


@torch.inference_mode()
def expected_embeddings(folder, model=None):
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    inputs = processor([noise(*size) for size in SIZES], do_resize=False, return_tensors="pt")
    output = Oracle(folder, model).model.model.visual(inputs["pixel_values"], inputs["image_grid_thw"])
    return torch.cat([output.pooler_output, *getattr(output, "deepstack_features", [])], 1)


def error(encoder, expected):
    return distance(encoder(TILES), expected)


@pytest.mark.parametrize("model_type", TOWERS)
@pytest.mark.parametrize("kernels", [True, False])
def test_embeddings_match_transformers_in_a_batch_and_alone(folder_of, model_type, kernels):
    encoder, expected = (
        load_encoder(folder_of(model_type), kernels=kernels),
        expected_embeddings(folder_of(model_type)),
    )
    together, alone = encoder(TILES), [encoder([tile])[0] for tile in TILES]
    torch.testing.assert_close(together, alone, atol=2e-4, rtol=1e-4)
    torch.testing.assert_close(torch.cat(together), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", TOWERS[:2])
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"dtype": "bfloat16"}, 0.1),
        ({"dtype": "float16"}, 0.02),
        ({"quantization": "int8"}, 0.1),
        ({"quantization": "int4"}, 0.7),
    ],
    ids=str,
)
def test_lower_precision_gives_nearly_the_same_embeddings(folder_of, model_type, options, tolerance):
    folder = folder_of(model_type)
    assert 1e-4 < error(load_encoder(folder, **options), expected_embeddings(folder)) < tolerance


@pytest.mark.parametrize("model_type", TOWERS[:2])
@pytest.mark.parametrize("kernels", [True, False])
def test_embeddings_match_peft_with_an_adapter_on_every_layer(folder_of, model_type, kernels, tmp_path):
    folder = folder_of(model_type)
    tuned = lora.adapter(folder, tmp_path, r".*visual.*(qkv|proj|fc\d|mlp\.[02])").model.get_base_model()
    checkpoint, adapters = Checkpoint.open(str(folder)), open_adapters({"tuned": str(tmp_path)})
    weights = Weights(checkpoint, "vision", choose_backend("cpu", "float32", kernels, 1))
    base, adapted = load_encoders(weights, load_geometry(checkpoint, {}), adapters).values()
    assert "tower.patch_embed.proj" in adapters[0].pairs
    assert error(adapted, expected_embeddings(folder, tuned)) < 1e-4
    assert error(adapted, expected_embeddings(folder)) > 0.01
    assert error(base, expected_embeddings(folder)) < 1e-4


def without_windows(tower, patch):
    tower.unwindowed = set(range(len(tower.blocks)))


def with_only_windows(tower, patch):
    tower.unwindowed = set()


def with_windows_that_run_on_past_the_edge(tower, patch):
    right = qwen2_5_vl.windows_of
    patch(qwen2_5_vl, "windows_of", lambda *given: right(*given).argsort(stable=True).argsort() // 9)


def without_rotation(tower, patch):
    patch(qwen, "rotate", lambda *_: None)


def with_rows_and_columns_exchanged(tower, patch):
    right = tower.rotary
    tower.rotary = lambda *given: [x.roll(x.shape[-1] // 2, -1) for x in right(*given)]


def without_the_position_table(tower, patch):
    tower.positions.table = torch.zeros_like(tower.positions.table)


def with_the_tables_corners_not_aligned(tower, patch):
    right = F.interpolate
    patch(qwen3_vl.F, "interpolate", lambda table, grid, **_: right(table, grid, mode="bilinear"))


def with_deepstack_reversed(tower, patch):
    tower.deepstack = dict(zip(tower.deepstack, reversed(tower.deepstack.values()), strict=True))


def with_deepstack_a_block_late(tower, patch):
    tower.deepstack = {block + 1: merger for block, merger in tower.deepstack.items()}


@pytest.mark.parametrize(
    ("model_type", "spoil"),
    [
        ("qwen2_5_vl", without_windows),
        ("qwen2_5_vl", with_only_windows),
        ("qwen2_5_vl", with_windows_that_run_on_past_the_edge),
        ("qwen2_5_vl", without_rotation),
        ("qwen3_vl", without_rotation),
        ("qwen3_vl", with_rows_and_columns_exchanged),
        ("qwen3_vl", without_the_position_table),
        ("qwen3_5", with_the_tables_corners_not_aligned),
        ("qwen3_vl", with_deepstack_reversed),
        ("qwen3_vl", with_deepstack_a_block_late),
    ],
)
def test_the_comparison_with_transformers_fails_when_a_feature_is_disabled(
    folder_of, model_type, spoil, monkeypatch
):
    encoder, expected = load_encoder(folder_of(model_type)), expected_embeddings(folder_of(model_type))
    assert error(encoder, expected) < 1e-4
    spoil(encoder.tower, monkeypatch.setattr)
    assert error(encoder, expected) > 0.01
