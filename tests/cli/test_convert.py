"""`chiasm convert`, against a scripted server that recognises each page by its colour."""

import base64
import io
import random

import pytest
from PIL import Image

from chiasm.convert.markup import loops
from chiasm.convert.recipes import RECIPES, choose_recipe
from tests.support.mock_server import chiasm, mock_server

BOX = "<loc_1><loc_1><loc_9><loc_9>"
INVOICE = (
    f"<doctag><section_header_level_1>{BOX}Invoice</section_header_level_1>"
    f"<otsl>{BOX}<ched>Qty<ched>Price<nl><fcel>2<fcel>12.50<nl></otsl></doctag>"
)


def page_of(body):
    """A request's image, and its page number, which `save_pages` put in its shade of grey."""
    [url] = [part["image_url"]["url"] for part in body["messages"][0]["content"] if "image_url" in part]
    image = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    return image, round(image.convert("L").getpixel((5, 5)) / 40)


def save_pages(path, *numbers):
    path.parent.mkdir(parents=True, exist_ok=True)
    first, *rest = [Image.new("L", (72, 144), 40 * number) for number in numbers]
    first.save(path, **({"save_all": True, "append_images": rest} if rest else {}))
    return path


def completion(text, finish="stop"):
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": finish}]}


def numbered(body):
    return completion(f"Text {page_of(body)[1]}")


@pytest.fixture
def convert(tmp_path, capsys):
    with mock_server(numbered) as server:

        def run(*words):
            server.seen.clear()
            status, _, run.errors = chiasm(capsys, "convert", *words, "--out", run.out, "--url", server.url)
            return status

        run.server, run.out = server, tmp_path / "out"
        yield run


def test_each_document_gets_a_markdown_file_with_its_pages_in_order(convert, tmp_path):
    save_pages(tmp_path / "in/a b.pdf", 1, 2, 3)
    save_pages(tmp_path / "in/sub/scan.TIF", 4, 5)
    save_pages(tmp_path / "in/sub/scan.png", 6)
    (tmp_path / "in/notes.txt").write_text("Not a document.")
    assert convert(tmp_path / "in", save_pages(tmp_path / "photo.jpg", 2), tmp_path / "in/a b.pdf") == 0
    assert {str(path.relative_to(convert.out)): path.read_text() for path in convert.out.rglob("*.md")} == {
        "a b.md": "<!-- page 1 -->\n\nText 1\n\n<!-- page 2 -->\n\nText 2\n\n<!-- page 3 -->\n\nText 3\n",
        "sub/scan.TIF.md": "<!-- page 1 -->\n\nText 4\n\n<!-- page 2 -->\n\nText 5\n",
        "sub/scan.png.md": "<!-- page 1 -->\n\nText 6\n",
        "photo.md": "<!-- page 1 -->\n\nText 2\n",
    }
    assert "notes.txt" in convert.errors


def test_pages_that_fail_are_marked_and_only_they_are_sent_again(convert, tmp_path):
    bad = {
        2: (400, {"error": {"message": "<no>"}}),
        3: completion("Half a", "length"),
        4: completion("again and " * 200),
    }
    convert.server.reply = lambda body: bad.get(page_of(body)[1]) or numbered(body)
    (broken := tmp_path / "broken.pdf").write_bytes(b"%PDF-1.4 and no more")
    assert convert(pdf := save_pages(tmp_path / "a.pdf", 1, 2, 3, 4, 5), broken) == 1
    _, *pages = (convert.out / "a.md").read_text().split("<!-- page ")
    assert ["**Not converted:**" in page for page in pages] == [False, True, True, True, False]
    assert "&lt;no&gt;" in pages[1] and "Half a" in pages[2] and "in a loop" in pages[3]
    assert "damaged" in (convert.out / "broken.md").read_text()
    convert.server.reply = numbered
    assert convert(pdf) == 0
    assert sorted(page_of(body)[1] for body in convert.server.seen) == [2, 3, 4]
    assert (convert.out / "a.md").read_text().count("Text") == 5
    assert not (convert.out / "a.old.md").exists()


