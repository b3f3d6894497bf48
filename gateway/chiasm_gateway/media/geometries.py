"""Builds the geometry that plans a request's images from its `mm_processor_kwargs`.

A layout determines every pixel, so the server's own geometry can preprocess what another has planned.
"""

import asyncio
import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import RequestError, SetupError
from chiasm_core.families import load_geometry
from chiasm_core.families.geometry import Geometry
from chiasm_gateway.conversation import Chat
from chiasm_gateway.media.preprocessing import PlannedImage

FIELD = "mm_processor_kwargs"
MAX_CHARACTERS = 4096
# Planning takes time and memory in proportion to these, before the context is checked.
MAX_PIXELS = 2**27
MAX_VALUES = {
    "image_grid_pinpoints": 8192,
    "max_patches": 128,
    "max_soft_tokens": 16384,
    "min_patches": 128,
    "pan_and_scan_max_num_crops": 128,
}


def is_within(value: Any, most: int) -> bool:
    if isinstance(value, dict | list):
        return all(is_within(item, most) for item in (value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int | float) or value <= most


class Geometries:
    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        self.checkpoint = checkpoint
        self.overrides = overrides
        self.own = load_geometry(checkpoint, overrides)
        self.load = lru_cache(32)(self._load)

    async def of(self, chat: Chat) -> Geometry:
        """Return the request's geometry. Clients always send their kwargs, so text requests ignore them."""
        if not (chat.processor_kwargs and chat.attachments):
            return self.own
        if len(text := json.dumps(chat.processor_kwargs, sort_keys=True)) > MAX_CHARACTERS:
            raise RequestError(f"this has {len(text)} characters, and the limit is {MAX_CHARACTERS}.", FIELD)
        return await asyncio.to_thread(self.load, text)

    def check(self, images: Iterable[PlannedImage]) -> None:
        """Refuse tile sizes that the encoders, which size their memory by the server's geometry, reject."""
        for image in (image for image in images if not image.embeddings):
            if refused := [tile for tile in image.layout.tiles if not self.own.accepts(tile)]:
                width, height = refused[0]
                raise RequestError(
                    f"these make a tile of {width} x {height} of {image.where}, which this server's encoders "
                    "do not take. Start it with the same values in --mm-processor-kwargs.",
                    FIELD,
                )

    def _load(self, text: str) -> Geometry:
        asked = json.loads(text)
        for name, value in asked.items():
            if not is_within(value, most := MAX_VALUES.get(name, MAX_PIXELS)):
                raise RequestError(f"a request may set {name[:40]} to at most {most}.", FIELD)
        superseded = ("min_pixels", "max_pixels") if "size" in asked else ()  # two spellings of one bound
        kept = {name: value for name, value in self.overrides.items() if name not in superseded}
        try:
            return load_geometry(self.checkpoint, kept | asked)
        except SetupError as error:
            raise RequestError(str(error).replace("--mm-processor-kwargs", "this"), FIELD) from None
