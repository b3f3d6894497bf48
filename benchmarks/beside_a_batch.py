"""Live requests' time to first token, alone and beside a running batch: python -m benchmarks.beside_a_batch

It needs a running server. Phases with and without a batch alternate, so that a change in the machine's speed
meets both. Live requests come one at a time, each after a random pause in which the batch gets going again.
"""

import argparse
import asyncio
import json
import secrets
import statistics
import time
from collections import defaultdict

from openai import OpenAI

from chiasm.bench.synthetic import Rng, jpeg, photo
from chiasm.bench.targets import Target, TargetClient
from chiasm.bench.trials import Request
from chiasm.bench.workloads import question, story

CHAT = "/v1/chat/completions"
LIVE = {
    "A prompt of 1,000 words": lambda rng: story(rng, 1000),
    "A new photo, one tile": lambda rng: question(rng, jpeg(photo(rng)), "low"),
    "A prompt of 40 words": lambda rng: story(rng, 40),
}


def batch_file(rng: Rng, lines: int) -> bytes:
    """Each line has a new photo of one tile, and an answer of 32 tokens."""
    questions = (question(rng, jpeg(photo(rng, (320, 240))), "low") for _ in range(lines))
    bodies = ({"messages": [message], "max_tokens": 32, "ignore_eos": True} for message in questions)
    requests = ({"custom_id": str(n), "url": CHAT, "body": body} for n, body in enumerate(bodies))
    return "\n".join(map(json.dumps, requests)).encode()


async def measure(options: argparse.Namespace) -> None:
    api = OpenAI(base_url=f"{options.url}/v1", api_key=options.key)
    rng = Rng.of(0, secrets.token_hex(8), "beside a batch")
    seconds: dict[tuple[str, bool], list[float]] = defaultdict(list)
    answered, batch_seconds = 0, 0.0

    async def live_phase(has_batch: bool, requests: list[tuple[str, Request]]) -> None:
        for kind, request in requests:
            await asyncio.sleep(rng.seeded.uniform(0.1, 0.9))
            [timing] = await client.send([[request]])
            seconds[kind, has_batch].append(timing.ttft)

    async with TargetClient(Target("", f"{options.url}/v1", key=options.key), 300) as client:
        await client.send([[Request([make(rng)])] for make in LIVE.values()])
        for _ in range(options.rounds):
            alone, beside = (
                [(kind, Request([make(rng)])) for _ in range(options.repeats) for kind, make in LIVE.items()]
                for _ in range(2)
            )
            file = api.files.create(file=("batch.jsonl", batch_file(rng, options.lines)), purpose="batch")
            await live_phase(False, alone)
            started = time.monotonic()
            batch = api.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
            await asyncio.sleep(2)
            await live_phase(True, beside)
            if api.batches.cancel(batch.id).status == "completed":
                raise SystemExit("The batch ended before the live requests did. Give it more --lines.")
            while (batch := api.batches.retrieve(batch.id)).status != "cancelled":
                await asyncio.sleep(0.2)
            batch_seconds += time.monotonic() - started
            answered += batch.request_counts.completed if batch.request_counts else 0
            for file_id in filter(None, (file.id, batch.output_file_id, batch.error_file_id)):
                api.files.delete(file_id)
            await asyncio.sleep(1)  # for the tile that the encoder had begun

    print("| Live request | First token alone, ms | Beside a batch, ms | Speed kept |\n|---|---|---|---|")
    for kind in LIVE:
        without, beside_it = (1000 * statistics.median(seconds[kind, has]) for has in (False, True))
        print(f"| {kind} | {without:.0f} | {beside_it:.0f} | {without / beside_it:.2f} |")
    print(f"\nMedians of {options.rounds * options.repeats}.", end=" ")
    print(f"Between them the batch answered {answered} lines in {batch_seconds:.0f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--key", default="none")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=4, help="of each live request in each phase")
    parser.add_argument("--lines", type=int, default=120, help="of each batch")
    asyncio.run(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
