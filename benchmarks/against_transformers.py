"""Chiasm over HTTP beside transformers' float32 `generate`, in turns, in one run.

python -m benchmarks.against_transformers [--repeats N]
"""

import argparse
import io
import random
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from chiasm_core.settings import ServeSettings
from tests.support.processes import Server
from tests.support.requests import noise, picture, saved, user

NEW_TOKENS = 64
WORDS = ["river", "stone", "light", "house", "garden", "winter", "market", "paper", "engine", "forest"]


def photo(seed: int, width: int = 1280, height: int = 960) -> bytes:
    grain = np.random.default_rng(seed).integers(-12, 12, (height, width, 3))
    return saved(
        Image.fromarray((np.asarray(noise(width, height, seed)) + grain).clip(0, 255).astype("uint8")), "JPEG"
    )


def rate(times: list[list[float]]) -> float:
    """Tokens a second over the time in which every stream was past its first token."""
    start = max(stream[0] for stream in times)
    return sum(t > start for stream in times for t in stream) / (max(stream[-1] for stream in times) - start)


class Chiasm:
    def __init__(self, server: Any) -> None:
        self.server = server

    def tokens_per_second(self, prompts: list[str], tokens: int = NEW_TOKENS) -> float:
        def stream(prompt: str) -> list[float]:
            events = self.server.events(user(prompt), max_tokens=tokens, logprobs=True)
            times = [time.perf_counter() for event in events if event and event["choices"][0]["logprobs"]]
            assert len(times) == tokens
            return times

        with ThreadPoolExecutor(len(prompts)) as pool:
            return rate(list(pool.map(stream, prompts)))

    def first_token(self, file: bytes, question: str, split: bool) -> int:
        reply = self.server.chat(user(picture(file, "high" if split else "low"), question), max_tokens=1)
        return int(reply["usage"]["prompt_tokens"])


class Transformers:
    def __init__(self, processor: Any, model: Any) -> None:
        self.processor = processor
        self.model = model

    def prompt(self, *parts: dict[str, str]) -> str:
        turn = {"role": "user", "content": parts}
        return str(self.processor.apply_chat_template([turn], add_generation_prompt=True))

    def tokens_per_second(self, prompts: list[str], tokens: int = NEW_TOKENS) -> float:
        times: list[float] = []

        def clock(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            times.append(time.perf_counter())
            return scores

        texts = [self.prompt({"type": "text", "text": prompt}) for prompt in prompts]
        inputs = self.processor(text=texts, padding=len(texts) > 1, return_tensors="pt")
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        self.model.generate(**inputs, **lengths, do_sample=False, logits_processor=[clock])
        return rate([times] * len(prompts))

    def first_token(self, file: bytes, question: str, split: bool) -> int:
        text = self.prompt({"type": "image"}, {"type": "text", "text": question})
        images = [Image.open(io.BytesIO(file))]
        options = {} if split else {"do_image_splitting": False}
        inputs = self.processor(text=text, images=images, return_tensors="pt", **options)
        self.model.generate(**inputs, max_new_tokens=1, do_sample=False)
        return int(inputs["input_ids"].shape[1])


def timed(work: Callable[..., int], *arguments: Any) -> tuple[float, int]:
    started = time.perf_counter()
    tokens = work(*arguments)
    return time.perf_counter() - started, tokens


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    rng, results = random.Random(0), defaultdict[str, tuple[list[float], list[float]]](lambda: ([], []))
    with Server("--dtype", "float32", log=subprocess.DEVNULL) as server:
        idle = server.memory()
        name = ServeSettings().model
        processor = transformers.AutoProcessor.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
        sides = Chiasm(server), Transformers(processor, model)
        for side in sides:
            side.first_token(photo(999), "Warm up.", False)
        for repeat in range(repeats):
            for streams in (1, 8):
                prompts = [
                    "Tell a story about: " + " ".join(rng.choices(WORDS, k=50)) for _ in range(streams)
                ]
                for side, values in zip(sides, results[f"tokens/s, {streams} at once"], strict=True):
                    values.append(side.tokens_per_second(prompts))
            for split in (False, True):
                file, cut = photo(2 * repeat + split), "13 tiles" if split else "one tile"
                for row, question in (
                    ("new photo", "Describe it."),
                    ("new question", "What colours does it have?"),
                ):
                    runs = [timed(side.first_token, file, question, split) for side in sides]
                    assert runs[0][1] == runs[1][1], "the prompts differ in length"
                    for (seconds, _), values in zip(
                        runs, results[f"first token (s), {row}, {cut}"], strict=True
                    ):
                        values.append(seconds)
        for number in range(3):  # between them they write every block of the default pool
            server.chat(user(f"{number}" + " word" * 5600), max_tokens=1)
        full = server.memory()

    print("| Work | Chiasm | transformers | Ratio |\n|---|---|---|---|")
    for row, (ours, theirs) in results.items():
        ratio = statistics.median(ours) / statistics.median(theirs)
        gain = ratio if "tokens/s" in row else 1 / ratio
        print(f"| {row} | {spread(ours)} | {spread(theirs)} | {gain:.2f}x |")
    print(f"\nReady in {server.seconds_to_ready:.1f} s.")
    print(f"All processes: {idle / 1e9:.2f} GB when ready, {full / 1e9:.2f} GB with the KV pool full.")


if __name__ == "__main__":
    main()
