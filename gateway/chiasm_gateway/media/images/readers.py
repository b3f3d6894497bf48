"""Pillow's image readers, with fixes for the files that they misread.

Each reads only headers until `load()`, and `getexif()` says how the loaded pixels are still to be rotated.
"""

import ctypes
import logging
import warnings

from PIL import Image, ImageFile, TiffImagePlugin, _imaging
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.ExifTags import Base as Tag
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.WebPImagePlugin import WebPImageFile
from pillow_heif import HeifImageFile

from chiasm_gateway.media.images.png import Png

# The limit is --max-pixels. Pillow's own limit would reject a phone's photo.
Image.MAX_IMAGE_PIXELS = None
# Pillow's own code for uncompressed TIFF garbles 16-bit planes, and leaves missing strips black.
TiffImagePlugin.READ_LIBTIFF = True
# Through libtiff, the big-endian forms of these depths read as the little-endian ones do.
TiffImagePlugin.OPEN_INFO[b"MM", 1, (1,), 1, (12,), ()] = ("I;16", "I;12")
TiffImagePlugin.OPEN_INFO[b"MM", 1, (1,), 1, (32,), ()] = ("I", "I;32N")
# Problems with a user's file are reported to that user, and not logged.
warnings.filterwarnings("ignore", module=r"(PIL|pillow_heif)\.", category=UserWarning)
logging.getLogger("PIL").setLevel(logging.CRITICAL)
ctypes.CDLL(_imaging.__file__).TIFFSetErrorHandler(None)


class WebP(WebPImageFile):
    def _open(self) -> None:
        super()._open()
        # The canvas around a frame is transparent, even in a file that declares no alpha.
        if self.is_animated:
            self._mode = self.rawmode = "RGBA"


class Gif(GifImageFile):
    # To prepare for a second frame, Pillow fills a whole canvas before the size can be checked.
    disposal_method = property(lambda self: 0, lambda self, method: None)


class Bmp(BmpImageFile):
    def load_end(self) -> None:
        # Screenshot tools declare an alpha channel and leave it zero, and viewers then ignore it.
        if self.mode == "RGBA" and self.getbbox(alpha_only=True) is None:
            self.putalpha(255)


class Tiff(TiffImagePlugin.TiffImageFile):
    def _setup(self) -> None:
        tags = self.tag_v2
        # A directory that Pillow fails to read through keeps the pointer to itself, and passes for the last.
        if tags.next == tags.offset:
            raise ValueError("A directory is incomplete.")
        photometric, bits = tags.get(Tag.PhotometricInterpretation), tags.get(Tag.BitsPerSample, (1,))[0]
        self.info = {
            "bits": bits,
            "unsigned": tags.get(Tag.SampleFormat, (1,))[0] == 1,
            "negative": photometric == 0 and bits > 8,
        }
        # Pillow knows neither masks nor deep min-is-white levels, but reads both as plain grey.
        if photometric == 4 or (photometric in (0, None) and bits > 8):
            tags[Tag.PhotometricInterpretation] = 1
        super()._setup()
        self._size = self._tile_size
        # libtiff hands over samples in this machine's byte order, whatever the file's.
        args = self.tile[0].args
        assert isinstance(args, tuple)
        native = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}.get(args[0], args[0])
        self.tile = [self.tile[0]._replace(args=(native, *args[1:]))]

    def load_end(self) -> None:
        """Skip Pillow's rotation of the page, which `decode` applies for every format."""


# JpegImageFile reads the first picture of an MPO. libheif rotates a HEIC itself, and resets its EXIF.
READERS: dict[str, type[ImageFile.ImageFile]] = {
    "JPEG": JpegImageFile,
    "PNG": Png,
    "WebP": WebP,
    "GIF": Gif,
    "AVIF": AvifImageFile,
    "HEIC": HeifImageFile,
    "BMP": Bmp,
    "TIFF": Tiff,
}
