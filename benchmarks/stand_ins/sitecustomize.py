"""Makes a tower and a runner only wait as long as an H200 took, in every process that has this on its path.

The times are those of LLaVA-NeXT 7B in bfloat16, from docs/gpu.md. What a GPU would do to its own tensors
costs nothing here. It fits every release so far, so that two can be compared.

The decoder's device is a queue, as a CUDA stream is. A pass begins when it has been asked for and the one
before has ended, and the host goes on meanwhile. Whoever reads a result waits for all that was queued first.
"""

import sys
import threading
import time
from collections.abc import Callable
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

TILE_MS = 60.5 / 16
TILE_ROWS = 577
WIDTH, VOCABULARY, MOST_TOKENS = 4096, 32064, 4096
NEXT_TOKENS_MS = {1: 4.30, 64: 7.58, 256: 18.2}  # a step of so many sequences
PROMPT_MS = {0: 0.0, 64: 0.2, 2048: 44.0, 8000: 237.7}  # what so many tokens of prompts add to a step
WORD = 100  # the token that every answer repeats


class Stream:
    free_at = 0.0

    def queue(self, seconds: float) -> None:
        self.free_at = max(self.free_at, time.perf_counter()) + seconds

    def event(self) -> Callable[[], None]:
        """A function that waits for all that has been queued so far."""
        end = self.free_at
        return lambda: time.sleep(max(0, end - time.perf_counter()))


stream = Stream()


def on_device(*shape: int) -> Any:
    """A tensor whose reductions are known beforehand."""
    import torch

    class OnDevice(torch.Tensor):
        def isfinite(self) -> Any:
            return torch.ones((), dtype=torch.bool)

        def argmax(self, *_: Any) -> Any:
            return torch.full((len(self),), WORD)

        def amax(self, *_: Any) -> Any:
            return torch.zeros(len(self))

        def cpu(self, *_: Any) -> Any:
            stream.event()()
            return self

    return torch.ones(shape, dtype=torch.bfloat16).as_subclass(OnDevice)


def replace_tower(module: ModuleType) -> None:
    rows = on_device(16, TILE_ROWS, WIDTH)

    def wait(_: Any, tiles: Any) -> list[Any]:
        time.sleep(len(tiles) * TILE_MS / 1000)
        return list(rows[: len(tiles)])

    module.Encoder.__call__ = wait


def replace_runner(module: ModuleType) -> None:
    import numpy as np
    import torch

    logits, embeddings = on_device(256, VOCABULARY), torch.ones(MOST_TOKENS, WIDTH, dtype=torch.bfloat16)
    start = module.Engine.__init__
    released = not hasattr(module, "ModelRunner")  # the other checkout may be from before the model runner

    def launch(batch: Any) -> Any:
        lengths = np.diff((batch.views if released else batch.attention)[0].query_starts)
        amounts = ((lengths == 1).sum(), NEXT_TOKENS_MS), (lengths[lengths > 1].sum(), PROMPT_MS)
        seconds = sum(np.interp(count, list(ms), list(ms.values())) for count, ms in amounts) / 1000
        if (lengths == 1).any():
            late.inc(max(0, time.perf_counter() - stream.free_at))
        stream.queue(seconds)
        device.inc(seconds)
        return logits[: len(batch.wanted if released else batch.logits_indices)]

    def start_waiting(engine: Any, *arguments: Any) -> None:
        start(engine, *arguments)
        if released:
            engine.runner, engine.overlaps = launch, True
        else:
            engine.runner.forward, engine.runner.overlaps = launch, True
        engine.model.embed = lambda tokens: embeddings[: len(tokens)]

    from prometheus_client import Counter

    device = Counter("stand_in_device_seconds", "The time of the passes that were queued.")
    late = Counter(
        "stand_in_late_seconds", "The time that the device stood idle before passes with next tokens."
    )
    module.Engine.__init__ = start_waiting


def replace_download(module: ModuleType) -> None:
    def download(tensor: Any) -> Callable[[], Any]:
        wait = stream.event()
        return lambda: wait() or tensor.numpy()

    module.download = download


def meter_cutting(_: ModuleType) -> None:
    from prometheus_client import Gauge

    def seconds() -> float:
        threads = [thread for thread in threading.enumerate() if thread.name.startswith("cutting")]
        return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident or 0)) for thread in threads)

    Gauge("stand_in_cutting_seconds", "CPU time in decoding and cutting images.").set_function(seconds)


CHANGES: dict[str, Callable[[ModuleType], None]] = {
    "chiasm_encoder.towers": replace_tower,
    "chiasm_decoder.engine.core": replace_runner,
    "chiasm_decoder.runner.sampling.device": replace_download,
    "chiasm_gateway.app": meter_cutting,
}


class AfterImport:
    """Changes each of those modules once it has been imported."""

    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name in CHANGES else None
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), CHANGES[name](module))
        return spec


sys.meta_path.insert(0, AfterImport)
