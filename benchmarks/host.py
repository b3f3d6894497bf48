"""What serving a 7B model costs the host, with no GPU: python -m benchmarks.host [--against CHECKOUT]

It runs `chiasm serve` with LLaVA-NeXT 7B's widths, and a tower and a forward pass that only wait
(stand_ins/). CPU time is counted by service. With --against, another checkout takes each trial in turn.
The step-* workloads (host_steps.py) time the engine alone, and only of this checkout. Linux only.
"""

import argparse
import asyncio
import json
import secrets
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import numpy as np
import psutil
import torch
from PIL import Image

from benchmarks.host_steps import STEP_WORKLOADS
from tests.support.processes import Server
from tests.support.redis_server import RedisServer
from tests.support.requests import Client, picture, saved, user
from tests.support.tiny_llava_next import llava_next

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ["cli", "gateway", "shared", "services/llm_decoder", "services/vision_encoder"]
# Only the widths that the host sees are real. The rest is as small as can be.
TEXT = {
    "hidden_size": 4096,
    "vocab_size": 32064,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 8192,
    "sliding_window": None,
    "tie_word_embeddings": True,
}
# Limits like those that the services choose by themselves on an H200. A stand-in's answers are not drafted.
AS_ON_A_GPU = """--dtype bfloat16 --step-tokens 2048 --max-batch-tiles 16 --kv-cache-tokens 524288
--max-sequences 256 --max-requests 1024 --max-queued-sequences 1024 --speculate 0"""
ON_THIS_CPU = "--device cpu --no-kernels --threads 1 --log-level warning"
SERVICES = {"gateway": "chiasm gateway", "encoder": "chiasm encoder", "decoder": "ServeReplica"}


@dataclass(frozen=True)
class Load:
    bodies: list[bytes]
    streams: int


@dataclass(frozen=True)
class Result:
    seconds: float
    counts: Counter[str]  # CPU seconds by service, and what the answers and the metrics counted
    first_token: float  # the median


def photo() -> dict[str, object]:
    """A new JPEG of 1280 x 960: 5 tiles, 2,340 prompt tokens and 24 MB of embeddings."""
    colours = np.random.default_rng().integers(256, size=(96, 128, 3), dtype=np.uint8)
    return picture(saved(Image.fromarray(colours).resize((1280, 960)), "JPEG", quality=85))


