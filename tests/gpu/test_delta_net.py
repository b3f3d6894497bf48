from dataclasses import replace

import pytest
import torch

from chiasm_core.compute.delta_net_layout import DeltaNetShape
from chiasm_core.compute.gpu.graphs import Recorder
from tests.support.delta_net import (
    WIDTH,
    Ours,
    assert_matches_transformers,
    assert_writes_only_its_slots,
    oracle,
)

SMALL = DeltaNetShape(1, 2, 12, 20, 4)


@pytest.mark.parametrize(
    ("shape", "cuts", "dtype", "tolerance"),
    [
        (DeltaNetShape(2, 4, 12, 40, 4), [[1, 9], [63, 1], [2, 32]], torch.float32, 1e-4),
        (DeltaNetShape(1, 1, 16, 8, 2), [[8, 9, 1]], torch.float32, 1e-4),
        (DeltaNetShape(1, 1, 128, 128, 4), [[40, 1]], torch.float16, 0.02),
    ],
)
def test_tritons_delta_net_matches_transformers_on_any_mix_of_prefills_and_decodes(
    fast, shape, cuts, dtype, tolerance
):
    assert_matches_transformers(replace(fast, dtype=dtype), shape, oracle(shape), cuts, tolerance)


def test_heads_that_forget_at_once_or_never_stay_exact_on_a_repeated_token(fast):
    layer = oracle(SMALL)
    layer.A_log.copy_(torch.tensor([-30, 8]))
    assert_matches_transformers(
        fast, SMALL, layer, [[64, 1]], 1e-3, [3 * torch.randn(1, WIDTH).expand(65, -1)]
    )


def test_a_step_writes_only_its_own_state_slots(fast):
    assert_writes_only_its_slots(fast, replace(SMALL, value_heads=1))


def test_a_graph_replay_reads_the_current_query_lengths_and_state_slots(fast, strict_capture):
    layer, x = oracle(SMALL), torch.randn(13, WIDTH)
    ours = Ours(fast, SMALL, layer)
    projected = ours.project(x)
    ours.step((projected[:1], -1, 3))
    inputs, view = torch.zeros_like(projected), ours.view([1, 12], [-1, -1], [-1, -1])
    replay = Recorder(fast).record(lambda: ours.run(inputs, view))

    inputs[:12] = projected[1:]
    for name in ("query_starts", "state_in", "state_out"):
        getattr(view, name).copy_(getattr(ours.view([12, 1], [3, -1], [0, -1]), name))
    torch.testing.assert_close(replay()[:12].cpu(), layer(x[None])[0, 1:], atol=1e-4, rtol=1e-4)
