"""The `tile_map` extension: where each image's tiles lie, and which of them this request had encoded."""

from typing import Any

from chiasm_gateway.supply import Supply


def tile_map(supply: Supply) -> list[dict[str, Any]]:
    """Equal tiles are encoded once, so only the first of them is marked, and the marks add up to `usage`."""
    unmarked, images = set(supply.encoded), []
    for picture, keys in supply.manifests.items():
        tiles = []
        for key, region in zip(keys, picture.layout.regions, strict=True):
            tiles.append({"region": [round(edge, 4) for edge in region], "encoded": key in unmarked})
            unmarked.discard(key)
        page = {"page": picture.page.index + 1, "width": picture.page.width, "height": picture.page.height}
        images.append({"param": picture.where} | page | {"tiles": tiles})
    return images
