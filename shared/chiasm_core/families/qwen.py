"""What the Qwen families share: the whole image is one tile, at its own size within bounds on its area."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import RequestError, SetupError
from chiasm_core.families import StandIns
from chiasm_core.families.geometry import (
    WHOLE,
    Detail,
    Geometry,
    Layout,
    Piece,
    Size,
    load_processor,
    require,
)
from chiasm_core.families.video import (
    Clip,
    VideoForm,
    VideoMarks,
    video_settings,
)

START, END, IMAGE_TOKEN, VIDEO_TOKEN = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
MAX_ASPECT = 200
LOW_DETAIL_PIXELS = 512 * 512
BOUNDS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # the keys of `size` are areas too
FIXED_TIMES_FRAMES = 64  # on a fixed clock, all windows of up to this many frames get the same frame size


def read_bounds(published: Any, overrides: Mapping[str, Any], frames: int) -> tuple[int, int]:
    """The minimum and maximum area, as `size` counts it. Either spelling overrides the `published` size."""
    size = overrides.get("size", {})
    if not isinstance(size, dict) or size.keys() - set(BOUNDS.values()):
        raise SetupError(
            f'--mm-processor-kwargs sets size to {size!r}. Give {{"shortest_edge": N, "longest_edge": N}}, '
            "which for this model are areas in pixels."
        )

    def read(name: str, key: str) -> int:
        given = overrides.get(name)
        area = size.get(key, getattr(published, key)) if given is None else given
        if type(area) is not int or area < 1:
            raise SetupError(f"The image setting {name} must be a positive whole number, not {area!r}.")
        return area if given is None else area * frames

    low, high = (read(name, key) for name, key in BOUNDS.items())
    if low > high and (overrides.get("min_pixels") or "shortest_edge" in size):
        raise SetupError(
            f"The image setting min_pixels, {low // frames}, is above max_pixels, {high // frames}."
        )
    return min(low, high), high


def largest_area(min_pixels: float, max_pixels: float, token_side: int) -> float:
    """An upper bound on a tile's area. Rounding can take a thin or an enlarged image past `max_pixels`."""
    thin = token_side * math.sqrt(max_pixels * MAX_ASPECT)
    long, short = math.sqrt(min_pixels * MAX_ASPECT), math.sqrt(min_pixels / MAX_ASPECT)
    return max(max_pixels, thin, (long + token_side) * (short + token_side))


def too_thin(what: str, size: Size) -> RequestError:
    return RequestError(
        f"the {what} is {size[0]} x {size[1]}, and this model takes none with one side more than "
        f"{MAX_ASPECT} times the other. Crop or pad it."
    )


class QwenGeometry(Geometry):
    marker = placeholder = IMAGE_TOKEN
    processor_class = "Qwen2VLImageProcessorPil"  # its name in transformers
    frames = 1  # how many times the processor's `size` counts each pixel of a still image

    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        import transformers

        vision, overridable = checkpoint.config.vision_config, [*BOUNDS, "size"]
        # The processor would let a checkpoint's max_pixels outrank a user's size, so it is given neither.
        others = {name: value for name, value in overrides.items() if name not in overridable}
        processor_class = getattr(transformers, self.processor_class)
        self.processor = load_processor(checkpoint, processor_class, others, overridable)
        self.check_settings(vision)
        require(vision.rope_parameters, rope_type="axial")
        require(self.processor, do_resize=True)
        self.token_side = token_side = vision.patch_size * vision.spatial_merge_size  # in pixels
        self.min_area, self.max_area = read_bounds(self.processor.size, overrides, self.frames)
        if self.max_area < 4 * self.frames * token_side**2:  # the user most likely gave a side's length
            raise SetupError(
                "The image setting max_pixels, or longest_edge, allows under four tokens of "
                f"{token_side} x {token_side}. This model's bounds are areas in pixels, not lengths."
            )
        area = largest_area(self.min_area / self.frames, self.max_area / self.frames, token_side)
        side = math.ceil(math.sqrt(area) / token_side) * token_side
        self.largest_tile = (side, side)

    def check_settings(self, vision: Any) -> None:
        """Refuses a vision config that the tower does not implement, or that the processor contradicts."""
        require(vision, in_channels=3, attention_bias=True)
        require(self.processor, **patch_sizes(vision))

    def fit(self, size: Size, min_area: int, max_area: int) -> Size:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        height, width = smart_resize(size[1], size[0], self.token_side, min_area, max_area)
        return width, height

    def piece_of(self, tile: Size) -> Piece:
        rows, columns = tile[1] // self.token_side, tile[0] // self.token_side
        return Piece(0, 0, rows * columns, (rows, columns))

    def plan(self, size: Size, detail: Detail, max_tiles: int | None) -> Layout:
        max_area = min(self.max_area, self.frames * LOW_DETAIL_PIXELS) if detail == "low" else self.max_area
        try:
            tile = self.fit(size, min(self.min_area, max_area), max_area)
        except ValueError as error:
            raise too_thin("image", size) from error
        piece = self.piece_of(tile)
        return Layout((tile,), (WHOLE,), self.placeholder * piece.count, (piece,))

    def accepts(self, tile: Size) -> bool:
        whole_tokens = all(side > 0 and side % self.token_side == 0 for side in tile)
        return whole_tokens and math.prod(tile) <= math.prod(self.largest_tile)


