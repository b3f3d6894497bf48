"""Downloads a model's files from the Hugging Face Hub. Cached files are used with no network request."""

from pathlib import Path

from huggingface_hub import get_cached_repo_tree, hf_hub_download, snapshot_download
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from chiasm_core.errors import SetupError

DESCRIPTIONS = ["*.json", "*.jinja", "*.txt", "*.model"]  # the small files: all but the weights
# The small files in subfolders that sentence-transformers reads. Others may hold whole copies of a model.
NESTED_DESCRIPTIONS = [
    "*_Pooling/config.json",
    "*_LogitScore/config.json",
    "additional_chat_templates/*.jinja",
]


def download_descriptions(name: str, revision: str | None) -> Path:
    """Downloads the model's small files. Returns their snapshot folder, whose name is the commit."""

    def snapshot(revision: str | None, offline: bool) -> Path:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                allow_patterns=DESCRIPTIONS,
                ignore_patterns="*/*",
                local_files_only=offline,
            )
        )

    try:
        try:
            folder = snapshot(revision, offline=True)
        except LocalEntryNotFoundError:
            return snapshot(revision, offline=False)
        # Without a cached file listing, the snapshot may be another program's partial download.
        return folder if listed_files(name, folder.name) else snapshot(folder.name, offline=False)
    except Exception as error:  # the HTTP and Xet clients share no base class of errors
        raise explain(name, revision, error) from error


def download_nested_descriptions(name: str, folder: Path) -> None:
    for file in listed_files(name, folder.name):
        if any(map(Path(file).match, NESTED_DESCRIPTIONS)) and not (folder / file).exists():
            download_file(name, folder.name, file)


def listed_files(name: str, commit: str) -> list[str]:
    """The commit's files on the Hub, from the listing that an earlier download cached. Empty if none did."""
    try:
        return [file.path for file in get_cached_repo_tree(name, revision=commit)]
    except CachedRepoTreeNotFoundError:
        return []


def download_file(name: str, commit: str, file: str) -> Path:
    try:
        return Path(hf_hub_download(name, file, revision=commit))
    except Exception as error:
        raise explain(name, commit, error) from error


def explain(name: str, revision: str | None, error: Exception) -> SetupError:
    cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) and error.__cause__ else error
    match cause:
        case GatedRepoError():
            problem = f"is gated: accept its terms at https://huggingface.co/{name} and set HF_TOKEN."
        case RevisionNotFoundError():
            problem = f"has no revision {revision!r}."
        case RepositoryNotFoundError():
            problem = "is neither a folder nor on the Hugging Face Hub. If it is private, set HF_TOKEN."
        case HFValidationError():
            problem = "is neither a folder nor a Hugging Face name."
        case _:
            reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
            problem = (
                f"is not on disk and could not be downloaded. Check the name and the network. ({reason})"
            )
    return SetupError(f"The model {name} {problem}")
