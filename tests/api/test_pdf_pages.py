"""Everything on a PDF's page is rendered, or else the page is refused."""

import asyncio
import io
import json

import numpy as np
import pypdf
import pytest
from PIL import Image

from chiasm_gateway.sandbox import JobRefused
from chiasm_gateway.sandbox.pool import Sandbox

HELVETICA = "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>"
WIDGET = "/Type/Annot/Subtype/Widget/F 4/Rect[0 0 200 100]"


def stream(content, entries=""):
    return f"<<{entries}/Length {len(content)}>>stream\n{content}\nendstream"


def pdf(content="", page="", font=HELVETICA, more=(), catalog="", box="0 0 200 100"):
    """One page, whose font is /F. The objects in `more` are numbered from 6."""
    objects = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[{box}]/Contents 4 0 R/Resources<</Font<</F 5 0 R>>>>{page}>>",
        stream(content),
        font,
        *more,
    ]
    body = "".join(f"{number} 0 obj\n{text}\nendobj\n" for number, text in enumerate(objects, 1))
    return f"%PDF-1.7\n{body}trailer\n<</Root 1 0 R>>\nstartxref\n0\n%%EOF\n".encode()


def shown(codes, mode=0):
    return f"BT /F 50 Tf {mode} Tr 0 30 Td <{codes.hex()}> Tj ET"


def cid_font(name, encoding, ordering):
    descriptor = f"<</Type/FontDescriptor/FontName/{name}/Flags 6/FontBBox[0 -200 1000 900]>>"
    system = f"<</Registry(Adobe)/Ordering({ordering})/Supplement 2>>"
    inner = f"/Subtype/CIDFontType2/BaseFont/{name}/CIDSystemInfo{system}/FontDescriptor{descriptor}"
    return f"<</Type/Font/Subtype/Type0/BaseFont/{name}/Encoding/{encoding}/DescendantFonts[<<{inner}>>]>>"


def size_of(data):
    return json.loads(job("measure", data, 72, 4096, 9))["sizes"][0]


def job(function, data, *numbers):
    return asyncio.run(
        Sandbox("chiasm_gateway.media.pdf.job", 60, 2**31).run(data, *numbers, function=function)
    )


def ink(data, size=(200, 100)):
    return np.asarray(Image.open(io.BytesIO(job("render", data, 0, *size))).convert("L")) < 128


@pytest.fixture
def no_fonts(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_DIRS", str(tmp_path))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))


@pytest.mark.parametrize(
    "entries",
    [
        "/FT/Tx/T(word)/V(OK)/AP<</N 7 0 R>>",
        "/FT/Btn/T(box)/V/Yes/AS/Yes/AP<</N<</Yes 7 0 R>>>>",
        "/Parent 99 0 R/AP<</N 7 0 R>>",
        "/AS/Yes/AP<</N<</Yes 7 0 R>>>>",
    ],
    ids=["text", "check box", "parent lost", "field lost"],
)
def test_a_filled_field_is_rendered_on_a_page_that_was_split_from_its_form(entries):
    look = stream(shown(b"OK"), "/Subtype/Form/BBox[0 0 200 100]/Resources<</Font<</F 5 0 R>>>>")
    split = pdf(page="/Annots[6 0 R]", more=[f"<<{WIDGET}{entries}>>", look])
    expected = ink(pdf(shown(b"OK")))
    assert (ink(split) != expected).sum() < expected.sum() / 5  # fields are smoothed in another way


@pytest.mark.parametrize(("flags", "is_rendered"), [("/F 4", True), ("/F 2", False)], ids=["shown", "hidden"])
def test_a_value_without_an_appearance_is_rendered_unless_its_field_is_hidden(flags, is_rendered):
    widget = f"<<{WIDGET.replace('/F 4', flags)}/FT/Tx/T(word)/V(OK)>>"
    assert ink(pdf(page="/Annots[6 0 R]", more=[widget])).any() == is_rendered


SCRIPTS = {
    "HANGUL": ("바다".encode("utf-16-be"), cid_font("HYSMyeongJo-Medium", "UniKS-UCS2-H", "Korea1")),
    "HIRAGANA": ("かな".encode("sjis"), cid_font("MS-Mincho", "90ms-RKSJ-H", "Japan1")),
    "CJK": ("简体".encode("utf-16-be"), cid_font("STSong-Light", "UniGB-UCS2-H", "GB1")),
    "CYRILLIC": (b"AB", HELVETICA.replace(">>", "/Encoding<</Differences[65/afii10018/afii10024]>>>>")),
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_letters_in_a_font_that_is_not_embedded_are_rendered_with_an_installed_one(script):
    """Needs fonts-noto-cjk. Two boxes for missing letters would be alike."""
    codes, font = SCRIPTS[script]
    first, second = (
        ink(pdf(shown(half), font=font)) for half in (codes[: len(codes) // 2], codes[len(codes) // 2 :])
    )
    assert first.any() and second.any() and (first != second).any()


@pytest.mark.parametrize("script", SCRIPTS)
def test_letters_that_no_font_has_are_refused_with_advice(script, no_fonts):
    codes, font = SCRIPTS[script]
    with pytest.raises(JobRefused, match=f"{script} characters.*fonts-noto-cjk"):
        ink(pdf(shown(codes[: len(codes) // 2]), font=font))


def test_latin_text_and_the_hidden_text_of_a_scan_need_no_font(no_fonts):
    western = HELVETICA.replace(">>", "/Encoding/WinAnsiEncoding>>")
    assert ink(pdf(shown("Šœ€\x01".encode("cp1252")), font=western)).any()
    codes, font = SCRIPTS["CJK"]
    assert not ink(pdf(shown(codes, mode=3), font=font)).any()


def test_bare_glyph_ids_in_a_font_that_is_not_embedded_are_refused():
    with pytest.raises(JobRefused, match="does not say what its characters are"):
        ink(pdf(shown(b"\x04\x45"), font=cid_font("Absent", "Identity-H", "Identity")))


@pytest.mark.parametrize(
    ("unit", "size"),
    [
        ("50", [200, 100]),
        ("6 0 R", [10, 5]),
        ("50/Rotate 90", [100, 200]),
        ("0", [4, 2]),
        ("75000", [4096, 2048]),
    ],
)
def test_a_page_is_measured_in_its_own_unit(unit, size):
    assert size_of(pdf(box="0 0 4 2", page=f"/UserUnit {unit}", more=["2.5"])) == size


def test_a_page_in_a_large_unit_is_rendered_as_the_same_page_in_points():
    large = pdf("1 0 2 1 re f", box="0 0 4 2", page="/UserUnit 50")
    assert (ink(large, size_of(large)) == ink(pdf("50 0 100 50 re f"))).all()


def test_each_page_of_a_file_with_an_owners_password_has_its_own_unit():
    writer, file = pypdf.PdfWriter(), io.BytesIO()
    writer.add_blank_page(4, 2)
    writer.add_blank_page(4, 2)[pypdf.generic.NameObject("/UserUnit")] = pypdf.generic.NumberObject(10)
    writer.encrypt("", "owner")
    writer.write(file)
    assert json.loads(job("measure", file.getvalue(), 72, 4096, 9))["sizes"] == [[4, 2], [40, 20]]


def test_a_form_that_only_adobe_reader_lays_out_is_refused():
    form = pdf(catalog="/NeedsRendering true/AcroForm<</Fields[]/XFA 6 0 R>>", more=[stream("<xdp/>")])
    with pytest.raises(JobRefused, match="Print it to a PDF"):
        size_of(form)
