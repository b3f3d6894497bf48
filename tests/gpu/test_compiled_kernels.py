"""Compiles the kernels that requests launch on a simulated GPU, down to machine code."""

import re

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import published_shapes as published
from chiasm_core.compute.backend import choose_backend
from chiasm_core.compute.gpu import triton_attention
from chiasm_core.compute.gpu.attention_plan import Plan, dummy_metadata
from chiasm_core.compute.gpu.triton_matmul import AND_OR, NOT_AND_OR
from tests.gpu.simulated import L4, simulated
from tests.gpu.simulated.kernels import compile_all, too_large
from tests.gpu.simulated.services import serve_a_mixed_load, settings_for, start


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """For the card with the least shared memory: one variant of each kernel, and a planted one."""
    config = published.quantised(published.qwen3_5_35b_a3b(layers=4, depth=1, experts=8), published.AWQ)
    with simulated(L4) as gpu:
        serve_a_mixed_load(start(gpu, settings_for(config, tmp_path_factory.mktemp("awq"), max_sequences=16)))
    with simulated(L4) as planted:
        backend, tile = choose_backend("cuda"), triton_attention.Tile(1, 256, 4, 2)
        plan, cache = Plan(tile, tile, tile), torch.zeros(16, 1, 256, device="cuda", dtype=backend.dtype)
        plan.attend(cache[:1], cache, cache, plan.upload(backend, dummy_metadata([(0, 1)])), 1.0)
    # A name's last variant has its largest tile, since kernels are tuned for few tokens first.
    served = {launch.name: launch for launch in gpu.launches if launch in gpu.served}
    return compile_all([*served.values(), next(iter(planted.launches))], L4)


def test_served_kernels_fit_the_cards_shared_memory_and_a_planted_tile_does_not(compiled):
    assert len(compiled) > 10
    assert too_large(compiled, L4) == [compiled[-1].launch]


def test_the_ptx_that_unpacks_weights_assembles_with_the_truth_tables_of_its_python_form(compiled):
    tables = {table for each in compiled for table in re.findall(r"lop3\.b32 both,.*, (0x\w+);", each.ptx)}
    assert tables == {AND_OR.value}
    a, b, c = 0xF0, 0xCC, 0xAA  # PTX defines lop3's table as the function of these
    assert (int(AND_OR.value, 16), int(NOT_AND_OR.value, 16)) == (a & b | c, ~a & b | c)
