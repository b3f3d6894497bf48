"""Compares Chiasm over HTTP with transformers' `generate`, on real models' shapes with random weights.

python -m benchmarks.race SHAPE [--chiasm DTYPE ...] [--transformers DTYPE ...] [--repeats N]

Only one contender holds its weights at a time. Each row compares each side's fastest dtype.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.against_transformers import Chiasm, Transformers, photo, spread, timed
from benchmarks.bandwidth import Bandwidth
from chiasm_core.checkpoint import Checkpoint
from chiasm_core.checkpoint.stored import Stored
from chiasm_core.compute.random_weights import random_weight
from chiasm_core.loader import with_stand_ins
from tests.support.oracle import load_processor
from tests.support.processes import Server

STREAM, NEW_IMAGE, KNOWN_IMAGE = (
    "tokens/s, one stream",
    "first token (s), new image",
    "first token (s), known image",
)
STREAM_TOKENS = 32
# A byte is a token here, so these are as many tokens as an ordinary question is under a real tokenizer.
FIRST_QUESTION, NEXT_QUESTIONS = "Describe it.", ("Who is there?", "Is it night?", "Any animals?")


def sizes(width: int, inner: int, layers: int, heads: int, kv_heads: int, dim: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": dim,
    }


def model(kind: str, text: dict[str, Any], tower: dict[str, Any], sections: list[int], tied: bool) -> Any:
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": sections, "mrope_interleaved": True}
    rope["partial_rotary_factor"] = 2 * sum(sections) / text["head_dim"]
    controls = ("vision_start", "vision_end", "image", "video")
    return {
        "model_type": kind,
        "dtype": "bfloat16",
        "tie_word_embeddings": tied,
        "text_config": text | {"rope_parameters": rope, "max_position_embeddings": 8192, "eos_token_id": 0},
        "vision_config": tower | {"num_heads": 16, "patch_size": 16, "out_hidden_size": text["hidden_size"]},
        **{f"{name}_token_id": number for number, name in enumerate(controls, 1)},
    }


def delta_nets(key_heads: int, value_heads: int) -> dict[str, int]:
    return {
        "full_attention_interval": 4,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    }


SHAPES = {
    "qwen3-vl-2b": model(
        "qwen3_vl",
        sizes(2048, 6144, 28, 16, 8, 128) | {"vocab_size": 151936},
        {
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "depth": 24,
            "deepstack_visual_indexes": [5, 11, 17],
        },
        [24, 20, 20],
        tied=True,
    ),
    "qwen3.5-9b-8-layers": model(
        "qwen3_5",
        sizes(4096, 12288, 8, 16, 4, 256) | delta_nets(16, 32) | {"vocab_size": 248320},
        {"hidden_size": 1152, "intermediate_size": 4304, "depth": 27},
        [11, 11, 10],
        tied=False,
    ),
    "tiny": model(
        "qwen3_5",
        sizes(64, 128, 4, 2, 1, 256) | delta_nets(1, 2) | {"vocab_size": 512},
        {"hidden_size": 64, "intermediate_size": 128, "depth": 1},
        [11, 11, 10],
        tied=False,
    ),
}


@dataclass
class Result:
    rows: dict[str, list[float]] = field(default_factory=lambda: {STREAM: [], NEW_IMAGE: [], KNOWN_IMAGE: []})
    prompt_tokens: set[int] = field(default_factory=set)
    bandwidths: list[float] = field(default_factory=list)


def model_folder(shape: str) -> Path:
    """The config, with the tokenizer, template and image settings that --load-format dummy adds to it."""
    with tempfile.TemporaryDirectory() as bare:
        Path(bare, "config.json").write_text(json.dumps(SHAPES[shape]))
        return with_stand_ins(Checkpoint.open(bare)).folder


def skeleton(folder: Path, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        return transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)


def random_model(folder: Path, dtype: torch.dtype) -> Any:
    """A transformers model with the weights that --load-format dummy makes."""
    model = skeleton(folder, dtype)
    weights = {
        name: random_weight(Stored(None, name, tuple(weight.shape), "BF16" if dtype.itemsize == 2 else "F32"))
        for name, weight in model.named_parameters()
        if name != "lm_head.weight"
    }
    # The embedding is only looked up, so sharing the head's memory changes no time, and float32 then fits.
    weights["lm_head.weight"] = weights["model.language_model.embed_tokens.weight"]
    return type(model).from_pretrained(None, config=model.config, state_dict=weights, dtype=dtype)


def bytes_per_token(folder: Path) -> int:
    """The bfloat16 weight bytes that decoding one token reads: the layers and the LM head."""
    model = skeleton(folder, torch.bfloat16)
    read = [*model.model.language_model.layers.parameters(), model.lm_head.weight]
    return sum(weight.nbytes for weight in read)


def run_trial(side: Chiasm | Transformers, trial: int, questions: int, result: Result) -> None:
    """Time a new image, then `questions` more questions about it, then one stream of tokens."""
    file = photo(trial, 640, 480)
    for question in (FIRST_QUESTION, *NEXT_QUESTIONS[:questions]):
        seconds, tokens = timed(side.first_token, file, question, True)
        result.rows[NEW_IMAGE if question == FIRST_QUESTION else KNOWN_IMAGE].append(seconds)
        result.prompt_tokens.add(tokens)
    result.rows[STREAM].append(side.tokens_per_second([f"Tell story {trial}."], STREAM_TOKENS))


def warm_up(side: Chiasm | Transformers) -> None:
    """Send a full-size image, so that no trial pays for the first page faults of working memory."""
    side.first_token(photo(999, 640, 480), "Warm up.", True)


def run_chiasm(folder: Path, dtype: str, repeats: int) -> Result:
    result, bandwidth = Result(), Bandwidth()
    with Server(folder, "--load-format", "dummy", "--dtype", dtype, log=subprocess.DEVNULL) as server:
        side = Chiasm(server)
        warm_up(side)
        for trial in range(repeats):
            run_trial(side, trial, len(NEXT_QUESTIONS), result)
            result.bandwidths.append(bandwidth.measure())
    return result


def run_transformers(folder: Path, dtype: str, repeats: int) -> Result:
    result, model = Result(), random_model(folder, getattr(torch, dtype))
    side = Transformers(load_processor(folder, model.config), model)
    warm_up(side)
    for trial in range(repeats):
        run_trial(side, trial, 1, result)  # it has no cache, so each question encodes the image
    return result


def fastest(results: dict[str, Result], row: str) -> tuple[str, list[float]]:
    best = max if row == STREAM else min
    dtype = best(results, key=lambda dtype: statistics.median(results[dtype].rows[row]))
    return dtype, results[dtype].rows[row]


def report(ours: dict[str, Result], theirs: dict[str, Result], weight_bytes: int) -> None:
    print("\n| Work | Chiasm | transformers | Ratio |\n|---|---|---|---|")
    for row in (STREAM, NEW_IMAGE, KNOWN_IMAGE):
        sides = fastest(ours, row), fastest(theirs, row)
        ratio = statistics.median(sides[0][1]) / statistics.median(sides[1][1])
        cells = " | ".join(f"{spread(values)}, {dtype}" for dtype, values in sides)
        print(f"| {row} | {cells} | {ratio if row == STREAM else 1 / ratio:.2f}x |")
    dtype, rates = fastest(ours, STREAM)
    reached, limits = statistics.median(rates) * weight_bytes, ours[dtype].bandwidths
    print(
        f"\nA token reads {weight_bytes / 1e9:.2f} GB of weights, "
        f"so one stream reads {reached / 1e9:.1f} GB/s: "
        f"{reached / statistics.median(limits):.0%} of this machine's {spread([x / 1e9 for x in limits])}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    dtypes = ["float32", "bfloat16"]
    for side in ("--chiasm", "--transformers"):
        parser.add_argument(side, nargs="*", choices=dtypes, default=dtypes)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    def run(name: str, contender: Any, dtype: str) -> Result:
        # In a process of its own, which gives all of its memory back.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            result: Result = process.submit(contender, folder, dtype, options.repeats).result()
        figures = "; ".join(f"{row}: {spread(values)}" for row, values in result.rows.items())
        print(f"{name}, {dtype}. {figures}", flush=True)
        return result

    folder = model_folder(options.shape)
    ours = {dtype: run("Chiasm", run_chiasm, dtype) for dtype in options.chiasm}
    theirs = {dtype: run("transformers", run_transformers, dtype) for dtype in options.transformers}
    if ours and theirs:
        lengths = {frozenset(result.prompt_tokens) for result in (*ours.values(), *theirs.values())}
        assert len(lengths) == 1, "the prompts differ in length"
        report(ours, theirs, bytes_per_token(folder))


if __name__ == "__main__":
    main()
