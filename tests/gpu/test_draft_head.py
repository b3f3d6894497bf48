"""An MTP head, and the rewinding of recurrent states, on Triton's kernels and in graphs."""

from dataclasses import replace

import pytest

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.protocol.messages import GenerateRequest, SamplingParams
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.model.draft_heads import load_draft_head, open_head_weights
from chiasm_decoder.scheduling.sequence import Sequence
from tests.decoder.test_engine import run
from tests.gpu.test_decoder import SMALL, model_of
from tests.gpu.test_qwen_text import CAPACITY, FEW
from tests.support.tiny_qwen import qwen


def test_a_heads_drafts_and_the_answer_equal_plain_torchs(tmp_path, plain, fast, strict_capture):
    checkpoint = Checkpoint.open(str(qwen(tmp_path, "qwen3_5", text=SMALL | FEW)))

    def answer(backend):
        model, guesses = model_of(checkpoint, backend), []
        model.draft_head = head = load_draft_head(model, open_head_weights("mtp", model, checkpoint, None))
        outputs = head.outputs
        head.outputs = lambda x: (result := outputs(x), guesses.append(float(result[0].max())))[0]
        engine = Engine(model, replace(CAPACITY, draft_head=True))
        [said] = run(
            engine, [Sequence(GenerateRequest("", [5, 6, 7], [], SamplingParams(3, top_logprobs=0)))]
        )
        assert engine.scheduler.draft_tokens and engine.scheduler.computed_tokens == 5
        return guesses + [token.logprob for token in said]

    assert answer(fast) == pytest.approx(answer(plain), abs=1e-3)
