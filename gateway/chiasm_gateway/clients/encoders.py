"""The encoders, and the one that every gateway would choose for each tile."""

import hashlib
import math
from collections import Counter
from collections.abc import Collection, Sequence

from chiasm_core.protocol.messages import EncodeRequest, TileKeys
from chiasm_core.tasks import together
from chiasm_gateway.clients.replicas import Lost, Replica, Replicas


def place(manifest: Collection[str], replicas: Collection[str]) -> dict[str, str]:
    """Tile → replica, by rendezvous hashing, with at most ceil(tiles / replicas) of an image on each."""
    tiles = set(manifest)
    most = math.ceil(len(tiles) / len(replicas))
    bids = sorted((hashlib.sha256(f"{t} {r}".encode()).digest(), t, r) for t in tiles for r in replicas)
    placed: dict[str, str] = {}
    loads: Counter[str] = Counter()
    for _, tile, replica in bids:
        if tile not in placed and loads[replica] < most:
            placed[tile] = replica
            loads[replica] += 1
    return placed


class Encoders:
    def __init__(self, replicas: Replicas, share_a_store: bool) -> None:
        self.replicas = replicas
        self.share_a_store = share_a_store
        self.last_dtype = ""

    async def dtype(self) -> str:
        """What most encoders compute in. Tile keys cover it, so the others are passed over."""
        ready = self.replicas.ready() if self.last_dtype else await self.replicas.wait()
        self.last_dtype = max(
            sorted(dtypes := [replica.dtype for replica in ready]), key=dtypes.count, default=self.last_dtype
        )
        return self.last_dtype

    async def find(self, tiles: list[str], replicas: Sequence[Replica]) -> dict[str, str]:
        """Tile → the URL of a replica that has it in its own cache."""

        async def held_by(replica: Replica) -> list[str]:
            try:
                return (await replica.ask("/find", TileKeys(tiles), TileKeys)).keys
            except Lost:
                return []

        answers = await together(map(held_by, replicas))
        return {tile: replica.url for replica, held in zip(replicas, answers, strict=True) for tile in held}

    async def encode(self, url: str, request: EncodeRequest) -> list[str] | None:
        """The tiles that this call caused to be encoded, or None if the replica was lost."""
        try:
            if replica := self.replicas.known.get(url):
                return (await replica.ask("/encode", request, TileKeys)).keys
        except Lost:
            self.replicas.failovers.inc()
        return None

    def report_lost(self, url: str, cause: str) -> None:
        """A decoder got no rows from it. It is used again when it answers a probe."""
        self.replicas.failovers.inc()
        if replica := self.replicas.known.get(url):
            replica.mark_down(f"a decoder got no rows from it: {cause}")
