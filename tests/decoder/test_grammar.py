import pytest
from llguidance import LLMatcher
from transformers import AutoTokenizer

from chiasm_core.checkpoint import Checkpoint
from chiasm_decoder.runner.sampling.grammar import read_tokenizer
from tests.support import tiny, tiny_gemma3


@pytest.mark.parametrize("make", [tiny.idefics3, tiny_gemma3.gemma3])
def test_text_under_a_grammar_may_hold_every_added_token_but_the_control_tokens(tmp_path, make):
    tokenizer = AutoTokenizer.from_pretrained(make(tmp_path))
    tokenizer.add_tokens(["<table>", "</td>", "<a é>", "<think>", "</tool_call>", "<|im_start|>"])
    tokenizer.save_pretrained(tmp_path)
    vocabulary = read_tokenizer(Checkpoint.open(str(tmp_path)))
    allowed = LLMatcher(vocabulary, "start: /(?s:.+)/").compute_logit_bias()
    tags = {word: token for word, token in tokenizer.get_added_vocab().items() if word.startswith("<")}
    assert {word for word, token in tags.items() if allowed[token]} == {"<table>", "</td>", "<a é>"}
    assert vocabulary.decode_str([tags["<table>"], tags["<a é>"]]) == "<table><a é>"
