"""Converts a decoded frame to what a player displays: cropped, upright SDR RGB with square pixels."""

import functools
import math
import struct
from fractions import Fraction
from typing import Any

from av import VideoFrame
from av.sidedata.sidedata import Type as SideData
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc, VideoReformatter
from PIL import Image, ImageMath
from PIL.Image import Transpose

from chiasm_gateway.sandbox import JobRefused

Margins = tuple[int, int, int, int]  # left, right, top, bottom

# Colour matrices, numbered as in ITU-T H.273.
BT709, UNSPECIFIED, RESERVED, YCGCO, BT2020, BT2020_CONSTANT, CHROMA_DERIVED = 1, 2, 3, 8, 9, 10, (12, 13)
UNSUPPORTED_MATRICES = {11: "SMPTE ST 2085", 14: "ICtCp", 15: "IPT-C2", 16: "YCgCo-Re", 17: "YCgCo-Ro"}
YCGCO_TO_RGB = (1, -1, 1, 0, 1, 1, 0, -128, 1, -1, -1, 256)
# From linear light in a wide gamut to BT.709's primaries.
TO_BT709: dict[int, tuple[tuple[float, float, float], ...]] = {
    ColorPrimaries.BT2020: (
        (1.6605, -0.5876, -0.0728),
        (-0.1246, 1.1329, -0.0083),
        (-0.0182, -0.1006, 1.1187),
    ),
    ColorPrimaries.SMPTE432: ((1.2249, -0.2249, 0), (-0.0421, 1.0421, 0), (-0.0196, -0.0786, 1.0983)),
}
PEAK_NITS: dict[int, int] = {ColorTrc.SMPTE2084: 10_000, ColorTrc.ARIB_STD_B67: 1000}  # PQ and HLG
REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
KNEE = 0.2  # the share of reference white below which tone mapping changes nothing


class Renderer:
    """Renders the frames of one track, whose first frame gives the size and rotation."""

    def __init__(
        self, first: VideoFrame, crop: Margins, pixel_aspect: Fraction | None, container: str
    ) -> None:
        self.container = container
        self.crop = crop
        self.transposes = display_transposes(first)
        self.reformatter = VideoReformatter()  # keeps its tables between frames
        stretch = pixel_aspect if pixel_aspect and 1 / 4 <= pixel_aspect <= 4 else 1
        size = max(1, round((first.width - sum(crop[:2])) * stretch)), max(1, first.height - sum(crop[2:]))
        self.size = size[::-1] if Transpose.TRANSPOSE in self.transposes else size

    def render(self, frame: VideoFrame, size: tuple[int, int], resample: int) -> Image.Image:
        image, (left, right, top, bottom) = self._pixels(frame), self.crop
        if self.container == "avi" and image.mode == "RGBA" and not image.getbbox(alpha_only=True):
            image = image.convert("RGB")  # screen recorders write 32 bits a pixel and leave the alpha zero
        if any(self.crop) and left + right < image.width and top + bottom < image.height:
            image = image.crop((left, top, image.width - right, image.height - bottom))
        for transpose in self.transposes:
            image = image.transpose(transpose)
        if frame.color_trc not in PEAK_NITS:
            return over_white(image).resize(size, resample)
        # Tone mapping costs far less after the frame has been scaled down.
        return over_white(tone_map(image.resize(size, resample), frame.color_trc, frame.color_primaries))

    def _pixels(self, frame: VideoFrame) -> Image.Image:
        """Convert the frame to RGB or RGBA. FFmpeg's scaler rejects the rarer colour matrices."""
        matrix = frame.colorspace
        if name := UNSUPPORTED_MATRICES.get(matrix):
            raise JobRefused(f"this video's colour matrix, {name}, is not read. Save it again with BT.709.")
        if matrix == BT2020_CONSTANT or matrix in CHROMA_DERIVED:
            frame.colorspace = BT709 if frame.color_primaries == ColorPrimaries.BT709 else BT2020
        elif matrix in (RESERVED, YCGCO):
            frame.colorspace = UNSPECIFIED
        if matrix == YCGCO:
            full = self.reformatter.reformat(
                frame, format="yuv444p", dst_color_range=ColorRange.JPEG, threads=1
            )
            frame.colorspace = matrix  # the same frame may be rendered again
            return Image.merge("RGB", planes_of(full, "L")).convert("RGB", YCGCO_TO_RGB)
        has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
        mode, pixel_format = ("RGBA", "rgba") if has_alpha else ("RGB", "rgb24")
        return planes_of(self.reformatter.reformat(frame, format=pixel_format, threads=1), mode)[0]