def body(images: list[dict[str, object]], letters: int, tokens: int, choices: int = 1) -> bytes:
    fields = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0, "n": choices, "stream": True}
    message = user(*images, secrets.token_hex(letters // 2))
    return json.dumps(fields | {"messages": [message], "stream_options": {"include_usage": True}}).encode()


class Target:
    def __init__(self, server: Server, redis: RedisServer | None) -> None:
        self.server = server
        port = server.named("chiasm decoder")[0].environ()["CHIASM_PORT"]
        self.decoder = Client(f"http://127.0.0.1:{port}")
        self.processes = {name: server.named(words) for name, words in SERVICES.items()}
        self.processes["redis"] = [psutil.Process(redis.process.pid)] if redis else []

    def counters(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for name, group in self.processes.items():
            counts[name] = sum(sum(process.cpu_times()[:2]) for process in group)
        counts["cutting"] = self.server.metric("stand_in_cutting_seconds")
        counts["gateway"] -= counts["cutting"]
        counts["steps"] = self.decoder.metric("chiasm_decoder_steps_total")
        counts["device"] = self.decoder.metric("stand_in_device_seconds_total")
        counts["late"] = self.decoder.metric("stand_in_late_seconds_total")
        return counts

    def run(self, load: Load) -> Result:
        before, started = self.counters(), time.perf_counter()
        counts, first_tokens = asyncio.run(send(self.server.url, load))
        seconds = time.perf_counter() - started
        counts.update(self.counters())
        counts.subtract(before)
        return Result(seconds, counts, statistics.median(first_tokens or [float("nan")]))

    def peak_megabytes(self, service: str) -> float:
        status = Path(f"/proc/{self.processes[service][0].pid}/status").read_text().split()
        return int(status[status.index("VmHWM:") + 1]) / 1000


async def send(url: str, load: Load) -> tuple[Counter[str], list[float]]:
    counts, first_tokens, bodies = Counter[str](), [], iter(load.bodies)

    async def stream(session: aiohttp.ClientSession) -> None:
        for data in bodies:
            started = time.perf_counter()
            async with session.post(f"{url}/v1/chat/completions", data=data) as response:
                first_token = time.perf_counter() - started  # the headers leave with it
                events = await response.read()
            if not events.endswith(b"[DONE]\n\n"):
                counts["refused"] += 1
                continue
            usage = json.loads(events.rsplit(b"data: ", 2)[1])["usage"]
            counts.update(answered=1, prompt=usage["prompt_tokens"], tokens=usage["completion_tokens"])
            first_tokens.append(first_token)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(stream(session) for _ in range(load.streams)))
    return counts, first_tokens


@contextmanager
def serving(checkout: Path, model: Path, with_redis: bool) -> Iterator[Target]:
    path = ":".join(map(str, [ROOT / "benchmarks/stand_ins", *(checkout / name for name in PACKAGES)]))
    with ExitStack() as stack:
        redis, flags = RedisServer().start() if with_redis else None, []
        if redis:
            stack.callback(redis.kill)
            redis.client.config_set("maxmemory", "2gb", "maxmemory-policy", "allkeys-lru")
            flags = ["--redis-url", redis.url]
        arguments = [model, *AS_ON_A_GPU.split(), *ON_THIS_CPU.split(), *flags]
        target = Target(stack.enter_context(Server(*arguments, wrapper=["env", f"PYTHONPATH={path}"])), redis)
        target.run(Load([body([photo()], 20, 8) for _ in range(8)], 4))
        yield target


Figures = dict[str, float]


def cpu_each(result: Result, count: float, unit: str) -> Figures:
    times = {name: 1000 * result.counts[name] / count for name in [*SERVICES, "redis"] if result.counts[name]}
    return {f"CPU ms {unit}, {name}": ms for name, ms in (times | {"all": sum(times.values())}).items()}


def text_figures(result: Result) -> Figures:
    counts = result.counts
    return {
        "tokens/s": counts["tokens"] / result.seconds,
        "refused": counts["refused"],
        "tokens a step": counts["tokens"] / counts["steps"],
        "device ms a step": 1000 * counts["device"] / counts["steps"],
        "device idle, %": 100 * (1 - counts["device"] / result.seconds),
        "of which between an answer's steps": 100 * counts["late"] / result.seconds,
        **cpu_each(result, counts["steps"], "a step"),
    }


def photo_figures(result: Result) -> Figures:
    """The gateway's time is without decoding and cutting, and with the request's parsing and tokenizing."""
    counts = result.counts
    return {
        "prompt tokens/s": counts["prompt"] / result.seconds,
        "first token, ms": 1000 * result.first_token,
        "CPU ms a photo, cutting": 1000 * counts["cutting"] / counts["answered"],
        **cpu_each(result, counts["answered"], "a photo once cut"),
    }


def first_token(result: Result) -> Figures:
    return {"first token, ms": 1000 * result.first_token}


def refusals(result: Result) -> Figures:
    return {"answered": result.counts["answered"], "refused": result.counts["refused"], "s": result.seconds}


def text(streams: int, requests: int) -> Load:
    return Load([body([], 128, 128) for _ in range(requests)], streams)


def known_photo() -> Load:
    known = photo()
    return Load([body([known], 20, 1) for _ in range(21)], 1)


@dataclass(frozen=True)
class Workload:
    make: Callable[[], Load]
    figures: Callable[[Result], Figures]


WORKLOADS = {
    "text-1": Workload(lambda: text(1, 4), text_figures),
    "text-64": Workload(lambda: text(64, 192), text_figures),
    "text-256": Workload(lambda: text(256, 512), text_figures),
    "photos-1": Workload(lambda: Load([body([photo()], 20, 1) for _ in range(12)], 1), first_token),
    "photos-16": Workload(lambda: Load([body([photo()], 20, 1) for _ in range(48)], 16), photo_figures),
    "known-photo": Workload(known_photo, first_token),
    "choices-32": Workload(lambda: Load([body([photo() for _ in range(3)], 20, 64, 32)], 1), refusals),
    "70MB-64": Workload(
        lambda: Load([body([photo() for _ in range(3)], 20, 256) for _ in range(64)], 64), refusals
    ),
}


def print_rows(name: str, trials: list[dict[str, list[float]]]) -> None:
    """`trials` has each target's values of each figure."""
    for figure in trials[0]:
        medians = [statistics.median(values.get(figure, [0])) for values in trials]
        ratio = [f"{medians[0] / medians[1]:.2f}" if medians[1] else ""] if len(trials) > 1 else []
        print("|", " | ".join([name, figure, *(f"{x:.4g}" for x in medians), *ratio]), "|", flush=True)


def measure(names: list[str], targets: list[Target], repeats: int) -> None:
    for name in names:
        trials: list[dict[str, list[float]]] = [defaultdict(list) for _ in targets]
        for repeat in range(repeats):
            load = WORKLOADS[name].make()
            for target, values in list(zip(targets, trials, strict=True))[:: -1 if repeat % 2 else 1]:
                for figure, value in WORKLOADS[name].figures(target.run(load)).items():
                    values[figure].append(value)
        print_rows(name, trials)
    peaks = [{f"peak MB, {name}": [target.peak_megabytes(name)] for name in SERVICES} for target in targets]
    print_rows("those above", peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*STEP_WORKLOADS, *WORKLOADS]
    parser.add_argument("workloads", nargs="*", default=names, help=f"of {', '.join(names)}")
    parser.add_argument("--against", type=Path, help="another checkout of Chiasm")
    parser.add_argument("--redis", action="store_true", help="give each server a Redis")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(names):
        parser.error(f"there is no workload {', '.join(unknown)}")
    checkouts = [ROOT, options.against.resolve()] if options.against else [ROOT]
    columns = ["Workload", "Figure", "This", *(["Other", "This / other"] if options.against else [])]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for name in (name for name in options.workloads if name in STEP_WORKLOADS):
        trials = [STEP_WORKLOADS[name]() for _ in range(options.repeats)]
        print_rows(name, [{figure: [trial[figure] for trial in trials] for figure in trials[0]}])
    if not (served := [name for name in options.workloads if name in WORKLOADS]):
        return
    with tempfile.TemporaryDirectory() as folder:
        config = {"tie_word_embeddings": True}
        model = llava_next(Path(folder), text=TEXT, config=config, side=336, patch=14, dtype=torch.bfloat16)
        with ExitStack() as stack, ThreadPoolExecutor() as pool:
            starting = [pool.submit(stack.enter_context, serving(x, model, options.redis)) for x in checkouts]
            measure(served, [each.result() for each in starting], options.repeats)


if __name__ == "__main__":
    main()
