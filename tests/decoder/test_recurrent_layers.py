import numpy as np
import pytest
import torch

from chiasm_core.errors import SetupError
from chiasm_decoder.runner.batch import build_batch
from chiasm_decoder.runner.model_runner import new_forward
from chiasm_decoder.scheduling.sequence import Chunk
from tests.decoder.test_runners import capacity_of, load
from tests.support.oracle import Oracle
from tests.support.steps import sequence
from tests.support.tiny_qwen import qwen


@pytest.mark.parametrize("kernels", [True, False])
def test_a_step_from_a_kept_state_gives_transformers_logits_and_one_from_zeros_does_not(tmp_path, kernels):
    model = load(qwen(tmp_path, "qwen3_5"), kernels=kernels)
    forward, prompt = new_forward(model, capacity_of(model)), sequence(model, 62, [3, 0, 2, 5])

    @torch.inference_mode()
    def step(start, end, state_in, state_out):
        return forward(
            build_batch(model, [Chunk(prompt, start, end, state_in=state_in, state_out=state_out)])
        )

    with torch.inference_mode():
        expected = Oracle(tmp_path).model(torch.tensor([prompt.tokens])).logits[0, -1:].numpy()
    step(0, 40, -1, 2)
    step(40, 41, 2, 0)
    np.testing.assert_allclose(step(41, 62, 0, 1), expected, atol=1e-3)
    np.testing.assert_allclose(step(40, 62, 2, 1), expected, atol=1e-3)
    assert np.abs(step(40, 62, -1, 1) - expected).max() > 0.1


def test_a_convolution_that_the_config_does_not_imply_is_named(tmp_path):
    config = qwen(tmp_path, "qwen3_5") / "config.json"
    config.write_text(config.read_text().replace('conv_kernel_dim": 4', 'conv_kernel_dim": 3'))
    with pytest.raises(SetupError, match=r"conv1d\.weight is \(192, 1, 4\)"):
        load(tmp_path)
