"""Runs `chiasm bench`: gives each trial to the targets in turn, and writes the report."""

import asyncio
import logging
import re
import secrets
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from chiasm.bench import workloads
from chiasm.bench.report import Results, Run, Sample, merge, number, plot, table
from chiasm.bench.synthetic import Recording, Rng, Window, jpeg, photo
from chiasm.bench.targets import Target, TargetClient, read_targets
from chiasm.bench.trials import Metric, Request, Timing, Trial
from chiasm.bench.workloads import (
    DEFAULT_WORKLOADS,
    VIDEO_WORKLOADS,
    WORKLOADS,
    Context,
    PromptSizer,
    question,
    story,
)
from chiasm.client import RequestFailed
from chiasm.client_settings import BenchSettings
from chiasm_core.errors import SetupError

log = logging.getLogger(__name__)
FEW_WORDS, MANY_WORDS = 8, 136


@dataclass(frozen=True)
class WorkloadSpec:
    """One parsed value of --workload."""

    workload: str
    repeats: int
    targets: list[str]


def read_workload_specs(settings: BenchSettings, names: list[str]) -> list[WorkloadSpec]:
    specs: list[WorkloadSpec] = []
    for text in settings.workload or DEFAULT_WORKLOADS:
        match = re.fullmatch(r"([^:@]+)(?::([1-9]\d*))?(?:@(.+))?", text)
        if not match or match[1] not in WORKLOADS:
            raise SetupError(f"--workload takes WORKLOAD[:REPEATS][@NAME+NAME], of {', '.join(WORKLOADS)}.")
        chosen = match[3].split("+") if match[3] else names
        if not set(chosen) <= set(names):
            raise SetupError(f"--workload {text}: the targets are {', '.join(names)}.")
        if any(spec.workload == match[1] for spec in specs):
            raise SetupError(f"--workload names {match[1]} twice, and its work would be new only once.")
        targets = [name for name in names if name in chosen]
        specs.append(WorkloadSpec(match[1], int(match[2] or settings.repeats), targets))
    return specs


def short_message(error: RequestFailed) -> str:
    return " ".join(str(error).split())[:200]


async def warm_up(clients: list[TargetClient], rng: Rng) -> PromptSizer:
    """Warm up each server, and measure tokens per word on the first one that reports prompt_tokens."""
    texts = [[Request([story(rng, words)], 4)] for words in (FEW_WORDS, MANY_WORDS)]
    picture = [[Request([question(rng, jpeg(photo(rng)), "low")])]]
    counts, reasons = [], []
    for client in clients:
        try:
            counts.append([timing.prompt_tokens for timing in await client.send(texts)])
            await client.send(picture)
        except RequestFailed as error:
            reasons.append(f"{client.target.name}: {short_message(error)}")
    if not counts:
        raise SetupError(f"No target answers. Start a server, or see --target. {'; '.join(reasons)}")
    for few, many in counts:
        if few and many and many > few:
            per_word = (many - few) / (MANY_WORDS - FEW_WORDS)
            return PromptSizer(few - per_word * FEW_WORDS, per_word)
    log.warning("No target reports prompt_tokens, so prompts are measured in words.")
    return PromptSizer(0, 1)


async def warm_up_video(clients: list[TargetClient], rng: Rng) -> None:
    request = workloads.about_video(rng, Window(Recording(rng, 2), 0, 2, "clip"))
    for client in clients:
        with suppress(RequestFailed):  # the workload will fail in the same way, and report it
            await client.send([[request]])


def sample_values(metric: Metric, timings: list[Timing]) -> dict[str, Any]:
    found: dict[str, Any] = {"value": metric.measure(timings)}
    for name in ("prompt_tokens", "completion_tokens", "cached_tokens"):
        counts = [getattr(timing, name) for timing in timings]
        found[name] = None if None in counts else sum(counts)
    return found


async def run_trial(client: TargetClient, trial: Trial, workload: str, repeat: int) -> list[Sample]:
    try:
        timings = await client.send(trial.waves)
        outcomes = [sample_values(metric, timings[metric.requests]) for metric in trial.metrics]
    except RequestFailed as error:
        outcomes = [{"error": short_message(error)}] * len(trial.metrics)
    labels = {"workload": workload, "target": client.target.name, "repeat": repeat}
    return [
        Sample(row=metric.title, unit=metric.unit, more_is_better=metric.more_is_better, **labels, **outcome)
        for metric, outcome in zip(trial.metrics, outcomes, strict=True)
    ]


async def measure(
    settings: BenchSettings, targets: list[Target], specs: list[WorkloadSpec], salt: str
) -> AsyncIterator[list[Sample]]:
    async with AsyncExitStack() as stack:
        used = [target for target in targets if any(target.name in spec.targets for spec in specs)]
        timeout = settings.request_seconds
        clients = {t.name: await stack.enter_async_context(TargetClient(t, timeout)) for t in used}
        sizer = await warm_up(list(clients.values()), Rng.of(settings.seed, salt, "warm-up"))
        if names := {name for spec in specs if spec.workload in VIDEO_WORKLOADS for name in spec.targets}:
            await warm_up_video([clients[name] for name in names], Rng.of(settings.seed, salt, "video"))
        for spec in specs:
            failed = set()
            for repeat in range(spec.repeats):
                labels = f"{spec.workload} {repeat}", spec.workload
                rngs = [Rng.of(settings.seed, salt, label) for label in labels]
                trial = WORKLOADS[spec.workload](Context(settings, sizer, *rngs))
                lead = repeat % len(spec.targets)  # so that no target always goes first
                for name in spec.targets[lead:] + spec.targets[:lead]:
                    if name not in failed:
                        await asyncio.sleep(settings.rest_seconds)
                        samples = await run_trial(clients[name], trial, spec.workload, repeat)
                        if samples[0].error:
                            failed.add(name)
                        yield samples


def write(path: str, text: str) -> None:
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text, encoding="utf-8")
    except OSError as error:
        raise SetupError(f"--out: cannot write {path}: {error.strerror}.") from None


async def record_run(settings: BenchSettings, results: Results, out: Path) -> None:
    targets = read_targets(settings)
    names = [target.name for target in targets]
    started, salt = time.strftime("%Y-%m-%dT%H:%M:%S%z"), secrets.token_hex(8)
    run = Run(started=started, version=version("chiasm"), seed=settings.seed, salt=salt, targets=names)
    results.runs.append(run)
    async for samples in measure(settings, targets, read_workload_specs(settings, names), salt):
        for s in samples:
            outcome = f"failed: {s.error}" if s.value is None else f"{number(s.value)} {s.unit}"
            log.info("%s, trial %d, %s: %s", s.row, s.repeat + 1, s.target, outcome)
        run.samples += samples
        write(f"{out}.json", results.model_dump_json(indent=1))  # in case the run is interrupted


def bench(settings: BenchSettings) -> None:
    out = settings.out or Path(time.strftime("bench-%Y%m%d-%H%M%S"))
    results = merge(settings.merge)
    try:
        if not settings.merge:
            asyncio.run(record_run(settings, results, out))
    finally:
        if samples := [sample for run in results.runs for sample in run.samples]:
            print(text := table(results), flush=True)
            write(f"{out}.json", results.model_dump_json(indent=1))
            write(f"{out}.md", text)
            plot(results, Path(f"{out}.png"))
            log.info("Wrote %s.json, .md and .png", out)
    if any(sample.error for sample in samples):
        sys.exit(1)
