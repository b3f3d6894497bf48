"""One worker's shard of the model, which is itself a model, only narrower and with fewer layers."""

from dataclasses import dataclass, replace

from chiasm_core.compute.weights import EMBEDDING, HEAD, Shard
from chiasm_decoder.model.shapes import Architecture, AttentionShape, DeltaNetShape
from chiasm_decoder.parallel.sizes import divided

# Each mixer and MLP is split by columns and then by rows, so one all-reduce at its end joins the shards.
COLUMN_PARALLEL = {
    *("q_proj", "gate_proj", "up_proj", "gate_up_proj"),
    *("in_proj_z", "in_proj_a", "in_proj_b", "A_log", "dt_bias"),
}
ROW_PARALLEL = {"o_proj", "out_proj", "down_proj"}


@dataclass(frozen=True)
class Partition:
    whole: Architecture
    tensor_size: int  # workers in a stage
    pipeline_size: int  # stages
    rank: int  # stage * tensor_size + the worker's rank within its stage

    @property
    def world_size(self) -> int:
        return self.tensor_size * self.pipeline_size

    @property
    def stage(self) -> int:
        return self.rank // self.tensor_size

    @property
    def own_layers(self) -> range:
        return Shard(0, self.stage, self.pipeline_size).within(len(self.whole.layers))

    @property
    def other_stages_layers(self) -> list[str]:
        return [f"text.layers.{n}." for n in range(len(self.whole.layers)) if n not in self.own_layers]

    def vocab_shard(self, rank: int) -> range:
        """All workers share the embedding and the head, so that no stage is heavier than another."""
        return Shard(0, rank, self.world_size).within(self.whole.vocabulary)

    @property
    def shape(self) -> Architecture:
        return replace(
            self.whole,
            layers=[divided(self.whole.layers[n], self.tensor_size) for n in self.own_layers],
            first_layer=self.own_layers.start,
            vocab_shard=self.vocab_shard(self.rank),
            last_stage=self.stage == self.pipeline_size - 1,
        )

    def shard(self, name: str) -> Shard:
        if name in (EMBEDDING, HEAD) or name.startswith((f"{EMBEDDING}.", f"{HEAD}.")):
            return Shard(0, self.rank, self.world_size)
        if not name.startswith("text.layers."):
            return Shard()
        _, _, number, *words = name.split(".")
        if int(number) not in self.own_layers or words[0] == "ple":  # each worker has the n-gram embeddings
            return Shard()
        layer = self.whole.layers[int(number)]
        mixer, feed_forward = layer.mixer, layer.feed_forward
        index, parts = self.rank % self.tensor_size, self.tensor_size
        if isinstance(mixer, AttentionShape) and {"k_proj", "v_proj"} & set(words):
            holders = min(parts, mixer.kv_heads)
            return Shard(0, index * holders // parts, holders)
        if isinstance(mixer, DeltaNetShape) and {"in_proj_qkv", "conv1d"} & set(words):
            keys, values = mixer.key_heads * mixer.key_dim, mixer.value_heads * mixer.value_dim
            return Shard(0, index, parts, sections=(keys, keys, values))
        if words[:2] == ["mlp", "gate_up_proj"]:
            return Shard(0, index, parts, sections=(feed_forward.inner_width,) * 2)
        if COLUMN_PARALLEL & set(words):
            return Shard(0, index, parts)
        return Shard(1, index, parts) if ROW_PARALLEL & set(words) else Shard()
