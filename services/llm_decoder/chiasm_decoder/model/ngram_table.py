"""Qwen4's table of hashed n-gram embeddings. At about 95 GiB, it stays in its files, mapped by the host."""

import numpy as np
import torch
from torch import Tensor

from chiasm_core.compute.weights import WIDTHS, Weights
from chiasm_core.errors import SetupError
from chiasm_decoder.model.shapes import NgramShape

DUMMY_ROWS = 1009  # for each hash function, with --load-format dummy


class NgramTable:
    def __init__(self, own: NgramShape, weights: Weights, name: str) -> None:
        self.own = own
        hashes = (own.longest - 1) * own.heads
        self.dim, self.scale = own.width // hashes, 1.0
        if weights.checkpoint.dummy:
            weights.skip(f"{name}.")
            self.multipliers, self.sizes = 31 ** np.arange(own.longest), np.full(hashes, DUMMY_ROWS)
            self.offsets = np.arange(hashes) * DUMMY_ROWS
            self.shards = [
                torch.randn(hashes * DUMMY_ROWS, self.dim, generator=torch.Generator().manual_seed(0))
            ]
        else:
            lengths = {
                "layer_multipliers": own.longest,
                "ngram_heads_vocab_sizes": hashes,
                "ngram_heads_offsets": hashes,
            }
            self.multipliers, self.sizes, self.offsets = (
                weights.raw(f"{name}.{part}", (length,), ["I64"]).numpy().copy()
                for part, length in lengths.items()
            )
            self._map_shards(weights, f"{name}.ngram_embedding")
        self.first_rows = np.cumsum([0, *map(len, self.shards)])
        needed = (self.offsets + self.sizes).max()
        if self.first_rows[-1] < needed or any(shard.shape[1:] != (self.dim,) for shard in self.shards):
            raise SetupError(f"The weights of {name} must hold {needed} rows of {self.dim} values.")

    def _map_shards(self, weights: Weights, name: str) -> None:
        """The releases split the table by rows. In FP8, one scale covers all of it."""
        count = sum(left.startswith(f"{name}.shard_") and left.endswith(".weight") for left in weights.left)
        names = [f"{name}.shard_{number}.weight" for number in range(count)] or [f"{name}.weight"]
        is_fp8 = f"{name}.weight_scale" in weights
        with weights.keeping_files_open():
            self.shards = [weights.raw(each, None, ["F8_E4M3"] if is_fp8 else WIDTHS) for each in names]
        if is_fp8:
            self.scale = float(weights.raw(f"{name}.weight_scale"))

    def __call__(self, history: np.ndarray) -> Tensor:
        """float32 [tokens, width], from [tokens, longest] ids: each token's own, then those before it."""
        history = history.copy()
        history[:, 1:][np.logical_or.accumulate(history[:, 1:] == self.own.eos_token, 1)] = self.own.eos_token
        hashes = np.bitwise_xor.accumulate(history * self.multipliers, 1)[:, 1:].repeat(self.own.heads, 1)
        rows = (hashes % self.sizes + self.offsets).ravel()
        owners = np.searchsorted(self.first_rows, rows, "right") - 1
        embeddings = torch.empty(len(rows), self.dim)
        for owner in np.unique(owners):
            held = np.flatnonzero(owners == owner)
            embeddings[held] = self.shards[owner][rows[held] - self.first_rows[owner]].float()
        return embeddings.mul_(self.scale).view(len(history), -1)
