"""How each OCR model wants a page: the prompt and resolution that it was trained on, and its markup."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from docling.datamodel.vlm_model_specs import NANONETS_OCR2_TRANSFORMERS
from docling.datamodel.vlm_prompts import CHANDRA_OCR_LAYOUT_PROMPT, DOCLING_BASE_PAGE_PROMPT

from chiasm.client import Json
from chiasm.convert import markup
from chiasm_core.errors import SetupError

PLAIN_PROMPT = (
    "Transcribe this page as Markdown, in reading order. Keep its headings, lists and tables, and write "
    "formulas in LaTeX. Leave nothing out, and add nothing of your own."
)
# The model was fine-tuned on exactly this input.
OLMOCR_PROMPT = (
    "Attached is one page of a document that you must process. Just return the plain text representation of "
    "this document as if you were reading it naturally. Convert equations to LateX and tables to HTML.\n"
    "If there are any figures or charts, label them with the following markdown syntax "
    "![Alt text describing the contents of the figure](page_startx_starty_width_height.png)\n"
    "Return your output as markdown, with a front matter section on top specifying values for the "
    "primary_language, is_rotation_valid, rotation_correction, is_table, and is_diagram parameters."
)


@dataclass(frozen=True)
class Recipe:
    models: str  # a regular expression that is searched for in the model's names, in lower case
    prompt: str
    to_markdown: Callable[[str], str] = markup.from_markdown
    pdf_dpi: int = 144
    max_page_edge: int | None = None  # in pixels
    max_tokens: int = 8192
    prompt_first: bool = False  # the prompt comes before the image
    fields: Json = field(default_factory=dict)  # added to each request


RECIPES = {
    "docling": Recipe(r"granite.?docling.258m|smoldocling", DOCLING_BASE_PAGE_PROMPT, markup.from_doctags),
    "glm-ocr": Recipe(r"glm.?ocr", "Text Recognition:"),
    "lightonocr": Recipe(r"lighton.?ocr", "", pdf_dpi=200, max_page_edge=1540),
    "deepseek-ocr": Recipe(
        r"deepseek.?ocr", "<|grounding|>Convert the document to markdown. ", markup.from_grounded_markdown
    ),
    "nanonets": Recipe(r"nanonets.?ocr", NANONETS_OCR2_TRANSFORMERS.prompt, max_tokens=15000),
    "chandra": Recipe(r"chandra", CHANDRA_OCR_LAYOUT_PROMPT, markup.from_layout_html, max_tokens=12384),
    "olmocr": Recipe(
        r"olmocr.2", OLMOCR_PROMPT, markup.from_front_matter, 600, max_page_edge=1288, prompt_first=True
    ),
    "rolmocr": Recipe(
        r"rolmocr",
        "Return the plain text representation of this document as if you were reading it naturally.\n",
    ),
    "plain": Recipe(r"", PLAIN_PROMPT, pdf_dpi=150),
}
# These read one region at a time, which a layout stage must first find and crop.
NEED_LAYOUT_STAGE = {
    r"mineru": "MinerU",
    r"paddle.?ocr": "PaddleOCR-VL",
    r"docling.2stage": "Two-stage docling",
}


def choose_recipe(model: Json, chosen: str | None) -> str:
    """The name of the recipe for an entry of /v1/models, unless --recipe has `chosen` one."""
    if chosen:
        if chosen not in RECIPES:
            raise SetupError(f"--recipe must be one of {', '.join(RECIPES)}, not {chosen!r}.")
        return chosen
    names = " ".join(str(model.get(key) or "") for key in ("id", "root", "architecture")).lower()
    for pattern, name in NEED_LAYOUT_STAGE.items():
        if re.search(pattern, names):
            raise SetupError(
                f"{name} needs a separate layout stage, which `chiasm convert` does not have. Point its "
                "makers' pipeline at this server, or serve a model that reads whole pages."
            )
    return next(name for name, recipe in RECIPES.items() if re.search(recipe.models, names))
