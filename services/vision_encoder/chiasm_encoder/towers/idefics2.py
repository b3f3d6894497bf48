"""Idefics2: SigLIP at the tile's own aspect ratio, a gated MLP and a perceiver resampler."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_core.compute.weights import Weights
from chiasm_encoder.towers.vit import RmsNorm, Siglip, gated_mlp

PERCEIVER = "connector.perceiver_resampler"


class PerceiverLayer:
    """Each tile's latents attend to its patches and to each other."""

    def __init__(self, config: Any, weights: Weights, name: str) -> None:
        self.head_dim = config.resampler_head_dim
        self.latent_norm = RmsNorm(weights, f"{name}.input_latents_norm", config.rms_norm_eps)
        self.patch_norm = RmsNorm(weights, f"{name}.input_context_norm", config.rms_norm_eps)
        self.query = weights.linear(f"{name}.self_attn.q_proj", bias=False)
        self.key_value = weights.linear(*(f"{name}.self_attn.{x}_proj" for x in "kv"), bias=False)
        self.out = weights.linear(f"{name}.self_attn.o_proj", bias=False)
        self.before_mlp = RmsNorm(weights, f"{name}.post_attention_layernorm", config.rms_norm_eps)
        self.gate_up, self.down = gated_mlp(weights, f"{name}.mlp", config.hidden_act)

    def __call__(self, latents: Tensor, patches: Tensor, lengths: list[int]) -> Tensor:
        """latents is [tiles, latents, width], and patches is [tokens, width]."""
        normed = self.latent_norm(latents)
        seen = self.key_value(self.patch_norm(patches)).split(lengths)
        tiles = zip(self.query(normed), seen, self.key_value(normed), strict=True)
        latents = latents + self.out(torch.stack([self.attend(q, torch.cat(kv)) for q, *kv in tiles]))
        return latents + self.down(self.gate_up(self.before_mlp(latents)))

    def attend(self, queries: Tensor, keys_values: Tensor) -> Tensor:
        # Each becomes [1, heads, tokens, dim].
        q, k, v = (
            x.unflatten(1, (-1, self.head_dim)).transpose(0, 1)[None]
            for x in (queries, *keys_values.chunk(2, 1))
        )
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)[0].transpose(0, 1).flatten(1)


class Tower:
    fixed_shape = False

    def __init__(self, config: Any, weights: Weights) -> None:
        perceiver = config.perceiver_config
        self.siglip = Siglip(config.vision_config, weights, any_shape=True)
        activation = config.text_config.hidden_act
        self.gate_up, self.down = gated_mlp(weights, "connector.modality_projection", activation)
        shape = (perceiver.resampler_n_latents, perceiver.hidden_size)
        self.latents = weights.tensor(f"{PERCEIVER}.latents", shape)
        self.layers = [
            PerceiverLayer(perceiver, weights, f"{PERCEIVER}.layers.{index}")
            for index in range(perceiver.resampler_depth)
        ]
        self.norm = RmsNorm(weights, f"{PERCEIVER}.norm", perceiver.rms_norm_eps)

    def __call__(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        x, lengths = self.siglip(tiles)
        patches, latents = self.down(self.gate_up(x)), self.latents.expand(len(tiles), -1, -1)
        for layer in self.layers:
            latents = layer(latents, patches, lengths)
        return list(self.norm(latents))
