"""Reads a layer's experts one at a time, whether a checkpoint stores them separately or fused."""

from collections.abc import Iterator

from torch import Tensor

from chiasm_core.compute.experts import Expert
from chiasm_core.compute.quant.quantised import Matrix, stacked
from chiasm_core.compute.quant.readers import read_layer
from chiasm_core.compute.weights import QUANTISED_WIDTHS, Weights
from chiasm_core.errors import SetupError


def read_experts(weights: Weights, name: str, count: int, width: int, inner_width: int) -> Iterator[Expert]:
    """This worker's shard of each expert. `inner_width` is the shard's intermediate size."""
    whole = inner_width * weights.shard(f"{name}.0.down_proj").parts
    read = fused if f"{name}.gate_up_proj" in weights else single
    with weights.keeping_files_open():
        for number, matrices in enumerate(read(weights, name, count, width, whole)):
            layers = (f"{name}.{number}.{part}_proj" for part in ("gate", "up", "down"))
            gate, up, down = map(weights.prepared, layers, matrices)
            yield stacked([gate, up]), down


def single(weights: Weights, name: str, count: int, width: int, inner: int) -> Iterator[list[Matrix]]:
    shapes = {"gate_proj": (inner, width), "up_proj": (inner, width), "down_proj": (width, inner)}
    for number in range(count):
        for part in shapes:
            weights.drop_empty_bias(f"{name}.{number}.{part}")
        yield [weights.matrix(f"{name}.{number}.{part}", shape) for part, shape in shapes.items()]


def fused(weights: Weights, name: str, count: int, width: int, inner: int) -> Iterator[list[Matrix]]:
    """Reads experts that are stacked in 3-D tensors. Qwen3-VL's have their last two axes swapped.

    The shapes show the order of the axes, since the two matrices cannot both be square.
    """
    shapes = {f"{name}.gate_up_proj": (count, 2 * inner, width), f"{name}.down_proj": (count, width, inner)}
    stored = {layer: fused_parts(weights, layer) for layer in shapes}
    swapped = any(stored[layer]["weight"].shape != shape for layer, shape in shapes.items())
    for layer, shape in shapes.items():
        found = tuple(stored[layer]["weight"].shape)
        if found != ((count, shape[2], shape[1]) if swapped else shape):
            all_found = " and ".join(str(tuple(parts["weight"].shape)) for parts in stored.values())
            implied = " and ".join(map(str, shapes.values()))
            raise SetupError(f"The weights of {name} are {all_found}, but the config implies {implied}.")

    def matrix(layer: str, number: int) -> Matrix:
        parts = {key: part[number].T if swapped else part[number] for key, part in stored[layer].items()}
        if len(parts) == 1 or not weights.checkpoint.compression:
            return parts["weight"]
        return read_layer(layer, parts, weights.checkpoint.compression)

    for number in range(count):
        gate_up, down = (matrix(layer, number) for layer in shapes)
        yield [gate_up.narrow(0, 0, inner), gate_up.narrow(0, inner, inner), down]


def fused_parts(weights: Weights, layer: str) -> dict[str, Tensor]:
    """A fused weight and its scales, named as in an ordinary layer. Only fp8 checkpoints fuse experts."""
    if f"{layer}_scale_inv" not in weights or not weights.checkpoint.compression:
        return {"weight": weights.raw(layer)}
    weight, scales = weights.raw(layer, None, QUANTISED_WIDTHS), weights.raw(f"{layer}_scale_inv")
    if scales.dim() != 3 or scales.shape[:1] != weight.shape[:1]:
        raise SetupError(
            f"The weight {layer} is {tuple(weight.shape)}, and its scales {tuple(scales.shape)}."
        )
    return {"weight": weight, "weight_scale_inv": scales}
