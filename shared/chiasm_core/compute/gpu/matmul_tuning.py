"""Autotunes quantised matmuls: picks a kernel for each matrix shape and batch size by timing them."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.gpu import fp8_matmul, triton_fused
from chiasm_core.compute.gpu.triton_fused import Fp8Rows
from chiasm_core.compute.gpu.triton_matmul import Tile, dequantised, matmul, multiplies_float8
from chiasm_core.compute.gpu.tuning import can_time, fastest, noise, passes, processors
from chiasm_core.compute.quant.packed import Packed
from chiasm_core.compute.quant.quantised import FP8_BLOCK

Kernel = Callable[[Tensor, Packed], Tensor]

FOR_16 = [Tile(16, 64, 256, 4, 4), Tile(16, 64, 128, 4, 5), Tile(16, 128, 128, 4, 4)]
FOR_128 = [Tile(128, 128, 64, 8, 4), Tile(128, 64, 128, 4, 3)]
FOR_256 = [Tile(256, 128, 64, 8, 3), FOR_128[0]]
# The candidate tiles for batches of up to so many rows. The last also serve all larger ones.
TILES = {
    1: [*FOR_16, Tile(1, 4, 1024, 2, 1), Tile(1, 8, 2048, 4, 1)],
    16: FOR_16,
    32: [Tile(32, 64, 128, 4, 4), Tile(32, 128, 128, 4, 3)],
    64: [Tile(64, 64, 128, 4, 4), Tile(64, 128, 64, 4, 4)],
    128: FOR_128,
    256: FOR_256,
    512: FOR_256,
    1024: FOR_256,
}
ROWS = list(TILES)
FOR_BLOCK_FP8 = [Tile(64, 128, FP8_BLOCK, 4, 3), Tile(128, 128, FP8_BLOCK, 8, 3)]
MEMORY_BOUND = 64  # rows. Up to here block-scaled fp8 keeps 16-bit activations, since W8A8 would gain little.
MOST_SPLITS = 8
SCALED_MM = "PyTorch's scaled_mm"


def bucket(rows: int) -> int:
    return ROWS[min(bisect_left(ROWS, rows), len(ROWS) - 1)]


def in_plain_torch(x: Tensor, weight: Packed) -> Tensor:
    return F.linear(x, weight.dequantised(x.dtype))


class MatmulTuner:
    """The kernels that have been chosen on one device."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.kernels: dict[tuple[str, int], Kernel] = {}  # by a matrix's description and row bucket
        self.fp8_inputs: set[tuple[int, int]] = set()  # the row buckets and widths that run as W8A8
        self.fp8_copies = WeakIdKeyDictionary()  # an output of a norm or a gate → its fp8 copy

    def matmul_for(self, weight: Packed) -> Callable[[Tensor], Tensor]:
        matrix = (
            f"{weight}{', symmetric' * weight.symmetric}{', in blocks' * (weight.block_scales is not None)}"
        )

        def kernel(rows: int) -> Kernel:
            if (matrix, rows) not in self.kernels:
                self.kernels[matrix, rows] = self._choose(weight, f"{rows} rows by {matrix}", rows)
            return self.kernels[matrix, rows]

        if can_time(self.backend):  # Triton's interpreter is too slow to check every bucket in advance
            for rows in ROWS:
                kernel(rows)
        return lambda x: kernel(bucket(len(x)))(x, weight)

    def wants_fp8(self, rows: int, width: int) -> bool:
        """Whether the kernel that produces such an activation should also put an fp8 copy in `fp8_copies`."""
        return (bucket(rows), width) in self.fp8_inputs

    def candidates(self, weight: Packed, rows: int) -> dict[str, Kernel]:
        found: dict[str, Kernel] = {}
        for tile in TILES[rows]:
            for splits in sorted({1, self._splits(weight, rows, tile)}):
                found[f"{tile} in {splits}"] = partial(matmul, tile=tile, splits=splits)
        found["dequantising for cuBLAS"] = lambda x, weight: F.linear(x, dequantised(weight, x.dtype))
        if weight.format != "fp8" or not multiplies_float8(self.backend):
            return found
        if weight.group == weight.inputs and not (weight.inputs % 16 or len(weight.data) % 16):
            found[SCALED_MM] = self._scaled_mm
        if weight.group == FP8_BLOCK and rows > MEMORY_BOUND:
            found |= {f"W8A8 {tile}": partial(fp8_matmul.block_matmul, tile=tile) for tile in FOR_BLOCK_FP8}
            if weight.block_scales is not None and fp8_matmul.has_block_scaled_mm(self.backend.device):
                found[f"{SCALED_MM} in blocks"] = fp8_matmul.block_scaled_mm
        return found

    def _choose(self, weight: Packed, task: str, rows: int) -> Kernel:
        candidates, x = self.candidates(weight, rows), noise(self.backend, rows, weight.inputs)
        # A little under the bucket's size, so that a partial tile is checked.
        x = x[: rows - rows // 16]
        works = {name: partial(kernel, x, weight) for name, kernel in candidates.items()}
        chosen = fastest(self.backend, task, works, in_plain_torch(x, weight))
        if chosen == SCALED_MM and self._fuses_quantisation(x):
            self.fp8_inputs.add((rows, weight.inputs))
        return candidates[chosen] if chosen else in_plain_torch

    def _splits(self, weight: Packed, rows: int, tile: Tile) -> int:
        """A split-K factor that gives the whole GPU work even if the matrix has few outputs."""
        programs = -(-rows // tile.tokens) * -(-len(weight.data) // tile.outputs)
        most = min(MOST_SPLITS, 3 * processors(self.backend.device) // programs, weight.inputs // tile.inputs)
        return 1 << max(1, most).bit_length() - 1

    def _scaled_mm(self, x: Tensor, weight: Packed) -> Tensor:
        """W8A8, with a scale for each token and each output."""
        levels, x_scales = self.fp8_copies.get(x) or triton_fused.quantise_rows(x)
        matrix, scales = weight.data.view(levels.dtype).T, weight.scales.view(1, -1)
        return torch._scaled_mm(levels, matrix, x_scales, scales, out_dtype=x.dtype, use_fast_accum=True)

    def _fuses_quantisation(self, x: Tensor) -> bool:
        """Checks that the norm and gate kernels quantise activations of this width correctly."""
        ones, both = torch.ones(x.shape[1], device=x.device), torch.cat([x, x], 1)

        def round_trip(make: Callable[[Fp8Rows | None], Tensor]) -> Tensor:
            make(fp8 := Fp8Rows.empty(len(x), x.shape[1], x.device))
            return (fp8.levels.float() * fp8.scales).to(x.dtype)

        makers: dict[str, Callable[[Fp8Rows | None], Tensor]] = {
            "norm": lambda fp8: triton_fused.add_norm(x, x, None, ones, 1e-6, fp8)[1],
            "gate": lambda fp8: triton_fused.gate(both, 1, 0, fp8),
        }
        return all(
            passes(self.backend, f"fp8 quantisation in the {name}", partial(round_trip, make), make(None))
            for name, make in makers.items()
        )


@cache
def matmul_tuner(backend: Backend) -> MatmulTuner:
    return MatmulTuner(backend)
