"""How far each lower precision drifts from float32: python -m benchmarks.drift PHOTO...

float32 answers questions on each photo, and some with no photo. Every other setting is then fed the same
answers, and its distribution of each next token is compared. With --awq, the model's text layers are first
rounded to 4 bits, and float32 is those same weights with float32 activations.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import AutoModelForImageTextToText

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.machine import usable_cores
from chiasm_core.settings import ServeSettings
from chiasm_decoder.cache.blocks import blocks_for
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.runner.batch import build_batch
from chiasm_decoder.runner.model_runner import new_forward
from chiasm_decoder.scheduling.embeddings import PromptEmbeddings
from chiasm_decoder.scheduling.sequence import Chunk
from chiasm_decoder.startup.gpu_kernel_check import dummy_sequence
from tests.support.oracle import Oracle
from tests.support.releases import release
from tests.support.requests import picture, user
from tests.support.stack import served

SETTINGS: dict[str, dict[str, Any]] = {
    "float32": {},
    "default": {"dtype": "auto"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"quantization": "int8"},
    "int8, tower whole": {"quantization": "int8", "quantize_tower": False},
    "int4": {"quantization": "int4"},
    "int4, tower whole": {"quantization": "int4", "quantize_tower": False},
}
TRANSFORMERS = "transformers, bfloat16"
OF_PHOTOS = [
    "Describe this image in detail.",
    "What colours are in it, and where?",
    "Write a story about it.",
]
PLAIN = ["Explain how a lighthouse works.", "Write a recipe for bread.", "Why is the sky blue?"]

Question = tuple[list[Path], str]


@torch.inference_mode()
def logprobs(client: Any, tiles: dict[str, Tensor], answer: list[int]) -> Tensor:
    """The log-probabilities, [len(answer), vocabulary], of `answer` after the client's latest prompt."""
    model, sent = client.stack.decoders[0].engine.model, client.stack.sequences[-1]
    blocks = blocks_for(length := sent.prompt_length + len(answer))
    sequence = dummy_sequence(model, 0, list(range(blocks)), prompt=sent.request.prompt, spans=sent.spans)
    sequence.embeddings.tiles = tiles
    runner = new_forward(model, Capacity(length, length, 1, [blocks] * len(model.shape.kv_cache_groups)))
    batch = build_batch(model, [Chunk(sequence, 0, len(sequence.tokens), tuple(answer[:-1]))])
    return torch.as_tensor(runner(batch)).float().log_softmax(1)


def served_logprobs(model: str, name: str, questions: list[Question], answers: list[list[int]]) -> Tensor:
    """One setting's log-probabilities for `answers`. If that is empty, this setting's answers fill it."""
    rows, answering = [], not answers
    # A sequence frees a tile's embeddings after prefill, so they are recorded as they arrive.
    noting = patch.object(PromptEmbeddings, "add", autospec=True, side_effect=PromptEmbeddings.add)
    with served(model, threads=None, **{"dtype": "float32"} | SETTINGS[name]) as client, noting as received:
        for index, (photos, words) in enumerate(questions):
            message = user(*(picture(path.read_bytes(), "low") for path in photos), words)
            client.chat(message, max_tokens=96 if answering else 1, ignore_eos=False, cache_salt=str(index))
            if answering:
                sequence = client.stack.sequences[-1]
                answers.append(sequence.tokens[sequence.prompt_length :])
            tiles = dict(call.args[1:] for call in received.call_args_list)
            rows.append(logprobs(client, tiles, answers[index]))
    return torch.cat(rows)


def transformers_logprobs(model: str, questions: list[Question], answers: list[list[int]]) -> Tensor:
    """transformers' log-probabilities in bfloat16, with each photo as one tile, as `detail: low` does."""
    torch.set_num_threads(usable_cores())
    folder, rows = Checkpoint.open(model).folder, []
    oracle = Oracle(folder, AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.bfloat16))
    for (photos, words), answer in zip(questions, answers, strict=True):
        parts = [*(Image.open(path).convert("RGB") for path in photos), words]
        rows.append(oracle.logprobs(oracle.inputs([("user", parts)], do_image_splitting=False), answer))
    return torch.cat(rows)


def main() -> None:
    parser, names = argparse.ArgumentParser(description=__doc__), [*list(SETTINGS)[1:], TRANSFORMERS]
    parser.add_argument("photos", nargs="+", type=Path)
    parser.add_argument("--model", default=ServeSettings().model)
    parser.add_argument("--settings", nargs="+", choices=names, default=names)
    parser.add_argument("--awq", type=int, metavar="GROUP_SIZE")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.awq:
            checkpoint = Checkpoint.open(options.model)
            checkpoint.weight_files("text")
            config = {"quant_method": "awq", "bits": 4, "group_size": options.awq}
            options.model = str(release(checkpoint.folder, Path(folder), config)[0])
        report(options)


def report(options: argparse.Namespace) -> None:
    questions: list[Question] = [([photo], words) for photo in options.photos for words in OF_PHOTOS]
    questions += [([], words) for words in PLAIN]
    answers: list[list[int]] = []
    expected = served_logprobs(options.model, "float32", questions, answers)
    print("| Setting | Tokens | Mean KL | 99th percentile | Same top token |\n|---|---|---|---|---|")
    for name in options.settings:
        if name == TRANSFORMERS:
            found = transformers_logprobs(options.model, questions, answers)
        else:
            found = served_logprobs(options.model, name, questions, answers)
        divergence = (expected.exp() * (expected - found)).sum(1).numpy()
        same = (expected.argmax(1) == found.argmax(1)).float().mean()
        cells = len(found), f"{divergence.mean():.5f}", f"{np.quantile(divergence, 0.99):.4f}", f"{same:.1%}"
        print(f"| {name} |", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
