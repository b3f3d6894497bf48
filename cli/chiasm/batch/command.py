"""`chiasm batch`: checks its input and output, and runs the jobs."""

import asyncio
import os
import sys
from functools import partial
from pathlib import Path

from chiasm.batch.csv_results import CsvResults
from chiasm.batch.jobs import InvalidJob, read_jsonl_jobs
from chiasm.batch.media import MediaJobs, is_media
from chiasm.batch.results import JsonlResults, ResultsFile, holds_jsonl_results
from chiasm.batch.run import BatchRun, Jobs, resumable, say
from chiasm.client import Client
from chiasm.client_settings import BatchSettings
from chiasm.flags import flag
from chiasm.terminal import exit_on_failure
from chiasm_core.errors import SetupError

# The settings that shape a request about a file. A JSONL input holds whole requests, so it refuses them.
MEDIA_ONLY = (
    *("prompt", "json_schema", "per_page", "pdf_dpi", "max_page_edge", "system", "detail", "max_tiles"),
    *("fps", "num_frames", "video_start", "video_end", "max_tokens", "temperature", "reasoning_effort"),
)


def is_jsonl_input(source: Path) -> bool:
    return not source.is_dir() and not is_media(source)


def check_input(settings: BatchSettings) -> None:
    source = settings.input
    if not source.is_dir() and not source.is_file():
        raise SetupError(f"{source} is not a file or a folder.")
    if not is_jsonl_input(source) and not settings.prompt:
        raise SetupError(f'{source} needs --prompt "What to ask about each file".')
    for name in MEDIA_ONLY if is_jsonl_input(source) else ():
        # A variable such as CHIASM_MAX_TILES may be meant for the server, so only flags are refused.
        if name in settings.model_fields_set and f"CHIASM_{name.upper()}" not in os.environ:
            raise SetupError(
                f"{flag(name)} is for a folder, a picture, a PDF or a video, and {source} is none of those. "
                "In a JSONL file, each line holds its own request."
            )


def results_file(settings: BatchSettings) -> ResultsFile:
    source = settings.input
    stem = str(source.resolve() if source.name in ("", "..") else source).removesuffix(".jsonl")
    out = settings.out or Path(f"{stem}.results.jsonl")
    if out.exists() and not out.is_file():
        raise SetupError(f"--out must be a file that can be read back, and {out} is not.")
    suffix = ".jsonl" if holds_jsonl_results(out) else out.suffix.lower()  # stored JSONL resumes as JSONL
    if suffix in (".ods", ".tsv", ".xls", ".xlsx"):
        raise SetupError(f"--out: {suffix} is not written. Spreadsheets open {out.with_suffix('.csv')}.")
    results = CsvResults(out, out.suffix) if suffix == ".csv" else JsonlResults(out, ".jsonl")
    if source.resolve() in [path.resolve() for path in (out, results.errors_path, results.old_path)]:
        raise SetupError(f"--out {out} would write over the input. Give another.")
    return results


def find_jobs(settings: BatchSettings, model: str) -> Jobs:
    if is_jsonl_input(settings.input):
        overrides = settings.extra_body | ({"model": model} if settings.model else {})
        return partial(read_jsonl_jobs, settings.input, model, overrides)
    jobs, skipped = MediaJobs(settings, model).find()
    if skipped:
        say(f"Skipped {len(skipped)} file(s) that are no picture, PDF or video: {', '.join(skipped[:3])}.")
    return lambda: jobs


def count_jobs(jobs: Jobs, source: Path) -> int:
    named = [job.custom_id is not None for job in jobs()]
    if not named:
        raise SetupError(f"{source} holds nothing to run.")
    if not any(named) and is_jsonl_input(source) and isinstance(first := next(iter(jobs())), InvalidJob):
        raise SetupError(
            f"{source} is no picture, PDF or video, and none of its lines is a request. "
            f"{first.location.capitalize()}: {first.reason}."
        )
    return len(named)


async def run_jobs(settings: BatchSettings, results: ResultsFile) -> int:
    """Run every job that is not done, and return the number that failed."""
    async with Client(settings.url, settings.api_key, settings.request_seconds) as client:
        fingerprints = await client.list_models()
        jobs = find_jobs(settings, settings.model or await client.default_model("--model"))
        total = count_jobs(jobs, settings.input)
        run = BatchRun(client, settings, fingerprints, jobs, results)
        with results.locked():
            run.resume()
            failures = await run.send(total)
    say(f"{total - failures} of {total} done ({len(run.done)} of them earlier), in {results.path}.")
    return failures


@exit_on_failure()
def batch(settings: BatchSettings) -> None:
    check_input(settings)
    results = results_file(settings)
    with resumable():
        if failures := asyncio.run(run_jobs(settings, results)):
            say(f"{failures} failed, in {results.errors_path}. Run the same command to retry them.")
            sys.exit(1)
