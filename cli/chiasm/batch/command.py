"""Finds what is left to do, does it, and reports."""

import asyncio
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from tqdm import tqdm

from chiasm.batch.folder import is_media
from chiasm.batch.jobs import Flaw, Job
from chiasm.batch.ledger import Ledger
from chiasm.batch.lines import read_lines
from chiasm.batch.media import MediaJobs
from chiasm.batch.records import Records, holds_records
from chiasm.batch.sender import Sender
from chiasm.batch.sheet import Sheet
from chiasm.client import Caller, Failure
from chiasm.client_settings import BatchSettings
from chiasm.flags import flag
from chiasm.terminal import cancel_on_termination, explained, one_line
from chiasm_core.errors import SetupError

# The flags that make a request of a file.
MEDIA_ONLY = (
    *("prompt", "json_schema", "per_page", "pdf_dpi", "detail", "max_tiles"),
    *("fps", "num_frames", "video_start", "video_end", "max_tokens", "temperature", "reasoning_effort"),
)
OTHER_SHEETS = (".ods", ".tsv", ".xls", ".xlsx")
Jobs = Callable[[], Iterable[Job | Flaw]]


def say(words: str) -> None:
    tqdm.write(one_line(words), sys.stderr)


def holds_requests(source: Path) -> bool:
    return not source.is_dir() and not is_media(source)


def check_input(settings: BatchSettings) -> None:
    source = settings.input
    if not source.is_dir() and not source.is_file():
        raise SetupError(f"{source} is not a file or a folder.")
    if not holds_requests(source):
        if not settings.prompt:
            raise SetupError(f'{source} needs --prompt "What to ask about each file".')
        return
    for name in MEDIA_ONLY:
        # A variable such as CHIASM_MAX_TILES may be meant for the server.
        if name in settings.model_fields_set and f"CHIASM_{name.upper()}" not in os.environ:
            raise SetupError(
                f"{flag(name)} is for a folder, a picture, a PDF or a video, and {source} is none of those. "
                "In a JSONL file, each line holds its own request."
            )


def ledger_for(settings: BatchSettings) -> Ledger:
    source = settings.input
    stem = str(source.resolve() if source.name in ("", "..") else source).removesuffix(".jsonl")
    out = settings.out or Path(f"{stem}.results.jsonl")
    if out.exists() and not out.is_file():
        raise SetupError(f"--out must be a file that can be read back, and {out} is not.")
    suffix = ".jsonl" if holds_records(out) else out.suffix.lower()  # begun as JSONL, it goes on so
    if suffix in OTHER_SHEETS:
        raise SetupError(f"--out: {suffix} is not written. Spreadsheets open {out.with_suffix('.csv')}.")
    ledger = Sheet(out) if suffix == ".csv" else Records(out)
    if source.resolve() in [path.resolve() for path in (out, ledger.errors, ledger.old)]:
        raise SetupError(f"--out {out} would write over the input. Give another.")
    return ledger


def jobs_of(settings: BatchSettings, model: str) -> Jobs:
    if holds_requests(settings.input):
        return partial(read_lines, settings.input, model, overrides=bool(settings.model))
    jobs, skipped = MediaJobs(settings, model).find()
    if skipped:
        say(f"Skipped as no picture, PDF or video: {len(skipped)}, such as {', '.join(skipped[:3])}.")
    return lambda: jobs


def count_jobs(jobs: Jobs, source: Path) -> int:
    total, named = 0, False
    for job in jobs():
        total, named = total + 1, named or job.custom_id is not None
    if not total:
        raise SetupError(f"{source} holds nothing to run.")
    if not named and holds_requests(source) and isinstance(first := next(iter(jobs())), Flaw):
        raise SetupError(
            f"{source} is no picture, PDF or video, and none of its lines is a request. "
            f"{first.where.capitalize()}: {first.reason}."
        )
    return total


