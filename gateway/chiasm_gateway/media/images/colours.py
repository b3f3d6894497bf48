"""Converts any pixel mode to 8-bit RGB, with transparency composited over white."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

STRAIGHT_ALPHA = {"RGBa": "RGBA", "La": "LA"}


def to_rgb(image: Image.Image) -> Image.Image:
    if is_high_depth(image):
        image = to_eight_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    if image.mode in STRAIGHT_ALPHA:
        image = image.convert(STRAIGHT_ALPHA[image.mode])
    if image.mode != "RGBA":
        image = image.convert("RGBA")
    background = Image.new("RGB", image.size, "white")
    background.paste(image, mask=image)
    return background


def conversion_bytes(image: Image.Image) -> int:
    """Return the most bytes per pixel that `to_rgb` holds, the image itself included."""
    if is_high_depth(image):
        return 18
    stored = 1 if image.mode in ("1", "L", "P") else 4
    return stored + (8 if image.has_transparency_data else 0 if image.mode == "RGB" else 4)


def is_high_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale a grey image of more than 8 bits to 8, where Pillow would clip it."""
    stored = np.asarray(image)
    if image.mode == "I" and image.info.get("unsigned"):
        stored = stored.view(np.uint32)
    levels = stored.astype(np.float32)
    if image.mode.startswith("I;16"):
        black, white = 0.0, 4095.0 if image.info.get("bits") == 12 else 65535.0
    else:
        black, white = range_of(levels)
    np.nan_to_num(levels.clip(black, white, out=levels), copy=False, nan=black)
    # Scaled before it is shifted, as the span of a float image may itself overflow.
    scale = 255 / max(white - black, 1e-30)
    levels *= scale
    levels -= black * scale
    grey = levels.round(out=levels).clip(0, 255, out=levels).astype(np.uint8)
    if image.info.get("negative") is True:
        np.invert(grey, out=grey)
    if "transparency" in image.info:
        grey[stored == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def range_of(levels: NDArray[np.float32]) -> tuple[float, float]:
    """Guess the black and white levels of float or 32-bit samples: a customary range, or else their own."""
    finite = np.isfinite(levels)
    low, high = float(levels.min(initial=0, where=finite)), float(levels.max(initial=0, where=finite))
    for white in (1, 2**8 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1):
        # Filters overshoot a little.
        if low >= -0.1 * white and white / 8 < high <= 1.1 * white:
            return 0, white
    return low, high
