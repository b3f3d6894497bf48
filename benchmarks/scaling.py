"""Measures how throughput scales with encoder replicas: python -m benchmarks.scaling

Real encoders, each pinned to a core, give tiles/s with full queues, and the time to first token of a new
split photo. Its 17 tiles (in SmolVLM) split into 9 and 8, so two encoders gain at most 1.89 times.
Stand-in encoders, which only sleep, then show how many one gateway can feed. The decoder is a stand-in
too, so the gateway is the only part that works. Linux only.
"""

import argparse
import asyncio
import base64
import io
import itertools
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext

import httpx
import msgspec
import numpy as np
import psutil
from PIL import Image

from chiasm.launcher import LOOPBACK, free_ports, readiness
from chiasm_core.checkpoint import Checkpoint
from chiasm_core.families import load_geometry
from chiasm_core.protocol.keys import tile_key
from chiasm_core.protocol.messages import (
    EncodeRequest,
    GenerateOutput,
    GenerateRequest,
    ReplicaStatus,
    Tile,
    TileKeys,
    Token,
)
from chiasm_core.protocol.wire import call_headers, json_line
from chiasm_core.settings import Common
from chiasm_core.web.replica_app import Chunks, ReplicaApp
from chiasm_core.web.serving import listen, new_server

CORES = sorted(os.sched_getaffinity(0))
seeds = itertools.count()


