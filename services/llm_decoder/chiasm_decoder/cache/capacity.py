"""The limits of one decoder, which start-up derives from the settings and the free memory."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Capacity:
    context: int  # the longest sequence, which vLLM calls max_model_len
    step_tokens: int  # the budget of prompt tokens for one step; decode tokens come on top of it
    max_sequences: int  # how many may run at once; the scheduler calls each such place a slot
    pool_sizes: list[int]  # blocks, for each KV cache group
    speculate: int = 0  # the most draft tokens for one sequence in a step
    state_slots: int = 0  # each holds one state of all the recurrent layers, if the model has any
    queue: int = 0  # on a GPU, how many sequences the decoder should accept, running or waiting
    draft_head: bool = False  # a trained head drafts tokens too

    @property
    def max_samples(self) -> int:
        """The most positions that one step samples a token for, draft positions included."""
        return max(self.max_sequences, 1 + self.speculate)
