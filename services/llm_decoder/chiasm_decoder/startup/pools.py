"""Divides memory between the KV cache and the recurrent states. It needs neither torch nor weights."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_core.machine import show_bytes
from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_decoder.cache.blocks import blocks_for
from chiasm_decoder.cache.capacity import Capacity, PageLayout
from chiasm_decoder.cache.states import STATES_EACH
from chiasm_decoder.model.shapes import Architecture, AttentionShape, DeltaNetShape
from chiasm_decoder.startup.page_layout import page_layout
from chiasm_decoder.startup.step_memory import estimate_step_memory

if TYPE_CHECKING:
    from chiasm_core.settings import DecoderSettings

SLOTS_EACH = STATES_EACH + 1  # a running sequence's states, and a snapshot
CPU_SNAPSHOTS = 16
CPU_SHARE = 1 / 4  # of free memory, for a default context. A CPU host has other uses for its memory.
SHORTEST_CONTEXT = 256  # a default context never shrinks below this
SEQUENCES = range(64, 513, 64)  # the default batch sizes on a GPU. Larger ones gain no throughput.
TOKENS_EACH = 512  # KV cache tokens that each sequence of a default batch must have
TYPICAL_TOKENS = 1000  # the length for which the start and `chiasm inspect` say how many sequences fit
# A preempted sequence that loses a state or any block of its window starts over. So for models that have
# them, admission keeps room for this much more of each running sequence's output.
RESERVED_OUTPUT = 512
QUEUED_EACH = 4  # queued sequences per running one
LARGE_GPU = 40 * 2**30  # left after the weights. Such a GPU prefills a photo's prompt in one step.


@dataclass(frozen=True)
class Limits:
    """The limits that the settings ask for."""

    context: int
    context_is_given: bool  # if not, it is the model's maximum, and shrinks to what fits
    max_sequences: int | None  # None chooses it from the device's memory
    step_tokens: int | None = None
    kv_cache_tokens: int | None = None
    speculate: int = 0
    is_pipeline: bool = False
    is_quantised: bool = False

    @classmethod
    def of(cls, checkpoint: Checkpoint, settings: "DecoderSettings") -> "Limits":
        return cls(
            checkpoint.context(settings.max_model_len),
            settings.max_model_len is not None,
            settings.max_sequences if "max_sequences" in settings.model_fields_set else None,
            settings.step_tokens,
            settings.kv_cache_tokens,
            settings.speculate,
            is_pipeline=settings.pipeline_parallel_size > 1,
            is_quantised=bool(settings.quantization or checkpoint.compression),
        )


def largest_chunk(step_tokens: int, shape: Architecture) -> int:
    return max(step_tokens, shape.longest_span)


class Pools:
    def __init__(
        self, shape: Architecture, itemsize: int, on_gpu: bool, limits: Limits, room: int = 0
    ) -> None:
        """`room` is the memory left after the weights. On a GPU, limits that were not set grow with it."""
        self.shape = shape
        self.itemsize = itemsize
        self.on_gpu = on_gpu
        self.limits = limits
        # The stages of a pipeline have different layers, but must agree on block ids.
        shares_memory = on_gpu and not (limits.kv_cache_tokens or limits.is_pipeline)
        self.layout = page_layout(shape, itemsize) if shares_memory else None
        self.step_tokens = limits.step_tokens or (256 if not on_gpu else 2048 if room < LARGE_GPU else 4096)
        self.sequences = limits.max_sequences or (self._sequences_within(room) if on_gpu else SEQUENCES[0])
        if limits.context_is_given and (limits.kv_cache_tokens or limits.context) < limits.context:
            raise SetupError(
                f"--kv-cache-tokens {limits.kv_cache_tokens} cannot hold a context of {limits.context}. "
                "Lower --max-model-len too."
            )

    def sizes(self, tokens: int) -> list[int]:
        """The number of blocks in each KV cache group's pool, for `tokens` of context.

        Sliding layers keep only a window. If they share no pages, they get a quarter of the others' blocks.
        """
        groups, step = self.shape.kv_cache_groups, largest_chunk(self.step_tokens, self.shape)
        return [
            blocks_for(
                min(tokens, max(0 if self.layout else tokens // 4, group.window + step + 2 * BLOCK_TOKENS))
            )
            if group.window and len(groups) > 1
            else blocks_for(tokens)
            for group in groups
        ]

    def kv_bytes(self, sizes: list[int]) -> int:
        mixers = (layer.mixer for layer in self.shape.layers if not layer.shares_kv)
        values = sum(sizes[x.group] * x.cache_width for x in mixers if isinstance(x, AttentionShape))
        if (ngrams := self.shape.ngrams) and (streams := self.shape.residual_streams):
            values += sizes[0] * len(ngrams.layers) * streams.count
        return BLOCK_TOKENS * values * self.itemsize

    @property
    def slot_bytes(self) -> int:
        """The size of one recurrent state over all layers: the heads' matrices and convolution history."""
        mixers = [layer.mixer for layer in self.shape.layers if isinstance(layer.mixer, DeltaNetShape)]
        return 4 * sum(x.value_width * x.key_dim + (x.conv_width - 1) * x.channels for x in mixers)

    def tokens_within(self, memory: float, most: int) -> int:
        return bisect_right(range(1, most + 1), memory, key=self._context_bytes)

    def _context_bytes(self, tokens: int) -> int:
        """The memory of one sequence's keys and values. In pages, each pool may leave two partly empty."""
        if not (layout := self.layout):
            return self.kv_bytes(self.sizes(tokens))
        pages = self._pages_for(layout, 1, tokens) + 2 * len(layout.groups)
        return pages * (layout.page_bytes + layout.history_bytes) - STATES_EACH * self.slot_bytes

    def _pages_for(self, layout: PageLayout, sequences: int, tokens: int) -> int:
        formats = zip(layout.groups, self.sizes(tokens), strict=True)
        needs = [*formats, *([(layout.states, STATES_EACH)] if layout.states else [])]
        return sum(-(-sequences * blocks // format.blocks) for format, blocks in needs)

    def _sequences_in(self, layout: PageLayout, pages: int, tokens: int, most: int) -> int:
        return bisect_right(range(1, most + 1), pages, key=lambda n: self._pages_for(layout, n, tokens))

    def concurrent(self, capacity: Capacity) -> int:
        """How many sequences of TYPICAL_TOKENS run at once with no preemption."""
        if capacity.context < TYPICAL_TOKENS:
            return 0
        if capacity.pages:
            return self._sequences_in(
                capacity.pages, capacity.pages.count, TYPICAL_TOKENS, capacity.max_sequences
            )
        pairs = zip(capacity.pool_sizes, self.sizes(TYPICAL_TOKENS), strict=True)
        return min(capacity.max_sequences, *(size // each for size, each in pairs))

    def largest_step(self, room: int) -> Capacity:
        """The limits to profile a step at. A longer context cannot fit, and would only cost time."""
        context = max(1, self.longest_context(room))
        return Capacity(context, self.step_tokens, self.sequences, [], self.limits.speculate)

    def estimate_working_memory(self, room: int) -> int:
        """What a GPU sets aside for a step, unless it measures more. A CPU only measures."""
        step = self.largest_step(room)
        return estimate_step_memory(self.shape, self.itemsize, step, self.limits.is_quantised) * self.on_gpu

    def longest_context(self, room: int) -> int:
        """The longest context that fits in `room`, up to the one asked for. It may be 0."""
        limits = self.limits
        if limits.context_is_given or limits.kv_cache_tokens:
            most = min(limits.context, limits.kv_cache_tokens or limits.context)
            return self.tokens_within(room - SLOTS_EACH * self.slot_bytes, most)
        return self.tokens_within(self._default_kv_memory(room), limits.context)

    def divide(self, room: int, working: int) -> Capacity:
        """Sizes the pools. `room` is the memory left after the weights, of which a step needs `working`."""
        limits, left = self.limits, room - working
        context = min(limits.context, limits.kv_cache_tokens or limits.context)
        if not (limits.context_is_given or limits.kv_cache_tokens):
            context = max(self.longest_context(left), min(SHORTEST_CONTEXT, context))
        needed = limits.kv_cache_tokens or context
        if (fitting := self.tokens_within(left - SLOTS_EACH * self.slot_bytes, needed)) < needed:
            raise SetupError(
                f"A KV cache of {needed} tokens needs {show_bytes(self.kv_bytes(self.sizes(needed)))} and a "
                f"step {show_bytes(working + SLOTS_EACH * self.slot_bytes)}, but {show_bytes(room)} is left "
                f"beside the weights: enough for {fitting} tokens. {self._advice(fitting)}"
            )
        if self.layout:
            return self._in_pages(self.layout, context, left)
        slots = self._state_slots(min(left // 2, left - self.kv_bytes(self.sizes(needed))))
        sequences = self.sequences
        if slots < self._wanted_slots():
            sequences = min(sequences, slots // SLOTS_EACH)
        tokens = limits.kv_cache_tokens or self._pool_tokens(context, sequences, left, slots)
        return self._capacity(context, sequences, self.sizes(tokens), slots)

    def _in_pages(self, layout: PageLayout, context: int, memory: int) -> Capacity:
        """Gives the pools all the memory to share, up to twice what a full batch could use."""
        useful = 2 * (self._pages_for(layout, self.sequences, context) + len(layout.groups))
        count = min(layout.count, useful, memory // (layout.page_bytes + layout.history_bytes))
        sizes = [count * format.blocks for format in layout.groups]
        slots = count * layout.states.blocks if layout.states else 0
        sequences = self._sequences_in(layout, count, 1, self.sequences)
        return replace(self._capacity(context, sequences, sizes, slots), pages=replace(layout, count=count))

    def _capacity(self, context: int, sequences: int, sizes: list[int], slots: int) -> Capacity:
        starts_over = self.shape.recurrent or any(group.window for group in self.shape.kv_cache_groups)
        return Capacity(
            *(context, self.step_tokens, sequences, sizes, self.limits.speculate, slots),
            queue=QUEUED_EACH * sequences * self.on_gpu,
            reserved_output=RESERVED_OUTPUT * starts_over,
        )

    def _sequences_within(self, room: int) -> int:
        tokens_each = min(TOKENS_EACH, self.limits.context)
        if layout := self.layout:  # admission counts the memory, so a few too many do no harm
            pages = room // (layout.page_bytes + layout.history_bytes)
            at_least = self._sequences_in(layout, pages, 1, SEQUENCES[0])
            return max(1, at_least, self._sequences_in(layout, pages, tokens_each, SEQUENCES[-1]))

        def fits(count: int) -> bool:
            tokens, states = count * tokens_each, 4 * count * self.slot_bytes
            in_pool = tokens <= (self.limits.kv_cache_tokens or tokens)
            return in_pool and states <= room // 2 and states + self.kv_bytes(self.sizes(tokens)) <= room

        return max(filter(fits, SEQUENCES), default=SEQUENCES[0])

    def _default_kv_memory(self, room: int) -> float:
        """The memory for the KV cache when --max-model-len was not given."""
        if self.layout:
            return room - SLOTS_EACH * self.slot_bytes
        beside_states = room - self._state_slots(room // 2) * self.slot_bytes
        return beside_states if self.on_gpu else min(beside_states, CPU_SHARE * room)

    def _pool_tokens(self, context: int, sequences: int, room: int, slots: int) -> int:
        memory: float = room - slots * self.slot_bytes
        if self.on_gpu:
            return self.tokens_within(memory, context * sequences)
        if not self.limits.context_is_given:
            memory = min(memory, CPU_SHARE * room)
        return max(context, self.tokens_within(memory, max(2 * context, 16384)))

    def _wanted_slots(self) -> int:
        sequences = self.sequences
        return 2 * sequences + (2 * sequences if self.on_gpu else CPU_SNAPSHOTS) if self.slot_bytes else 0

    def _state_slots(self, memory: int) -> int:
        return min(self._wanted_slots(), max(SLOTS_EACH, memory // (self.slot_bytes or 1)))

    def _advice(self, fitting: int) -> str:
        given = {
            "--max-model-len": self.limits.context_is_given,
            "--kv-cache-tokens": self.limits.kv_cache_tokens,
        }
        flags = " and ".join(flag for flag, value in given.items() if value)
        if flags and fitting >= SHORTEST_CONTEXT:
            return f"Lower or leave out {flags}, or see --quantization and --memory-fraction."
        return "See --quantization and --memory-fraction."
