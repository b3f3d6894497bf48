"""The decoder's Prometheus metrics, read from the engine at each scrape."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from chiasm_core.fairness import MemoryQueue
from chiasm_decoder.engine.core import Engine


class EngineMetrics(Collector):
    def __init__(self, engine: Engine, embedding_memory: MemoryQueue) -> None:
        self.engine = engine
        self.memory = embedding_memory

    def collect(self) -> Iterator[Metric]:
        engine, scheduler = self.engine, self.engine.scheduler
        sequences = Gauge("chiasm_decoder_sequences", "Sequences held.", labels=["state"])
        sequences.add_metric(["running"], len(scheduler.running))
        sequences.add_metric(["waiting"], len(scheduler.waiting) + len(self.memory.waiting))
        yield sequences
        yield Gauge("chiasm_decoder_row_bytes", "Memory reserved for image embeddings.", self.memory.held)
        yield Gauge("chiasm_decoder_kv_usage_ratio", "Usage of the fullest KV pool.", engine.cache.usage)
        yield Counter("chiasm_decoder_preemptions", "Sequences preempted.", scheduler.preemptions)
        yield Counter("chiasm_decoder_steps", "Engine steps run.", engine.steps)
        yield Counter("chiasm_decoder_tokens", "Tokens computed, with prefill.", scheduler.computed_tokens)
        drafts = Counter("chiasm_decoder_guesses", "Draft tokens of speculative decoding.", labels=["fate"])
        drafts.add_metric(["kept"], scheduler.accepted_tokens)
        drafts.add_metric(["dropped"], scheduler.draft_tokens - scheduler.accepted_tokens)
        yield drafts
