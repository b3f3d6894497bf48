"""Estimates the working memory of a GPU's largest step from the model's shape, without torch.

The start sets aside this much, or what it measures if that is more. So `chiasm inspect`, which cannot
measure, gives the start's own figures. Tests on a simulated GPU keep it above what published models need.
"""

from chiasm_decoder.cache.blocks import blocks_for
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.shapes import Architecture, AttentionShape, DeltaNetShape, DenseShape, ExpertsShape

GRAPH_TOKENS = 512  # of the largest CUDA graph, whose activations have a pool of their own
GRAPH_ROWS = 5 * GRAPH_TOKENS  # the tokens of all the graphs for prefill, each of which keeps its inputs
FLASH_HEAD_DIM = 256  # the largest that FlashAttention takes
INDEXER_BYTES = 2**28  # the scores and copies of keys with which sparse attention selects
SAMPLER_BYTES = 40  # for each logit, with penalties, a bias and log-probabilities


def activations(part: AttentionShape | DeltaNetShape | DenseShape | ExpertsShape, width: int) -> int:
    """How many values one token has in a mixer or a feed-forward, at its peak."""
    match part:
        case AttentionShape():
            return 6 * (part.heads + part.kv_heads) * part.head_dim
        case DeltaNetShape():
            return part.projected_width + 6 * part.value_width
        case DenseShape():
            return 4 * part.inner_width
        case ExpertsShape():
            return part.chosen * (3 * part.inner_width + 2 * width)


def estimate_step_memory(shape: Architecture, itemsize: int, capacity: Capacity, quantised: bool) -> int:
    width, samples = shape.width, capacity.max_samples
    parts = {part for layer in shape.layers for part in vars(layer).values() if part}
    inputs = shape.embedding_width + (len(shape.layers) * x.width if (x := shape.per_layer_inputs) else 0)
    residual = width * (3 * shape.residual_streams.count if shape.residual_streams else 1)
    each_token = max(activations(part, width) for part in parts) + 4 * residual + 2 * inputs
    tokens = max(capacity.step_tokens, min(shape.longest_span, capacity.context)) + samples
    sampler = SAMPLER_BYTES * samples * shape.vocabulary
    if shape.indexer:  # it has no CUDA graphs, and never copies a long context's keys and values
        return max(itemsize * tokens * each_token + INDEXER_BYTES, sampler)
    # FlashAttention reads a copy of one layer's keys and values, and cuBLAS a dequantised copy of a matrix.
    copied = [
        min(capacity.context, (shape.kv_cache_groups[group].window or capacity.context) + tokens)
        * x.kv_heads
        * x.head_dim
        for group, x in shape.attention_by_group.items()
        if x.head_dim <= FLASH_HEAD_DIM
    ]
    keys = 2 * max(copied, default=0)
    matrix = (
        max((2 * x.inner_width * width for x in parts if isinstance(x, DenseShape)), default=0) * quantised
    )
    forward = itemsize * (tokens * each_token + max(keys, matrix))

    decode_rows = samples * (samples / 128 + 2)  # a graph for each power of two and each multiple of 64
    table_rows = decode_rows + min(GRAPH_ROWS, 10 * capacity.max_sequences)
    tables = 4 * table_rows * blocks_for(capacity.context) * len(shape.kv_cache_groups)
    buffers = (GRAPH_ROWS + decode_rows) * (width + shape.embedding_width)
    graphs = tables + itemsize * (GRAPH_TOKENS * each_token + matrix + buffers)
    return int(graphs + max(forward, sampler))
