"""One run over a batch's jobs: it finds those that have no result yet, sends them, and shows progress."""

import asyncio
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from tqdm import tqdm

from chiasm.batch.jobs import InvalidJob, Job
from chiasm.batch.results import ResultsFile
from chiasm.batch.sender import Sender, error_record
from chiasm.client import Client, Json, UnreadableInput, gather_or_cancel
from chiasm.client_settings import BatchSettings
from chiasm.terminal import cancel_on_termination, one_line
from chiasm_core.errors import SetupError

Jobs = Callable[[], Iterable[Job | InvalidJob]]  # each call starts a pass, so JSONL is never held whole


def say(message: str) -> None:
    tqdm.write(one_line(message), sys.stderr)


@contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, asyncio.CancelledError):
        say("Interrupted. Run the same command to resume.")
        raise


class BatchRun:
    """Call `resume` and then `send`, with the results file locked."""

    def __init__(
        self,
        client: Client,
        settings: BatchSettings,
        fingerprints: dict[str, str],
        jobs: Jobs,
        results: ResultsFile,
    ) -> None:
        self.settings, self.jobs, self.results = settings, jobs, results
        self.sender = Sender(client, settings, fingerprints)
        self.done: set[str] = set()  # the custom_ids that earlier runs answered

    def resume(self) -> dict[str, str]:
        """Move stale and cut-off results to the old file, and return the others' custom_ids by result id."""
        settings, jobs, results = self.settings, self.jobs, self.results
        stored = results.load(jobs())
        names = {result.custom_id for result in stored.values()}
        valid: dict[str, str] = {}  # the custom_id that each result id would answer
        # Hashing reads a job's file, so jobs that no result names are hashed only if a result is unmatched.
        # That happens when a spreadsheet has changed a name, such as 007 to 7.
        for named in (True, False):
            for job in jobs() if stored.keys() - valid else ():
                if isinstance(job, Job) and (job.custom_id in names) == named:
                    with suppress(UnreadableInput):  # reported when the job runs
                        valid |= dict.fromkeys(job.serialize(self.sender.fingerprints)[0], job.custom_id)
        matched, unmatched = stored.keys() & valid, stored.keys() - valid
        unanswered = set(valid.values()) - {valid[key] for key in matched}
        stale = {key for key in unmatched if stored[key].custom_id in unanswered}
        if stale and not settings.redo_changed:
            raise SetupError(
                f"The prompt, the input, the model or its weights have changed for {len(stale)} of the "
                f"results in {results.path}, such as {min(stored[key].custom_id for key in stale)!r}. "
                "Give another --out, or --redo-changed to move them aside."
            )
        cut_off = {key for key in matched if stored[key].cut_off and not settings.allow_cut_off}
        if stale or cut_off:
            results.move_to_old(stale | cut_off)
            say(f"Moved {len(stale)} changed and {len(cut_off)} cut-off results to {results.old_path}.")
        if others := len(unmatched - stale):
            say(f"{results.path} also keeps {others} results for requests that are not in this input.")
        done = {key: valid[key] for key in matched - cut_off}
        self.done = set(done.values())
        return done

    async def send(
        self,
        total: int,
        unit: str = "request",
        reject: Callable[[Json], tuple[str, str] | None] = lambda _: None,
        on_record: Callable[[Json], None] = lambda _: None,
    ) -> int:
        """Run every job that is not done, and return the number that failed.

        `reject` may fail an answered job's record, by returning an error code and a reason.
        """
        results, sender, failures = self.results, self.sender, 0
        results.errors_path.unlink(missing_ok=True)  # every failed job is tried again
        pending = (
            job for job in self.jobs() if isinstance(job, InvalidJob) or job.custom_id not in self.done
        )

        async def worker() -> None:
            nonlocal failures
            for job in pending:
                record = await sender.run(job)
                answered = (record["response"] or {}).get("status_code") == 200
                if answered and (rejection := reject(record)):
                    record = error_record(job, *rejection, record["response"])
                if isinstance(job, InvalidJob) or record["error"]:
                    results.append_record(results.errors_path, record)
                    failures += 1
                    say(record["error"]["message"])
                else:
                    results.add(job, record)
                on_record(record)
                progress.set_postfix(failed=failures, at_once=int(sender.limiter.window), refresh=False)
                progress.update()

        cancel_on_termination()
        seconds = 0.1 if sys.stderr.isatty() else 30  # a log file should not fill with progress bars
        with tqdm(total=total, initial=len(self.done), unit=unit, mininterval=seconds) as progress:
            await gather_or_cancel(worker() for _ in range(min(self.settings.concurrency, total)))
        results.finish()
        return failures
