from dataclasses import replace

import pytest
import torch

from chiasm_core.compute.linear import Linear
from chiasm_core.compute.quant.packed import Packed
from chiasm_core.compute.quant.quantised import FLOAT8, Quantised, quantise

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("format", "group"), [("int8", None), ("int8", 32), ("int4", 32), ("int4", 24), ("int4", 96), ("fp8", 32)]
)
def test_tritons_quantised_matmul_matches_the_dequantised_weights(fast, format, group):
    torch.manual_seed(0)
    weight, bias = quantise(torch.randn(40, 96), format, CPU, group), torch.randn(40)
    layer = Linear(fast, weight, bias)
    assert layer.weight.nbytes == 40 * 96 // (2 if format == "int4" else 1)
    for tokens in (0, 1, 70):
        x = torch.randn(tokens, 96)
        torch.testing.assert_close(
            layer(fast.to_device(x)).cpu(), x @ weight.dequantised().T + bias, atol=1e-4, rtol=1e-4
        )


def test_every_fp8_value_is_dequantised_exactly(fast):
    levels = torch.arange(256, dtype=torch.uint8)
    levels = levels[~levels.view(FLOAT8).float().isnan()][:, None]
    layer = Linear(fast, Quantised("fp8", levels, torch.ones(254, 1), torch.zeros(254, 1)))
    assert torch.equal(layer(fast.to_device(torch.ones(1, 1))).cpu(), levels.view(FLOAT8).float().T)


@pytest.mark.parametrize(("dtype", "adjacent"), [(torch.float32, 2), (torch.float16, 1), (torch.bfloat16, 1)])
@pytest.mark.parametrize(
    ("format", "group", "inputs"), [("int8", None, 96), ("int4", 16, 96), ("int4", 24, 72), ("fp8", 64, 128)]
)
def test_a_quantised_matmul_is_correct_with_any_tile_and_split_k(
    fast, narrow_floats, format, group, inputs, dtype, adjacent
):
    from chiasm_core.compute.gpu.triton_matmul import Tile, dequantised, matmul

    torch.manual_seed(0)
    matrix = quantise(torch.randn(20, inputs) / 100, format, CPU, group)
    weight = Packed.of(matrix, fast.device, adjacent)
    torch.testing.assert_close(weight.dequantised(dtype).cpu(), matrix.dequantised(dtype))
    tolerance = torch.finfo(dtype).eps
    torch.testing.assert_close(
        dequantised(weight, dtype).float().cpu(), matrix.dequantised(), atol=tolerance / 10, rtol=0
    )
    for tokens, tile, splits in [(1, Tile(1, 16, 64, 2, 1), 2), (17, Tile(16, 32, 32, 4, 2), 4)]:
        x = torch.randn(tokens, inputs).to(fast.device, dtype)
        expected = x.float() @ weight.dequantised(torch.float32).T
        torch.testing.assert_close(
            matmul(x, weight, tile, splits).float(), expected, atol=2 * tolerance, rtol=0
        )


@pytest.fixture
def tuners(fast):
    from chiasm_core.compute.gpu.matmul_tuning import matmul_tuner

    matmul_tuner.cache_clear()
    yield matmul_tuner
    matmul_tuner.cache_clear()


def test_each_batch_size_gets_its_fastest_kernel_and_a_later_start_times_nothing(
    fast, tuners, timed, monkeypatch
):
    from chiasm_core.compute.gpu import triton_matmul

    contests = timed(lambda name: 0 if "tokens=16," in name else 1 if "cuBLAS" in name else 2)
    weight, x = quantise(torch.randn(8, 32), "int8", CPU), fast.to_device(torch.randn(17, 32))
    for _ in range(2):
        tuners.cache_clear()
        layer = Linear(fast, weight)
        torch.testing.assert_close(layer(x).cpu(), x.cpu() @ weight.dequantised().T, atol=1e-4, rtol=1e-4)
    assert len(contests) == (2 if fast.device.type == "cpu" else 8)
    monkeypatch.setattr(triton_matmul, "dequantise_kernel", None)
    layer(x[:16])
    with pytest.raises(TypeError):
        layer(x)


def test_a_kernel_that_is_wrong_is_never_chosen_however_fast(fast, tuners, timed, monkeypatch, caplog):
    timed(lambda name: "cuBLAS" in name)
    weight, x = quantise(torch.randn(8, 32), "int4", CPU), fast.to_device(torch.randn(2, 32))
    Linear(fast, weight)  # whose choice a later start must not trust
    for name in ("matmul", "dequantised"):  # the second leaves only plain torch
        monkeypatch.setattr(f"chiasm_core.compute.gpu.matmul_tuning.{name}", lambda x, *_, **__: 0 * x[:, :8])
        tuners.cache_clear()
        torch.testing.assert_close(Linear(fast, weight)(x).cpu(), x.cpu() @ weight.dequantised().T)
    assert "failed its check" in caplog.text and "off by 100" in caplog.text


def test_the_norm_and_gate_kernels_quantise_their_outputs_for_the_w8a8_matmul(
    fast, tuners, timed, narrow_floats, monkeypatch
):
    from chiasm_core.compute.gpu import triton_fused
    from chiasm_decoder.model.operations.triton import TritonOperations

    monkeypatch.setattr("chiasm_core.compute.gpu.matmul_tuning.multiplies_float8", lambda _: True)
    timed(lambda name: "scaled_mm" not in name)
    backend = replace(fast, dtype=torch.bfloat16)
    torch.manual_seed(0)
    up, down = (quantise(torch.randn(size), "fp8", CPU) for size in [(96, 32), (16, 48)])
    gate_up, out = Linear(backend, up, None, "silu", gated=True), Linear(backend, down)
    ops, x = TritonOperations(backend, 1e-6), backend.to_device(torch.randn(3, 32))
    x[1] = 0

    def feed_forward(passed):
        normed = ops.add_norm(x, x, None, torch.ones(32, device=x.device))[1]
        return out(passed(ops.gated_matmul(gate_up, passed(normed), None)))

    rounded_apart = feed_forward(torch.clone)
    monkeypatch.setattr(triton_fused, "quantise_kernel", None)
    assert torch.equal(feed_forward(lambda same: same), rounded_apart)
    gate, value = (torch.rms_norm(x.float().cpu(), [32], eps=1e-6) @ up.dequantised().T).chunk(2, 1)
    expected = (gate * gate.sigmoid() * value) @ down.dequantised().T
    assert 0.001 < (rounded_apart.cpu() - expected).norm() / expected.norm() < 0.08
