"""A model's files from the Hugging Face Hub. What is on disk is used without asking the network."""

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

DESCRIPTIONS = ["*.json", "*.jinja", "*.txt", "*.model"]


def download_descriptions(name: str, revision: str | None) -> Path:
    """The folder, named for its commit, that holds everything of the model but its weights."""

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
        # With no listing, another program may have fetched only some files. With no network they must do.
        return folder if listed_files(name, folder.name) else snapshot(folder.name, offline=False)
    except Exception as error:  # the HTTP and Xet clients share no base class of errors
        raise explain(name, revision, error) from error


def listed_files(name: str, commit: str) -> list[str]:
    """All that the commit has on the Hub, if a download has recorded that."""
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
