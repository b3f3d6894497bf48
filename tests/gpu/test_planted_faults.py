"""Each check that stands in for a GPU must catch a fault that is planted for it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from chiasm_core.compute.backend import Backend, choose_backend
from chiasm_core.compute.gpu import triton_fused
from chiasm_core.compute.gpu.graphs import Recorder
from chiasm_core.compute.gpu.tuning import fastest
from chiasm_core.compute.memory import peak_bytes
from chiasm_core.errors import SetupError
from tests.gpu.simulated import A100, H100, L4, Faults, simulated
from tests.gpu.taped_graphs import Tape

WAITS = {
    "item": lambda x: x.sum().item(),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "a condition": lambda x: bool(x.any()),
    "a boolean index": lambda x: x[x > 0],
    "unique": lambda x: x.unique(),
    "where": lambda x: torch.where(x > 0),
}


def ones(*size):
    return torch.ones(size, device="cuda", dtype=torch.bfloat16)


def capture(work):
    Recorder(choose_backend("cuda")).record(work)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(64),
        lambda x: torch.cat([x, torch.ones(2, 64)]),
        lambda x: triton_fused.add_norm(x, None, None, torch.ones(64), 1e-6),
    ],
)
def test_a_host_tensor_among_device_tensors_is_caught(mix):
    with pytest.raises((Faults, RuntimeError), match="device"), simulated(L4):
        mix(ones(2, 64))


@pytest.mark.parametrize(
    "wait", [*WAITS.values(), lambda _: torch.cuda.synchronize()], ids=[*WAITS, "synchronize"]
)
def test_a_wait_is_caught_during_capture_and_only_then(wait):
    with pytest.raises(Faults, match="wait during capture"), simulated(L4) as gpu:
        wait(x := ones(4))
        assert not gpu.faults
        capture(lambda: wait(x))


@pytest.mark.parametrize(
    "copy",
    [
        lambda x: Backend(x.device, x.dtype).upload(np.arange(4)),
        lambda x: x.copy_(torch.ones(4)),
        lambda x: torch.tensor([1, 2], device=x.device),
        lambda x: x[torch.tensor([1, 2])],
    ],
)
def test_a_copy_from_the_host_is_caught_during_capture_and_only_then(copy):
    with pytest.raises(Faults, match="host copy during capture"), simulated(L4) as gpu:
        copy(x := ones(4))
        assert not gpu.faults
        capture(lambda: copy(x))


@pytest.mark.parametrize(
    "later", [lambda: ones(3, 128), lambda: ones(193)[1:].view(3, 64)], ids=["size", "alignment"]
)
def test_a_kernel_that_would_compile_after_the_start_is_caught(later):
    with pytest.raises(Faults, match="compile after start-up: gate"), simulated(L4) as gpu:
        triton_fused.gate(ones(3, 64), 1, 0)
        gpu.start_serving()
        triton_fused.gate(ones(5, 64), 1, 0)
        assert not gpu.faults
        triton_fused.gate(later(), 1, 0)


def test_attention_that_builds_a_cudnn_plan_for_each_size_is_caught():
    with pytest.raises(Faults, match="unbounded attention shapes"), simulated(H100) as gpu:
        F.scaled_dot_product_attention(*ones(3, 1, 16, 100, 72))
        gpu.start_serving()
        F.scaled_dot_product_attention(*ones(3, 1, 16, 100, 72))
        assert not gpu.faults
        F.scaled_dot_product_attention(*ones(3, 1, 16, 104, 72))


def test_attention_that_falls_back_to_torchs_math_kernel_is_caught():
    with pytest.raises(Faults, match="silent fallback: attention"), simulated(A100):
        F.scaled_dot_product_attention(
            ones(1, 8, 5, 64), *ones(2, 1, 2, 5, 64), ones(5, 5) > 0, enable_gqa=True
        )


def test_a_candidate_that_the_autotuner_gives_up_is_caught():
    with pytest.raises(Faults, match="silent fallback: Not using wrong"), simulated(A100):
        fastest(
            choose_backend("cuda"), "a test", {"wrong": lambda: ones(3), "right": lambda: ones(4)}, ones(4)
        )


def test_memory_runs_out_and_a_graph_keeps_its_own():
    with simulated(L4):
        backend = choose_backend("cuda")
        assert (
            peak_bytes(backend, lambda: [Recorder(backend).record(lambda: ones(2**29).sum()), ones(2**29)])
            >= 2**31
        )
        with pytest.raises(SetupError, match="cannot run one batch"):
            peak_bytes(backend, lambda: ones(11 * 2**30))


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_taped_graph_refuses_a_wait(wait):
    x = torch.ones(4)
    with pytest.raises(AssertionError, match="during capture"), torch.inference_mode():
        Tape(lambda: wait(x))()


def test_a_taped_graph_follows_its_tensors_and_freezes_python_values():
    x, factor = torch.ones(2, 2), [2]
    replay = Tape(lambda: x.T.reshape(-1) * factor[0])
    assert replay().tolist() == [2] * 4
    x[0, 1], factor[0] = 5, 3
    assert replay().tolist() == [2, 2, 10, 2]
