"""Weights for --load-format dummy. Each is seeded by its name, so all replicas get the same."""

import math
import zlib
from copy import deepcopy

import torch
from torch import Tensor

from chiasm_core.checkpoint import Checkpoint, plain_name, text_config_of
from chiasm_core.checkpoint.stored import Stored
from chiasm_core.errors import SetupError

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
# Copying is much faster than generating random numbers, so a large weight repeats with this period.
# It is a prime larger than any vocabulary, so that no two rows of a matrix are the same.
PERIOD = 300_007


def implied_weights(checkpoint: Checkpoint) -> list[Stored]:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    config = checkpoint.config
    names = {dtype: name for name, dtype in DTYPES.items()}
    dtype = names.get(config.dtype or text_config_of(config).dtype, "F32")
    auto = AutoModelForCausalLM if text_config_of(config) is config else AutoModelForImageTextToText
    try:
        with torch.device("meta"):
            model = auto.from_config(deepcopy(config))
    except Exception as error:
        raise SetupError(f"transformers cannot build the model of {checkpoint.name}: {error}") from error
    # A tied head is left out, unless the checkpoint lists one of its own, as InternVL's do.
    listed = map(plain_name, checkpoint.read("model.safetensors.index.json").get("weight_map", {}))
    tied = {*model.all_tied_weights_keys} if "text.lm_head.weight" not in listed else set()
    shapes = {name: tuple(weight.shape) for name, weight in model.state_dict().items() if name not in tied}
    if outputs := checkpoint.pooling and checkpoint.pooling.projection:
        width = config.get_text_config().hidden_size
        shapes |= {"custom_text_proj.weight": (outputs, width), "custom_text_proj.bias": (outputs,)}
    return [Stored(None, name, shape, dtype) for name, shape in shapes.items()]


def random_weight(stored: Stored) -> Tensor:
    """A matrix preserves its input's variance, scales are near 1, clamps are far off, and biases near 0."""
    shape, count = stored.shape, math.prod(stored.shape)
    generator = torch.Generator().manual_seed(zlib.crc32(stored.name.encode()))
    values = torch.rand(min(count, PERIOD), generator=generator).sub_(0.5).mul_(12**0.5)  # of variance 1
    of_layer = stored.name.endswith(".weight")  # or else a bias, or a stack of experts
    if len(shape) > 1:
        values /= math.sqrt(math.prod(shape[1:]) if of_layer else shape[-1])
    elif stored.name.endswith(("_min", "_max")):
        values += 1e4 if stored.name.endswith("_max") else -1e4
    else:
        values = 0.02 * values + stored.name.endswith((".weight", "scale", "scalar"))
    return values.to(DTYPES[stored.dtype]).repeat(math.ceil(count / PERIOD))[:count].view(shape)
