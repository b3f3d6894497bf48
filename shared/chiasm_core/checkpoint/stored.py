"""Lists the tensors of a safetensors file, reading only its header."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from chiasm_core.errors import SetupError


@dataclass(frozen=True)
class Stored:
    file: Path | None  # None for a random weight
    name: str
    shape: tuple[int, ...]
    dtype: str


def contents(path: Path) -> list[Stored]:
    try:
        with safe_open(path, "np") as file:
            headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 - it is no dict
            return [Stored(path, name, tuple(x.get_shape()), x.get_dtype()) for name, x in headers.items()]
    except SafetensorError as error:
        raise SetupError(f"{path} is damaged: {error}") from error
