"""Pillow's PNG reader, with fixes for transparency, trailing metadata and missing rows."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from PIL import Image, PngImagePlugin

# Editors leave megabytes of history in a PNG's text.
PngImagePlugin.MAX_TEXT_CHUNK = 16 * 2**20
SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type


class Png(PngImagePlugin.PngImageFile):
    def _open(self) -> None:
        super()._open()
        assert self.fp and self.png
        self.file, self.stream, self.first_chunk = self.fp, self.png, self.tile[0].offset - 8
        self.file.seek(24)
        self.depth, self.colour_type = self.file.read(2)
        if self.mode == "L" and "transparency" in self.info:
            # Pillow widens the levels to 8 bits, but not the one that is transparent.
            self.info["transparency"] *= 255 // (2**self.depth - 1)

    def _chunks(self) -> Iterator[tuple[bytes, int, int]]:
        """Yield each chunk's type, offset and length from the first IDAT on, with the file at its data."""
        self.file.seek(self.first_chunk)
        with suppress(SyntaxError, struct.error):
            while (chunk := self.stream.read())[0] != b"IEND":
                yield chunk
                self.file.seek(chunk[1] + chunk[2] + 4)

    def getexif(self) -> Image.Exif:
        """Read the metadata that follows the pixels without decoding them, as Pillow would."""
        for chunk in self._chunks():
            if chunk[0] in (b"eXIf", b"tEXt", b"zTXt", b"iTXt"):
                self.stream.call(*chunk)
        return Image.Image.getexif(self)

    def load_end(self) -> None:
        # Pillow leaves zeros, and says nothing, where the compressed data ends before the rows do.
        if self.im.crop((0, self.height - 1, self.width, self.height)).getbbox(False) is None:
            self._count_rows()
        if self.mode == "RGB" and self.depth == 16 and "transparency" in self.info:
            self._make_transparent(self.info.pop("transparency"))

    def _count_rows(self) -> None:
        row_bytes = 1 + (self.width * self.depth * SAMPLES[self.colour_type] + 7) // 8
        missing, inflater = self.height * row_bytes, zlib.decompressobj()
        for kind, _, length in self._chunks():
            for done in range(0, length if kind == b"IDAT" else 0, 4096):
                missing -= len(inflater.decompress(self.file.read(min(4096, length - done))))
                if missing <= 0:
                    return
                if inflater.eof:
                    raise ValueError("Rows are missing.")
        raise ValueError("The pixels are cut off.")

    def _make_transparent(self, colour: tuple[int, int, int]) -> None:
        """Make one 16-bit colour transparent. Pillow keeps only the high bytes, so read the low ones too."""
        self.file.seek(0)
        low = PngImagePlugin.PngImageFile(self.file)
        low.tile = [low.tile[0]._replace(args="RGB;16L")]
        shown = np.zeros((self.height, self.width), bool)
        for band, level in enumerate(colour):
            shown |= np.asarray(self.getchannel(band)) != level >> 8
            shown |= np.asarray(low.getchannel(band)) != level & 255
        self.putalpha(Image.fromarray(shown))
