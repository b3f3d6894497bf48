"""A 4-bit AWQ checkpoint against --quantization int8, in the decoder's engine alone, with random weights.

python -m benchmarks.four_bits [SHAPE] [--group N] [--prompt TOKENS] [--repeats N]
"""

import argparse
import json
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.against_transformers import spread
from benchmarks.features import rate
from benchmarks.race import SHAPES
from chiasm_core.loader import open_checkpoint
from chiasm_core.protocol.messages import GenerateRequest, SamplingParams
from chiasm_core.settings import DecoderSettings
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.startup.loading import load_engine

STREAM_TOKENS = 24


def engine_of(config: dict[str, Any], **changes: Any) -> Engine:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        fixed: dict[str, Any] = {"load_format": "dummy", "max_model_len": 2048, "kv_cache_tokens": 4096}
        # Random weights repeat themselves, so drafts would be accepted far more often than in real use.
        settings = DecoderSettings(model=folder, speculate=0, **fixed, **changes)
        return load_engine(open_checkpoint(settings), settings)


def requests(count: int, prompt_tokens: int, max_tokens: int) -> list[GenerateRequest]:
    prompts = ([9 + (n + position) % 200 for position in range(prompt_tokens)] for n in range(count))
    return [GenerateRequest("", prompt, [], SamplingParams(max_tokens)) for prompt in prompts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", choices=SHAPES, default="qwen3-vl-2b")
    parser.add_argument("--group", type=int, default=128)
    parser.add_argument("--prompt", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    config, awq = SHAPES[options.shape], {"quant_method": "awq", "bits": 4, "group_size": options.group}
    engines = engine_of(config | {"quantization_config": awq}), engine_of(config, quantization="int8")
    works = {
        "one stream": partial(rate, requests(1, 8, STREAM_TOKENS)),
        "8 streams": partial(rate, requests(8, 2, STREAM_TOKENS // 2)),
        f"a {options.prompt}-token prompt": partial(rate, requests(1, options.prompt, 1), prefill=True),
    }
    print(*(engine.model.precision for engine in engines), sep=" against ")
    print("\n| Tokens/s | AWQ | `--quantization int8` | Ratio |\n|---|---|---|---|")
    for name, work in works.items():
        trials = [[work(engine) for engine in engines] for _ in range(options.repeats)]
        cells = " | ".join(spread(list(column)) for column in zip(*trials, strict=True))
        print(f"| {name} | {cells} | {statistics.median(a / b for a, b in trials):.2f}x |", flush=True)


if __name__ == "__main__":
    main()