def test_a_finished_run_sends_nothing_and_never_loses_an_edit(convert, tmp_path):
    assert convert(pdf := save_pages(tmp_path / "a.pdf", 1)) == 0
    (markdown := convert.out / "a.md").write_text("Corrected")
    assert (convert(pdf), convert.server.seen, markdown.read_text()) == (0, [], "Corrected")
    assert convert(save_pages(pdf, 2)) == 2 and "--redo-changed" in convert.errors
    assert convert(pdf, "--redo-changed") == 0
    assert "Text 2" in markdown.read_text() and (convert.out / "a.old.md").read_text() == "Corrected"
    markdown.unlink()
    assert (convert(pdf), convert.server.seen) == (0, []) and "Text 2" in markdown.read_text()


def test_two_inputs_with_one_name_are_refused(convert, tmp_path):
    assert convert(save_pages(tmp_path / "x/a.pdf", 1), save_pages(tmp_path / "y/A.pdf", 2)) == 2
    assert "one name" in convert.errors and not convert.server.seen


def test_granite_docling_gets_its_own_prompt_and_its_doctags_become_markdown(convert, tmp_path):
    convert.server.model_fields = {"root": "ibm-granite/granite-docling-258M"}
    convert.server.reply = lambda body: completion(INVOICE if page_of(body)[1] == 1 else "No tags.")
    assert convert(save_pages(tmp_path / "a.pdf", 1, 2)) == 1
    body = convert.server.seen[0]
    assert body["messages"][0]["content"][1]["text"] == "Convert this page to docling."
    assert page_of(body)[0].size == (144, 288)
    text = " ".join((convert.out / "a.md").read_text().split())
    assert "## Invoice | Qty | Price |" in text and "| 2 | 12.50 |" in text and "not in DocTags" in text


@pytest.mark.parametrize(
    ("model", "types", "edge"),
    [
        ("lightonai/LightOnOCR-2-1B", ["image_url"], 400),
        ("allenai/olmOCR-2-7B-1025", ["text", "image_url"], 1200),
    ],
)
def test_a_recipe_sets_the_order_of_the_parts_and_the_resolution(convert, tmp_path, model, types, edge):
    convert.server.model = model
    assert convert(save_pages(tmp_path / "a.pdf", 1)) == 0
    [body] = convert.server.seen
    assert [part["type"] for part in body["messages"][0]["content"]] == types
    assert page_of(body)[0].height == pytest.approx(edge, abs=1)


@pytest.mark.parametrize("model", ["opendatalab/MinerU2.5-2509-1.2B", "PaddlePaddle/PaddleOCR-VL-1.5"])
def test_a_model_that_needs_a_layout_stage_is_refused(convert, tmp_path, model):
    convert.server.model = model
    assert convert(save_pages(tmp_path / "a.pdf", 1)) == 2 and "layout stage" in convert.errors


@pytest.mark.parametrize(
    ("model", "answer"),
    [
        ({"id": "Qwen/Qwen3-VL-8B-Instruct"}, "```markdown\n## Bill\n```"),
        ({"id": "allenai/olmOCR-2-7B-1025"}, "---\nis_table: false\n---\n## Bill"),
        (
            {"id": "datalab-to/chandra-ocr-2"},
            '<div data-bbox="1 2 30 40" data-label="Text"><h2>Bill</h2></div>',
        ),
        (
            {"id": "ocr", "architecture": "DeepseekOcr2ForConditionalGeneration"},
            "<|ref|>title<|/ref|><|det|>[[1, 2, 30, 40]]<|/det|>\n## Bill",
        ),
    ],
)
def test_each_models_markup_becomes_markdown(model, answer):
    assert RECIPES[choose_recipe(model, None)].to_markdown(answer) == "## Bill"


@pytest.mark.parametrize("seed", range(10))
def test_a_loop_is_found_anywhere_and_a_long_table_is_none(seed):
    rng = random.Random(seed)

    def words(count):
        return " ".join(rng.choice(["net", "tax", "sum", "due", "paid"]) for _ in range(count))

    unit = words(rng.randint(1, 40))
    repeats = "".join(f"<text><loc_{n}>{unit}</text>\n" for n in range(30 + 1500 // len(unit)))
    assert loops(words(rng.randint(0, 300)) + repeats + words(rng.randint(0, 300)))
    assert not loops(words(600) + "<ecel><ecel><nl>" * 400 + ". " * 900 + "<fcel>0.00<nl>" * 400)
