"""Which numbers of workers a model can be divided among."""

from typing import Any

from chiasm_core.errors import SetupError


def check_divides(text: Any, tensor: int, pipeline: int) -> None:
    """`text` is transformers' config. With fewer KV heads than workers, several workers hold each."""
    heads, kv_heads, inner = text.num_attention_heads, text.num_key_value_heads, text.intermediate_size
    sizes = [
        n for n in range(1, heads + 1) if not (heads % n or inner % n or (kv_heads % n and n % kv_heads))
    ]
    if tensor not in sizes:
        raise SetupError(
            f"--tensor-parallel-size {tensor} does not divide the model's {heads} heads, {kv_heads} KV heads "
            f"and MLP of {inner}. These sizes do: {', '.join(map(str, sizes))}."
        )
    layers = text.num_hidden_layers
    if layers % pipeline:
        stages = ", ".join(str(n) for n in range(1, layers + 1) if layers % n == 0)
        raise SetupError(
            f"--pipeline-parallel-size {pipeline} does not divide the model's {layers} layers. "
            f"These sizes do: {stages}."
        )
