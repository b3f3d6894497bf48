"""InternVL: the grid of square tiles that is nearest to the image's aspect ratio, then an overview."""

from collections.abc import Mapping
from typing import Any

from PIL.Image import Image

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.families import Family, StandIns
from chiasm_core.families.geometry import (
    Detail,
    Geometry,
    Layout,
    Size,
    grid_and_overview,
    grid_boxes,
    load_processor,
    require,
    require_boolean,
    require_tile_range,
    should_split,
    whole_tiles,
)
from chiasm_core.families.video import Clip, VideoForm, VideoLayout, VideoMarks, video_settings, whole_frames

IMAGE_TOKEN = "<IMG_CONTEXT>"


class InternVlGeometry(Geometry):
    marker = placeholder = IMAGE_TOKEN

    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        from transformers import GotOcr2ImageProcessorPil

        # InternVLProcessor splits images unless its caller says not to, whatever the checkpoint's file says.
        overrides = {"crop_to_patches": True, **overrides}
        overridable = ["crop_to_patches", "min_patches", "max_patches"]
        settings = self.image_settings(checkpoint)
        self.processor = load_processor(
            checkpoint, GotOcr2ImageProcessorPil, overrides, overridable, settings
        )
        config, vision = checkpoint.config, checkpoint.config.vision_config
        require(config, vision_feature_layer=-1, vision_feature_select_strategy="default")
        require(vision, num_channels=3, use_absolute_position_embeddings=True, use_mean_pooling=True)
        self.side = side = vision.image_size[0]
        self.largest_tile = (side, side)
        require(self.processor, do_resize=True)
        require(self.processor.size, height=side, width=side)
        self.tokens_per_tile = int(side // vision.patch_size[0] * config.downsample_ratio) ** 2
        require(checkpoint.read("processor_config.json"), image_seq_length=self.tokens_per_tile)
        require_boolean(self.processor, "crop_to_patches")
        self.min_crops, self.max_crops = require_tile_range(self.processor)

    def image_settings(self, checkpoint: Checkpoint) -> dict[str, Any] | None:
        """The image processor's settings, if they are not those in the checkpoint's own file."""
        return None

    def plan(self, size: Size, detail: Detail, max_tiles: int | None) -> Layout:
        from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas

        max_crops = min(self.max_crops, max_tiles - 1) if max_tiles else self.max_crops
        columns, rows = 1, 1
        if should_split(detail, self.processor.crop_to_patches) and max_crops > 1:
            min_crops = min(self.min_crops, max_crops)
            columns, rows = get_optimal_tiled_canvas(size[::-1], self.largest_tile, min_crops, max_crops)
        regions = grid_and_overview(columns, rows)
        return Layout(
            tiles=(self.largest_tile,) * len(regions),
            regions=regions,
            text=f"<img>{IMAGE_TOKEN * self.tokens_per_tile * len(regions)}</img>",
            pieces=whole_tiles(len(regions), self.tokens_per_tile),
            steps=(columns, rows),
        )

    def cut(self, image: Image, layout: Layout) -> list[Image]:
        (columns, rows), side, resample = layout.steps, self.side, self.processor.resample
        overview = image.resize(self.largest_tile, resample)
        if columns * rows == 1:
            return [overview]
        canvas = image.resize((columns * side, rows * side), resample)
        return [*map(canvas.crop, grid_boxes(canvas.size, side)), overview]


class InternVlVideo(VideoForm):
    """By default 32 frames, each one square tile after its number."""

    marks = VideoMarks("<video>", IMAGE_TOKEN, "<video>\n")

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.most_frames = video_settings(checkpoint).get("num_frames", 32)

    def plan(self, clip: Clip, geometry: Any, detail: Detail, max_tiles: int | None) -> VideoLayout:
        count, tokens = len(clip.times), geometry.tokens_per_tile
        text = "\n".join(f"Frame{index + 1}: <img>{IMAGE_TOKEN * tokens}</img>" for index in range(count))
        return whole_frames(geometry.largest_tile, text, whole_tiles(count, tokens), geometry)


def stand_ins(config: Any) -> StandIns:
    height, width = config.vision_config.image_size
    tokens = {IMAGE_TOKEN: config.image_token_id, "<img>": None, "</img>": None}
    imagenet = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    settings = {"size": {"height": height, "width": width}, **imagenet}
    return StandIns(f"{IMAGE_TOKEN}\n", tokens, settings, "<|im_start|>", "<|im_end|>")


FAMILY = Family(InternVlGeometry, tower="internvl", video=InternVlVideo, stand_ins=stand_ins)
