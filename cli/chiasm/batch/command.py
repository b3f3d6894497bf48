"""Runs `chiasm batch`: finds the jobs that have no result yet, sends them, and reports progress."""

import asyncio
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from tqdm import tqdm

from chiasm.batch.csv_results import CsvResults
from chiasm.batch.jobs import InvalidJob, Job, read_jsonl_jobs
from chiasm.batch.media import MediaJobs, is_media
from chiasm.batch.results import JsonlResults, ResultsFile, holds_jsonl_results
from chiasm.batch.sender import Sender
from chiasm.client import Client, UnreadableInput, gather_or_cancel
from chiasm.client_settings import BatchSettings
from chiasm.flags import flag
from chiasm.terminal import cancel_on_termination, exit_on_failure, one_line
from chiasm_core.errors import SetupError

# The settings that shape a request about a file. A JSONL input holds whole requests, so it refuses them.
MEDIA_ONLY = (
    *("prompt", "json_schema", "per_page", "pdf_dpi", "detail", "max_tiles"),
    *("fps", "num_frames", "video_start", "video_end", "max_tokens", "temperature", "reasoning_effort"),
)
Jobs = Callable[[], Iterable[Job | InvalidJob]]  # each call starts a pass, so JSONL is never held whole


def say(message: str) -> None:
    tqdm.write(one_line(message), sys.stderr)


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
        return partial(read_jsonl_jobs, settings.input, model, override_model=bool(settings.model))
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


def resume(jobs: Jobs, results: ResultsFile, settings: BatchSettings, sender: Sender) -> set[str]:
    """Return the custom_ids that are done, after moving stale and cut-off results to the old file."""
    stored = results.load(jobs())
    names = {result.custom_id for result in stored.values()}
    valid: dict[str, str] = {}  # the custom_id that each result id would answer
    # Hashing reads a job's file, so jobs that no result names are hashed only if results are left unmatched.
    # That happens when a spreadsheet has changed a name, such as 007 to 7.
    for named in (True, False):
        for job in jobs() if stored.keys() - valid else ():
            if isinstance(job, Job) and (job.custom_id in names) == named:
                with suppress(UnreadableInput):  # reported when the job runs
                    valid |= dict.fromkeys(job.serialize(sender.fingerprints)[0], job.custom_id)
    matched, unmatched = stored.keys() & valid, stored.keys() - valid
    unanswered = set(valid.values()) - {valid[key] for key in matched}
    stale = {key for key in unmatched if stored[key].custom_id in unanswered}
    if stale and not settings.redo_changed:
        raise SetupError(
            f"The prompt, the input, the model or its weights have changed for {len(stale)} of the results "
            f"in {results.path}, such as {min(stored[key].custom_id for key in stale)!r}. "
            "Give another --out, or --redo-changed to move them aside."
        )
    cut_off = {key for key in matched if stored[key].cut_off and not settings.allow_cut_off}
    if stale or cut_off:
        results.move_to_old(stale | cut_off)
        say(f"Moved {len(stale)} changed and {len(cut_off)} cut-off results to {results.old_path}.")
    if others := len(unmatched - stale):
        say(f"{results.path} also keeps {others} results for requests that are not in this input.")
    return {valid[key] for key in matched - cut_off}


async def run_jobs(settings: BatchSettings, results: ResultsFile) -> int:
    """Run every job that is not done, and return the number that failed."""
    async with Client(settings.url, settings.api_key, settings.request_seconds) as client:
        sender, failures = Sender(client, settings, await client.list_models()), 0
        jobs = find_jobs(settings, settings.model or await client.default_model("--model"))
        total = count_jobs(jobs, settings.input)
        with results.locked():
            done = resume(jobs, results, settings, sender)
            results.errors_path.unlink(missing_ok=True)  # every failed job is tried again
            pending = (job for job in jobs() if isinstance(job, InvalidJob) or job.custom_id not in done)

            async def worker() -> None:
                nonlocal failures
                for job in pending:
                    record = await sender.run(job)
                    if isinstance(job, InvalidJob) or record["error"]:
                        results.append_record(results.errors_path, record)
                        failures += 1
                        say(record["error"]["message"])
                    else:
                        results.add(job, record)
                    progress.set_postfix(failed=failures, at_once=int(sender.limiter.window), refresh=False)
                    progress.update()

            cancel_on_termination()
            seconds = 0.1 if sys.stderr.isatty() else 30  # a log file should not fill with progress bars
            with tqdm(total=total, initial=len(done), unit="request", mininterval=seconds) as progress:
                await gather_or_cancel(worker() for _ in range(min(settings.concurrency, total)))
            results.finish()
    say(f"{total - failures} of {total} done ({len(done)} of them earlier), in {results.path}.")
    return failures


@exit_on_failure()
def batch(settings: BatchSettings) -> None:
    check_input(settings)
    results = results_file(settings)
    try:
        if failures := asyncio.run(run_jobs(settings, results)):
            say(f"{failures} failed, in {results.errors_path}. Run the same command to retry them.")
            sys.exit(1)
    except (KeyboardInterrupt, asyncio.CancelledError):
        say("Interrupted. Run the same command to resume.")
        raise
