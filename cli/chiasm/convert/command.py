"""Runs `chiasm convert` as a batch of pages, whose results are kept inside --out so that it can resume."""

import asyncio
import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from chiasm.batch.jobs import InvalidJob, Job
from chiasm.batch.media import MediaJobs
from chiasm.batch.results import JsonlResults
from chiasm.batch.run import BatchRun, resumable, say
from chiasm.client import Client, Json, RequestFailed
from chiasm.client_settings import BatchSettings, ConvertSettings
from chiasm.convert import documents
from chiasm.convert.recipes import RECIPES, Recipe, choose_recipe
from chiasm.terminal import exit_on_failure
from chiasm_core.errors import SetupError

MIN_PROMPT_TOKENS = 2048  # a token limit that leaves less of the context than this is not sent


class PageJobs(MediaJobs):
    def __init__(self, settings: BatchSettings, model: Json, recipe: Recipe) -> None:
        super().__init__(settings, model["id"])
        self.recipe = recipe
        self.max_model_len = model.get("max_model_len")

    def _body(self, part: Json) -> Json:
        body = super()._body(part)
        [message] = body["messages"]
        parts = [item for item in message["content"] if item.get("text") != ""]
        message["content"] = parts[::-1] if self.recipe.prompt_first else parts
        if self.max_model_len and body["max_tokens"] + MIN_PROMPT_TOKENS > self.max_model_len:
            del body["max_tokens"]  # other servers refuse a limit that does not fit beside the prompt
        return body


def batch_settings(settings: ConvertSettings, recipe: Recipe) -> BatchSettings:
    shared = {name: value for name, value in settings if name in BatchSettings.model_fields}
    own: Json = {
        "input": Path(),
        "per_page": True,
        "prompt": recipe.prompt,
        "pdf_dpi": recipe.pdf_dpi,
        "max_page_edge": None if settings.pdf_dpi else recipe.max_page_edge,
        "max_tokens": recipe.max_tokens,
        "extra_body": recipe.fields | settings.extra_body,
    }
    return BatchSettings.model_construct(None, **shared | own)


async def convert_documents(settings: ConvertSettings, results: JsonlResults) -> int:
    """Converts every page that has no result yet, and returns the number of pages that failed."""
    async with Client(settings.url, settings.api_key, settings.request_seconds) as client:
        models = await client.describe_models()
        if not (name := settings.model or next(iter(models), None)):
            raise RequestFailed("the server lists no model, so name one with --model")
        model = models.get(name, {"id": name})
        recipe_name = choose_recipe(model, settings.recipe)
        given = {key: getattr(settings, key) for key in ("prompt", "pdf_dpi", "max_tokens")}
        recipe = replace(RECIPES[recipe_name], **{key: value for key, value in given.items() if value})
        as_batch = batch_settings(settings, recipe)
        found = documents.find_documents(settings.inputs, PageJobs(as_batch, model, recipe))
        by_page = {job.custom_id: document for document in found for job in document.jobs}
        jobs: list[Job | InvalidJob] = [job for document in found for job in document.jobs]
        say(f"Converting {len(jobs)} page(s) of {len(found)} file(s) with {name} (recipe: {recipe_name}).")

        def add_page(record: Json) -> None:
            document = by_page[record["custom_id"]]
            document.pages[record["custom_id"]] = documents.page_markdown(recipe, record)
            if len(document.pages) == len(document.jobs):
                documents.write_markdown(document, settings.out)
                document.pages.clear()

        run = BatchRun(client, as_batch, await client.list_models(), lambda: jobs, results)
        with results.locked():
            done = run.resume()
            with results.path.open("rb") as file:
                for record in map(json.loads, filter(bytes.strip, file)):
                    if done.pop(record["id"], None):
                        add_page(record)
            failures = await run.send(len(jobs), "page", partial(documents.reject_answer, recipe), add_page)
    total, earlier = len(jobs), len(run.done)
    say(f"{total - failures} of {total} pages converted ({earlier} of them earlier), in {settings.out}.")
    return failures


@exit_on_failure()
def convert(settings: ConvertSettings) -> None:
    if not settings.inputs:
        raise SetupError(
            "Name the PDFs, pictures or folders to convert: chiasm convert report.pdf --out DIR."
        )
    try:
        (state := settings.out / documents.STATE_FOLDER).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"--out: cannot write {error.filename}: {error.strerror}.") from None
    with resumable():
        if failures := asyncio.run(
            convert_documents(settings, JsonlResults(state / "pages.jsonl", ".jsonl"))
        ):
            say(f'{failures} failed, and are marked "Not converted". Run the same command to retry them.')
            sys.exit(1)
