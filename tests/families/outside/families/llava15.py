"""LLaVA 1.5's description, written as docs/models.md says. It stands for a family that a user has added."""

from transformers import CLIPImageProcessorPil

from chiasm_core.errors import SetupError
from chiasm_core.families import Family
from chiasm_core.families.geometry import Geometry, Layout, Piece, load_processor, region, require


class LlavaGeometry(Geometry):
    marker = placeholder = "<image>"

    def __init__(self, checkpoint, overrides):
        self.processor = load_processor(checkpoint, CLIPImageProcessorPil, overrides, [])
        require(self.processor, do_resize=True, do_center_crop=True)
        vision = checkpoint.config.vision_config
        if vision.model_type != "clip_vision_model":
            raise SetupError(f"{checkpoint.name} has no CLIP tower.")
        self.side = vision.image_size
        self.tokens = (self.side // vision.patch_size) ** 2
        self.largest_tile = (self.side, self.side)

    def plan(self, size, detail, max_tiles):
        scaled = tuple(int(self.side * length / min(size)) for length in size)
        left, top = ((length - self.side) // 2 for length in scaled)
        box = (left, top, left + self.side, top + self.side)
        return Layout(
            (self.largest_tile,),
            (region(box, scaled),),
            self.placeholder * self.tokens,
            (Piece(0, 0, self.tokens),),
            (scaled, box),
        )

    def cut(self, image, layout):
        scaled, box = layout.steps
        return [image.resize(scaled, self.processor.resample).crop(box)]


FAMILY = Family(LlavaGeometry, tower="llava15")