def planes_of(frame: VideoFrame, mode: str) -> list[Image.Image]:
    size = frame.width, frame.height
    return [Image.frombytes(mode, size, bytes(plane), "raw", mode, plane.line_size) for plane in frame.planes]


def over_white(image: Image.Image) -> Image.Image:
    if image.mode == "RGB":
        return image
    background = Image.new("RGB", image.size, "white")
    background.paste(image, mask=image)
    return background


def check_pixels(width: int, height: int, limit: int) -> None:
    if width * height > limit:
        raise JobRefused(
            f"a frame has {width * height:,} pixels ({width} x {height}), "
            f"and the limit is {limit:,} (--max-pixels)."
        )


def display_transposes(frame: VideoFrame) -> list[Transpose]:
    """Return the Pillow operations that apply the frame's display matrix, such as a phone's rotation."""
    matrix = frame.side_data.get(SideData.DISPLAYMATRIX)
    if matrix is None:
        return []
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))  # (x, y) is displayed at (ax + cy, bx + dy)
    sideways = abs(b) > abs(a)
    across, down = (c, b) if sideways else (a, d)
    needed = {
        Transpose.TRANSPOSE: sideways,
        Transpose.FLIP_LEFT_RIGHT: across < 0,
        Transpose.FLIP_TOP_BOTTOM: down < 0,
    }
    return [transpose for transpose in needed if needed[transpose]]


def pq_to_nits(signal: float) -> float:
    root = signal ** (32 / 2523)
    return float(10_000 * (max(0, root - 0.8359375) / (18.8515625 - 18.6875 * root)) ** (8192 / 1305))


def hlg_to_scene_light(signal: float) -> float:
    return signal**2 / 3 if signal <= 0.5 else (math.exp((signal - 0.55991) / 0.17883) + 0.28467) / 12


def tone_map(image: Image.Image, transfer: int, primaries: int) -> Image.Image:
    """Convert PQ or HLG (ITU-R BT.2100) to BT.709. FFmpeg's scaler would clip all above reference white.

    Above the knee, an extended Reinhard curve compresses the light so that only the format's peak is white.
    All channels get the brightest one's gain, which preserves hue.
    """
    curve = pq_to_nits if transfer == ColorTrc.SMPTE2084 else hlg_to_scene_light
    peak = (PEAK_NITS[transfer] / REFERENCE_WHITE_NITS - KNEE) / (1 - KNEE)
    gamut = TO_BT709.get(primaries, ((1, 0, 0), (0, 1, 0), (0, 0, 1)))

    def convert(operands: dict[str, Any]) -> list[Image.Image]:
        red, green, blue, larger = (operands[name] for name in ("R", "G", "B", "max"))
        scale = 1 / REFERENCE_WHITE_NITS
        if transfer == ColorTrc.ARIB_STD_B67:  # HLG's display gamma applies to luminance
            scale *= PEAK_NITS[transfer] * (0.2627 * red + 0.6780 * green + 0.0593 * blue) ** 0.2
        light = [larger((r * red + g * green + b * blue) * scale, 0.0) for r, g, b in gamut]
        brightest = larger(functools.reduce(larger, light), KNEE)
        excess = (brightest - KNEE) / (1 - KNEE)
        gain = (KNEE + (1 - KNEE) * excess * (1 + excess / peak**2) / (1 + excess)) / brightest
        return [(255 * (gain * band) ** (1 / 2.4) + 0.5).im.convert("L") for band in light]  # BT.1886

    table = [curve(level / 255) for level in range(256)]
    bands: Any = {name: image.getchannel(name).point(table, "F") for name in "RGB"}
    return Image.merge(image.mode, [*ImageMath.lambda_eval(convert, **bands), *image.split()[3:]])
