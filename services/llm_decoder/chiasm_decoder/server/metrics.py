"""The decoder's Prometheus metrics, read off the engine when they are asked for."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from chiasm_core.fairness import MemoryQueue
from chiasm_decoder.engine.core import Engine


class EngineMetrics(Collector):
    def __init__(self, engine: Engine, row_memory: MemoryQueue) -> None:
        self.engine = engine
        self.row_memory = row_memory

    def collect(self) -> Iterator[Metric]:
        engine, scheduler = self.engine, self.engine.scheduler
        sequences = GaugeMetricFamily("chiasm_decoder_sequences", "Sequences held.", labels=["state"])
        sequences.add_metric(["running"], len(scheduler.running))
        sequences.add_metric(["waiting"], len(scheduler.waiting) + len(self.row_memory.waiting))
        yield sequences
        rows, used = self.row_memory.held, engine.cache.usage
        yield GaugeMetricFamily("chiasm_decoder_row_bytes", "Memory set aside for rows before prefill.", rows)
        yield GaugeMetricFamily("chiasm_decoder_kv_usage_ratio", "The fullest pool's blocks in use.", used)
        yield CounterMetricFamily("chiasm_decoder_preemptions", "Sequences preempted.", scheduler.preemptions)
        yield CounterMetricFamily("chiasm_decoder_steps", "Steps run.", engine.steps)
        yield CounterMetricFamily(
            "chiasm_decoder_tokens", "Tokens computed, prompts' too.", engine.scheduler.computed_tokens
        )
        guesses = CounterMetricFamily("chiasm_decoder_guesses", "Tokens speculated.", labels=["fate"])
        guesses.add_metric(["kept"], engine.scheduler.accepted_tokens)
        guesses.add_metric(["dropped"], engine.scheduler.draft_tokens - engine.scheduler.accepted_tokens)
        yield guesses
