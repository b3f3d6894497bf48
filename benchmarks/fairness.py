"""What a small request waits beside heavy work, and what that costs: python -m benchmarks.fairness

Small requests come one after another for as long as the heavy work lasts. Its cost is measured against the
order that would waste least: the heavy work undisturbed, and then all those small requests in one batch.
Two engines run the two orders, in turns, so that a change in the machine's speed meets both.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count

from chiasm_core.loader import open_checkpoint
from chiasm_core.protocol.messages import GenerateRequest, SamplingParams
from chiasm_core.settings import DecoderSettings
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.scheduling.sequence import Sequence
from chiasm_decoder.startup.loading import load_engine

SMALL_PROMPT = 24
numbers = count()


def request(prompt: int, tokens: int, choices: int = 1, tenant: str = "") -> list[Sequence]:
    """Each has a scope of its own, so none finds another's prompt in the cache."""
    name = str(next(numbers))
    message = GenerateRequest(
        name, list(range(prompt)), [], SamplingParams(tokens), tenant=tenant, request_id=name
    )
    return [Sequence(message) for _ in range(choices)]


@dataclass(frozen=True)
class Workload:
    heavy: Callable[[], list[Sequence]]
    small_tokens: int


WORKLOADS = {
    "prompt": Workload(lambda: request(6000, 1), 1),
    "prompt-stream": Workload(lambda: request(6000, 1), 64),
    "choices": Workload(lambda: request(40, 96, 32) + request(40, 96, 32), 16),
    "tenant": Workload(lambda: [x for _ in range(128) for x in request(24, 32, tenant="heavy")], 16),
}


@dataclass
class Run:
    engine: Engine
    seconds: float = 0
    waits: list[tuple[int, float]] = field(default_factory=list)  # each small request's steps and seconds

    def add(self, sequences: list[Sequence]) -> list[Sequence]:
        for sequence in sequences:
            self.engine.scheduler.add(sequence)
        return sequences

    def has_ended(self, sequences: list[Sequence]) -> bool:
        return all(sequence.status == "finished" for sequence in sequences)

    def step(self) -> None:
        started = time.perf_counter()
        self.engine.step()
        self.seconds += time.perf_counter() - started

    def until_done(self, sequences: list[Sequence]) -> Iterator[None]:
        self.add(sequences)
        while not self.has_ended(sequences):
            yield self.step()

    def small(self, tokens: int) -> Iterator[None]:
        steps, seconds = self.engine.steps, self.seconds
        yield from self.until_done(request(SMALL_PROMPT, tokens))
        self.waits.append((self.engine.steps - steps, self.seconds - seconds))

    def mixed(self, workload: Workload) -> Iterator[None]:
        heavy = self.add(workload.heavy())
        for _ in range(2):  # so that it has taken all it can
            yield self.step()
        while not self.has_ended(heavy):
            yield from self.small(workload.small_tokens)
            yield self.step()  # which has begun by the time that a client has read its answer


def measure(workload: Workload, engines: list[Engine]) -> list[str]:
    alone, mixed, apart = Run(engines[0]), Run(engines[0]), Run(engines[1])
    for _ in range(3):
        list(alone.small(workload.small_tokens))
    going = [(mixed, mixed.mixed(workload)), (apart, apart.until_done(workload.heavy()))]
    while going:
        behind = min(going, key=lambda pair: pair[0].seconds)
        if next(behind[1], "ended"):
            going.remove(behind)
    list(apart.until_done([x for _ in mixed.waits for x in request(SMALL_PROMPT, workload.small_tokens)]))
    steps, seconds = zip(*mixed.waits, strict=True)
    steps_alone, seconds_alone = min(alone.waits)
    return [
        str(len(steps)),
        f"{steps_alone}, {max(steps)}",
        f"{seconds_alone:.2f}, {statistics.median(seconds):.2f}",
        f"{apart.seconds:.1f}, {mixed.seconds:.1f}",
        f"{apart.seconds / mixed.seconds:.3f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--model", default=DecoderSettings().model)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {', '.join(unknown)}")
    settings = DecoderSettings(model=options.model)
    first = load_engine(open_checkpoint(settings), settings)
    engines = [first, Engine(first.model, first.capacity)]
    columns = [
        "Workload",
        "Small requests",
        "Steps alone, and at most",
        "Seconds alone, and the median",
        "All the work apart, and mixed, s",
        "Throughput",
    ]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for name in options.workloads:
        print("|", " | ".join([name, *measure(WORKLOADS[name], engines)]), "|", flush=True)


if __name__ == "__main__":
    main()
