"""Mixes faults under load for a bounded time, and counts lost or wrong answers and memory growth.

python -m benchmarks.soak [--seconds N] [--model NAME]
"""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from tests.support import tiny
from tests.support.load import Load
from tests.support.processes import Server, alive
from tests.support.redis_server import RedisServer
from tests.support.requests import eventually

FREEZE_SECONDS = 7  # longer than --probe-seconds
SERVICES = ["chiasm gateway", "chiasm encoder", "ServeReplica"]


def faults(server: Any, redis: Any) -> dict[str, Callable[[], object]]:
    """The faults to inject, by name. They hit only the newest replicas, so the oldest show memory growth."""

    def kill(name: str) -> None:
        victim = server.named(name)[-1]
        victim.kill()
        eventually(lambda: server.ready() != server.everyone)

    def freeze(name: str) -> None:
        victim = server.named(name)[-1]
        victim.suspend()
        time.sleep(FREEZE_SECONDS)
        if alive(victim):
            victim.resume()

    def harm_redis(harm: Callable[[], object]) -> None:
        harm()
        time.sleep(3)
        redis.kill()
        redis.start()

    return {
        "encoder killed": lambda: kill("chiasm encoder"),
        "encoder frozen": lambda: freeze("chiasm encoder"),
        "decoder killed": lambda: kill("ServeReplica"),
        "decoder frozen": lambda: freeze("ServeReplica"),
        "Redis killed": lambda: harm_redis(redis.kill),
        "Redis frozen": lambda: harm_redis(lambda: redis.process.send_signal(signal.SIGSTOP)),
        "Redis full": lambda: harm_redis(lambda: redis.client.config_set("maxmemory", 1)),
        "Redis flushed": redis.client.flushall,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=240)
    parser.add_argument("--model", help="default: a tiny random one, which answers far more requests")
    arguments = parser.parse_args()
    redis, rng, struck = RedisServer().start(), random.Random(0), Counter[str]()
    flags = ["--encoders", 2, "--decoders", 2, "--redis-url", redis.url, "--threads", 1]
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            Server(arguments.model or tiny.idefics3(folder), *flags, log=subprocess.DEVNULL) as server,
            Load(server, clients=6, detail="low" if arguments.model else "auto") as load,
        ):
            eldest, table = [server.named(name)[0] for name in SERVICES], faults(server, redis)
            deadline, samples = time.monotonic() + arguments.seconds, []
            while time.monotonic() < deadline:
                for name in rng.sample(list(table), len(table)):
                    table[name]()
                    struck[name] += 1
                    server.recovered()
                samples.append((load.outcomes.total(), [process.memory_info().rss for process in eldest]))
    finally:
        redis.kill()

    print(f"Faults: {dict(struck)}\nAnswers: {dict(load.outcomes)}\n")
    print(f"| Answers so far | {' | '.join(f'{name}, MB' for name in SERVICES)} |\n|---|---|---|---|")
    for answers, sizes in samples:
        print(f"| {answers} | {' | '.join(f'{size / 1e6:.1f}' for size in sizes)} |")
    sys.exit(set(load.outcomes) != {"right"})


if __name__ == "__main__":
    main()
