import re
from functools import partial

import numpy as np
import pytest
import torch

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.families import load_geometry
from chiasm_core.protocol.messages import Tile
from chiasm_core.settings import EncoderSettings
from chiasm_encoder.loading import load_towers
from chiasm_encoder.towers import Encoder
from chiasm_encoder.towers.gpu_checks import check_attention, record_and_check
from tests.support import (
    tiny,
    tiny_gemma3,
    tiny_gemma4,
    tiny_glm_ocr,
    tiny_idefics2,
    tiny_internvl,
    tiny_llava_next,
    tiny_pixtral,
    tiny_qwen,
)


def encoders(folder, *backends):
    checkpoint = Checkpoint.open(str(folder))
    geometry = load_geometry(checkpoint, {})
    return geometry.largest_tile, *(Encoder(checkpoint, geometry, backend) for backend in backends)


def tiles_of(sizes):
    random = np.random.default_rng(1)
    return [Tile(width, height, random.bytes(width * height * 3)) for width, height in sizes]


@pytest.mark.parametrize(
    "build", [tiny.idefics3, tiny_gemma3.gemma3, tiny_llava_next.llava_next, tiny_internvl.internvl]
)
def test_cuda_graphs_match_plain_torch_for_a_batch_of_any_size(build, tmp_path, plain, strict_capture):
    size, reference, encoder = encoders(build(tmp_path), plain, plain)
    record_and_check(encoder, size, 3)
    assert list(encoder.graphs.replays) == [2, 1]
    tiles = tiles_of([size] * 5)
    torch.testing.assert_close(encoder(tiles), reference(tiles), atol=1e-3, rtol=1e-3)


ANY_SIZE = {
    "pixtral": tiny_pixtral.pixtral,
    "idefics2": tiny_idefics2.idefics2,
    "qwen2_5_vl": partial(tiny_qwen.qwen, model_type="qwen2_5_vl"),
    "qwen3_vl": tiny_qwen.qwen,
    "gemma4": tiny_gemma4.gemma4,
    "gemma4_unified": partial(tiny_gemma4.gemma4, kind="unified"),
    "glm_ocr": tiny_glm_ocr.glm_ocr,
}


@pytest.mark.parametrize("family", ANY_SIZE)
def test_a_batch_of_unequal_tiles_matches_plain_torch(family, tmp_path, plain, fast):
    _, reference, encoder = encoders(ANY_SIZE[family](tmp_path), plain, fast)
    check_attention(encoder)
    tiles = tiles_of([(24, 48), (24, 24)])
    torch.testing.assert_close(encoder(tiles), reference(tiles), atol=1e-3, rtol=1e-3)


@pytest.fixture
def load(plain, fast, monkeypatch):
    monkeypatch.setattr(
        "chiasm_encoder.loading.choose_backend", lambda *given, **_: fast if given[2] else plain
    )
    return lambda folder: load_towers(EncoderSettings(model=str(folder)))


def test_a_faulty_attention_kernel_makes_the_tower_fall_back_to_plain_torch(
    tmp_path, load, monkeypatch, caplog
):
    from chiasm_core.compute.gpu import tower_attention

    right = tower_attention.as_paged
    monkeypatch.setattr(tower_attention, "as_paged", lambda b, lengths, n: right(b, (sum(lengths),), n))
    assert not load(tiny_pixtral.pixtral(tmp_path)).backend.triton
    assert re.search(r"tower's attention.*off by.*Using plain torch", caplog.text)


def test_a_graph_that_ignores_its_pixels_is_not_used(tiny_model, load, monkeypatch, caplog):
    monkeypatch.setattr("chiasm_core.compute.gpu.graphs.Recorder.record", lambda _, work: work().clone)
    assert load(tiny_model).encoders[""].graphs is None
    assert re.search(r"tower's graphs.*off by.*Using plain torch", caplog.text)
