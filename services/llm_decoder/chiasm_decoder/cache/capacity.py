"""What one decoder has room for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Capacity:
    context: int
    step_tokens: int
    max_sequences: int
    pool_sizes: list[int]  # blocks, for each kind of attention layer
    speculate: int = 0
    state_slots: int = 0  # each holds one state of all the recurrent layers, if the model has any
    queue: int = 0  # on a GPU, the sequences that it should hold, running or waiting

    @property
    def rows(self) -> int:
        """The most that one step samples from."""
        return max(self.max_sequences, 1 + self.speculate)
