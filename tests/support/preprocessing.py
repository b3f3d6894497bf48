"""Helpers that compare a family's preprocessing with transformers' image processor."""

import numpy as np
from hypothesis import strategies

side = strategies.one_of(
    strategies.integers(1, 40), strategies.integers(1, 700), strategies.integers(1, 4000)
)
sizes = strategies.tuples(side, side)


def normalized(tile, processor):
    """A tile as the [3, height, width] floats that the processor would make of it."""
    pixels = (np.asarray(tile) * processor.rescale_factor).astype(np.float32)
    return ((pixels - np.float32(processor.image_mean)) / np.float32(processor.image_std)).transpose(2, 0, 1)
