"""A window that slides over a recording: Chiasm over HTTP beside transformers' `generate`, on SmolVLM2.

python -m benchmarks.window [--dtype DTYPE]

Chiasm is sent the whole recording and a range, and decodes the frames. transformers is handed the window's
frames as unsplit images, since its video processor needs torchvision, so it decodes only JPEGs.
"""

import argparse
import io
import secrets
import statistics
import subprocess

import torch
import transformers
from PIL import Image

from benchmarks.against_transformers import Transformers, spread, timed
from chiasm.bench.synthetic import Recording, Rng, Window
from chiasm.bench.workloads import SLIDE_SECONDS, SLIDES, WINDOW_SECONDS
from chiasm_core.checkpoint import Checkpoint
from tests.support.oracle import load_processor
from tests.support.processes import Server
from tests.support.requests import user

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
QUESTION = "What is happening?"


def ask_chiasm(server: Server, window: Window) -> int:
    parts, _ = window.sent_as("range")
    return int(server.chat(user(*parts, QUESTION), max_tokens=1)["usage"]["prompt_tokens"])


def ask_transformers(side: Transformers, window: Window) -> int:
    frames = [Image.open(io.BytesIO(still)) for still in window.recording.stills[window.start : window.end]]
    text = side.prompt(*[{"type": "image"}] * len(frames), {"type": "text", "text": QUESTION})
    inputs = side.processor(text=text, images=[frames], do_image_splitting=False, return_tensors="pt")
    side.model.generate(**inputs, max_new_tokens=1, do_sample=False)
    return int(inputs["input_ids"].shape[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    dtype = parser.parse_args().dtype
    recording = Recording(Rng.of(0, secrets.token_hex(), "window"), WINDOW_SECONDS + SLIDES * SLIDE_SECONDS)
    assert recording.whole and recording.stills  # made before any clock starts
    windows = [
        Window(recording, s, s + WINDOW_SECONDS, "range")
        for s in range(0, SLIDES * SLIDE_SECONDS + 1, SLIDE_SECONDS)
    ]
    warm_up = Window(Recording(Rng.of(1, "", "warm"), 1), 0, 1, "range")

    with Server(MODEL, "--dtype", dtype, log=subprocess.DEVNULL) as server:
        folder = Checkpoint.open(MODEL).folder
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=getattr(torch, dtype))
        side = Transformers(load_processor(folder, model.config), model)
        ask_chiasm(server, warm_up), ask_transformers(side, warm_up)
        runs = [(timed(ask_chiasm, server, w), timed(ask_transformers, side, w)) for w in windows]

    print("| First token, s | Chiasm | transformers | Ratio |\n|---|---|---|---|")
    for row, part in (("A new window", runs[:1]), ("A slide", runs[1:])):
        ours, theirs = ([run[index][0] for run in part] for index in (0, 1))
        ratio = statistics.median(theirs) / statistics.median(ours)
        print(f"| {row} | {spread(ours)} | {spread(theirs)} | {ratio:.2f}x |")
    print(f"\nPrompt tokens: {runs[0][0][1]} and {runs[0][1][1]}.")


if __name__ == "__main__":
    main()
