"""The engine's speed with lower precision, speculation or workers, as ratios to float32.

python -m benchmarks.features [bfloat16] [quantisation] [speculation] [workers]
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import psutil

from benchmarks.against_transformers import spread
from chiasm_core.checkpoint import Checkpoint
from chiasm_core.families import load_geometry
from chiasm_core.protocol.messages import GenerateRequest, SamplingParams
from chiasm_core.settings import DecoderSettings
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.scheduling.sequence import Sequence
from chiasm_decoder.startup.loading import load_engine, open_weights
from chiasm_gateway.conversation import Message
from chiasm_gateway.prompt.prompter import load_prompter
from tests.support.workers import Workers

DOCUMENT = (
    "The harbour office opens on Monday at eight. Boats longer than twelve metres must report to the north "
    "pier before they unload. Fuel is sold beside the old crane, and only for cash. Visitors may stay three "
    "nights without a permit; after that the fee is charged by the week. On Monday the dredger works in the "
    "inner basin, so keep to the marked channel and watch for divers. Rubbish goes in the green bins behind "
    "the ice house. Dogs must be on a lead on every pontoon. In fog, sound one long blast before you round "
    "the breakwater, and call the office by radio. Lost keys can be collected on Monday from the warden."
)
COPY = f"{DOCUMENT}\n\nRepeat the text above word for word, but write Friday in place of Monday."
STORIES = [f"Write a long story about {who}." for who in ("a fox", "a baker", "a ship", "a child") * 2]

Work = Callable[[Engine], float]
scopes = count()


def rate(requests: list[GenerateRequest], engine: Engine, prefill: bool = False) -> float:
    """Tokens per second: of prefill, or of decode once every sequence has its first token."""
    sequences = [Sequence(replace(request, scope=str(next(scopes)))) for request in requests]
    for sequence in sequences:
        engine.scheduler.add(sequence)
    started = time.perf_counter()
    while any(len(sequence.tokens) == sequence.prompt_length for sequence in sequences):
        engine.step()
    begun, before = time.perf_counter(), sum(len(sequence.tokens) for sequence in sequences)
    while engine.busy:
        engine.step()
    made = sum(len(sequence.tokens) for sequence in sequences) - before
    return before / (begun - started) if prefill else made / (time.perf_counter() - begun)


def streams(number: int) -> Work:
    def work(engine: Engine) -> float:
        requests = [GenerateRequest("", [9 + n] * 64, [], SamplingParams(64)) for n in range(number)]
        return rate(requests, engine)

    return work


def prompt(engine: Engine) -> float:
    request = GenerateRequest("", list(range(1000)), [], SamplingParams(1))
    return rate([request], engine, prefill=True)


USUAL = {"one stream": streams(1), "8 streams": streams(8), "a 1,000-token prompt": prompt}


class Bench:
    def __init__(self, model: str, repeats: int) -> None:
        self.checkpoint, self.repeats = Checkpoint.open(model), repeats
        self.settings = partial(
            DecoderSettings, model=model, dtype="float32", max_model_len=2048, speculate=0
        )
        self.plain = self.engine()

    def engine(self, **settings: Any) -> Engine:
        return load_engine(self.checkpoint, self.settings(**settings))

    def compare(self, name: str, engine: Engine, works: dict[str, Work]) -> None:
        for label, work in works.items():
            plain, other = zip(*((work(self.plain), work(engine)) for _ in range(self.repeats)), strict=True)
            ratio = statistics.median(b / a for a, b in zip(plain, other, strict=True))
            print(
                f"| {name} | {label} | {spread([*other])} | {spread([*plain])} | {ratio:.2f}x |", flush=True
            )

    def bfloat16(self) -> None:
        self.compare("--dtype bfloat16", self.engine(dtype="bfloat16"), USUAL)

    def quantisation(self) -> None:
        for format in (None, "int8", "int4"):
            size = open_weights(self.checkpoint, self.settings(quantization=format)).loaded_bytes()
            print(f"| {format or 'as stored'} | the text model's weights, MB | {size / 1e6:.0f} | | |")
            if format:
                self.compare(format, self.engine(quantization=format), USUAL)

    def speculation(self) -> None:
        prompter = load_prompter(self.checkpoint, load_geometry(self.checkpoint, {}), None)

        def asking(texts: list[str], temperature: float) -> Work:
            ids = [prompter.encode([Message("user", [text])], 2048) for text in texts]
            samplings = [SamplingParams(128, temperature=temperature, seed=seed) for seed in range(len(ids))]
            return partial(rate, [GenerateRequest("", x, [], s) for x, s in zip(ids, samplings, strict=True)])

        works = {"a copy with edits": asking([COPY], 0), "8 copies": asking([COPY] * 8, 0)}
        works |= {"free text": asking(STORIES[:1], 1), "8 of free text": asking(STORIES, 1)}
        self.compare("--speculate 8", self.engine(speculate=8), works)

    def workers(self) -> None:
        for tensor, pipeline in [(1, 2), (3, 1), (3, 2)]:
            team, name = Workers(tensor * pipeline - 1), f"{tensor} x {pipeline} workers"
            last = psutil.Process(team.pools[-1].submit(os.getpid).result())
            idle = last.memory_info().rss - last.memory_info().shared
            with team.loader() as load:
                sizes = {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline}
                engine = load(self.checkpoint, self.settings(**sizes))
                grown = last.memory_info().rss - last.memory_info().shared - idle
                print(f"| {name} | a worker's growth as it loads, MB | {grown / 1e6:.0f} | | |")
                self.compare(name, engine, {"one stream": streams(1)})
            team.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["bfloat16", "quantisation", "speculation", "workers"])
    parser.add_argument("--model", default=DecoderSettings().model)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    bench = Bench(options.model, options.repeats)
    print("| Setting | Work | Tokens/s | Plain | Ratio |\n|---|---|---|---|---|")
    for part in options.parts:
        getattr(bench, part)()


if __name__ == "__main__":
    main()