class QwenVideo(VideoForm):
    """By default two frames a second. Each pair of frames is one tile."""

    marks = VideoMarks(VIDEO_TOKEN, VIDEO_TOKEN, START + VIDEO_TOKEN + END)

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.settings = settings = video_settings(checkpoint)
        self.vision = checkpoint.config.vision_config
        self.group = self.vision.temporal_patch_size
        self.fps = settings.get("fps", 2)
        self.min_frames: int = settings.get("min_frames", 4)
        self.most_frames = settings.get("max_frames", 768)

    @abstractmethod
    def fit(self, size: Size, frames: int, min_area: int, max_area: int, geometry: QwenGeometry) -> Size:
        """The size that transformers' video processor gives to each of `frames` frames."""

    def frame_size(self, clip: Clip, geometry: QwenGeometry, detail: Detail) -> Size:
        """The size of each frame, which is never larger than an image's tile may be."""
        if max(clip.size) > MAX_ASPECT * min(clip.size):
            raise too_thin("video", clip.size)
        bounds = self.settings.get("size", {})
        min_area = self.settings.get("min_pixels") or bounds.get("shortest_edge") or geometry.min_area
        max_area = self.settings.get("max_pixels") or bounds.get("longest_edge") or geometry.max_area
        frames = len(clip.times)
        if clip.fixed_times:
            frames = max(FIXED_TIMES_FRAMES, 1 << (frames - 1).bit_length())
        size = self.fit(clip.size, frames, min_area, max_area, geometry)
        if not geometry.accepts(size) or (detail == "low" and math.prod(size) > LOW_DETAIL_PIXELS):
            return geometry.plan(clip.size, detail, None).tiles[0]
        return size


def patch_sizes(vision: Any) -> dict[str, Any]:
    """The image processor settings that the vision config determines."""
    sizes = vision.patch_size, vision.temporal_patch_size, vision.spatial_merge_size
    return dict(zip(["patch_size", "temporal_patch_size", "merge_size"], sizes, strict=True))


def patch_settings(config: Any, min_area: int, max_area: int) -> dict[str, Any]:
    return patch_sizes(config.vision_config) | {"size": {"shortest_edge": min_area, "longest_edge": max_area}}


def stand_ins(config: Any, min_area: int, max_area: int, **image_settings: Any) -> StandIns:
    tokens = {START: config.vision_start_token_id, END: config.vision_end_token_id}
    tokens |= {IMAGE_TOKEN: config.image_token_id, VIDEO_TOKEN: config.video_token_id}
    added = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>")
    settings = patch_settings(config, min_area, max_area) | image_settings
    return StandIns(START + IMAGE_TOKEN + END, tokens, settings, "<|im_start|>", "<|im_end|>", added)
