"""A geometry is a family's image preprocessing: which tiles an image becomes, and its text in the prompt."""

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
    """A run of `count` placeholder tokens, filled with consecutive embeddings of one tile."""

    tile: int  # an index into `Layout.tiles`
    first_row: int  # the index of the run's first embedding among the tile's
    count: int
    # For M-RoPE only. `Span` defines `time` and `advance`.
    grid: tuple[int, int] | None = None  # rows and columns of tokens
    time: int = 0
    advance: int | None = None


@dataclass(frozen=True)
class Layout:
    """How one image enters the prompt. Together with the image's file, it determines every tile's pixels."""

    tiles: tuple[Size, ...]
    regions: tuple[Region, ...]  # the part of the image that each tile shows
    text: str  # replaces the marker that the chat template wrote
    pieces: tuple[Piece, ...]  # in the order of the placeholders in `text`
    steps: tuple[Any, ...] = ()  # anything else that `Geometry.cut` needs; part of the cache key
    seams: tuple[tuple[str, str], ...] = ()  # (regex, replacement) for where `text` meets the prompt's text
    video: bool = False  # `text` replaces a video's marker, not an image's


class Geometry(Protocol):
    """A family's image preprocessing. Subclass it to inherit the defaults."""

    marker: str  # what the chat template writes for an image
    placeholder: str  # the token whose embedding an image embedding replaces
    bidirectional: bool = False  # whether the tokens of a piece attend to each other in both directions
    largest_tile: Size  # by area: where tiles vary in shape, one side may be longer
    processor: Any  # transformers' image processor, used only for its settings

    def plan(self, size: Size, detail: Detail, max_tiles: int | None) -> Layout:
        """The finest layout that `detail` asks for and `max_tiles` allows, or else the family's smallest."""

    def cut(self, image: Image, layout: Layout) -> list[Image]:
        """Resizes and crops the image into the layout's tiles. By default, one tile is the whole image."""
        return [image.resize(layout.tiles[0], self.processor.resample)]

    def accepts(self, tile: Size) -> bool:
        """Whether `cut` can produce a tile of this size. By default, all tiles have one size."""
        return tile == self.largest_tile


def region(box: Box, size: Size) -> Region:
    """The part of an image of `size` that lies in `box`. It has no area if the box holds only padding."""
    return tuple(min(max(edge / length, 0), 1) for edge, length in zip(box, size * 2, strict=True))


def grid_boxes(size: Size, side: int) -> list[Box]:
    """The squares that cover `size`, in row-major order."""
    return [(x, y, x + side, y + side) for y in range(0, size[1], side) for x in range(0, size[0], side)]


def grid_and_overview(columns: int, rows: int) -> tuple[Region, ...]:
    """The regions of a grid's tiles and then of the whole image. A grid of one tile is just the latter."""
    cells = grid_boxes((columns, rows), 1) if columns * rows > 1 else []
    return (*(region(cell, (columns, rows)) for cell in cells), WHOLE)


def whole_tiles(count: int, tokens_per_tile: int) -> tuple[Piece, ...]:
    """One piece for each of `count` tiles, holding all of its embeddings."""
    return tuple(Piece(tile, 0, tokens_per_tile) for tile in range(count))


def should_split(detail: Detail, default: bool | None) -> bool:
    return bool(default) if detail == "auto" else detail == "high"


def load_processor(
    checkpoint: Checkpoint,
    processor_class: Any,
    overrides: Mapping[str, Any],
    overridable: Collection[str],
    settings: dict[str, Any] | None = None,
) -> Any:
    """The checkpoint's image processor, with `overrides` applied. They may set only what is `overridable`.

    `settings`, if given, take the place of the checkpoint's file.
    """
    if unknown := sorted(set(overrides) - set(overridable)):
        allowed = ", ".join(overridable) or "nothing for this model"
        raise SetupError(f"--mm-processor-kwargs cannot set {unknown[0]}. It can set {allowed}.")
    try:
        settings = settings or processor_class.get_image_processor_dict(checkpoint.folder)[0]
        return processor_class.from_dict(settings | dict(overrides))
    except Exception as error:
        raise SetupError(f"The image settings of {checkpoint.name} cannot be used: {error}") from error


def require(owner: Any, **supported: object) -> None:
    """Refuses a config, processor or dict in which a setting is present and lacks its supported value."""
    for name, expected in supported.items():
        value = owner.get(name, expected) if isinstance(owner, dict) else getattr(owner, name, expected)
        if value != expected:
            raise SetupError(f"The model sets {name} to {value!r}. Only {expected!r} is supported.")


def require_boolean(processor: Any, *names: str) -> None:
    for name in names:
        if not isinstance(getattr(processor, name), bool | None):
            raise SetupError(f"The image setting {name} must be true or false.")


def require_tile_range(processor: Any) -> tuple[int, int]:
    """The fewest and the most crops that an image may be split into."""
    low, high = processor.min_patches, processor.max_patches
    if not (type(low) is type(high) is int and 1 <= low <= high):
        raise SetupError(
            "The image settings min_patches and max_patches must be positive whole numbers in that "
            f"order, not {low!r} and {high!r}."
        )
    return low, high
