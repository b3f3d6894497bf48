"""What was measured, as it is kept in JSON."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from chiasm_core.errors import SetupError


class Sample(BaseModel):
    """One row's figure from one trial. Token counts are summed over the requests that the row measures."""

    workload: str
    row: str
    unit: str
    more_is_better: bool
    target: str
    repeat: int
    value: float | None = None
    error: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None


class Run(BaseModel):
    started: str
    version: str
    seed: int
    salt: str
    targets: list[str]
    samples: list[Sample] = []


class Results(BaseModel):
    runs: list[Run]


def merge(paths: list[str]) -> Results:
    """A run that is in several of the files counts once."""
    runs: dict[str, Run] = {}
    for path in paths:
        try:
            runs |= {run.salt: run for run in Results.model_validate_json(Path(path).read_bytes()).runs}
        except OSError as error:
            raise SetupError(f"--merge: cannot read {path}: {error.strerror}.") from None
        except ValidationError:
            raise SetupError(f"--merge: {path} is not JSON that `chiasm bench` wrote.") from None
    return Results(runs=list(runs.values()))
