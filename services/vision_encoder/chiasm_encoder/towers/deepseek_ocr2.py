"""DeepSeek-OCR 2: SAM, two strided convolutions, and a Qwen2 whose learned queries read out the patches."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_core.compute.weights import Weights
from chiasm_core.families.deepseek_ocr2 import CROP_TOKENS, OVERVIEW_TOKENS
from chiasm_encoder.towers.grids import rotate
from chiasm_encoder.towers.sam import Convolution, Sam
from chiasm_encoder.towers.vit import RmsNorm, gated_mlp


def head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


class Block:
    """One layer of Qwen2."""

    def __init__(self, config: Any, weights: Weights, name: str) -> None:
        width, self.heads, self.kv_heads = (
            config.hidden_size,
            config.num_attention_heads,
            config.num_key_value_heads,
        )
        self.before_attention = RmsNorm(weights, f"{name}.input_layernorm", config.rms_norm_eps, width=width)
        self.qkv = weights.linear(*(f"{name}.self_attn.{x}_proj" for x in "qkv"), bias=True)
        self.out = weights.linear(
            f"{name}.self_attn.o_proj", bias=False, shape=(width, self.heads * head_dim(config))
        )
        self.before_mlp = RmsNorm(
            weights, f"{name}.post_attention_layernorm", config.rms_norm_eps, width=width
        )
        self.gate_up, self.down = gated_mlp(
            weights, f"{name}.mlp", config.hidden_act, shape=(config.intermediate_size, width)
        )

    def __call__(self, x: Tensor, angles: tuple[Tensor, Tensor], mask: Tensor) -> None:
        """Updates x in place."""
        heads = self.qkv(self.before_attention(x)).unflatten(1, (self.heads + 2 * self.kv_heads, -1))
        rotate(heads[:, : self.heads + self.kv_heads], *angles)
        queries, *shared = heads.transpose(0, 1)[None].split([self.heads, self.kv_heads, self.kv_heads], 1)
        keys, values = (each.repeat_interleave(self.heads // self.kv_heads, 1) for each in shared)
        mixed = F.scaled_dot_product_attention(queries, keys, values, mask)
        self.out.add_to(x, mixed[0].transpose(0, 1).flatten(1))
        self.down.add_to(x, self.gate_up(self.before_mlp(x)))


class Tower:
    fixed_shape = False

    def __init__(self, config: Any, weights: Weights) -> None:
        sam, encoder = config.vision_config.sam_config, config.vision_config.encoder_config
        width, text_width = encoder.hidden_size, config.text_config.hidden_size
        self.sam = Sam(sam, weights, "tower.sam_encoder")
        channels = sam.output_channels, *sam.downsample_channels
        self.downsample = [
            Convolution(weights, f"tower.sam_encoder.proj.conv{n}", channels[n - 1], channels[n], 3, stride=2)
            for n in (1, 2)
        ]
        self.queries = {
            side: weights.tensor(f"tower.query_{pixels}_resolution.weight", (side**2, width))
            for side, pixels in [(CROP_TOKENS, 768), (OVERVIEW_TOKENS, 1024)]
        }
        name = "tower.vision_encoder"
        self.blocks = [
            Block(encoder, weights, f"{name}.layers.{n}") for n in range(encoder.num_hidden_layers)
        ]
        self.norm = RmsNorm(weights, f"{name}.norm", encoder.rms_norm_eps, width=width)
        exponents = torch.arange(0, head_dim(encoder), 2) / head_dim(encoder)
        self.frequencies = (1 / encoder.rope_parameters["rope_theta"] ** exponents).to(weights.backend.device)
        self.project = weights.linear("multi_modal_projector", bias=True, shape=(text_width, width))
        self.separator = weights.tensor("view_separator", (text_width,))

    def __call__(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        return [*map(self._encode, tiles)]

    def _encode(self, tile: Tensor) -> Tensor:
        grid = self.downsample[1](self.downsample[0](self.sam(tile)))
        queries = self.queries[len(grid)]
        x = torch.cat([grid.flatten(0, 1), queries])
        positions = torch.arange(len(x), device=x.device)
        # The patches see each other. A query sees them all, and the queries before it.
        mask = positions <= positions.clamp(min=len(queries) - 1)[:, None]
        angles = positions[:, None, None] * self.frequencies
        rotation = angles.cos(), angles.sin()
        for block in self.blocks:
            block(x, rotation, mask)
        embeddings = self.project(self.norm(x[len(queries) :]))
        return torch.cat([embeddings, self.separator[None]]) if len(grid) == OVERVIEW_TOKENS else embeddings
