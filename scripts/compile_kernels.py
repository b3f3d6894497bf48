"""Compiles Triton's kernels at a 7B's sizes, with no GPU: python scripts/compile_kernels.py [80 89 90]

It prints each one's registers, spilled bytes and shared memory, and fails if one does not compile.
"""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.delta_net import new_states
from chiasm_core.compute.delta_net_layout import DeltaNetShape, DeltaNetWeights
from chiasm_core.compute.gpu import (
    attention_plan,
    expert_tuning,
    fla_delta_net,
    fp8_matmul,
    triton_attention,
    triton_fused,
    triton_matmul,
)
from chiasm_core.compute.gpu.matmul_tuning import FOR_BLOCK_FP8, TILES
from chiasm_core.compute.gpu.triton_delta_net import triton_delta_net
from chiasm_core.compute.gpu.triton_experts import Mixture
from chiasm_core.compute.gpu.triton_lora import add_lora
from chiasm_core.compute.gpu.triton_sampling import sample_rows
from chiasm_core.compute.metadata import StateMetadata
from chiasm_core.compute.quant.packed import Packed
from chiasm_core.compute.quant.quantised import quantise

BACKEND = Backend(torch.device("cpu"), torch.bfloat16, triton=True)
Cases = Iterator[tuple[str, Callable[[], object]]]


def zeros(*size: int) -> torch.Tensor:
    return torch.zeros(size, dtype=BACKEND.dtype)


def matmuls(capability: int) -> Cases:
    triton_matmul.capability = lambda _: divmod(capability, 10)
    x = zeros(2, 4096)
    for format, group in [("int8", None), ("int4", 64), ("fp8", None), ("fp8", 128)]:
        weight = Packed.of(
            quantise(torch.randn(32, 4096), format, x.device, group),
            x.device,
            triton_matmul.adjacent_pairs(x.device),
        )
        name = f"{format} in groups of {weight.group}"
        for tile in dict.fromkeys(tile for tiles in TILES.values() for tile in tiles):
            yield f"{name}, {tile}", partial(triton_matmul.matmul, x, weight, tile)
        yield f"{name}, split", partial(triton_matmul.matmul, x, weight, TILES[16][0], 4)
        yield f"{name}, dequantised", partial(triton_matmul.dequantised, weight, x.dtype)


def uneven_matmuls(capability: int) -> Cases:
    """Matmuls at a tower's width, which no tile divides, in every dtype."""
    for format, dtype in product(["int8", "int4", "fp8"], [torch.bfloat16, torch.float16, torch.float32]):
        x, matrix = zeros(2, 4304).to(dtype), quantise(torch.randn(32, 4304), format, BACKEND.device)
        weight = Packed.of(matrix, x.device, triton_matmul.adjacent_pairs(x.device))
        yield f"uneven {format} in {dtype}", partial(triton_matmul.matmul, x, weight, TILES[64][1])
        yield f"uneven {format} in {dtype}, dequantised", partial(triton_matmul.dequantised, weight, dtype)


