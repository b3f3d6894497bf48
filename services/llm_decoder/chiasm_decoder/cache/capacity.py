"""The limits of one decoder, which start-up derives from the settings and the free memory."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PageFormat:
    """How one pool's blocks lie in a page. The ids in between are the same blocks of later layers."""

    blocks: int  # in a page
    stride: int  # from the id of one page's first block to that of the next page's

    def blocks_of(self, page: int) -> range:
        return range(page * self.stride, page * self.stride + self.blocks)


@dataclass(frozen=True)
class PageLayout:
    """The pages that a model's pools share on a GPU. See pages.py."""

    count: int
    page_bytes: int
    history_bytes: int  # for each page, outside it: the convolution history of the states that it may hold
    groups: list[PageFormat]  # for each KV cache group
    states: PageFormat | None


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
    # With pages, `pool_sizes` and `state_slots` are what each pool would hold if it had them all.
    pages: PageLayout | None = None
    reserved_output: int = 0  # admission keeps room for so many more tokens of each running sequence

    @property
    def max_samples(self) -> int:
        """The most positions that one step samples a token for, draft positions included."""
        return max(self.max_sequences, 1 + self.speculate)
