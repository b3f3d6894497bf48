"""How an encoder sizes its batches for tiles of any size, when a pass costs 100 bytes a pixel."""

import pytest

from chiasm_core.compute.backend import Backend
from chiasm_core.errors import SetupError
from chiasm_core.settings import EncoderSettings
from chiasm_encoder import sizing
from chiasm_encoder.batcher import BatchLimit
from chiasm_encoder.loading import load_towers
from chiasm_encoder.towers import Encoder
from tests.support import tiny_qwen

PUBLISHED = 4096**2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_qwen.qwen(
        tmp_path_factory.mktemp("qwen"), text={"max_position_embeddings": 2**15}, vision={"patch_size": 16}
    )


@pytest.fixture
def start(folder, monkeypatch):
    """Starts an encoder. Returns its batch limit, and the pixels of each forward pass that it ran."""

    def start(free, gpu=False, max_pixels=PUBLISHED, **settings):
        passes = []

        def peak_bytes(_, work):
            work()
            return 100 * passes[-1]

        monkeypatch.setattr(Encoder, "__call__", lambda _, tiles: passes.append(pixels_in(tiles)))
        monkeypatch.setattr(Backend, "free_memory", lambda _: free)
        monkeypatch.setattr(sizing, "peak_bytes", peak_bytes)
        monkeypatch.setattr(sizing, "on_gpu", lambda _: gpu)
        settings |= {"mm_processor_kwargs": {"max_pixels": max_pixels}, "memory_fraction": 1}
        return load_towers(
            EncoderSettings(model=str(folder), device="cpu", threads=1, **settings)
        ).batch, passes

    return start


def pixels_in(tiles):
    return sum(tile.width * tile.height for tile in tiles)


def test_a_cpu_profiles_only_a_small_tile_and_warns_of_large_ones(start, caplog):
    limit, passes = start(free=10**10)
    assert (limit.tiles, passes) == (1, [512**2])
    assert "many minutes" in caplog.text


def test_a_gpu_batches_small_tiles_though_only_one_large_one_fits(start):
    limit, passes = start(free=110 * PUBLISHED, gpu=True)
    assert limit == BatchLimit(16, 2048**2)
    assert passes[-1] == PUBLISHED


def test_a_gpu_reserves_no_memory_for_a_tile_that_is_longer_than_the_context(start):
    assert max(start(free=110 * PUBLISHED, gpu=True, max_model_len=6400)[1]) == 6400 * 32**2


def test_max_batch_tiles_is_still_limited_by_memory(start):
    limit, passes = start(free=350 * 1024**2, gpu=True, max_pixels=1024**2, max_batch_tiles=64)
    assert limit == BatchLimit(64, 3.5 * 1024**2)
    assert max(passes) <= limit.pixels


def test_a_largest_tile_that_cannot_fit_stops_the_start_with_the_numbers(start):
    with pytest.raises(SetupError, match=r"16,777,216 pixels, needs about 1.56 GiB, but 1.00 GiB .*kwargs"):
        start(free=2**30)
