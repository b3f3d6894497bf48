"""Chooses the tower's largest batch by profiling the peak memory of a forward pass."""

import math
from collections.abc import Sequence
from importlib import import_module

from chiasm_core.checkpoint import Checkpoint, deepstack_sets
from chiasm_core.compute.memory import peak_bytes
from chiasm_core.errors import SetupError
from chiasm_core.families import family_of
from chiasm_core.families.geometry import Geometry, Size
from chiasm_core.families.qwen import QwenGeometry
from chiasm_core.machine import show_bytes
from chiasm_core.protocol.messages import Tile
from chiasm_core.settings import EncoderSettings
from chiasm_encoder.batcher import BatchLimit
from chiasm_encoder.towers import Encoder

GPU_TILES = 16
GPU_PIXELS = 2048 * 2048  # this saturates a GPU, so a larger batch would only add latency
CPU_TILES = 1  # one tile's thousand patches already saturate a CPU
PROBE = (512, 512)


def blank(size: Size) -> Tile:
    return Tile(*size, bytes(math.prod(size) * 3))


def cost_of(encoder: Encoder, tiles: Sequence[Tile]) -> int:
    return max(1, peak_bytes(encoder.backend, lambda: encoder(tiles)))


def on_gpu(encoder: Encoder) -> bool:
    return encoder.backend.device.type == "cuda"


def largest_usable_tile(geometry: Geometry, context: int) -> Size:
    """The largest tile, or where tiles grow with the image, a square with as many tokens as the context."""
    side = math.ceil(math.sqrt(context)) * geometry.token_side if isinstance(geometry, QwenGeometry) else 0
    return min(geometry.largest_tile, (side, side), key=math.prod) if side else geometry.largest_tile


def estimate_batch_memory(
    checkpoint: Checkpoint, geometry: Geometry, settings: EncoderSettings, itemsize: int
) -> int:
    """What an encoder on a GPU reserves for its largest batch, from the config alone."""
    tiles = settings.max_batch_tiles or GPU_TILES
    largest = math.prod(largest_usable_tile(geometry, checkpoint.context(settings.max_model_len)))
    pixels, tower = tiles * largest, family_of(checkpoint).tower
    if not (settings.max_batch_tiles or import_module(f"chiasm_encoder.towers.{tower}").Tower.fixed_shape):
        pixels = max(largest, min(pixels, GPU_PIXELS))
    return estimate_pass_memory(checkpoint, pixels, itemsize)


def estimate_pass_memory(checkpoint: Checkpoint, pixels: int, itemsize: int) -> int:
    """The peak memory of the tower's forward pass over this many pixels, from the config alone."""
    vision = checkpoint.config.vision_config
    block = family_of(checkpoint).tower_block(vision)
    # An MLP holds two of its inner activations, or four if it is gated.
    in_block = (
        4 * block.mlp_width + 10 * block.width if block.gated else 2 * block.mlp_width + 6 * block.width
    )
    # Each DeepStack set is kept until the end, at the text model's width for every four patches.
    sets = deepstack_sets(checkpoint.config) * getattr(vision, "out_hidden_size", 0) // 4
    return int(pixels / block.patch**2 * (in_block + sets) * itemsize)


def size_batch(
    encoder: Encoder, geometry: Geometry, largest: Size, budget: int, wanted: int | None
) -> BatchLimit:
    if encoder.tower.fixed_shape:
        return size_by_tiles(encoder, largest, budget, wanted)
    return size_by_pixels(encoder, geometry, math.prod(largest), budget, wanted)


def size_by_tiles(encoder: Encoder, size: Size, budget: int, wanted: int | None) -> BatchLimit:
    """The limit where all tiles have one size. A batch of several is run once, to prove that it fits."""
    tile = blank(size)
    if on_gpu(encoder):
        cost = cost_of(encoder, [tile])
    else:  # a CPU would spend seconds of the start on the tile
        cost = estimate_pass_memory(
            encoder.weights.checkpoint, math.prod(size), encoder.backend.dtype.itemsize
        )
    if encoder.backend.triton:
        cost *= 2  # CUDA graphs hold one batch's memory, and their check runs another beside them
    tiles = wanted or (max(1, min(GPU_TILES, budget // cost)) if on_gpu(encoder) else CPU_TILES)
    if tiles * cost > budget:
        raise SetupError(
            f"A batch of {tiles} tiles needs {show_bytes(tiles * cost)}, but {show_bytes(budget)} is left "
            "beside the tower's weights. See --max-batch-tiles and --memory-fraction."
        )
    if tiles > 1:
        cost_of(encoder, [tile] * tiles)
    return BatchLimit(tiles, tiles * math.prod(size))


def size_by_pixels(
    encoder: Encoder, geometry: Geometry, largest: int, budget: int, wanted: int | None
) -> BatchLimit:
    """The limit where tiles vary in size. Memory is linear in their area, as attention stores no scores."""
    size = geometry.plan(PROBE, "low", 1).tiles[0]
    if on_gpu(encoder):
        encoder([blank(size)])  # the first pass also allocates the libraries' fixed-size workspaces
    per_pixel = cost_of(encoder, [blank(size)]) / math.prod(size)
    if largest * per_pixel > budget:
        raise SetupError(
            f"The largest tile, of {largest:,} pixels, needs about {show_bytes(int(largest * per_pixel))}, "
            f"but {show_bytes(budget)} is left beside the tower's weights. Bound an image's size with "
            "--mm-processor-kwargs, or see --memory-fraction."
        )
    tiles = wanted or (GPU_TILES if on_gpu(encoder) else CPU_TILES)
    pixels = min(tiles * largest, int(budget / per_pixel))
    return BatchLimit(tiles, pixels if wanted else min(pixels, GPU_PIXELS))


def reserve(encoder: Encoder, largest: Size, limit: BatchLimit) -> None:
    """On a GPU, runs the largest batch, so that torch caches its memory before a decoder can take it."""
    if encoder.tower.fixed_shape or not on_gpu(encoder):
        return
    tiles = [blank(largest)] * max(1, limit.pixels // math.prod(largest))
    cost_of(encoder, tiles)  # raises a clear error if the batch does not fit, but frees the memory
    encoder(tiles)
