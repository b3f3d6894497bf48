"""Times single forward passes, unquantised and quantised, for benchmarks/engine.py."""

import argparse
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.quantised_matmul import has_float8
from chiasm_decoder.cache.blocks import blocks_for
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.runner.batch import build_batch
from chiasm_decoder.runner.model_runner import new_forward
from chiasm_decoder.scheduling.sequence import Chunk
from chiasm_decoder.startup.gpu_kernel_check import check_graphs, check_kernels, dummy_sequence

STEP_TOKENS = 4096
ONE_STREAM_TARGETS = {"int8": 1.4, "fp8": 1.4, "int4": 2}
LEAST_RATIO = 0.85


@dataclass(frozen=True)
class Work:
    decodes: int
    prompt: int

    def __str__(self) -> str:
        parts = [f"{self.decodes} decodes"] * bool(self.decodes)
        return " and ".join(parts + [f"a prompt of {self.prompt}"] * bool(self.prompt))


def milliseconds(backend: Backend, work: Callable[[], object], passes: int, repeats: int) -> float:
    """Passes follow each other with no wait, as in the engine, so the slower of host and device counts."""
    times = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        for _ in range(passes):
            work()
        if backend.device.type == "cuda":
            torch.cuda.synchronize(backend.device)
        times.append(1e3 * (time.perf_counter() - started) / passes)
    return statistics.median(times[1:])


def times_of(model: TextModel, works: list[Work], context: int, repeats: int) -> list[float]:
    most, longest, each = max(x.decodes for x in works), max(x.prompt for x in works), blocks_for(context)
    blocks = most * each + blocks_for(longest)
    capacity = Capacity(
        max(context, longest), STEP_TOKENS, most + 1, [blocks] * len(model.shape.kv_cache_groups)
    )
    if model.backend.triton:
        check_kernels(model)
    forward = new_forward(model, capacity)
    if model.backend.triton:
        check_graphs(model, forward, capacity)
    running = [dummy_sequence(model, context, list(range(n * each, (n + 1) * each))) for n in range(most)]
    for sequence in running:  # so that the decodes read real keys
        forward(build_batch(model, [Chunk(sequence, 0, context)]))

    def time_of(work: Work) -> float:
        beside = [Chunk(sequence, context - 1, context) for sequence in running[: work.decodes]]
        prompt = dummy_sequence(model, work.prompt, list(range(most * each, blocks)))
        starts = range(0, work.prompt, STEP_TOKENS)
        steps = [[*beside, Chunk(prompt, n, min(n + STEP_TOKENS, work.prompt))] for n in starts] or [beside]

        def run() -> None:
            for chunks in steps:
                forward(build_batch(model, chunks))

        return milliseconds(model.backend, run, 2 if work.prompt > 512 else 20, repeats)

    return list(map(time_of, works))


def step_rows(load: Callable[..., TextModel], backend: Backend, options: argparse.Namespace) -> Iterator[str]:
    """Of a table: the work, the weights, the time, its ratio to the unquantised, and the target."""
    works = [Work(count, 0) for count in options.batches] + [Work(0, length) for length in options.prompts]
    works.append(Work(sorted(options.batches)[len(options.batches) // 2], min(options.prompts)))
    whole: list[float] = []
    for format in [None, *(x for x in options.quantization if x != "fp8" or has_float8(backend))]:
        times = times_of(load(format), works, options.context, options.repeats)
        gc.collect()
        torch.cuda.empty_cache()
        whole = whole or times
        for work, own, base in zip(works, times, whole, strict=True):
            target = format and f"{ONE_STREAM_TARGETS[format] if work == Work(1, 0) else LEAST_RATIO}x"
            yield f"{work} | {format or backend.dtype_name} | {own:.2f} | {base / own:.2f}x | {target or ''}"
