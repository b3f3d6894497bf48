"""Gemma 4: the whole image is one tile, scaled up or down to about `max_soft_tokens` tokens."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_core.families import Family, StandIns, gated_block
from chiasm_core.families.geometry import (
    WHOLE,
    Detail,
    Geometry,
    Layout,
    Size,
    load_processor,
    require,
    whole_tiles,
)
from chiasm_core.families.video import (
    Clip,
    VideoForm,
    VideoLayout,
    VideoMarks,
    frame_count,
    minutes_and_seconds,
    video_settings,
    whole_frames,
)

LOW_DETAIL_TOKENS = 70  # the smallest budget that the model was trained on
VIDEO_TOKEN = "<|video|>"


class Gemma4Geometry(Geometry):
    marker = placeholder = "<|image|>"

    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        from transformers import Gemma4ImageProcessorPil

        config, vision = checkpoint.config, checkpoint.config.vision_config
        if vision is None:
            raise SetupError(f"The model {checkpoint.name} has no vision_config.")
        self.processor = load_processor(checkpoint, Gemma4ImageProcessorPil, overrides, ["max_soft_tokens"])
        pool = vision.pooling_kernel_size
        require(self.processor, do_resize=True, patch_size=vision.patch_size, pooling_kernel_size=pool)
        if config.model_type == "gemma4":
            heads = vision.num_attention_heads
            require(vision, num_key_value_heads=heads, hidden_activation="gelu_pytorch_tanh")
            require(vision.rope_parameters, rope_type="axial")
        self.bidirectional = config.text_config.use_bidirectional_attention == "vision"
        self.token_side = vision.patch_size * pool  # in pixels
        self.max_tokens = int(self.processor.max_soft_tokens)
        side = math.ceil(math.sqrt(self.max_tokens)) * self.token_side
        self.largest_tile = (side, side)

    def fit(self, size: Size, max_tokens: int) -> tuple[Size, int]:
        """The tile for an image of `size`, and how many tokens it has."""
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        height, width = get_aspect_ratio_preserving_size(size[1], size[0], self.token_side, max_tokens, 1)
        return (width, height), width * height // self.token_side**2

    def plan(self, size: Size, detail: Detail, max_tiles: int | None) -> Layout:
        tile, tokens = self.fit(size, LOW_DETAIL_TOKENS if detail == "low" else self.max_tokens)
        text = f"<|image>{self.placeholder * tokens}<image|>"
        return Layout((tile,), (WHOLE,), text, whole_tiles(1, tokens))

    def accepts(self, tile: Size) -> bool:
        whole_tokens = all(side > 0 and side % self.token_side == 0 for side in tile)
        return whole_tokens and math.prod(tile) <= self.max_tokens * self.token_side**2


class Gemma4Video(VideoForm):
    """By default 32 frames, each one small tile after its timestamp."""

    marks = VideoMarks(VIDEO_TOKEN, VIDEO_TOKEN, VIDEO_TOKEN)

    def __init__(self, checkpoint: Checkpoint) -> None:
        settings = video_settings(checkpoint)
        self.most_frames = settings.get("num_frames", 32)
        self.max_tokens: int = settings.get("max_soft_tokens", LOW_DETAIL_TOKENS)

    def sample(self, total: int, rate: float, fps: float | None, count: int | None) -> Iterable[int]:
        count = frame_count(total, rate, fps, count, self.most_frames)
        return [index * total // count for index in range(count)]

    def plan(self, clip: Clip, geometry: Any, detail: Detail, max_tiles: int | None) -> VideoLayout:
        budget = {"low": LOW_DETAIL_TOKENS, "auto": self.max_tokens, "high": geometry.max_tokens}[detail]
        size, tokens = geometry.fit(clip.size, min(budget, geometry.max_tokens))
        frame = f"<|image>{VIDEO_TOKEN * tokens}<image|>"
        text = " ".join(f"{minutes_and_seconds(time)} {frame}" for time in clip.times)
        return whole_frames(size, text, whole_tiles(len(clip.times), tokens), geometry)


def stand_ins(config: Any) -> StandIns:
    vision = config.vision_config
    tokens = {
        "<|image>": config.boi_token_id,
        "<|image|>": config.image_token_id,
        "<image|>": config.eoi_token_id,
        **dict.fromkeys(["<|channel>", "<channel|>", "<|think|>", "<|tool_call>", "<tool_call|>", '<|"|>']),
        **dict.fromkeys(["<|tool>", "<tool|>", "<|tool_response>", "<tool_response|>"]),
    }
    settings = {"patch_size": vision.patch_size, "pooling_kernel_size": vision.pooling_kernel_size}
    return StandIns("<|image|>", tokens, settings, "<|turn>", "<turn|>")


FAMILY = Family(
    Gemma4Geometry, tower="gemma4", video=Gemma4Video, tower_block=gated_block, stand_ins=stand_ins
)
