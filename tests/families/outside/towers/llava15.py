"""LLaVA 1.5's tower, written as docs/models.md says. It stands for a tower that a user has added."""

from chiasm_core.compute.attention import attend_within
from chiasm_core.compute.linear import Linear
from chiasm_encoder.towers.vit import Block, Embedding, LayerNorm


class OwnBlock:
    def __init__(self, config, weights, name):
        self.backend, self.heads = weights.backend, config.num_attention_heads
        self.norms = [LayerNorm(weights, f"{name}.layer_norm{n}", config.layer_norm_eps) for n in (1, 2)]
        self.qkv = weights.linear(*(f"{name}.self_attn.{x}_proj" for x in "qkv"), bias=True)
        self.out = weights.linear(f"{name}.self_attn.out_proj")
        self.up = weights.linear(f"{name}.mlp.fc1", activation=config.hidden_act)
        self.down = Linear(
            weights.backend, weights.raw(f"{name}.mlp.fc2.weight"), weights.tensor(f"{name}.mlp.fc2.bias")
        )

    def __call__(self, x, lengths):
        qkv = self.qkv(self.norms[0](x)).unflatten(1, (3, self.heads, -1))
        self.out.add_to(x, attend_within(self.backend, qkv, lengths))
        self.down.add_to(x, self.up(self.norms[1](x)))


class Tower:
    """The first two of three layers: vit.py's Block, and one built from the public parts."""

    fixed_shape = False

    def __init__(self, config, weights):
        vision, width = config.vision_config, config.text_config.hidden_size
        self.embed = Embedding(vision, weights)
        self.blocks = [Block(vision, weights, 0), OwnBlock(vision, weights, "tower.encoder.layers.1")]
        weights.skip("tower.encoder.layers.2.", "tower.post_layernorm.")
        self.up = weights.linear("multi_modal_projector.linear_1", activation="gelu", bias=True)
        self.down = weights.linear("multi_modal_projector.linear_2", shape=(width, width))

    def __call__(self, tiles):
        x, lengths = self.embed(tiles)
        for block in self.blocks:
            block(x, lengths)
        return [tile[1:] for tile in self.down(self.up(x)).split(lengths)]
