"""Every kind of picture gives the pixels that a viewer shows."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageFile, ImageOps

from chiasm_gateway.media.images.pages import inspect
from tests.images.files import WHERE, assert_shows, chunk, exif, png, saved, scene, tiff

# pytest sets aside the filter that the gateway installs.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")
SCENE = scene()
GREY = np.asarray(SCENE.convert("L"))
OTHER = ImageOps.invert(SCENE)
T = Image.Transpose
STORED_AS = dict(
    enumerate(
        [
            T.FLIP_LEFT_RIGHT,
            T.ROTATE_180,
            T.FLIP_TOP_BOTTOM,
            T.TRANSPOSE,
            T.ROTATE_90,
            T.TRANSVERSE,
            T.ROTATE_270,
        ],
        2,
    )
)
LOSSY = 24
RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)


def over_white(colour, alpha):
    alpha = np.atleast_3d(alpha) / 255
    return (np.atleast_3d(colour) * alpha + 255 * (1 - alpha)).round()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "BMP", "TIFF"])
def test_ordinary_file_gives_exactly_what_transformers_gets(kind):
    data = saved(SCENE, kind)
    # These are the steps of transformers' `load_image`, whose import takes seconds.
    assert_shows(data, ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


@pytest.mark.parametrize("orientation", STORED_AS)
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
def test_orientation_is_applied_exactly_once(kind, orientation):
    data = saved(SCENE.transpose(STORED_AS[orientation]), kind, exif=exif(orientation))
    assert_shows(data, SCENE, within=LOSSY)


@pytest.mark.parametrize(
    "metadata",
    [chunk(b"eXIf", exif(6)[6:]), chunk(b"iTXt", b'XML:com.adobe.xmp\0\0\0\0\0<a tiff:Orientation="6"/>')],
    ids=["exif", "xmp"],
)
def test_orientation_behind_a_pngs_pixels_is_found_without_decoding(metadata, monkeypatch):
    data = png(np.rot90(GREY), 8, 0, after=metadata)
    assert_shows(data, GREY)
    decoded = []
    monkeypatch.setattr(ImageFile.ImageFile, "load", decoded.append)
    [page] = inspect(data, WHERE, 10**6, 1)
    assert (page.width, page.height, decoded) == (64, 48, [])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("tags", [b"Exif\0\0nonsense", exif(6)[:17], exif(0), exif(99)], ids=range(4))
def test_corrupt_exif_leaves_the_picture_as_stored(kind, tags):
    assert_shows(saved(SCENE, kind, exif=tags), SCENE, within=LOSSY)


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_is_read_in_every_colour_model(mode, progressive):
    data = saved(SCENE.convert(mode), "JPEG", progressive=progressive)
    assert_shows(data, GREY if mode == "L" else SCENE, within=LOSSY)


@pytest.mark.parametrize("kind", ["MPO", "PNG", "WEBP", "GIF", "AVIF", "HEIF"])
def test_animation_or_burst_gives_its_first_frame(kind):
    assert_shows(saved(SCENE, kind, save_all=True, append_images=[OTHER]), SCENE, within=LOSSY)


def test_heic_gives_its_primary_image():
    data = saved(OTHER, "HEIF", save_all=True, append_images=[SCENE], primary_index=1)
    assert_shows(data, SCENE, within=LOSSY)


@pytest.mark.parametrize(
    ("kind", "options"), [("PNG", {}), ("WEBP", {"lossless": True}), ("GIF", {"disposal": 2})]
)
def test_first_frame_keeps_its_transparency(kind, options):
    first = Image.new("RGBA", (16, 16))
    first.paste("red", (4, 4, 8, 8))
    data = saved(first, kind, save_all=True, append_images=[Image.new("RGBA", (16, 16), "blue")], **options)
    assert_shows(data, over_white(first.convert("RGB"), first.getchannel("A")))


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_alpha_is_composited_over_white(kind, mode):
    image = SCENE.convert(mode)
    image.putalpha(OTHER.getchannel("R"))
    expected = over_white(image.convert("RGB"), image.getchannel("A"))
    assert_shows(saved(image, kind), expected, within=1 if kind in ("PNG", "TIFF") else LOSSY)


@pytest.mark.parametrize("bands", [1, 3])
def test_premultiplied_tiff_is_not_darkened_twice(bands):
    data = tiff((np.dstack([RAMP // 2] * bands + [RAMP]), {338: [1]}))
    assert_shows(data, RAMP // 2 + (255 - RAMP), within=2)


def test_premultiplied_heic_is_not_darkened_twice():
    samples = np.dstack([GREY // 2] * 3 + [GREY])
    data = saved(pillow_heif.from_bytes("RGBa", (64, 48), samples.tobytes()), "HEIF")
    assert_shows(data, GREY // 2 + (255 - GREY), within=12)


@pytest.mark.parametrize(("mode", "image"), [("RGB;16", SCENE), ("I;16", GREY)], ids=["colour", "grey"])
def test_ten_bit_heic_is_scaled(mode, image):
    samples = np.asarray(image).astype("<u2") * 257
    data = saved(pillow_heif.from_bytes(mode, (64, 48), samples.tobytes()), "HEIF")
    assert pillow_heif.open_heif(data).info["bit_depth"] == 10
    assert_shows(data, image, within=LOSSY)


@pytest.mark.parametrize("bits", [1, 2, 4, 8, 16])
def test_grey_png_is_scaled_and_its_transparent_level_is_white(bits):
    top = 2**bits - 1
    levels = np.array([[0, 1, top // 3, top // 2, top - 1, top]])
    shown = (levels * 255 / top).round()
    assert_shows(png(levels, bits, 0), shown)
    for key in (0, 1, top // 2):
        data = png(levels, bits, 0, chunk(b"tRNS", struct.pack(">H", key)))
        assert_shows(data, np.where(levels == key, 255, shown))


@pytest.mark.parametrize(("bits", "key"), [(8, (1, 2, 3)), (16, (0, 0, 0)), (16, (0x1234, 0x5678, 0x9ABC))])
def test_only_the_exact_transparent_colour_of_a_png_is_white(bits, key):
    samples = np.array([[key, np.add(key, (0, 0, 1)), (200, 100, 50)]])
    shown = samples >> (bits - 8)
    shown[0, 0] = 255
    assert_shows(png(samples, bits, 2, chunk(b"tRNS", struct.pack(">3H", *key))), shown)


@pytest.mark.parametrize(("colour_type", "bands"), [(4, 1), (6, 3)])
def test_sixteen_bit_alpha_is_composited_over_white(colour_type, bands):
    samples = np.dstack([RAMP.T] * bands + [RAMP]).astype(int) * 257
    assert_shows(png(samples, 16, colour_type), over_white(RAMP.T, RAMP), within=1)


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
@pytest.mark.parametrize(("alphas", "first"), [(b"\xff", 0), (b"\0", 255), (b"\x80", 127)])
def test_palette_entries_keep_their_own_alpha(bits, alphas, first):
    data = png([[0, 1]], bits, 3, chunk(b"PLTE", bytes([0, 0, 0, 9, 8, 7])) + chunk(b"tRNS", alphas))
    assert_shows(data, [[[first] * 3, [9, 8, 7]]])


def test_png_with_megabytes_of_text_is_read():
    assert_shows(png(GREY, 8, 0, chunk(b"zTXt", b"history\0\0" + zlib.compress(b"a" * 2**21))), GREY)


@pytest.mark.parametrize(("alphas", "shown"), [((0, 0), (10, 10)), ((0, 255), (255, 10))])
def test_bmp_alpha_counts_unless_it_is_all_zero(alphas, shown):
    header = struct.pack("<IiiHHI20x4I", 56, 2, 1, 1, 32, 3, 0xFF0000, 0xFF00, 0xFF, 0xFF000000)
    pixels = b"".join(bytes([10, 10, 10, alpha]) for alpha in alphas)
    assert_shows(b"BM" + struct.pack("<I4xI", 78, 70) + header + pixels, [shown])


LEVELS = {
    "16-bit": (RAMP.astype("u2") * 257, {}),
    "16-bit min-is-white": (~RAMP.astype("u2") % 256 * 257, {262: [0]}),
    "8-bit min-is-white": (~RAMP, {262: [0]}),
    "16-bit signed": ((RAMP.astype("i2") - 100) * 10, {}),
    "16-bit rgb": (np.dstack([RAMP.astype("u2") * 256] * 3), {}),
    "16-bit rgb in planes": (np.dstack([RAMP.astype("u2") * 256] * 3), {284: [2]}),
    "32-bit holding bytes": (RAMP.astype("i4"), {}),
    "32-bit holding 16 bits": (RAMP.astype("i4") * 257, {}),
    "32-bit unsigned": (RAMP.astype("u4") * 0x01010101, {}),
    "12-bit": ((RAMP * (4095 / 255)).round().astype("u2"), {258: [12]}),
    "float to 1": (RAMP.astype("f4") / 255, {}),
    "float to 255": (RAMP.astype("f4"), {}),
    "float of any range": (RAMP.astype("f4") * 7 - 500, {}),
    "float min-is-white": (1 - RAMP.astype("f4") / 255, {262: [0]}),
    "float with a hole": (np.where(RAMP, RAMP / 255, np.nan).astype("f4"), {}),
}


@pytest.mark.parametrize("name", LEVELS)
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("deflate", [False, True])
def test_tiff_levels_are_scaled_and_not_clipped(name, order, deflate):
    assert_shows(tiff(LEVELS[name], order=order, deflate=deflate), RAMP)


@pytest.mark.parametrize("bits", [1, 2, 4])
@pytest.mark.parametrize("photometric", [0, 1])
def test_tiff_of_few_bits_spans_black_to_white(bits, photometric):
    levels = RAMP >> (8 - bits)
    shown = levels * (255 // (2**bits - 1))
    assert_shows(tiff((levels, {258: [bits], 262: [photometric]})), shown if photometric else ~shown)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("CMYK", {}),
        ("YCbCr", {}),
        ("LAB", {}),
        ("P", {}),
        ("RGB", {"compression": "jpeg"}),
        ("RGB", {"compression": "tiff_lzw"}),
        ("RGB", {"big_tiff": True}),
    ],
)
def test_tiff_is_read_in_every_colour_model(mode, options):
    image = SCENE.convert(mode)
    assert_shows(saved(image, "TIFF", **options), image.convert("RGB"), within=LOSSY)


@pytest.mark.parametrize("compression", ["group3", "group4"])
@pytest.mark.parametrize(("dpi", "rows"), [((204, 196), 1), ((204, 98), 2)])
def test_fax_pages_have_the_shape_of_the_paper(compression, dpi, rows):
    sheets = [SCENE.convert("1"), OTHER.convert("1")]
    data = saved(sheets[0], "TIFF", save_all=True, append_images=sheets[1:], compression=compression, dpi=dpi)
    assert_shows(data, *(np.asarray(sheet.convert("L")).repeat(rows, axis=0) for sheet in sheets))


def test_each_tiff_page_has_its_own_size_depth_and_orientation():
    data = tiff(
        (np.rot90(GREY), {274: [6]}),
        (np.asarray(SCENE), {}),
        LEVELS["16-bit min-is-white"],
        (GREY[::-1], {274: [4]}),
    )
    assert_shows(data, GREY, SCENE, RAMP, GREY)


def test_tiff_thumbnails_and_masks_are_not_pages():
    mask = (GREY >> 7, {254: [4], 258: [1], 262: [4]})
    assert_shows(
        tiff((RAMP, {254: [1]}), (GREY, {}), mask, (RAMP, {255: [2]}), (RAMP, {254: [2]})), GREY, RAMP
    )


def test_full_page_marked_as_reduced_is_not_dropped():
    assert_shows(tiff((GREY, {254: [1]})), GREY)
    assert_shows(tiff((GREY, {254: [3]}), (~GREY, {})), GREY, ~GREY)


@pytest.mark.parametrize("mode", ["1", "L", "P", "I;16", "RGB"])
def test_black_png_is_not_taken_for_one_with_missing_rows(mode):
    assert_shows(saved(Image.new(mode, (13, 7))), np.zeros((7, 13)))


@pytest.mark.parametrize("size", [(1, 1), (2000, 1), (3, 2000)])
def test_odd_shapes_are_read(size):
    assert_shows(saved(scene(*size)), scene(*size))
