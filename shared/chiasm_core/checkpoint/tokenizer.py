"""Loads a checkpoint's tokenizer, the same way for prompts, for grammars and for `chiasm verify`."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from chiasm_core.checkpoint.native_config import is_lighton_ocr

# Added tokens that structure a prompt or an answer, although tokenizers do not mark them as special.
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
UNMARKED_CONTROL = re.compile(r"<\|\w+\|>")  # some checkpoints add <|im_start|> as an ordinary word
MARKUP = re.compile(
    r"""<\|((box|quad|object_ref)_(start|end) | (begin|end)_of_box | /?(ref|det) | LOC_\w+)\|>  # grounding
    | <([felux]cel | nl | [cr]hed | srow)>  # table cells in OTSL
    | <(page_break | group | loc_?\d+)> | </?[a-z]+_  # DocTags, some of which a number completes""",
    re.VERBOSE,
)
PROMPT_TAGS = re.compile(r"</?(s|img|image\w*|video|audio|slice|unit|think|tool\w*|arg_\w+)>")


def markup_tokens(added: Collection[str]) -> set[str]:
    """The added tokens that carry an answer's content, such as its boxes and table cells.

    Besides the known ones, any pair `<tag>` and `</tag>` counts, unless prompts are built with it.
    """
    pairs = ((word, f"</{word[1:]}") for word in added if not PROMPT_TAGS.fullmatch(word))
    paired = {word for pair in pairs if pair[1] in added for word in pair}
    return paired | set(filter(MARKUP.fullmatch, added))


def load_tokenizer(folder: Path) -> Any:
    """Some Mistral releases ship a wrong pre-tokenizer regex, which `fix_mistral_regex` corrects."""
    from transformers import AutoTokenizer  # takes seconds to import

    # transformers would also give Mistral's regex to LightOnOCR, whose tokenizer is Qwen's.
    config = Path(folder) / "config.json"
    fix = not (config.exists() and is_lighton_ocr(json.loads(config.read_bytes())))
    options = {"trust_remote_code": False, "mistral_format": False, "fix_mistral_regex": fix}
    return AutoTokenizer.from_pretrained(folder, **options)