def photo(width: int = 1600, height: int = 1600) -> str:
    """A JPEG that shares no tile with any other."""
    colours = np.random.default_rng(next(seeds)).integers(0, 256, (height // 16, width // 16, 3), np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(colours).resize((width, height), Image.Resampling.BILINEAR).save(buffer, "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def ask(client: httpx.Client, image: str) -> tuple[int, dict[str, float]]:
    """Request one token, and return the number of tiles encoded and the seconds of each stage."""
    content = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": "What is this?"}]
    # The salt makes even a photo that was sent before new to every cache.
    body = {
        "messages": [{"role": "user", "content": content}],
        "max_tokens": 1,
        "cache_salt": str(next(seeds)),
    }
    answer = client.post("/v1/chat/completions", json=body).raise_for_status()
    stages = (part.split(";dur=") for part in answer.headers["server-timing"].split(", "))
    return answer.json()["usage"]["image_tiles"]["encoded"], {name: float(ms) / 1000 for name, ms in stages}


@contextmanager
def service(
    name: str, model: str, port: int, *flags: str, core: int | None = None
) -> Iterator[psutil.Process]:
    pin = [] if core is None else ["taskset", "--cpu-list", str(core)]
    command = [
        *pin,
        sys.executable,
        "-m",
        "chiasm",
        name,
        model,
        f"--port={port}",
        "--log-level=error",
        *flags,
    ]
    with subprocess.Popen(command) as process:
        try:
            while not readiness(LOOPBACK, port):
                if process.poll() is not None:
                    sys.exit(f"The {name} did not start.")
                time.sleep(0.2)
            yield psutil.Process(process.pid)
        finally:
            process.terminate()


@contextmanager
def gateway(model: str, encoders: range, decoder: int) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    [port] = free_ports(1)
    urls = ["--encoder-urls", *(f"http://{LOOPBACK}:{p}" for p in encoders)]
    with (
        service("gateway", model, port, *urls, f"--decoder-urls=http://{LOOPBACK}:{decoder}") as process,
        httpx.Client(base_url=f"http://{LOOPBACK}:{port}", timeout=600, trust_env=False) as client,
    ):
        while readiness(LOOPBACK, port) != {"encoders": len(encoders), "decoders": 1}:
            time.sleep(0.2)
        yield client, process


def real(model: str, photos: int) -> None:
    print(
        "| Encoders, one core each | Tiles | Tiles/s | Against one | First token, s | Of which encoding, s |"
    )
    print("|---|---|---|---|---|---|")
    *_, decoder = ports = free_ports(3)
    rates = []
    with ExitStack() as stack:
        stack.enter_context(service("decoder", model, decoder, "--device=cpu"))
        for count, core in enumerate(CORES[:2], 1):
            stack.enter_context(service("encoder", model, ports[count - 1], "--device=cpu", core=core))
            with gateway(model, ports[:count], decoder) as (client, _process):
                runs = [ask(client, photo()) for _ in range(photos)]
            encode, total = (
                statistics.median(run[1][stage] for run in runs) for stage in ("encode", "total")
            )
            rates.append(runs[0][0] / encode)
            figures = f"{rates[-1]:.3f} | {rates[-1] / rates[0]:.2f} | {total:.1f} | {encode:.1f}"
            print(f"| {count} | {runs[0][0]} | {figures} |", flush=True)


def sustained(model: str, rounds: int, tiles: int = 4) -> None:
    """Tiles/s of encoders whose queues are never empty, with one and with two in turn."""
    checkpoint, ports = Checkpoint.open(model), free_ports(2)
    width, height = load_geometry(checkpoint, {}).largest_tile

    def fill(port: int) -> None:
        new = [Tile(width, height, os.urandom(3 * width * height)) for _ in range(tiles)]
        body = msgspec.msgpack.encode(
            EncodeRequest("", {tile_key("", "float32", tile): tile for tile in new})
        )
        url, headers = f"http://{LOOPBACK}:{port}/encode", call_headers(checkpoint.fingerprint, None)
        httpx.post(url, content=body, headers=headers, timeout=600, trust_env=False).raise_for_status()

    rates: dict[int, list[float]] = {1: [], 2: []}
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        for port, core in zip(ports, CORES, strict=False):
            stack.enter_context(service("encoder", model, port, "--device=cpu", core=core))
        for _, count in itertools.product(range(rounds), rates):
            started = time.perf_counter()
            list(pool.map(fill, ports[:count]))
            rates[count].append(count * tiles / (time.perf_counter() - started))
    print("| Busy encoders, one core each | Tiles/s | Against one |\n|---|---|---|")
    for count, values in rates.items():
        median = statistics.median(values)
        spread = f"{median:.3f} ({min(values):.3f} to {max(values):.3f})"
        print(f"| {count} | {spread} | {median / statistics.median(rates[1]):.2f} |")
    print(flush=True)


def stand_in(fingerprint: str, seconds: float) -> ReplicaApp:
    """A fake encoder that sleeps `seconds` a tile, and a fake decoder that answers once tiles are encoded."""
    app, tower = ReplicaApp(Common(), ReplicaStatus(fingerprint, "float32"), {}), asyncio.Lock()

    async def find(_: TileKeys) -> TileKeys:
        return TileKeys([])

    async def encode(request: EncodeRequest) -> TileKeys:
        async with tower:
            await asyncio.sleep(seconds * len(request.tiles))
        return TileKeys(list(request.tiles))

    async def generate(request: GenerateRequest) -> Chunks:
        yield json_line(GenerateOutput(needs_pixels=list(request.encoders)))
        yield json_line(GenerateOutput([Token(0)], finish="length"))

    app.add_call("/find", TileKeys, find)
    app.add_call("/encode", EncodeRequest, encode)
    app.add_stream("/generate", GenerateRequest, lambda request: nullcontext(generate(request)))
    return app


def serve_stand_ins(model: str, ports: range, seconds: float) -> None:
    async def run() -> None:
        fingerprint = Checkpoint.open(model).fingerprint
        servers = [new_server(stand_in(fingerprint, seconds), Common()) for _ in ports]
        await asyncio.gather(*(s.serve([listen(LOOPBACK, p)]) for s, p in zip(servers, ports, strict=True)))

    asyncio.run(run())


def feed(client: httpx.Client, process: psutil.Process, callers: int, seconds: float) -> tuple[float, float]:
    """Tiles/s under `callers` that never pause, and the cores that the gateway used."""
    image = photo()
    ask(client, image)
    process.cpu_percent()
    started = time.perf_counter()

    def call(_: int) -> int:
        tiles = 0
        while time.perf_counter() < started + seconds:
            tiles += ask(client, image)[0]
        return tiles

    with ThreadPoolExecutor(callers) as pool:
        tiles = sum(pool.map(call, range(callers)))
    return tiles / (time.perf_counter() - started), process.cpu_percent() / 100


def stand_ins(options: argparse.Namespace) -> None:
    print(f"\n| Stand-in encoders that sleep {options.tile_seconds:g} s a tile ", end="")
    print("| Tiles/s | Of what they could take | Gateway's cores |\n|---|---|---|---|")
    ports = free_ports(max(options.stand_ins) + 1)
    arguments = options.model, ports, options.tile_seconds
    server = multiprocessing.Process(target=serve_stand_ins, args=arguments)
    server.start()
    try:
        for count in options.stand_ins:
            with gateway(options.model, ports[:count], ports[-1]) as (client, process):
                rate, cores = feed(client, process, 2 + count // 2, options.seconds)
            print(
                f"| {count} | {rate:.1f} | {rate * options.tile_seconds / count:.0%} | {cores:.2f} |",
                flush=True,
            )
    finally:
        server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--model", default=Common().model, help="a Hugging Face name or a folder")
    parser.add_argument(
        "--photos", type=int, default=1, help="for each number of real encoders; 0 skips them"
    )
    parser.add_argument("--rounds", type=int, default=3, help="with full queues; 0 skips them")
    parser.add_argument("--stand-ins", type=int, nargs="*", default=[2, 4, 8, 16, 32], help="numbers to try")
    parser.add_argument("--tile-seconds", type=float, default=0.2, help="a stand-in's sleep for one tile")
    parser.add_argument("--seconds", type=float, default=10, help="of load on each number of stand-ins")
    options = parser.parse_args()
    if options.rounds:
        sustained(options.model, options.rounds)
    if options.photos:
        real(options.model, options.photos)
    if options.stand_ins:
        stand_ins(options)


if __name__ == "__main__":
    main()
