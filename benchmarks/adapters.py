"""The engine's speed with 16 adapters loaded while serving, as ratios to an engine with none.

python -m benchmarks.adapters [MODEL] [--rank 16] [--cpu-time] [--dummy] [--dtype float32]
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

import torch
from safetensors.torch import save_file

from chiasm_core.checkpoint.adapters import CONFIG, WEIGHTS, read_adapter
from chiasm_core.loader import open_checkpoint
from chiasm_core.protocol.messages import GenerateRequest, SamplingParams
from chiasm_core.settings import DecoderSettings
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.scheduling.sequence import Sequence
from chiasm_decoder.startup.loading import load_engine

ADAPTERS = 16
scopes = count()


def load_random_adapters(engine: Engine, folder: Path, rank: int) -> list[str]:
    """Loads adapters on every linear layer that can have one, and returns their fingerprints."""
    weights = engine.model.adapted
    sizes = {name: weights.sizes[name] for names in weights.slots for name in names}
    (folder / CONFIG).write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    for slot in range(ADAPTERS):
        matrices = {}
        for name, (outputs, inputs) in sizes.items():
            matrices[f"{name}.lora_A.weight"] = torch.randn(rank, inputs) / inputs**0.5
            matrices[f"{name}.lora_B.weight"] = torch.randn(outputs, rank) / 100
        save_file(matrices, folder / WEIGHTS)
        engine.model.load_adapter(slot, read_adapter(str(slot), folder))
    return engine.model.adapters[1 : 1 + ADAPTERS]


def seconds(
    engine: Engine, adapters: list[str], prompt: int, answer: int, clock: Callable[[], float]
) -> float:
    """The time for one request to each of `adapters`, sent together."""
    for number, adapter in enumerate(adapters):
        request = GenerateRequest(
            str(next(scopes)), [9 + number] * prompt, [], SamplingParams(answer), adapter=adapter
        )
        engine.scheduler.add(Sequence(request))
    started = clock()
    while engine.busy:
        engine.step()
    return clock() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DecoderSettings().model)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--dummy", action="store_true", help="use random weights")
    parser.add_argument("--cpu-time", action="store_true", help="one thread's CPU time, for a busy machine")
    options = parser.parse_args()
    clock = time.thread_time if options.cpu_time else time.perf_counter
    settings = DecoderSettings(
        model=options.model,
        dtype=options.dtype,
        max_model_len=1024,
        load_format="dummy" if options.dummy else "auto",
        threads=1 if options.cpu_time else None,
    )
    checkpoint = open_checkpoint(settings)
    base = load_engine(checkpoint, settings)
    with tempfile.TemporaryDirectory() as folder:
        live = {"allowed_lora_path": Path(folder), "max_loras": ADAPTERS, "max_lora_rank": options.rank}
        engine = load_engine(checkpoint, settings.model_copy(update=live))
        adapters = load_random_adapters(engine, Path(folder), options.rank)
    print(f"{ADAPTERS} adapters of rank {options.rank}, {engine.model.precision}")
    print("| Requests | Speed, to the base | Least and most |\n|---|---|---|")
    for name, chosen, prompt, answer in [
        ("the base model, 32 tokens", [""], 1, 32),
        ("one adapter, 32 tokens", adapters[-1:], 1, 32),
        ("one adapter, a prompt of 256", adapters[-1:], 256, 1),
        ("8 adapters at once, 8 tokens each", adapters[::2], 1, 8),
    ]:
        ratios = [
            seconds(base, [""] * len(chosen), prompt, answer, clock)
            / seconds(engine, chosen, prompt, answer, clock)
            for _ in range(options.repeats)
        ]
        print(
            f"| {name} | {statistics.median(ratios):.2f}x | {min(ratios):.2f}, {max(ratios):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
