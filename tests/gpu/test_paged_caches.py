"""The Triton kernels on caches that share a buffer of pages, at addresses that overflow 32 bits."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.protocol.messages import GenerateRequest, SamplingParams
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.scheduling.sequence import Sequence
from chiasm_decoder.startup.page_layout import page_layout
from tests.decoder.test_engine import run
from tests.decoder.test_pages import paged_capacity
from tests.gpu.test_decoder import model_of
from tests.gpu.test_qwen_text import FEW, SMALL
from tests.support.tiny_qwen import qwen


def test_kernels_read_and_write_the_last_pages_of_a_buffer_of_over_2_to_the_31_values(tmp_path, fast, plain):
    """On a CPU, the 8 GiB buffer takes memory only where it is written."""
    checkpoint = Checkpoint.open(str(qwen(tmp_path, "qwen3_5_moe", text=SMALL | FEW)))
    model = model_of(checkpoint, fast)
    layout = page_layout(model.shape, 4)
    layout = replace(layout, count=2**33 // layout.page_bytes + 8)
    paged = Engine(model, paged_capacity(layout, 32, 32, 1))
    paged.cache.pools[0].pages.free.reverse()
    separate = Engine(model_of(checkpoint, plain), Capacity(32, 32, 1, [2], state_slots=3))
    request = GenerateRequest("", list(range(20)), [], SamplingParams(2, top_logprobs=0))
    [got], [expected] = (run(engine, [Sequence(request)]) for engine in (paged, separate))
    assert [(t.id, t.logprob) for t in got] == [(t.id, pytest.approx(t.logprob, abs=1e-3)) for t in expected]

    [block], [own] = paged.cache.pools[0].key_of, separate.cache.pools[0].key_of
    index = next(n for n, layer in enumerate(model.shape.layers) if layer.mixer != model.shape.delta_net)
    keys, wanted = paged.runner.forward.eager.caches[index][0], separate.runner.forward.caches[index][0]
    assert 16 * block * keys.stride(0) > 2**31
    torch.testing.assert_close(keys[16 * block :][:16], wanted[16 * own :][:16], atol=1e-3, rtol=1e-3)
