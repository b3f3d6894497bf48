"""A decoded frame as a player shows it: in RGB, with square pixels, and upright."""

import struct
from collections.abc import Sequence
from fractions import Fraction

from av import VideoFrame
from av.sidedata.sidedata import Type as SideData
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from PIL import Image
from PIL.Image import Transpose

HIGH_DYNAMIC_RANGE = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
AS_STANDARD = {"dst_color_trc": ColorTrc.BT709, "dst_color_primaries": ColorPrimaries.BT709}


def turns_of(frame: VideoFrame) -> list[int]:
    """Pillow's transpositions that do what the display matrix says: a phone's rotation, or a mirror."""
    matrix = frame.side_data.get(SideData.DISPLAYMATRIX)
    if matrix is None:
        return []
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))  # (x, y) is shown at (ax + cy, bx + dy)
    sideways = abs(b) > abs(a)
    across, down = (c, b) if sideways else (a, d)
    turns = {
        Transpose.TRANSPOSE: sideways,
        Transpose.FLIP_LEFT_RIGHT: across < 0,
        Transpose.FLIP_TOP_BOTTOM: down < 0,
    }
    return [turn for turn, needed in turns.items() if needed]


def shown_size(frame: VideoFrame, pixel_aspect: Fraction | None, turns: Sequence[int]) -> tuple[int, int]:
    stretch = pixel_aspect if pixel_aspect and 1 / 4 <= pixel_aspect <= 4 else 1
    size = max(1, round(frame.width * stretch)), frame.height
    return size[::-1] if Transpose.TRANSPOSE in turns else size


class Painter:
    def __init__(self, turns: Sequence[int], size: tuple[int, int], resample: int) -> None:
        self.turns = [Transpose(turn) for turn in turns]
        self.size = size
        self.resample = resample
        self.reformatter = VideoReformatter()  # it keeps its tables from frame to frame

    def __call__(self, frame: VideoFrame) -> bytes:
        colours = AS_STANDARD if frame.color_trc in HIGH_DYNAMIC_RANGE else {}
        rgb = self.reformatter.reformat(frame, format="rgb24", threads=1, **colours)
        plane = rgb.planes[0]
        image = Image.frombytes("RGB", (rgb.width, rgb.height), bytes(plane), "raw", "RGB", plane.line_size)
        for turn in self.turns:
            image = image.transpose(turn)
        return image.resize(self.size, self.resample).tobytes()
