"""How time and memory grow at ten times the usual input, and how quickly a limit refuses.

python -m benchmarks.growth

Images use a tiny random model, so that the tower does not hide the gateway's share.
"""

import json
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import Image

from tests.support import tiny
from tests.support.processes import Server
from tests.support.requests import noise, picture, saved, user


def measure(server: Any, name: str, body: bytes | Iterable[bytes], length: int | None = None) -> None:
    """Print a request's latency, and the peak rise in the gateway's and the decoder's memory."""
    processes, done = (
        [server.named(words)[0] for words in ("chiasm gateway", "ServeReplica")],
        threading.Event(),
    )
    before = [process.memory_info().rss for process in processes]
    peaks = list(before)

    def sample() -> None:
        while not done.wait(0.005):
            peaks[:] = [max(peak, p.memory_info().rss) for peak, p in zip(peaks, processes, strict=True)]

    threading.Thread(target=sample).start()
    headers = {"content-length": str(length)} if length else {}
    started = time.perf_counter()
    status = server.http.post("/v1/chat/completions", content=body, headers=headers).status_code
    seconds = time.perf_counter() - started
    done.set()
    rises = " | ".join(f"{(peak - start) / 1e6:.0f}" for peak, start in zip(peaks, before, strict=True))
    print(f"| {name} | {status} | {seconds:.2f} | {rises} |", flush=True)


def asking(*parts: Any, **fields: Any) -> bytes:
    return json.dumps({"messages": [user(*parts)], "max_tokens": 1} | fields).encode()


def jpeg(width: int, height: int, seed: int = 0) -> Any:
    return picture(saved(noise(width, height, seed), "JPEG"), "low")


def main() -> None:
    print("| Request | Status | Seconds | Gateway, MB more | Decoder, MB more |\n|---|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(tiny.idefics3(Path(folder)), log=subprocess.DEVNULL) as server,
    ):
        server.chat(user(jpeg(64, 64)))
        for count in (8, 80):
            measure(
                server,
                f"{count} images of 1.2 megapixels",
                asking(*(jpeg(1280, 960, count + n) for n in range(count))),
            )
        for width, height in ((5160, 3870), (16320, 12240)):
            measure(
                server, f"one image of {width * height / 1e6:.0f} megapixels", asking(jpeg(width, height))
            )
    with Server(log=subprocess.DEVNULL) as server:
        server.chat(user("Hello"))
        for words in (800, 8000):
            measure(server, f"{words} tokens of prompt", asking(f"{words}" + " word" * words))
        measure(server, "400 megapixels", asking(picture(saved(Image.new("1", (20_000, 20_000))))))
        measure(server, "1,000 images", asking(*[jpeg(64, 64)] * 1000))
        measure(server, "10 MB of text", asking("word " * 2_000_000))
        measure(server, "5 million JSON values", asking("Hello", metadata=[0] * 5_000_000))
        measure(server, "JSON nested 100,000 deep", b"[" * 100_000)
        measure(server, "a body of 200 MB", [bytes(1_000_000)] * 200, 200_000_000)
        measure(server, "the same, chunked", [bytes(1_000_000)] * 200)


if __name__ == "__main__":
    main()
