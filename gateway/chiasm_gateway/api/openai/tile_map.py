"""The `tile_map` extension: where each image's tiles lie, and which of them this request had encoded."""

from typing import Any

from chiasm_gateway.media.tiles import RequestTiles
from chiasm_gateway.media.video.planning import PlannedVideo


def tile_map(request_tiles: RequestTiles) -> list[dict[str, Any]]:
    """Equal tiles are encoded once, so only the first of them is marked, and the marks add up to `usage`."""
    unmarked, images = set(request_tiles.encoded), []
    for image, keys in request_tiles.manifests.items():
        tiles = []
        for key, region, size in zip(keys, image.layout.regions, image.layout.tiles, strict=True):
            edges = [round(edge, 4) for edge in region]
            tiles.append({"region": edges, "size": size, "encoded": key in unmarked})
            unmarked.discard(key)
        page: dict[str, Any] = {
            "page": image.page.index + 1,
            "width": image.page.width,
            "height": image.page.height,
        }
        images.append({"param": image.where} | page | {"tiles": tiles})
        if isinstance(image, PlannedVideo):
            frames = [{"time": round(time, 6), "tile": tile} for time, tile in image.frames.items()]
            images[-1] |= {"duration": image.clip.duration, "frames": frames}
    return images
