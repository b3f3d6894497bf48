"""CUDA graphs for a tower whose tiles all have one size."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.gpu.graphs import Recorder


class TowerGraphs:
    """One graph per power-of-two batch size. A batch is split, not padded, since every tile is costly."""

    def __init__(
        self,
        backend: Backend,
        run: Callable[[Sequence[Tensor]], list[Tensor]],
        size: tuple[int, int],
        max_tiles: int,
    ) -> None:
        self.backend = backend
        counts = [2**power for power in reversed(range(max_tiles.bit_length()))]
        self.pixels = torch.zeros(counts[0], size[1], size[0], 3, dtype=torch.uint8, device=backend.device)

        def stacked(pixels: Tensor) -> Tensor:
            return torch.stack(run(list(pixels)))

        recorder = Recorder(backend)
        self.replays = {count: recorder.record(partial(stacked, self.pixels[:count])) for count in counts}

    def __call__(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        """Encodes uint8 [height, width, 3] host tiles. The next part is pinned while a graph runs."""
        embeddings: list[Tensor] = []
        for count, replay in self.replays.items():
            while len(tiles) - len(embeddings) >= count:
                for buffer, tile in zip(self.pixels[:count], tiles[len(embeddings) :], strict=False):
                    buffer.copy_(self.backend.pinned(tile), non_blocking=True)
                embeddings.extend(replay().clone())
        return embeddings
