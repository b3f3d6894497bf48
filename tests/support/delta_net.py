"""transformers' gated delta-net beside ours, with the same weights."""

import numpy as np
import torch
from transformers import Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from chiasm_core.compute.delta_net import delta_net, new_states
from chiasm_core.compute.delta_net_layout import DeltaNetWeights
from chiasm_core.compute.metadata import StateMetadata

WIDTH = 24


def oracle(shape):
    """transformers' layer, without its output projection. Heads forget slowly, so a lost state shows."""
    torch.manual_seed(0)
    config = Qwen3_5TextConfig(
        hidden_size=WIDTH,
        linear_num_key_heads=shape.key_heads,
        linear_num_value_heads=shape.value_heads,
        linear_key_head_dim=shape.key_dim,
        linear_value_head_dim=shape.value_dim,
        linear_conv_kernel_dim=shape.conv_width,
    )
    layer = Qwen3_5GatedDeltaNet(config, 0).requires_grad_(False)
    layer.A_log.uniform_(-6, -3)
    layer.dt_bias.normal_()
    layer.norm.weight.normal_(1, 0.2)
    layer.out_proj = torch.nn.Identity()
    return layer


class Ours:
    """Runs our delta-net over a state pool that starts full of NaN."""

    def __init__(self, backend, shape, layer, slots=8):
        self.backend, self.shape, self.layer = backend, shape, layer
        learned = (
            layer.conv1d.weight[:, 0].T.contiguous(),
            layer.A_log.exp(),
            layer.dt_bias,
            layer.norm.weight,
        )
        self.weights = DeltaNetWeights(*(x.to(backend.device) for x in learned), layer.norm.variance_epsilon)
        self.states = new_states(backend, shape, slots)
        for pool in self.states:
            pool.fill_(torch.nan)

    def project(self, x):
        parts = [getattr(self.layer, f"in_proj_{name}")(x) for name in ("qkv", "z", "b", "a")]
        return self.backend.to_device(torch.cat(parts, 1))

    def view(self, lengths, state_in, state_out):
        arrays = np.cumsum([0, *lengths]), state_in, state_out
        return StateMetadata(*(self.backend.upload(np.array(array, np.int32)) for array in arrays))

    def run(self, projected, view):
        inputs = projected.tensor_split([self.shape.projected_width], 1)
        return delta_net(self.backend, self.shape, self.weights, *inputs, self.states, view)

    def step(self, *sequences):
        """Each sequence is (projected tokens, state_in, state_out)."""
        chunks, state_in, state_out = zip(*sequences, strict=True)
        lengths = [len(chunk) for chunk in chunks]
        return self.run(torch.cat(chunks), self.view(lengths, state_in, state_out)).split(lengths)

    def in_chunks(self, prompts, cuts):
        """Every step takes the next chunk of each prompt that has one. A prompt alternates two slots."""
        chunks = [prompt.split(sizes) for prompt, sizes in zip(prompts, cuts, strict=True)]
        outputs = [[] for _ in prompts]
        for turn in range(max(map(len, cuts))):
            live = [n for n, sizes in enumerate(cuts) if turn < len(sizes)]
            step = [(chunks[n][turn], 2 * n + (turn - 1) % 2 if turn else -1, 2 * n + turn % 2) for n in live]
            for n, output in zip(live, self.step(*step), strict=True):
                outputs[n].append(output)
        return [torch.cat(parts).float().cpu() for parts in outputs]


def assert_matches_transformers(backend, shape, layer, cuts, tolerance=1e-4, inputs=None):
    ours = Ours(backend, shape, layer, 2 * len(cuts))
    inputs = inputs or [torch.randn(sum(sizes), WIDTH) for sizes in cuts]
    for x, got in zip(inputs, ours.in_chunks([ours.project(x) for x in inputs], cuts), strict=True):
        torch.testing.assert_close(got, layer(x[None])[0], atol=tolerance, rtol=tolerance)


def assert_writes_only_its_slots(backend, shape):
    """Checks that a step can be retried, that sequences can share a snapshot, and that padding is inert."""
    ours = Ours(backend, shape, oracle(shape), 5)
    x = ours.project(torch.randn(30, WIDTH))
    ours.step((x[:10], -1, 2))
    snapshot = [pool[2].clone() for pool in ours.states]
    step = [(x[10:], 2, 1), (x[10:11], 2, 3), (x[10:11], 2, -1), (x[10:], -1, -1)]
    first, again = ours.step(*step), ours.step(*step)
    assert all(map(torch.equal, first, again))
    assert torch.equal(first[1], first[2])
    assert (first[0][-1] - first[3][-1]).abs().max() > 0.01, "the snapshot should matter 20 tokens later"
    for pool, kept in zip(ours.states, snapshot, strict=True):
        assert torch.equal(pool[2], kept)
        assert pool[[0, 4]].isnan().all()
        assert pool[[1, 3]].isfinite().all()
