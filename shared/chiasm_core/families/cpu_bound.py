"""A default `max_pixels` on CPUs, where an image at the published limit takes many minutes to encode.

This reads the checkpoint's JSON files directly, because the launcher does not import transformers.
"""

import math
from collections.abc import Mapping
from typing import Any

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.families import family_of

CPU_MAX_PIXELS = 1536 * 1536  # a screenshot of 1920 x 1200 keeps its size
CPU_NOTICE = (
    f"On a CPU, images are shrunk to at most {CPU_MAX_PIXELS:,} pixels, since a larger one takes minutes. "
    "To choose another bound, give --mm-processor-kwargs '{\"max_pixels\": N}'."
)


def read_area(settings: Mapping[str, Any], name: str, size_key: str) -> Any:
    """A bound on an image's area, which is spelled either as `name` or as `size[size_key]`."""
    size = settings.get("size")
    if settings.get(name) is None and isinstance(size, dict):
        return size.get(size_key)
    return settings.get(name)


def cpu_bound(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> dict[str, int]:
    return default_bound(checkpoint, overrides, CPU_MAX_PIXELS)


def default_bound(checkpoint: Checkpoint, overrides: Mapping[str, Any], pixels: int) -> dict[str, int]:
    """What to add to --mm-processor-kwargs: nothing if the user has a bound, or the model a lower one."""
    frames = family_of(checkpoint).frames_in_size
    min_pixels = read_area(overrides, "min_pixels", "shortest_edge")
    if not frames or read_area(overrides, "max_pixels", "longest_edge") is not None:
        return {}
    if isinstance(min_pixels, int) and min_pixels > pixels:
        return {}
    published = checkpoint.image_settings
    max_pixels = read_area(published, "max_pixels", "longest_edge") if published else math.inf
    too_large = isinstance(max_pixels, int | float) and max_pixels > frames * pixels
    return {"max_pixels": pixels} if too_large else {}
