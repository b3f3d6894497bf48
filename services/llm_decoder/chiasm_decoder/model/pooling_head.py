"""Loads the linear layer that an embedding or reranking model has in place of the LM head."""

from copy import copy

from torch import Tensor

from chiasm_core.checkpoint.pooling import PROJECTION, PoolerConfig
from chiasm_core.compute.linear import Linear
from chiasm_core.compute.weights import EMBEDDING, HEAD, Weights
from chiasm_core.errors import SetupError
from chiasm_decoder.model.loading import check_shape
from chiasm_decoder.model.shapes import Architecture


def load_pooling_head(config: PoolerConfig, shape: Architecture, weights: Weights) -> Linear | None:
    """None if the hidden states are pooled as they are. Call it before the embedding table is taken.

    It is small, so every worker holds all of it.
    """
    if config.bidirectional and any(group.window for group in shape.kv_cache_groups):
        raise SetupError("A model with sliding windows and `is_causal` false is not supported.")
    head = None
    if config.projection:
        head = check_shape(weights.linear(PROJECTION, bias=True), PROJECTION, shape.width, config.projection)
    elif config.score_tokens:
        head = Linear(weights.backend, lm_head_rows(config.score_tokens, shape, weights))
    weights.skip(f"{HEAD}.")
    return head


def lm_head_rows(tokens: tuple[int, ...], shape: Architecture, weights: Weights) -> Tensor:
    if not all(0 <= token < shape.vocabulary for token in tokens):
        raise SetupError(f"The reranker's tokens {tokens} are not among the model's {shape.vocabulary}.")
    untaken = copy(weights)  # a tied head is the embedding table, which the model takes afterwards
    untaken.left = dict(weights.left)
    name = HEAD if f"{HEAD}.weight" in weights or not shape.tied else EMBEDDING
    head = untaken.matrix(name, (shape.vocabulary, shape.width))
    return (head if isinstance(head, Tensor) else head.dequantised())[list(tokens)]
