"""Loads a checkpoint's tokenizer, the same way for prompts, for grammars and for `chiasm verify`."""

import re
from pathlib import Path
from typing import Any

# Added tokens that structure a prompt or an answer, although tokenizers do not mark them as special.
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
UNMARKED_CONTROL = re.compile(r"<\|\w+\|>")  # some checkpoints add <|im_start|> as an ordinary word


def load_tokenizer(folder: Path) -> Any:
    """Some Mistral releases ship a wrong pre-tokenizer regex, which `fix_mistral_regex` corrects."""
    from transformers import AutoTokenizer  # takes seconds to import

    options = {"trust_remote_code": False, "mistral_format": False, "fix_mistral_regex": True}
    return AutoTokenizer.from_pretrained(folder, **options)
