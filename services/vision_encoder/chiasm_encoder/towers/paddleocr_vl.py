"""PaddleOCR-VL: SigLIP with resized position embeddings and two-dimensional RoPE, then Qwen's merger."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from chiasm_core.compute.weights import Weights
from chiasm_encoder.towers import qwen
from chiasm_encoder.towers.grids import Grid, resized_positions
from chiasm_encoder.towers.vit import LayerNorm, patches


class Block(qwen.Block):
    """Qwen's block, from weights that are laid out as SigLIP's."""

    def __init__(self, config: Any, weights: Weights, index: int) -> None:
        name, width, inner = f"tower.encoder.layers.{index}", config.hidden_size, config.intermediate_size
        self.backend, self.heads, self.qk_norms = weights.backend, config.num_heads, []
        self.before_attention = LayerNorm(weights, f"{name}.layer_norm1", config.layer_norm_eps)
        qkv = (f"{name}.self_attn.{x}_proj" for x in "qkv")
        self.qkv = weights.linear(*qkv, bias=True, shape=(width, width))
        self.out = weights.linear(f"{name}.self_attn.out_proj", bias=True, shape=(width, width))
        self.before_mlp = LayerNorm(weights, f"{name}.layer_norm2", config.layer_norm_eps)
        activation = config.hidden_act
        self.up = weights.linear(f"{name}.mlp.fc1", activation=activation, bias=True, shape=(inner, width))
        self.down = weights.linear(f"{name}.mlp.fc2", bias=True, shape=(width, inner))


class Tower(qwen.WholeTileTower):
    def __init__(self, config: Any, weights: Weights) -> None:
        own, width = config.vision_config, config.vision_config.hidden_size
        qwen_names = {"num_heads": own.num_attention_heads, "out_hidden_size": config.text_config.hidden_size}
        vision = SimpleNamespace(**own.to_dict() | qwen_names)
        super().__init__(vision, weights)
        kernel, side = (width, 3, self.patch, self.patch), vision.image_size // self.patch
        self.embed = weights.linear("tower.embeddings.patch_embedding", bias=True, shape=kernel)
        self.positions = weights.tensor("tower.embeddings.position_embedding.weight", (side**2, width))
        self.blocks = [Block(vision, weights, index) for index in range(vision.num_hidden_layers)]
        self.norm = LayerNorm(weights, "tower.post_layernorm", vision.layer_norm_eps)
        norm = LayerNorm(weights, "projector.pre_norm", 1e-5)
        self.merger = qwen.Merger(vision, weights, norm, "projector.linear_1", "projector.linear_2")
        weights.skip("tower.embeddings.packing_position_embedding.", "tower.head.")

    def embed_patches(self, tiles: Sequence[Tensor], grids: Sequence[Grid], order: Tensor) -> Tensor:
        positions = resized_positions(self.positions, grids, "bilinear")
        return (self.embed(patches(tiles, self.patch)) + positions)[order]

    def merge_patches(self, x: Tensor) -> Tensor:
        return self.merger(self.norm(x))
