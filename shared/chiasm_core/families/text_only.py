"""Checkpoints that hold only a text model, such as Llama, Qwen3 and Gemma 3 1B. They need no encoder."""

from typing import Any

from chiasm_core.errors import RequestError
from chiasm_core.families import Family, StandIns
from chiasm_core.families.geometry import Detail, Geometry, Layout, Size

NO_MEDIA = "this model reads only text. Send images, PDFs and videos to a vision-language model."


class NoImages(Geometry):
    """The geometry of a model that takes no image. Its marker is a token of no vocabulary."""

    marker = placeholder = "<|chiasm:no_image|>"
    largest_tile = (0, 0)

    def __init__(self, *_: object) -> None:
        """Ignores --mm-processor-kwargs, which may be meant for another model on the server."""

    def plan(self, size: Size, detail: Detail, max_tiles: int | None) -> Layout:
        raise RequestError(NO_MEDIA)


def stand_ins(_: Any) -> StandIns:
    return StandIns(image_prompt="", special_tokens={}, image_settings={})


FAMILY = Family(NoImages, tower=None, stand_ins=stand_ins)
