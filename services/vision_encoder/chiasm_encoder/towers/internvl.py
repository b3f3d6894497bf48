"""InternVL: InternViT, a pixel shuffle and an MLP."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chiasm_core.compute.attention import attend_within
from chiasm_core.compute.weights import Weights
from chiasm_encoder.towers.vit import LayerNorm, Projector, RmsNorm, patches, pixel_shuffle


class Block:
    def __init__(self, config: Any, weights: Weights, index: int) -> None:
        name, width, inner = f"tower.encoder.layer.{index}", config.hidden_size, config.intermediate_size
        norm = RmsNorm if config.norm_type == "rms_norm" else LayerNorm
        self.backend = weights.backend
        self.heads = config.num_attention_heads
        self.before_attention = norm(weights, f"{name}.layernorm_before", config.layer_norm_eps)
        is_fused = f"{name}.attention.qkv.weight" in weights  # as in the original releases
        qkv = [f"{name}.attention.{x}" for x in (["qkv"] if is_fused else ["q_proj", "k_proj", "v_proj"])]
        self.qkv = weights.linear(*qkv, bias=config.attention_bias, shape=(3 * width // len(qkv), width))
        normed = "qk" if config.use_qk_norm else ""
        self.qk_norms = [RmsNorm(weights, f"{name}.attention.{x}_norm", 1e-6) for x in normed]
        self.out = weights.linear(f"{name}.attention.projection_layer", bias=True, shape=(width, width))
        self.attention_scale = weights.tensor(f"{name}.lambda_1", (width,))
        self.before_mlp = norm(weights, f"{name}.layernorm_after", config.layer_norm_eps)
        self.up = weights.linear(
            f"{name}.mlp.fc1", activation=config.hidden_act, bias=True, shape=(inner, width)
        )
        self.down = weights.linear(f"{name}.mlp.fc2", bias=True, shape=(width, inner))
        self.mlp_scale = weights.tensor(f"{name}.lambda_2", (width,))

    def __call__(self, x: Tensor, lengths: Sequence[int]) -> None:
        """Updates x in place."""
        qkv = self.qkv(self.before_attention(x)).unflatten(1, (3, -1))
        for part, norm in enumerate(self.qk_norms):  # each norm spans all heads
            qkv[:, part] = norm(qkv[:, part])
        mixed = attend_within(self.backend, qkv.unflatten(2, (self.heads, -1)), lengths)
        x.addcmul_(self.out(mixed), self.attention_scale)
        x.addcmul_(self.down(self.up(self.before_mlp(x))), self.mlp_scale)


class Tower:
    fixed_shape = True

    def __init__(self, config: Any, weights: Weights) -> None:
        vision, width = config.vision_config, config.vision_config.hidden_size
        self.patch = vision.patch_size[0]
        self.side = vision.image_size[0] // self.patch
        self.merge = int(1 / config.downsample_ratio)
        kernel = (width, 3, self.patch, self.patch)
        self.embed = weights.linear("tower.embeddings.patch_embeddings.projection", bias=True, shape=kernel)
        self.class_token = weights.tensor("tower.embeddings.cls_token", (1, 1, width))
        self.positions = weights.tensor("tower.embeddings.position_embeddings", (1, self.side**2 + 1, width))
        weights.skip("tower.embeddings.mask_token")
        self.blocks = [Block(vision, weights, index) for index in range(vision.num_hidden_layers)]
        self.norm = LayerNorm(weights, "multi_modal_projector.layer_norm", 1e-5)
        self.project = Projector(config, weights, width * self.merge**2)

    def __call__(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        count = len(tiles)
        embedded = self.embed(patches(tiles, self.patch)).unflatten(0, (count, -1))
        x = torch.cat([self.class_token.expand(count, -1, -1), embedded], 1) + self.positions
        for block in self.blocks:
            block(x.flatten(0, 1), [x.shape[1]] * count)
        return list(self.project(self.norm(pixel_shuffle(x[:, 1:], self.side, self.merge))))
