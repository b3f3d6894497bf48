"""The settings of `chiasm inspect`: those of `chiasm serve`, plus the machine and images to plan for."""

import warnings
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field
from pydantic_settings import NoDecode

from chiasm_core.settings import ServeSettings, Size

Pictures = Annotated[list[str], NoDecode, BeforeValidator(lambda x: [x] if isinstance(x, str) else x)]

# The field of --json hides a method that pydantic has deprecated.
warnings.filterwarnings("ignore", 'Field name "json" in "InspectSettings" shadows')


class InspectSettings(ServeSettings):
    memory: Size | None = None
    """A GPU's memory to plan for, such as 24GiB, or with --device cpu a host's. Default: what is free."""
    image: Pictures = Field(["640x480", "1920x1080"])
    """Pictures to give the cost of: files, or WIDTHxHEIGHT."""
    detail: Literal["auto", "low", "high"] = "auto"
    """How finely they are tiled: auto, low or high."""
    json: bool = False  # type: ignore[assignment]
    """Print only whether the model fits, its context and its sequences at once, as JSON."""