def result_ids(jobs: Jobs, fingerprints: dict[str, str], wanted: Callable[[str], bool]) -> dict[str, str]:
    """Map each result id that would answer a wanted job to that job's custom_id."""
    ids: dict[str, str] = {}
    for job in jobs():
        if isinstance(job, Job) and wanted(job.custom_id):
            with suppress(Failure):  # it is met again, and reported, in its turn
                ids |= dict.fromkeys(job.request(fingerprints)[0], job.custom_id)
    return ids


def survey(jobs: Jobs, ledger: Ledger, settings: BatchSettings, fingerprints: dict[str, str]) -> set[str]:
    """The jobs that have a result for the very request that they would send."""
    names = set(ledger.done.values())
    ids = result_ids(jobs, fingerprints, lambda name: name in names)
    if ledger.done.keys() - ids:  # a spreadsheet may have changed a name, as 007 to 7
        ids |= result_ids(jobs, fingerprints, lambda name: name not in names)
    unanswered = set(ids.values()) - {name for result, name in ids.items() if result in ledger.done}
    unclaimed = {result: ledger.done[result] for result in ledger.done.keys() - ids}
    changed = {result: name for result, name in unclaimed.items() if name in unanswered}
    if changed and not settings.redo_changed:
        raise SetupError(
            f"The prompt, the input, the model or its weights have changed for {len(changed)} of the "
            f"results in {ledger.results}, such as {min(changed.values())!r}. "
            "Give another --out, or --redo-changed to move them aside."
        )
    if changed:
        ledger.move_aside(changed)
        say(f"Moved {len(changed)} to {ledger.old}.")
    if not settings.allow_cut_off and (incomplete := ledger.cut_off & ids.keys()):
        ledger.move_aside(incomplete)
        say(f"Moved {len(incomplete)} cut-off answers to {ledger.old}, since --allow-cut-off is not given.")
    if others := len(unclaimed) - len(changed):
        say(f"{ledger.results} also keeps {others} for requests that are not in this input.")
    return {name for result, name in ids.items() if result in ledger.done}


async def run(settings: BatchSettings, ledger: Ledger) -> int:
    """The number of failures."""
    caller, failures = Caller(settings.api_key, settings.request_seconds), 0
    async with caller.http:
        fingerprints = await caller.list_models(settings.url)
        jobs = jobs_of(settings, settings.model or await caller.first_model(settings.url, "--model"))
        sender = Sender(caller, settings, fingerprints)
        total = count_jobs(jobs, settings.input)
        with ledger.opened(jobs()):
            done = survey(jobs, ledger, settings, fingerprints)
            cancel_on_termination()
            ledger.errors.unlink(missing_ok=True)  # whatever failed is tried again
            pending = (job for job in jobs() if isinstance(job, Flaw) or job.custom_id not in done)

            async def work() -> None:
                nonlocal failures
                for job in pending:
                    ledger.add(job, record := await sender.run(job))
                    if record["error"]:
                        failures += 1
                        say(record["error"]["message"])
                    progress.set_postfix(failed=failures, at_once=int(sender.pace.window), refresh=False)
                    progress.update()

            seconds = 0.1 if sys.stderr.isatty() else 30  # a log should not fill with bars
            with tqdm(total=total, initial=len(done), unit="request", mininterval=seconds) as progress:
                try:
                    async with asyncio.TaskGroup() as workers:
                        for _ in range(min(settings.concurrency, total)):
                            workers.create_task(work())
                except* (Failure, SetupError, OSError) as errors:
                    raise errors.exceptions[0] from None
            ledger.finish()
    say(f"{total - failures} of {total} done ({len(done)} of them earlier), in {ledger.results}.")
    return failures


def batch(settings: BatchSettings) -> None:
    check_input(settings)
    ledger = ledger_for(settings)
    try:
        if failures := asyncio.run(run(settings, ledger)):
            say(f"{failures} failed, in {ledger.errors}. The same command tries those again.")
            sys.exit(1)
    except Failure as failure:
        sys.exit(f"chiasm: {explained(failure)}")
    except asyncio.CancelledError:
        say("Terminated. The same command goes on from here.")
        sys.exit(143)
    except KeyboardInterrupt:
        say("Interrupted. The same command goes on from here.")
        raise
