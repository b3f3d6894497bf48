"""Checks the kernels, and times the tower and the engine, on a published model's shape.

It runs from a bare checkout on random weights, and prints a Markdown table, a row at a time.
"""

import argparse
import json
import logging
import math
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.engine import PROCESSOR, seconds, serve  # first, since it puts the services on the path
from benchmarks.published_shapes import MODELS, shrunk
from chiasm_core.checkpoint import Checkpoint
from chiasm_core.compute.backend import Backend, choose_backend
from chiasm_core.compute.gpu import tuning
from chiasm_core.compute.gpu.download import Downloads
from chiasm_core.compute.weights import EMBEDDING, Weights
from chiasm_core.protocol.messages import GenerateRequest, SamplingParams, Span, Tile
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.model.architecture import read_architecture
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.startup.gpu_kernel_check import check_graphs, check_kernels, check_sampler
from chiasm_decoder.startup.pools import Limits
from chiasm_decoder.startup.sizing import size_capacity
from chiasm_encoder.towers import Encoder
from chiasm_encoder.towers.gpu_checks import check_attention

QWEN_SAMPLING = SamplingParams(1, temperature=1, top_k=20, top_p=0.95)
TOKEN_PIXELS = 32  # the side of the square that becomes one image token


@dataclass(frozen=True)
class Load:
    photo: tuple[int, int] = (1280, 960)
    screen: tuple[int, int] = (2400, 1088)
    tokens: int = 128  # of a short prompt, and of an answer
    streams: tuple[int, ...] = (64, 250)
    prompts: tuple[int, ...] = (2048, 8000)
    photos: int = 16
    context: int = 32768
    repeats: int = 2


TINY_LOAD = Load((64, 32), (96, 64), 2, (2,), (12,), 1, 16, 1)


class Report(logging.Handler):
    """Prints the table. The autotuner's choices and the log's lines, such as a dropped kernel's, are rows."""

    def __init__(self, minutes: float) -> None:
        super().__init__()
        self.started, self.minutes, self.failed = time.monotonic(), minutes, False
        print("| At, s | Part | What | Result |\n|---|---|---|---|")

    def row(self, *cells: str) -> None:
        texts = (" ".join(cell.replace("|", "/").split())[:300] for cell in cells)
        print(f"| {time.monotonic() - self.started:.0f} | {' | '.join(texts)} |", flush=True)

    def emit(self, record: logging.LogRecord) -> None:
        if not (times := getattr(record, "microseconds", None)):
            self.row("log", record.levelname.lower(), record.getMessage())
            return
        best: dict[str, float] = {}  # of each kind of candidate, whatever its tile
        for name in sorted(times, key=times.get):
            best.setdefault(name.partition("(")[0].replace("Tile", "Triton"), times[name])
        self.row("kernel, us", vars(record)["task"], ", ".join(f"{name} {x:.0f}" for name, x in best.items()))

    def run(self, part: str, what: str, work: Callable[[], str | None]) -> bool:
        """Prints the work's result, or why there is none. Returns whether it succeeded."""
        if time.monotonic() - self.started > 60 * self.minutes:
            self.row(part, what, "not run: see --minutes")
            return False
        try:
            self.row(part, what, work() or "agrees with the reference")
        except Exception as error:
            traceback.print_exc()  # to stderr, so the table stays clean
            self.row(part, what, f"FAILED: {type(error).__name__}: {error}")
            self.failed = True
            return False
        return True


class DeviceWeights(Weights):
    """Random weights whose matrices are made on the device, since a host takes minutes to make 35B."""

    def raw(self, name: str, shape: tuple[int, ...] | None = None, *dtypes: Any) -> Tensor:
        if len(self.left[name].shape) not in (2, 3):
            return super().raw(name, shape, *dtypes)
        size, backend = self.left.pop(name).shape, self.backend
        return torch.randn(size, dtype=backend.dtype, device=backend.device).div_(math.sqrt(size[-1]))

    def bytes_a_token(self) -> float:
        """What one stream's step reads of the weights not yet taken: no embedding, and few of the experts."""
        text = self.checkpoint.config.text_config
        routed = getattr(text, "num_experts_per_tok", 1) / getattr(text, "num_experts", 1)
        return sum(
            math.prod(x.shape) * self._bytes_per_element(name, x) * (routed if ".experts." in name else 1)
            for name, x in self.left.items()
            if not name.startswith(EMBEDDING)
        )


