"""Sample files, some written byte by byte because Pillow cannot write them."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
from PIL import Image

from chiasm_gateway.media.images.pages import decode, inspect

pillow_heif.register_heif_opener()
WHERE = "messages[0].content[1]"


def scene(width=64, height=48):
    """Smooth enough for lossy codecs, and different under every rotation and flip."""
    y, x = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    return Image.fromarray((np.dstack([x, y, x * y]) * 255).astype(np.uint8))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, format=kind, **options)
    return file.getvalue()


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags.tobytes()


def pages(data, max_pixels=10**6, max_pages=8):
    """Decode every page, and check that each is plain RGB of the size that `inspect` reported."""
    images = []
    for page in inspect(data, WHERE, max_pixels, max_pages):
        image = decode(data, page, WHERE)
        assert (image.mode, image.size, image.info) == ("RGB", (page.width, page.height), {})
        images.append(np.asarray(image))
    return images


def assert_shows(data, *expected, within=0):
    for seen, wanted in zip(pages(data), expected, strict=True):
        wanted = np.atleast_3d(np.asarray(wanted)).astype(int)
        assert seen.shape[:2] == wanted.shape[:2]
        assert np.abs(seen - wanted).max() <= within


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def packed(samples, bits):
    """Rows of big-endian samples of any width, each row padded to a byte."""
    rows = np.asarray(samples).reshape(len(samples), -1)
    digits = (rows[..., None] >> np.arange(bits)[::-1]) & 1
    return [row.tobytes() for row in np.packbits(digits.reshape(len(rows), -1).astype(np.uint8), axis=1)]


def png(samples, bits, colour_type, before=b"", after=b"", size=None):
    width, height = size or np.shape(samples)[1::-1]
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in packed(samples, bits))))
    return b"\x89PNG\r\n\x1a\n" + header + before + pixels + after + chunk(b"IEND", b"")


def tiff(*images, order="<", deflate=False):
    """Each image is an array and the tags that differ from plain grey or RGB."""
    file = bytearray((b"II*\0" if order == "<" else b"MM\0*") + bytes(4))
    pointer = 4
    for samples, extra in images:
        height, width, bands = np.atleast_3d(samples).shape
        tags = {256: [width], 257: [height], 258: [samples.itemsize * 8] * bands, 259: [8 if deflate else 1]}
        tags |= {262: [1 if bands < 3 else 2], 277: [bands], 339: ["uif".index(samples.dtype.kind) + 1]}
        tags |= extra | {273: [], 279: []}
        for plane in np.moveaxis(samples, 2, 0) if tags.get(284) == [2] else [samples]:
            strip = plane.astype(plane.dtype.newbyteorder(order)).tobytes()
            if tags[258][0] % 8:
                strip = b"".join(packed(plane, tags[258][0]))
            strip = zlib.compress(strip) if deflate else strip
            tags[273].append(len(file))
            tags[279].append(len(strip))
            file += strip
        entries = b""
        for tag, values in sorted(tags.items()):
            body = struct.pack(f"{order}{len(values)}I", *values)
            entries += struct.pack(f"{order}HHI", tag, 4, len(values))
            entries += body if len(values) == 1 else struct.pack(f"{order}I", len(file))
            file += body * (len(values) > 1)
        struct.pack_into(f"{order}I", file, pointer, len(file))
        file += struct.pack(f"{order}H", len(tags)) + entries + bytes(4)
        pointer = len(file) - 4
    return bytes(file)
