"""Detects and replaces fonts that a PDF does not embed. PDFium silently omits glyphs that it lacks."""

import ctypes
import os
import unicodedata
from pathlib import Path
from typing import Any

import platformdirs
import pypdfium2
from PIL import ImageFont
from pypdfium2 import raw

from chiasm_gateway.sandbox import JobRefused

LATIN_1 = "\xff"  # PDFium's own fonts have the letters up to this one
NO_LETTER = "\U0010fffd"  # a code point for which every font shows its missing glyph
FONT_FILES = (".ttf", ".ttc", ".otf")
NARROWEST = 0.01  # PDFium does not count a narrower run as text
HANDLE = 1  # of the only font that `SingleFont` has

in_use: list[Any] = []  # keeps alive the objects that PDFium holds pointers to


def font_folders() -> list[Path]:
    return [folder / "fonts" for folder in platformdirs.PlatformDirs().iter_data_paths()]


class SingleFont(pypdfium2.PdfSysfontBase):  # type: ignore[misc]
    """Gives PDFium one font file in place of every text font. The methods are PDFium's callbacks."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self.data = file.read_bytes()

    def EnumFonts(self, *_: Any) -> None:
        pass

    def MapFont(self, _: Any, weight: int, italic: int, charset: int, *rest: Any) -> int | None:
        return None if charset == raw.FXFONT_SYMBOL_CHARSET else HANDLE

    def GetFont(self, *_: Any) -> int:
        return HANDLE

    def GetFontData(self, _: Any, font: int, table: int, buffer: Any, size: int) -> int:
        if table:  # 0 is the whole file
            return 0
        if size >= len(self.data):
            ctypes.memmove(buffer, self.data, len(self.data))
        return len(self.data)

    def GetFaceName(self, *_: Any) -> int:
        return 0

    def GetFontCharset(self, *_: Any) -> int:
        return 0

    def DeleteFont(self, *_: Any) -> None:
        pass


def restart(substitute: Path | None = None) -> None:
    """Restart PDFium, which finds fonts only at its start. No document may be open."""
    raw.FPDF_DestroyLibrary()
    folders = [os.fsencode(folder) for folder in font_folders()]
    paths = (ctypes.c_char_p * (len(folders) + 1))(*folders)
    pointer = ctypes.cast(paths, ctypes.POINTER(ctypes.POINTER(ctypes.c_char)))
    raw.FPDF_InitLibraryWithConfig(raw.FPDF_LIBRARY_CONFIG(version=2, m_pUserFontPaths=pointer))
    in_use.append(paths)
    if substitute:
        SingleFont(substitute).setup()


def outline(font: Any, letter: str) -> list[tuple[float, float]]:
    path = raw.FPDFFont_GetGlyphPath(font, ord(letter), 1)
    x, y, points = ctypes.c_float(), ctypes.c_float(), []
    for index in range(raw.FPDFGlyphPath_CountGlyphSegments(path)):
        raw.FPDFPathSegment_GetPoint(raw.FPDFGlyphPath_GetGlyphPathSegment(path, index), x, y)
        points.append((x.value, y.value))
    return points


def is_substituted(font: Any) -> bool:
    """Whether PDFium chose a substitute. A Type 3 font is also not "embedded", but has no font file."""
    size = ctypes.c_size_t()
    raw.FPDFFont_GetFontData(font, None, 0, size)
    return size.value > 0 and raw.FPDFFont_GetIsEmbedded(font) == 0


def carries_meaning(letter: str) -> bool:
    """Whether this is a letter, digit or currency sign. A page is not refused for a missing bullet."""
    return letter.isalnum() or unicodedata.category(letter) == "Sc"


def widen_blank_runs(page: pypdfium2.PdfPage) -> None:
    """Give a stroke to zero-width runs, such as one missing letter, so that PDFium's text includes them."""
    for run in page.get_objects([raw.FPDF_PAGEOBJ_TEXT]):
        left, _, right, _ = run.get_bounds()
        if right - left < NARROWEST and is_visible(run):
            raw.FPDFTextObj_SetTextRenderMode(run, raw.FPDF_TEXTRENDERMODE_STROKE)
            raw.FPDFPageObj_SetStrokeWidth(run, 1)
            run.transform(pypdfium2.PdfMatrix())  # makes PDFium measure it again


def is_visible(run: Any) -> bool:
    """Whether a text run is visible. The OCR layer over a scan is not."""
    return bool(raw.FPDFTextObj_GetTextRenderMode(run) != raw.FPDF_TEXTRENDERMODE_INVISIBLE)


def substituted_letters(page: pypdfium2.PdfPage, number: int) -> tuple[set[str], set[str]]:
    """Return the visible letters whose font is not embedded, and those of them that its substitute lacks."""
    widen_blank_runs(page)
    text, letters, missing, seen = page.get_textpage(), set(), set(), set()
    for index in range(text.count_chars()):
        letter = chr(min(raw.FPDFText_GetUnicode(text, index), ord(NO_LETTER)))
        is_unknown = raw.FPDFText_HasUnicodeMapError(text, index) == 1  # then `letter` is a glyph's number
        if not (letter > LATIN_1 if is_unknown else carries_meaning(letter)):
            continue
        run = raw.FPDFText_GetTextObject(text, index)
        if not is_visible(run):
            continue
        font = raw.FPDFTextObj_GetFont(run)
        if (pair := (ctypes.cast(font, ctypes.c_void_p).value, letter)) in seen:
            continue
        seen.add(pair)
        if font and is_substituted(font):
            if is_unknown:
                raise JobRefused(
                    f"page {number} of this PDF has text in a font that is not embedded, and does not say "
                    "what its characters are. Save it with its fonts embedded, or send its pages as images."
                )
            letters.add(letter)
            if letter > LATIN_1 and outline(font, letter) in ([], outline(font, NO_LETTER)):
                missing.add(letter)
    return letters, missing


def font_with(letters: set[str]) -> Path | None:
    """Find an installed font with all these letters. Short names come first, as they are regular styles."""
    files = [
        file for folder in font_folders() for file in folder.rglob("*") if file.suffix.lower() in FONT_FILES
    ]
    for file in sorted(files, key=lambda file: ("Bold" in file.name, len(file.name), file)):
        try:
            font = ImageFont.truetype(file, 24, layout_engine=ImageFont.Layout.BASIC)
        except OSError:
            continue
        absent = bytes(font.getmask(NO_LETTER))
        if all(bytes(font.getmask(letter)) != absent for letter in letters):
            return file
    return None


def refusal(missing: set[str]) -> str:
    scripts = sorted({unicodedata.name(letter, "other").split()[0] for letter in missing})
    return (
        f"has {', '.join(scripts[:3])} characters in a font that is not embedded, and the gateway has no "
        "font to render them with. Save it again with its fonts embedded, send its pages as images, or "
        "install a font on the gateway, such as Debian's fonts-noto-cjk or fonts-dejavu-core."
    )
