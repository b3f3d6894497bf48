"""Rewinds recurrent states to the accepted part of a draft, with no state slot for each draft token.

A step leaves the state that it read untouched. So after a rejection, the delta rule alone runs again from
that state, over the saved inputs of the accepted tokens. No matmul is repeated.
"""

from itertools import accumulate

import numpy as np
import torch

from chiasm_core.compute.metadata import StateMetadata
from chiasm_decoder.model.delta_net import DeltaNet
from chiasm_decoder.model.operations import Cache
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.scheduling.sequence import Chunk


class StateRewinder:
    def __init__(self, model: TextModel, caches: list[Cache], size: int) -> None:
        """Each step saves the inputs of its first `size` tokens. A step's decoding chunks come first."""
        self.backend = backend = model.backend
        self.size = size
        pairs = zip((layer.mixer for layer in model.layers), caches, strict=False)
        self.caches = {mixer: cache for mixer, cache in pairs if isinstance(mixer, DeltaNet)}
        self.saved_inputs = {
            mixer: [
                torch.empty(size, projection.outputs, dtype=backend.dtype, device=backend.device)
                for projection in (mixer.qkvz, mixer.gates)
            ]
            for mixer in self.caches
        }

    def rewind(self, kept_tokens: dict[Chunk, range]) -> None:
        """Sets each chunk's `state_out` to the state after these tokens of the last step's batch."""
        upload = self.backend.upload
        starts = [0, *accumulate(map(len, kept_tokens.values()))]
        slots = [chunk.state_in for chunk in kept_tokens], [chunk.state_out for chunk in kept_tokens]
        metadata = StateMetadata.upload(upload, *(np.array(column, np.int32) for column in (starts, *slots)))
        indices = upload(np.array([index for tokens in kept_tokens.values() for index in tokens]))
        for mixer, (projected, gates) in self.saved_inputs.items():
            mixer.mix(self.backend, projected[indices], gates[indices], self.caches[mixer], metadata)
