"""The features of Gemma 4, Ministral 3 and GLM-OCR on Triton's kernels and in graphs."""

from functools import partial

import numpy as np
import pytest

from chiasm_core.checkpoint import Checkpoint
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.runner.model_runner import new_forward
from chiasm_decoder.startup import gpu_kernel_check
from tests.gpu.test_decoder import SMALL, model_of
from tests.support.steps import logits
from tests.support.tiny_gemma4 import gemma4
from tests.support.tiny_glm_ocr import glm_ocr
from tests.support.tiny_pixtral import ministral3

# The interpreter's time goes by layers, so one model has every feature of the four kinds.
GEMMA = SMALL | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "num_kv_shared_layers": 1,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
}
ONE_LAYER = SMALL | {"num_hidden_layers": 1}
BUILDERS = {
    "gemma4": partial(gemma4, kind="small", published=False, text=GEMMA),
    "glm-ocr": partial(glm_ocr, text=ONE_LAYER),
    "ministral3": partial(ministral3, text=ONE_LAYER),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_kernels_and_graphs_give_the_plain_logits(tmp_path, name, fast, plain, strict_capture):
    checkpoint, results = Checkpoint.open(str(BUILDERS[name](tmp_path))), []
    for backend in (fast, plain):
        model = model_of(checkpoint, backend)
        results.append(
            logits(model, new_forward(model, Capacity(64, 64, 1, [8] * len(model.shape.kv_cache_groups))))
        )
    np.testing.assert_allclose(*results, atol=1e-3)


def test_gemma4_with_experts_passes_the_check_at_start(tmp_path, fast):
    experts = {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 48}
    gpu_kernel_check.check_kernels(
        model_of(Checkpoint.open(str(gemma4(tmp_path, "small", published=False, text=GEMMA | experts))), fast)
    )
