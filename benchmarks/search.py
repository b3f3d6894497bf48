"""Embeds and reranks pages beside sentence-transformers, on Qwen3-VL-2B's shape with random weights.

pip install sentence-transformers
python -m benchmarks.search [--pages N] [--size WIDTH HEIGHT] [--dtype DTYPE] [--shape tiny]

Both run in this process, one after the other, with the same weights, prompts and PNG files.
"""

import argparse
import gc
import io
import json
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.initialization import no_init_weights

from benchmarks.race import SHAPES
from chiasm import LLM
from chiasm.verify.processors import load_processor
from chiasm_core.checkpoint import Checkpoint
from chiasm_core.checkpoint.stored import Stored
from chiasm_core.compute.random_weights import random_weight
from chiasm_core.loader import with_stand_ins
from tests.support.requests import noise, saved
from tests.support.tiny_search import add_modules, as_reranker

# A byte is a token here, so these short texts make prompts about as long as a real tokenizer's.
INSTRUCTION, QUERIES = "Index.", ("Net sales?", "Head count?")
EMBED, FIRST, SECOND = "embed", "rerank, new pages", "rerank, a second query"

Timed = dict[str, tuple[float, np.ndarray]]  # each row's seconds and results


def timed(work: Callable[[], Any]) -> tuple[float, np.ndarray]:
    started, result = time.perf_counter(), work()
    return time.perf_counter() - started, np.array(result, np.float32)


def write_checkpoints(root: Path, shape: str) -> tuple[Path, Path]:
    (root / "config.json").write_text(json.dumps(config := SHAPES[shape]))
    described = with_stand_ins(Checkpoint.open(str(root), dummy=True)).folder
    embedder, reranker = (Path(shutil.copytree(described, root / name)) for name in ("embedder", "reranker"))
    pooling = {"embedding_dimension": config["text_config"]["hidden_size"], "pooling_mode": "lasttoken"}
    add_modules(embedder, {"Pooling": pooling, "Normalize": {}}, {"default": INSTRUCTION})
    return embedder, as_reranker(reranker)


def run_chiasm(embedder: Path, reranker: Path, pages: list[bytes], dtype: str) -> Timed:
    settings = {"load_format": "dummy", "dtype": dtype, "device": "cpu", "max_model_len": 4096}
    with LLM(embedder, **settings) as llm:
        assert llm.embed(noise(32, 32), mm_processor_kwargs={"min_pixels": 1024}).usage  # a warm-up
        rows = {EMBED: timed(lambda: [each.vector for each in llm.embed(pages)])}
    with LLM(reranker, **settings) as llm:
        for row, query in zip((FIRST, SECOND), QUERIES, strict=True):
            pairs = [(query, page) for page in pages]
            rows[row] = timed(lambda pairs=pairs: [each.score for each in llm.score(pairs)])
    return rows


def random_model(folder: Path, dtype: str) -> Any:
    """The weights that --load-format dummy gives Chiasm."""
    with no_init_weights():
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=getattr(torch, dtype))
    model.tie_weights()
    for name, weight in model.named_parameters():
        weight.data.copy_(random_weight(Stored(None, name, tuple(weight.shape), "BF16")))
    return model.eval()


def run_peer(embedder: Path, reranker: Path, pages: list[bytes], dtype: str) -> Timed:
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from sentence_transformers.base.modules import transformer

    model = random_model(embedder, dtype)

    def load(kind: Any, folder: Path, weights: Any) -> Any:
        """Gives it the weights in memory, and a processor that needs no torchvision."""
        with (
            patch.object(transformer.Transformer, "_load_model", return_value=weights),
            patch.object(transformers.AutoProcessor, "from_pretrained") as load_their_processor,
        ):
            load_their_processor.return_value = processor = load_processor(folder, model.config)
            processor.tokenizer.pad_token = processor.tokenizer.eos_token  # the stand-in tokenizer has none
            return kind(str(folder), device="cpu")

    def images() -> list[Image.Image]:
        return [Image.open(io.BytesIO(page)) for page in pages]

    bi, cross = load(SentenceTransformer, embedder, model.model), load(CrossEncoder, reranker, model)
    bi.encode([noise(32, 32)], processing_kwargs={"image": {"min_pixels": 1024, "max_pixels": 1024}})
    rows = {EMBED: timed(lambda: bi.encode(images()))}
    # It keeps nothing between calls, so one query's time stands for both.
    rows[FIRST] = rows[SECOND] = timed(lambda: cross.predict([(QUERIES[1], image) for image in images()]))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-vl-2b")
    parser.add_argument("--pages", type=int, default=2)
    parser.add_argument("--size", type=int, nargs=2, default=(288, 384))
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    options = parser.parse_args()
    pages = [saved(noise(*options.size, seed=seed)) for seed in range(options.pages)]
    with tempfile.TemporaryDirectory() as root:
        folders = write_checkpoints(Path(root), options.shape)
        theirs = run_peer(*folders, pages, options.dtype)
        gc.collect()
        ours = run_chiasm(*folders, pages, options.dtype)
    print("| Pages a second | Chiasm | sentence-transformers | Ratio |\n|---|---|---|---|")
    for row, (seconds, _) in ours.items():
        peer = theirs[row][0]
        print(f"| {row} | {len(pages) / seconds:.3f} | {len(pages) / peer:.3f} | {peer / seconds:.2f} |")
    vectors, scores = (np.abs(ours[row][1] - theirs[row][1]).max() for row in (EMBED, SECOND))
    print(f"The vectors differ by at most {vectors:.1e}, and the scores by {scores:.1e}.")


if __name__ == "__main__":
    main()