class Tower:
    def __init__(self, checkpoint: Checkpoint, backend: Backend, load: Load) -> None:
        self.checkpoint, self.backend, self.load = checkpoint, backend, load

    def start(self) -> str:
        weights = DeviceWeights(self.checkpoint, "vision", self.backend)
        size, geometry = weights.loaded_bytes(), SimpleNamespace(processor=PROCESSOR)
        # The family's description imports Pillow, and all three models have this tower.
        with patch("chiasm_encoder.towers.family_of", lambda _: SimpleNamespace(tower="qwen3_vl")):
            self.encoder = Encoder(self.checkpoint, geometry, self.backend, weights)
        return f"{size / 2**30:.1f} GiB"

    def images(self, size: tuple[int, int], count: int) -> str:
        """From pixels on the host to embeddings on the host."""
        tiles = [Tile(*size, np.random.default_rng(n).bytes(3 * math.prod(size))) for n in range(count)]
        start = Downloads(self.backend).start if self.backend.device.type == "cuda" else lambda x: lambda: x
        taken = seconds(lambda: start(self.encoder(tiles))(), 2 * self.load.repeats)
        tokens = count * math.prod(size) // TOKEN_PIXELS**2
        return f"{1e3 * taken:.1f} ms, {count / taken:.1f} images/s, {tokens / taken:,.0f} tokens/s"

    def report(self, report: Report) -> None:
        if not report.run("tower", "load", self.start):
            return
        if self.backend.triton:
            report.run("check", "the tower's attention", partial(check_attention, self.encoder))
        for size, count in [(self.load.photo, 1), (self.load.photo, 4), (self.load.screen, 1)]:
            report.run("tower", f"{count} of {size[0]} x {size[1]}", partial(self.images, size, count))


