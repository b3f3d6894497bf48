"""Measures or merges, then reports."""

import asyncio
import logging
import secrets
import sys
import time
from importlib.metadata import version
from pathlib import Path

from chiasm.bench.plot import plot
from chiasm.bench.report import number, table
from chiasm.bench.results import Results, Run, merge
from chiasm.bench.runner import measure, read_choices
from chiasm.bench.settings import BenchSettings
from chiasm.bench.targets import read_targets
from chiasm_core.errors import SetupError

log = logging.getLogger(__name__)


def write(path: str, text: str) -> None:
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text, encoding="utf-8")
    except OSError as error:
        raise SetupError(f"--out: cannot write {path}: {error.strerror}.") from None


async def record(settings: BenchSettings, results: Results, out: Path) -> None:
    targets = read_targets(settings)
    names = [target.name for target in targets]
    started, salt = time.strftime("%Y-%m-%dT%H:%M:%S%z"), secrets.token_hex(8)
    run = Run(started=started, version=version("chiasm"), seed=settings.seed, salt=salt, targets=names)
    results.runs.append(run)
    async for samples in measure(settings, targets, read_choices(settings, names), salt):
        for s in samples:
            outcome = f"failed: {s.error}" if s.value is None else f"{number(s.value)} {s.unit}"
            log.info("%s, trial %d, %s: %s", s.row, s.repeat + 1, s.target, outcome)
        run.samples += samples
        write(f"{out}.json", results.model_dump_json(indent=1))  # a long run may be cut short


def bench(settings: BenchSettings) -> None:
    out = settings.out or Path(time.strftime("bench-%Y%m%d-%H%M%S"))
    results = merge(settings.merge)
    try:
        if not settings.merge:
            asyncio.run(record(settings, results, out))
    finally:
        if samples := [sample for run in results.runs for sample in run.samples]:
            print(text := table(results), flush=True)
            write(f"{out}.json", results.model_dump_json(indent=1))
            write(f"{out}.md", text)
            plot(results, Path(f"{out}.png"))
            log.info("Wrote %s.json, .md and .png", out)
    if any(sample.error for sample in samples):
        sys.exit(1)
