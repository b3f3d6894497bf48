"""DeepSeek-OCR 2: a grid of crops if the image is larger than one, then the whole image, padded."""

from collections.abc import Mapping
from typing import Any

import PIL.Image
from PIL.Image import Image

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_core.families import Family, StandIns, TowerBlock
from chiasm_core.families.geometry import (
    WHOLE,
    Detail,
    Geometry,
    Layout,
    Piece,
    Size,
    grid_boxes,
    load_processor,
    region,
    require,
    require_tile_range,
    whole_tiles,
)
from chiasm_core.protocol.messages import NgramBan

IMAGE_TOKEN = "<image>"
# Tokens along a side. The tower has learned queries for these two sizes only.
CROP_TOKENS, OVERVIEW_TOKENS = 12, 16
PATCHES_PER_TOKEN = 4  # along a side
TASK_TOKENS = ("<|grounding|>", "<|ref|>", "<|/ref|>")
# The model was trained on no roles: an image, a newline, the instruction, and at once the answer.
TEMPLATE = """\
{{- bos_token -}}
{%- for message in messages -%}
  {%- if message.content is string -%}
    {{- message.content -}}
  {%- else -%}
    {%- for part in message.content if part.type != 'text' -%}{{- '<image>\\n' -}}{%- endfor -%}
    {{- message.content | selectattr('type', 'eq', 'text') | join('\\n', 'text') -}}
  {%- endif -%}
  {{- eos_token if message.role == 'assistant' else '' -}}
{%- endfor -%}
"""
# From DeepSeek's names to transformers'. Both are in use for the same model.
RENAMES = (
    (r"^sam_model\.", "tower.sam_encoder."),
    (r"(?<=sam_encoder\.)blocks(\.\d+\.)norm", r"layers\1layer_norm"),
    (r"(?<=sam_encoder\.)blocks\.", "layers."),
    (r"(?<=patch_embed\.)proj\b", "projection"),
    *(
        (rf"(?<=neck\.){n}\b", name)
        for n, name in enumerate(["conv1", "layer_norm1", "conv2", "layer_norm2"])
    ),
    (r"(?<=sam_encoder\.)net_2\b", "proj.conv1"),
    (r"(?<=sam_encoder\.)net_3\b", "proj.conv2"),
    (r"^qwen2_model\.model\.model\.", "tower.vision_encoder."),
    (r"^qwen2_model\.(query_\d+)", r"tower.\1_resolution"),
    (r"^projector\.layers\b", "multi_modal_projector"),
    (r"^view_seperator$", "view_separator"),
    (r"\.mlp\.shared_experts\.", ".mlp.shared_expert."),
)


class DeepseekOcrGeometry(Geometry):
    marker = placeholder = IMAGE_TOKEN

    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        from transformers import DeepseekOcr2ImageProcessorPil

        sam, encoder = (
            checkpoint.config.vision_config.sam_config,
            checkpoint.config.vision_config.encoder_config,
        )
        require(sam, num_channels=3, use_abs_pos=True, use_rel_pos=True)
        require(encoder.rope_parameters, rope_type="default")
        if not isinstance(sam.patch_size, int):
            raise SetupError(f"The tower's patch_size must be one number, not {sam.patch_size!r}.")
        self.crop_side, side = (
            tokens * PATCHES_PER_TOKEN * sam.patch_size for tokens in (CROP_TOKENS, OVERVIEW_TOKENS)
        )
        self.largest_tile = (side, side)
        # DeepSeek's release has no image settings, and transformers' processor fixes the number of crops.
        sizes = {"size": {"height": side, "width": side}, "tile_size": self.crop_side}
        crops = {"min_patches": 2, "max_patches": 6}
        settings = sizes | checkpoint.image_settings | crops
        self.processor = load_processor(checkpoint, DeepseekOcr2ImageProcessorPil, overrides, crops, settings)
        require(self.processor, tile_size=self.crop_side)
        require(self.processor.size, height=side, width=side)
        self.min_crops, self.max_crops = require_tile_range(self.processor)

    def plan(self, size: Size, detail: Detail, max_tiles: int | None) -> Layout:
        from transformers.models.deepseek_ocr2.image_processing_pil_deepseek_ocr2 import (
            get_optimal_tiled_canvas,
        )

        crop, max_crops = (
            (self.crop_side,) * 2,
            min(self.max_crops, max_tiles - 1) if max_tiles else self.max_crops,
        )
        grid = 0, 0
        if detail != "low" and max(size) > self.crop_side and max_crops > 1:
            grid = get_optimal_tiled_canvas(size[::-1], crop, min(self.min_crops, max_crops), max_crops)
        cells, longest = grid_boxes(grid, 1), max(size)
        # The overview's embeddings end with the separator, which the tower appends.
        pieces = (*whole_tiles(len(cells), CROP_TOKENS**2), Piece(len(cells), 0, OVERVIEW_TOKENS**2 + 1))
        scaled = tuple(max(1, round(length * (self.largest_tile[0] / longest))) for length in size)
        return Layout(
            tiles=(*[crop] * len(cells), self.largest_tile),
            regions=(*(region(cell, grid) for cell in cells), WHOLE),
            text=IMAGE_TOKEN * sum(piece.count for piece in pieces),
            pieces=pieces,
            steps=(grid, scaled),
        )

    def cut(self, image: Image, layout: Layout) -> list[Image]:
        ((columns, rows), (width, height)), resample = layout.steps, self.processor.resample
        overview = PIL.Image.new("RGB", self.largest_tile, tuple(self.processor.background_color))
        corner = (overview.width - width) // 2, (overview.height - height) // 2
        overview.paste(image.resize((width, height), resample), corner)
        if not columns:
            return [overview]
        canvas = image.resize((columns * self.crop_side, rows * self.crop_side), resample)
        return [*map(canvas.crop, grid_boxes(canvas.size, self.crop_side)), overview]

    def accepts(self, tile: Size) -> bool:
        return tile in (self.largest_tile, (self.crop_side,) * 2)


def tower_block(vision: Any) -> TowerBlock:
    sam = vision.sam_config
    return TowerBlock(sam.hidden_size, sam.mlp_dim, sam.patch_size)


def stand_ins(config: Any) -> StandIns:
    tokens = {IMAGE_TOKEN: config.image_token_id, **dict.fromkeys(TASK_TOKENS)}
    return StandIns(f"{IMAGE_TOKEN}\n", tokens, image_settings={})


FAMILY = Family(
    DeepseekOcrGeometry,
    tower="deepseek_ocr2",
    tower_block=tower_block,
    stand_ins=stand_ins,
    renames=RENAMES,
    chat_template=TEMPLATE,
    task_tokens=TASK_TOKENS,
    ngram_ban=NgramBan(size=30, window=90),
    repeatable_tokens=("<td>", "</td>"),
)
