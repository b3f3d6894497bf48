"""The small checkpoints of Idefics3's architecture, with their published weights."""

import pytest

from chiasm_core.checkpoint import Checkpoint
from tests.support.oracle import Oracle
from tests.support.requests import content
from tests.support.stack import served
from tests.test_end_to_end import READ, card


@pytest.mark.parametrize(
    ("model", "question"),
    [
        ("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", READ),
        ("ibm-granite/granite-docling-258M", "Convert this page to docling."),
    ],
)
def test_real_weights_read_a_word_as_transformers_does(model, question):
    checkpoint = Checkpoint.open(model)
    with served(model, max_model_len=256, mm_processor_kwargs={"do_image_splitting": False}) as client:
        turns = [("user", [card("GARDEN"), question])]
        reply = Oracle(checkpoint.folder).check(client, turns, {"max_tokens": 32}, do_image_splitting=False)
    assert "garden" in content(reply).lower()
