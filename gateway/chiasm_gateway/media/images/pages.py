"""Lists and decodes the pages of an image file. `inspect` and `decode` block, and are thread-safe."""

import io
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile

from chiasm_core.errors import RequestError, TooLarge
from chiasm_gateway.media.formats import CAMERA_RAW, format_of, mistake_in
from chiasm_gateway.media.images.colours import conversion_bytes, to_rgb
from chiasm_gateway.media.images.readers import READERS, Tiff

EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# The most bytes per pixel that each codec holds besides Pillow's image: coefficients, planes, canvases.
CODEC_BYTES = {"JPEG": 6, "PNG": 2, "WebP": 18, "GIF": 0, "AVIF": 22, "HEIC": 12, "BMP": 3, "TIFF": 0}


@dataclass(frozen=True)
class Page:
    index: int  # among the file's images, a TIFF's thumbnails included
    width: int  # after the orientation is applied, as `decode` returns it
    height: int
    memory: int  # an upper bound on the bytes that `decode` holds


def inspect(data: bytes, where: str, max_pixels: int, max_pages: int) -> list[Page]:
    """List the pages from the headers alone, and enforce the limits on pixels and pages."""
    with reading(data, where) as kind:
        image = READERS[kind](ReadLimitedFile(data, reads=100_000 + 500 * max_pages))
        if isinstance(image, Tiff):
            pages = tiff_pages(image, len(data), where, max_pages)
        else:
            per_pixel = CODEC_BYTES[kind] * (2 if kind == "HEIC" and image.info["bit_depth"] > 8 else 1)
            pages = [measure(image, 0, per_pixel * image.width * image.height + 3 * len(data))]
    for number, page in enumerate(pages, 1):
        if (pixels := page.width * page.height) > max_pixels:
            raise TooLarge(
                f"{f'page {number}' if len(pages) > 1 else 'the image'} has {pixels:,} pixels "
                f"({page.width} x {page.height}), and the limit is {max_pixels:,} (--max-pixels).",
                where,
            )
    return pages


def select_pages(pages: list[Page], numbers: Sequence[int]) -> list[Page]:
    """The pages with these numbers, counted from 1, in that order. With no numbers, all of them."""
    if (last := max(numbers, default=0)) > len(pages):
        raise RequestError(f"`pages` names page {last}, and this file's last is page {len(pages)}.")
    return [pages[number - 1] for number in numbers] or pages


def decode(data: bytes, page: Page, where: str) -> Image.Image:
    """Decode a page to upright RGB, without metadata that could get it rotated again."""
    with reading(data, where) as kind:
        file = READERS[kind](io.BytesIO(data))
        if isinstance(file, Tiff):
            file.seek(page.index)
        transpose, stored, displayed = EXIF_TRANSPOSES.get(orientation(file)), file.size, display_size(file)
        file.load()
        if file.size != stored:
            raise ValueError("The header gives another size than the pixels have.")
        # A plain image over the same pixels, so that the codec's buffers are freed with the file.
        image = file._new(file.im)
        del file
        image = to_rgb(image)
    image.info = {}
    if displayed != stored:
        image = image.resize(displayed, Image.Resampling.NEAREST)
    return image if transpose is None else image.transpose(transpose)


@contextmanager
def reading(data: bytes, where: str) -> Iterator[str]:
    """Yield the file's format, and turn any exception from its reader into a refusal."""
    if not (kind := format_of(data)):
        raise RequestError(mistake_in(data), where)
    try:
        yield kind
    except RequestError:
        raise
    except Exception:
        raise RequestError(
            f"this {kind} file of {len(data):,} bytes is cut off, damaged, or of a variant that is not read. "
            "Send the whole file, or save it again as an ordinary PNG or JPEG.",
            where,
        ) from None


class ReadLimitedFile(io.BytesIO):
    """Limits the number of reads, because Pillow would spend minutes on millions of empty segments."""

    def __init__(self, data: bytes, reads: int) -> None:
        super().__init__(data)
        self.reads = reads

    def read(self, size: int | None = -1, /) -> bytes:
        self.reads -= 1
        if self.reads < 0:
            raise ValueError("The headers do not end.")
        return super().read(size)


def tiff_pages(image: Tiff, file_bytes: int, where: str, max_pages: int) -> list[Page]:
    pages: list[Page] = []
    reduced: list[Page] = []
    for index in itertools.count():
        try:
            image.seek(index)
        except EOFError:
            break
        tags = image.tag_v2
        role = tags.get(Tag.NewSubfileType, tags.get(Tag.SubfileType) == 2)  # 1: reduced, 4: a mask
        if Tag.DNGVersion in tags or (index == 0 and role & 1 and Tag.SubIFDs in tags):
            raise RequestError(CAMERA_RAW, where)
        # libtiff holds one strip or tile, which may be as large as the page, or larger.
        piece = max(image.width * image.height, tags.get(Tag.TileWidth, 0) * tags.get(Tag.TileLength, 0))
        bits = image.info["bits"] * max(tags.get(Tag.SamplesPerPixel, 1), len(image.getbands()))
        copies = 3 if tags.get(Tag.Compression) in (6, 7, 50001) else 1  # JPEG and WebP bring their own
        page = measure(image, index, copies * piece * (bits // 8 + 1) + file_bytes)
        if not role & 4:
            (reduced if role & 1 else pages).append(page)
        if len(pages) > max_pages:
            break
    # Some programs mark real pages as reduced. A thumbnail is also smaller than its page.
    largest = max(page.width * page.height for page in pages or reduced)
    pages += [page for page in reduced if page.width * page.height >= largest]
    if len(pages) > max_pages:
        raise TooLarge(
            f"this TIFF has at least {len(pages):,} pages, each of which counts as an image, "
            f"and the limit is {max_pages:,} (--max-images).",
            where,
        )
    return sorted(pages, key=lambda page: page.index)


def measure(image: ImageFile, index: int, codec_bytes: int) -> Page:
    (width, height), transpose = display_size(image), orientation(image)
    if width < 1 or height < 1:
        raise ValueError("A page has no pixels.")
    copied = transpose in EXIF_TRANSPOSES or (width, height) != image.size
    # Freed buffers are not always handed back to the system in time, so the codec's always count.
    memory = codec_bytes + max(conversion_bytes(image), 9 * copied) * width * height
    # Row buffers and row pointers matter in an image that is one long line.
    memory += 128 * (width + height) + 8 * 2**20
    return Page(index, height, width, memory) if transpose >= 5 else Page(index, width, height, memory)


def orientation(image: ImageFile) -> int:
    # Viewers show a picture whose EXIF is corrupt as it is stored.
    with suppress(Exception):
        if (value := image.getexif().get(Tag.Orientation)) in EXIF_TRANSPOSES:
            return int(value)
    return 1


def display_size(image: ImageFile) -> tuple[int, int]:
    """Return the size before rotation. A fax's pixels may be twice as tall as wide, or the reverse."""
    if isinstance(image, Tiff) and image.mode == "1":
        across, down = map(float, image.info.get("dpi") or image.info.get("resolution") or (1, 1))
        if min(across, down) > 1:
            wide, tall = (1.8 < ratio < 2.2 for ratio in (down / across, across / down))
            return image.width * (1 + wide), image.height * (1 + tall)
    return image.size
