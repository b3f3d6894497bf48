"""How a model's layers divide among workers, and which numbers of workers they allow."""

from dataclasses import replace
from typing import Any

from chiasm_core.errors import SetupError
from chiasm_decoder.model.architecture import read_text_model
from chiasm_decoder.model.shapes import AttentionShape, DeltaNetShape, DenseShape, ExpertsShape, LayerShape

KV_HEADS = "KV heads"  # with fewer of them than workers, several workers hold each

# The fields that tensor parallelism divides, and what each counts.
DIVIDED: dict[type, dict[str, str]] = {
    AttentionShape: {"heads": "heads", "kv_heads": KV_HEADS},
    DeltaNetShape: {"key_heads": "delta-net key heads", "value_heads": "delta-net value heads"},
    DenseShape: {"inner_width": "MLP columns"},
    ExpertsShape: {"inner_width": "columns of an expert", "shared_width": "columns of the shared expert"},
}


def divided(layer: LayerShape, workers: int) -> LayerShape:
    """One tensor-parallel worker's shard of a layer."""

    def narrower(whole: Any) -> Any:
        return replace(whole, **{name: -(-getattr(whole, name) // workers) for name in DIVIDED[type(whole)]})

    return LayerShape(*(part and narrower(part) for part in vars(layer).values()))


def check_divides(text: Any, tensor: int, pipeline: int) -> None:
    """Refuses parallel sizes that do not divide the model. `text` is transformers' text config."""
    shape = read_text_model(text)
    parts = [part for layer in shape.layers for part in vars(layer).values() if part]
    found = ((getattr(part, name), what) for part in parts for name, what in DIVIDED[type(part)].items())
    counts = [(count, what) for count, what in dict.fromkeys(found) if count]

    def allows(workers: int) -> bool:
        return all(n % workers == 0 or (what == KV_HEADS and workers % n == 0) for n, what in counts)

    if not allows(tensor):
        *others, last = (f"{count} {what}" for count, what in counts)
        sizes = ", ".join(str(n) for n in range(1, max(counts)[0] + 1) if allows(n))
        raise SetupError(
            f"--tensor-parallel-size {tensor} does not divide the model's {', '.join(others)} and {last}. "
            f"These sizes do: {sizes}."
        )
    if pipeline > 1 and (shape.per_layer_inputs or shape.layers[-1].shares_kv):
        raise SetupError(
            "--pipeline-parallel-size cannot divide a model with per-layer embeddings or shared keys and "
            "values, since its late layers read what its early ones hold. See --tensor-parallel-size."
        )
    if pipeline > 1 and shape.residual_streams:
        raise SetupError(
            "--pipeline-parallel-size does not support a model with several residual streams. "
            "See --tensor-parallel-size."
        )
    depth = len(shape.layers)
    if depth % pipeline:
        stages = ", ".join(str(n) for n in range(1, depth + 1) if depth % n == 0)
        raise SetupError(
            f"--pipeline-parallel-size {pipeline} does not divide the model's {depth} layers. "
            f"These sizes do: {stages}."
        )
