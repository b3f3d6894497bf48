"""The pools' arithmetic against loaded models. test_pools.py has it at the sizes of real ones."""

import pytest

from chiasm_core.errors import SetupError
from chiasm_decoder.runner.eager import EagerForward
from chiasm_decoder.startup import sizing
from chiasm_decoder.startup.pools import Limits, Pools
from chiasm_decoder.startup.sizing import size_capacity
from tests.decoder.test_runners import load
from tests.support.tiny_gemma3 import gemma3
from tests.support.tiny_gemma4 import gemma4
from tests.support.tiny_qwen import qwen

MIB = 2**20


@pytest.fixture(autouse=True)
def a_step_takes_one_mib(monkeypatch):
    monkeypatch.setattr(sizing, "peak_bytes", lambda backend, work: work() or MIB)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return load(qwen(tmp_path_factory.mktemp("hybrid"), "qwen3_5"), kernels=False)


@pytest.mark.parametrize("kernels", [True, False])
def test_the_pool_is_sized_from_the_memory_left(tmp_path, kernels):
    model, limits = load(gemma3(tmp_path), kernels=kernels), Limits(512, True, 4)
    roomy, tight = (size_capacity(model, limits, room).pool_sizes for room in (2**30, 2 * MIB))
    assert 512 // 16 <= max(tight) < max(roomy)
    with pytest.raises(
        SetupError, match=r"512 tokens needs 0\.\d MiB and a step 1\.0 MiB, but 1\.0 MiB is left"
    ):
        size_capacity(model, limits, MIB + 5000)


def test_plain_torch_profiles_only_a_context_that_fits_and_a_long_one_on_one_layer(tiny_model, monkeypatch):
    steps = []
    monkeypatch.setattr(
        sizing, "run_step", lambda model, _, length: steps.append((len(model.layers), length))
    )
    with pytest.raises(SetupError, match="--max-model-len"):
        size_capacity(load(tiny_model, kernels=False), Limits(262_144, True, 4), 3 * MIB)
    assert steps == [(2, 256), (1, 3 * MIB // (2 * 2 * 2 * 12 * 4))]


@pytest.mark.parametrize(("room", "sequences"), [(100 * MIB, 64), (3 * MIB, 16), (2 * MIB + 70_000, 1)])
def test_caches_take_the_estimated_memory_and_a_shortage_lowers_max_sequences(
    hybrid, room, sequences, caplog
):
    limits = Limits(512, True, 64)
    capacity, pools = size_capacity(hybrid, limits, room), Pools(hybrid.shape, 4, False, limits)
    assert capacity.max_sequences == sequences
    assert (f"at most {sequences} sequences" in caplog.text) == (sequences < 64)
    taken = sum(part.nbytes for cache in EagerForward(hybrid, capacity).caches for part in cache)
    assert (
        taken == pools.kv_bytes(capacity.pool_sizes) + capacity.state_slots * pools.slot_bytes <= room - MIB
    )


def test_layers_that_share_keys_and_values_take_no_memory_for_them(tmp_path):
    model, limits = load(gemma4(tmp_path, "small"), kernels=False), Limits(512, True, 4)
    capacity = size_capacity(model, limits, 100 * MIB)
    caches = EagerForward(model, capacity).caches
    assert caches[4] is caches[2] and caches[5] is caches[3]
    taken = sum(part.nbytes for cache in caches[:4] for part in cache)
    assert taken == Pools(model.shape, 4, False, limits).kv_bytes(capacity.pool_sizes)
