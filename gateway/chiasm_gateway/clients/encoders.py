"""The pool of encoders, and the hashing by which every gateway assigns a tile to the same one."""

import hashlib
import math
from collections import Counter
from collections.abc import Collection

from chiasm_core.protocol.services import EncoderApi
from chiasm_gateway.clients.replicas import Replicas


def assign(manifest: Collection[str], urls: Collection[str]) -> dict[str, str]:
    """Maps an image's tiles to URLs by rendezvous hashing, with at most ceil(tiles / URLs) on each."""
    tiles = set(manifest)
    max_load = math.ceil(len(tiles) / len(urls))
    ranked = sorted((hashlib.sha256(f"{t} {url}".encode()).digest(), t, url) for t in tiles for url in urls)
    assignment: dict[str, str] = {}
    loads: Counter[str] = Counter()
    for _, tile, url in ranked:
        if tile not in assignment and loads[url] < max_load:
            assignment[tile] = url
            loads[url] += 1
    return assignment


class Encoders:
    def __init__(self, replicas: Replicas[EncoderApi], share_a_store: bool) -> None:
        self.replicas = replicas
        self.share_a_store = share_a_store  # they use Redis, and not a cache each
        self.last_dtype = ""

    async def dtype(self) -> str:
        """The dtype that most encoders compute in. Tile keys include it, so the other encoders go unused."""
        if not self.last_dtype:
            await self.replicas.wait()
        self.last_dtype = self.replicas.precision() or self.last_dtype
        return self.last_dtype