def attention(capability: int) -> Cases:
    for heads, kv_heads, dim in [(32, 8, 128), (8, 4, 256), (16, 2, 512), (16, 16, 72)]:
        default, cache = (
            triton_attention.default_tile(heads // kv_heads, dim, BACKEND.dtype),
            zeros(16, kv_heads, dim),
        )
        tried = [("one decode", default, [(999, 1000)])]
        tried += [("decodes", tile, [(0, 1)] * 256) for tile in attention_plan.decode_tiles(default)]
        tried += [("a prefill", tile, [(0, 2)]) for tile in attention_plan.prefill_tiles(default)]
        for name, tile, chunks in tried:
            if dim not in (128, 256) and tile != default:
                continue
            plan, metadata = attention_plan.Plan(tile, tile, tile, 66), attention_plan.dummy_metadata(chunks)
            given = (
                zeros(len(metadata.slot_mapping), heads, dim),
                cache,
                cache,
                plan.upload(BACKEND, metadata),
                0.1,
            )
            yield f"{name}, heads of {dim}, {tile}", partial(plan.attend, *given)


def layers(capability: int) -> Cases:
    x, both, norm = zeros(2, 4096), zeros(2, 2 * 14336), torch.ones(4096)
    yield "norm", partial(triton_fused.add_norm, x, x, norm, norm, 1e-6)
    yield "gate", partial(triton_fused.gate, both, 1, 0)
    if capability >= 89:
        fp8 = triton_fused.Fp8Rows.empty(2, 14336, x.device)
        yield "norm to fp8", partial(triton_fused.add_norm, x, x, None, norm, 1e-6, fp8)
        yield "gate to fp8", partial(triton_fused.gate, both, 1, 0, fp8)
        yield "fp8 quantisation", partial(triton_fused.quantise_rows, x)
    heads, angles, slots = zeros(2, 8, 128), zeros(2, 64), torch.zeros(2, dtype=torch.int32)
    given = zeros(2, 48 * 128), (angles, angles), (norm, norm), 1e-6, (heads, heads), slots
    plainly = {"adjacent_pairs": False, "value_norm": False, "only_queries": False}
    yield "rotation", partial(triton_fused.rotate_and_store, *given, **plainly)
    yield "output gate", partial(triton_fused.sigmoid_gate, heads, heads)
    sizes = DeltaNetShape(16, 32, 128, 128, 4)
    weights, states = DeltaNetWeights(norm, norm, norm, norm, 1e-6), new_states(BACKEND, sizes, 1)
    metadata = StateMetadata(slots, slots[:1], slots[:1], some_empty=True)
    yield "delta-net", partial(triton_delta_net, sizes, weights, x, x, states, metadata)
    slots, floats = slots.long(), (norm, norm, norm)
    given = x, x, x, x, x, norm, x, norm, *[slots] * 4, *floats, 12288, 8192, 4, 32, 2, *[128] * 4, 64
    yield "delta-net's inputs for fla", partial(fla_delta_net.inputs_kernel[(1,)], *given, num_warps=8)
    for dtype, width in product([BACKEND.dtype, torch.float64], [1024, 248_320]):
        scores = zeros(1, 248_320).to(dtype)
        given = scores, scores[:, :width], scores, zeros(1, 6).double(), slots
        yield f"sampling from {width} in {dtype}", partial(sample_rows, *given)


def experts(capability: int) -> Cases:
    x, whole = zeros(2, 2048), [zeros(2 * 1024, 2048), zeros(2 * 2048, 512)]
    fp8 = [Packed.of(quantise(matrix, "fp8", x.device, 128), x.device) for matrix in whole]
    for weights, tokens in product([whole, fp8], [1, 2048]):
        mixture = Mixture(*weights, 2, 1, None, (1, 0))
        for name, kernel in expert_tuning.candidates(BACKEND, mixture, tokens).items():
            if "Tile" in name:
                yield f"{mixture}, {name}", partial(kernel, x, zeros(2, 2), mixture)
    for tile in FOR_BLOCK_FP8 if capability >= 89 else ():
        yield f"block fp8, W8A8 {tile}", partial(fp8_matmul.block_matmul, x, fp8[0], tile)


def adapters(capability: int) -> Cases:
    a, b, edges = zeros(2, 3 * 16, 4096), zeros(2, 6144, 16), torch.zeros(4, dtype=torch.int32)
    for tokens in (2, 256):
        given = zeros(tokens, 6144), zeros(tokens, 4096), a, b, torch.zeros(tokens, dtype=torch.int32), edges
        yield f"LoRA on {tokens} tokens", partial(add_lora, *given, 4096)


def describe(kernel: Any) -> str:
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    [(registers, spilled)] = re.findall(r"REG:(\d+) STACK:(\d+)", usage)
    return f"{kernel.name} | {registers} | {spilled} | {kernel.metadata.shared // 1024}"


def compile_for(capability: int) -> list[Any]:
    """Makes every later launch only compile its kernel, and append it to the returned list."""
    compiled: list[Any] = []
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)

    def launcher(kernel: Any, grid: object) -> Callable[..., None]:
        return lambda *args, **named: compiled.append(kernel.run(*args, grid=grid, warmup=True, **named))

    JITFunction.__getitem__ = launcher
    return compiled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", nargs="*", type=int, default=[80, 89, 90])
    parser.add_argument("--only", default="", help="a pattern for the cases' names")
    options = parser.parse_args()
    print("| For | Case | Kernel | Registers | Spilled bytes | Shared KiB |\n|---|---|---|---|---|---|")
    for capability in options.capabilities:
        compiled = compile_for(capability)
        for cases in (matmuls, uneven_matmuls, attention, layers, experts, adapters):
            for name, launch in cases(capability):
                if re.search(options.only, name):
                    launch()
                while compiled:
                    print(f"| sm_{capability} | {name} | {describe(compiled.pop(0))} |", flush=True)


if __name__ == "__main__":
    main()
