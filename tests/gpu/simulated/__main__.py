"""Compiles every kernel that published models launch: python -m tests.gpu.simulated [--card L4] [--model 9B]

It prints each kernel's registers, spilled bytes and shared memory. It fails if the simulated GPU finds a
fault, or if a kernel does not compile or does not fit the card.
"""

import argparse
import sys
import tempfile
from itertools import product
from pathlib import Path

from benchmarks import published_shapes as published
from benchmarks.published_shapes import AWQ, BLOCK_FP8, quantised
from tests.gpu.simulated import CARDS, simulated
from tests.gpu.simulated.kernels import compile_all, too_large
from tests.gpu.simulated.services import serve_a_mixed_load, settings_for, start

DENSE, EXPERTS = published.qwen3_vl_8b(layers=2, depth=2), published.qwen3_5_35b_a3b(layers=4, depth=1)
MODELS = {
    "Qwen3-VL-8B": (DENSE, {}),
    "Qwen3-VL-8B in int8": (DENSE, {"quantization": "int8"}),
    "Qwen3.5-9B": (published.qwen3_5_9b(layers=4, depth=1), {}),
    "Qwen3.5-35B-A3B": (EXPERTS, {}),
    "Qwen3.5-35B-A3B-FP8": (quantised(EXPERTS, BLOCK_FP8), {}),
    "Qwen3.5-35B-A3B-AWQ": (quantised(EXPERTS, AWQ), {}),
    "gemma-4-31B": (published.gemma4_31b(layers=2, depth=1), {}),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--card", default="", help="a part of the cards' names")
parser.add_argument("--model", default="", help="a part of the models' names")
options, refused = parser.parse_args(), []
print("| Card | Model | Kernel | Registers | Spilled bytes | Shared KiB |\n|---|---|---|---|---|---|")
for card, (model, (config, flags)) in product(CARDS, MODELS.items()):
    if options.card in card.name and options.model in model:
        with tempfile.TemporaryDirectory() as folder, simulated(card) as gpu:
            serve_a_mixed_load(start(gpu, settings_for(config, Path(folder), **flags)))
        for each in (compiled := compile_all(gpu.launches, card)):
            sizes = f"{each.registers} | {each.spilled_bytes} | {each.shared_bytes // 1024}"
            print(f"| {card.name} | {model} | {each.launch.name} | {sizes} |", flush=True)
        refused += [f"{launch} does not fit an {card.name}." for launch in too_large(compiled, card)]
sys.exit("\n".join(refused) or None)
