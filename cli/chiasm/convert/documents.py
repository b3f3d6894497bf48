"""Finds the documents to convert, and writes each one's Markdown file from the results of its pages."""

import hashlib
import html
import itertools
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from chiasm.batch.jobs import InvalidJob, Job
from chiasm.batch.media import MediaJobs, is_media, relative_name, walk
from chiasm.batch.run import say
from chiasm.client import Json
from chiasm.content_parts import VIDEO, media_type_at
from chiasm.convert import markup
from chiasm.convert.recipes import Recipe
from chiasm_core.errors import SetupError

STATE_FOLDER = ".chiasm"  # inside --out


@dataclass
class Document:
    name: str  # the path inside its input folder
    jobs: list[Job | InvalidJob]  # one for each page
    markdown_name: str = ""
    pages: dict[str | None, str] = field(default_factory=dict)  # Markdown, by custom_id


def find_documents(inputs: list[Path], media: MediaJobs) -> list[Document]:
    """Each PDF and picture. NAME.pdf becomes NAME.md, or NAME.pdf.md if a NAME.png would become that too."""
    paths: dict[str, Path] = {}
    documents, skipped = [], []
    for source in inputs:
        if not source.exists():
            raise SetupError(f"{source} is not a file or a folder.")
        for entry in walk(source) if source.is_dir() else [source]:
            if isinstance(entry, OSError):
                raise SetupError(f"Cannot list {entry.filename}: {entry.strerror}.")
            name = relative_name(entry, source if source.is_dir() else source.parent)
            if not is_media(entry) or media_type_at(entry) == VIDEO:
                skipped += [name] * (entry.suffix != ".md")
            elif name.casefold() not in paths:
                paths[name.casefold()] = entry
                documents.append(Document(name, media.jobs_of(entry, name)))
            elif (other := paths[name.casefold()]).resolve() != entry.resolve():
                raise SetupError(f"{other} and {entry} have one name. Give a folder that holds both.")
    if not documents:
        raise SetupError(f"There is no PDF or picture in {', '.join(map(str, inputs))}.")
    if skipped:
        say(f"Skipped {len(skipped)} file(s) that are no PDF or picture: {', '.join(skipped[:3])}.")
    stems = {document.name: str(PurePosixPath(document.name).with_suffix("")) for document in documents}
    uses = Counter(name.casefold() for item in stems.items() for name in set(item))
    for document in documents:
        stem = stems[document.name]
        document.markdown_name = f"{stem if uses[stem.casefold()] == 1 else document.name}.md"
    return documents


def answer_of(record: Json) -> str:
    """The text of a batch record's chat completion, or "" if its request got none."""
    body = (record.get("response") or {}).get("body")
    choices = body.get("choices") if isinstance(body, dict) else None
    return str(choices[0]["message"].get("content") or "") if choices else ""


def reject_answer(recipe: Recipe, record: Json) -> tuple[str, str] | None:
    """An error code and a reason, if the page's answer loops or is not in the model's markup."""
    if markup.loops(answer := answer_of(record)):
        return "loop", "the model repeated itself in a loop"
    try:
        recipe.to_markdown(answer)
    except Exception as error:  # a parser may fail in any way on what a model wrote
        return "bad_markup", f"the answer cannot be converted to Markdown: {error}"
    return None


def page_markdown(recipe: Recipe, record: Json) -> str:
    """A page's Markdown. A failed page begins with a visible mark, and keeps its text if it was cut off."""
    if not (error := record["error"]):
        return recipe.to_markdown(answer_of(record)).strip()
    mark = f"> **Not converted:** {html.escape(' '.join(error['message'].split()), quote=False)}"
    partial = recipe.to_markdown(answer_of(record)).strip() if error["code"] == "cut_off" else ""
    return f"{mark}\n\n{partial}".strip()


def write_markdown(document: Document, out: Path) -> None:
    """Writes the file if its content has changed. A file that the user edited or put there is moved aside."""
    pages = (document.pages[job.custom_id] for job in document.jobs)
    numbered = (f"<!-- page {number} -->\n\n{page}".strip() for number, page in enumerate(pages, 1))
    content = ("\n\n".join(numbered) + "\n").encode(errors="replace")
    path = out / document.markdown_name
    stamp = out / STATE_FOLDER / f"{sha256(document.name.encode())}.sha256"  # of what was last written
    last_written = stamp.read_text() if stamp.exists() else ""
    if path.exists() and last_written == sha256(content):
        return
    if path.exists() and sha256(path.read_bytes()) not in (last_written, sha256(content)):
        backups = (path.with_suffix(f".old{number or ''}.md") for number in itertools.count())
        backup = path.rename(next(name for name in backups if not os.path.lexists(name)))
        say(f"{path} was edited or is not from this document, so it has been moved to {backup.name}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    (draft := stamp.with_suffix(".part")).write_bytes(content)
    if path.exists():
        draft.chmod(path.stat().st_mode)
    draft.replace(path)
    stamp.write_text(sha256(content))


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
