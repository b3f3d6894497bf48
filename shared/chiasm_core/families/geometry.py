"""What a family's geometry provides: size → tiles and prompt text, and pixels → tiles."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from PIL.Image import Image

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError

Size = tuple[int, int]  # width, height
Box = tuple[int, int, int, int]  # left, top, right, bottom
Region = tuple[float, ...]  # a Box, in fractions of the image's width and height
Detail = Literal["auto", "low", "high"]

WHOLE: Region = (0, 0, 1, 1)


@dataclass(frozen=True)
class Piece:
    """A run of placeholders, filled with `count` rows of the layout's tile number `tile`."""

    tile: int
    first_row: int
    count: int
    grid: tuple[int, int] | None = None  # its lines and columns, if the text model's positions follow them
    time: int = 0  # see Span
    advance: int | None = None


@dataclass(frozen=True)
class Layout:
    """How one image enters the prompt. With the image's file, it settles every pixel of every tile."""

    tiles: tuple[Size, ...]
    regions: tuple[Region, ...]  # what each tile shows
    text: str  # stands where the template put the marker
    pieces: tuple[Piece, ...]  # in the order of the placeholders in `text`
    steps: tuple[Any, ...] = ()  # whatever else `cut` needs; it is part of the manifest's key
    seams: tuple[tuple[str, str], ...] = ()  # (regex, replacement), for where `text` meets its neighbours
    video: bool = False  # it stands where the template put a video's marker


class Geometry(Protocol):
    marker: str  # what the chat template writes for an image
    placeholder: str  # the token whose embedding a row replaces
    bidirectional: bool  # whether a piece's rows attend to each other in both directions
    largest_tile: Size
    processor: Any  # transformers' image processor, for its settings

    def plan(self, size: Size, detail: Detail, max_tiles: int | None) -> Layout:
        """The finest layout that `detail` asks for and `max_tiles` allows, or else the family's smallest."""

    def cut(self, image: Image, layout: Layout) -> list[Image]: ...

    def accepts(self, tile: Size) -> bool:
        """Whether `cut` could have made a tile of this size."""


def region(box: Box, size: Size) -> Region:
    """The part of an image of `size` that lies in `box`. It has no area if the box holds only padding."""
    return tuple(min(max(edge / length, 0), 1) for edge, length in zip(box, size * 2, strict=True))


def load_processor(
    checkpoint: Checkpoint, kind: Any, overrides: Mapping[str, Any], cutting: Collection[str]
) -> Any:
    """The checkpoint's image processor as a `kind`, with overrides of its `cutting` settings."""
    if unknown := sorted(set(overrides) - set(cutting)):
        raise SetupError(f"--mm-processor-kwargs cannot set {unknown[0]}. It can set {', '.join(cutting)}.")
    try:
        settings, _ = kind.get_image_processor_dict(checkpoint.folder)
        return kind.from_dict(settings | dict(overrides))
    except Exception as error:
        raise SetupError(f"The image settings of {checkpoint.name} cannot be used: {error}") from error


def require(owner: Any, **supported: object) -> None:
    """Refuses, by name, a config or processor setting that would change the output."""
    for name, expected in supported.items():
        if (value := getattr(owner, name, expected)) != expected:
            raise SetupError(f"The model sets {name} to {value!r}. Only {expected!r} is supported.")