class Decoder:
    def __init__(self, checkpoint: Checkpoint, backend: Backend, load: Load) -> None:
        self.checkpoint, self.backend, self.load = checkpoint, backend, load
        self.grid = load.photo[1] // TOKEN_PIXELS, load.photo[0] // TOKEN_PIXELS

    def load_model(self) -> str:
        weights = DeviceWeights(self.checkpoint, "text", self.backend)
        size, self.bytes_a_token = weights.loaded_bytes(), weights.bytes_a_token()
        self.model = TextModel(read_architecture(self.checkpoint.config), weights)
        torch.cuda.empty_cache()
        return f"{size / 2**30:.1f} GiB"

    def start_engine(self) -> str:
        limits = Limits(self.load.context, False, max(self.load.streams))
        capacity = size_capacity(self.model, limits, int(0.9 * self.backend.free_memory()))
        self.engine = Engine(self.model, capacity)
        return f"{capacity.max_sequences} sequences, a context of {capacity.context:,}"

    def seconds(self, count: int, length: int, sampling: SamplingParams, with_photo: bool = False) -> float:
        """To answer so many requests at once, each with `length` new tokens of text."""
        shape, rows = self.model.shape, math.prod(self.grid) * with_photo
        prompts = np.random.default_rng(0).integers(shape.vocabulary, size=(count, rows + length)).tolist()
        spans = [Span(0, "tile", 0, rows, grid=self.grid)] * with_photo
        requests = [GenerateRequest("", x, spans, replace(sampling, seed=n)) for n, x in enumerate(prompts)]
        photo = self.backend.pinned(torch.randn(rows, shape.embedding_width).to(self.backend.dtype))
        return seconds(partial(serve, self.engine, requests, photo), self.load.repeats)

    def one_stream(self, sampling: SamplingParams) -> str:
        """The difference between a long answer and one token leaves out the prompt."""
        tokens = self.load.tokens
        short, long = (self.seconds(1, tokens, replace(sampling, max_tokens=n)) for n in (1, 1 + tokens))
        rate = tokens / (long - short)
        return f"{rate:.1f} tokens/s, {rate * self.bytes_a_token / 1e9:,.0f} GB/s of weights"

    def streams(self, count: int) -> str:
        tokens = self.load.tokens
        taken = self.seconds(count, tokens, replace(QWEN_SAMPLING, max_tokens=tokens))
        return f"{count * tokens / taken:,.0f} output tokens/s"

    def prefill(self, count: int, length: int, with_photo: bool = False) -> str:
        taken = self.seconds(count, length, SamplingParams(1), with_photo)
        tokens = count * (length + math.prod(self.grid) * with_photo)
        return f"{1e3 * taken:.1f} ms, {tokens / taken:,.0f} prompt tokens/s"

    def report(self, report: Report) -> None:
        load, run = self.load, partial(report.run, "engine")
        if not run("load", self.load_model):
            return
        if self.backend.triton:
            report.run("check", "layers, attention and states", partial(check_kernels, self.model))
            report.run("check", "the sampler", partial(check_sampler, self.model))
        if not run("size the cache and capture graphs", self.start_engine):
            return
        if self.backend.triton:
            forward, capacity = self.engine.runner.forward, self.engine.capacity
            report.run("check", "CUDA graphs", partial(check_graphs, self.model, forward, capacity))
        run("one stream, greedy", partial(self.one_stream, SamplingParams(1)))
        run("one stream, top_k 20 and top_p 0.95", partial(self.one_stream, QWEN_SAMPLING))
        for length in load.prompts:
            run(f"a prompt of {length:,}", partial(self.prefill, 1, length))
        run(f"{load.photos} prompts with a photo", partial(self.prefill, load.photos, load.tokens, True))
        for count in load.streams:
            run(f"{count} streams, {load.tokens} tokens in and out", partial(self.streams, count))


def installed(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"no {package}"


def describe(backend: Backend) -> str:
    if backend.device.type != "cuda":
        return str(backend)
    gpu = torch.cuda.get_device_properties(backend.device)
    return f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}, {backend}"


@contextmanager
def logging_to(report: Report) -> Iterator[None]:
    logger = logging.getLogger()
    level = logger.level
    logger.addHandler(report)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(report)
        logger.setLevel(level)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--no-kernels", action="store_true", help="plain torch")
    parser.add_argument("--tiny", action="store_true", help="a model and a load that a CPU runs in seconds")
    parser.add_argument("--minutes", type=float, default=9.5, help="after which no row is begun")
    options = parser.parse_args()
    config, load = (
        (shrunk(MODELS[options.model]), TINY_LOAD) if options.tiny else (MODELS[options.model], Load())
    )
    backend = choose_backend(options.device, kernels=not options.no_kernels, threads=torch.get_num_threads())
    if backend.device.type == "cpu" and not options.tiny:
        parser.error("torch sees no GPU. A CPU can run --tiny.")
    report = Report(options.minutes)
    report.row("setup", options.model + ", tiny" * options.tiny, describe(backend))
    report.row(
        "setup", "libraries", ", ".join(map(installed, ("torch", "triton", "transformers", "fla-core")))
    )
    with tempfile.TemporaryDirectory() as folder, logging_to(report), torch.inference_mode():
        Path(folder, "config.json").write_text(json.dumps(config))
        checkpoint = Checkpoint(options.model, Path(folder), None, "random", dummy=True)
        with patch.object(tuning, "choices_folder", lambda _: Path(folder)):  # so that every kernel is timed
            for service in (Tower, Decoder):
                service(checkpoint, backend, load).report(report)
                torch.cuda.empty_cache()
    return int(report.failed)


if __name__ == "__main__":
    sys.exit(main())
