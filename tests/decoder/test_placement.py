"""How the decoders of several models divide a machine's devices and memory."""

import random

import pytest

from chiasm_core.errors import SetupError
from chiasm_decoder.placement import Demand, place

ONE, TWO = ("cuda:0",), ("cuda:0", "cuda:1")


def test_each_replica_gets_its_weights_and_an_equal_part_of_the_rest():
    demands = [Demand(0, 40, ONE), Demand(1, 10, ONE), Demand(1, 10, ONE)]
    assert [size for _, size in place(demands, {"cuda:0": 100}, 0.9)] == [50, 20, 20]


def test_a_models_own_fraction_is_divided_among_its_replicas():
    demands = [Demand(0, 10, ONE, 0.6), Demand(0, 10, ONE, 0.6), Demand(1, 10, ONE)]
    assert [size for _, size in place(demands, {"cuda:0": 100}, 0.9)] == [30, 30, 30]


def test_small_models_share_one_gpu_and_leave_the_other_to_a_large_one():
    demands = [Demand(0, 5, TWO), Demand(1, 70, TWO), Demand(2, 5, ("cuda:0",))]
    assert place(demands, dict.fromkeys(TWO, 100), 0.9) == [("cuda:0", 45), ("cuda:1", 90), ("cuda:0", 45)]


def test_models_that_do_not_fit_together_are_refused():
    with pytest.raises(SetupError, match="together"):
        place([Demand(0, 50, ONE), Demand(1, 50, ONE)], {"cuda:0": 100}, 0.9)
    with pytest.raises(SetupError, match="more than 1"):
        place([Demand(0, 5, ONE, 0.6), Demand(1, 5, ONE, 0.6)], {"cuda:0": 100}, 0.9)


@pytest.mark.parametrize("seed", range(20))
def test_no_device_is_promised_more_than_its_fraction(seed):
    rng = random.Random(seed)
    free = {device: rng.randrange(10**6, 10**7) for device in TWO}
    demands = [Demand(n, rng.randrange(10**5), rng.choice([ONE, TWO])) for n in range(rng.randrange(1, 9))]
    placed = place(demands, free, 0.9)
    assert all(
        at in demand.devices and size >= demand.weights
        for demand, (at, size) in zip(demands, placed, strict=True)
    )
    assert all(sum(size for at, size in placed if at == device) <= 0.9 * free[device] for device in TWO)
