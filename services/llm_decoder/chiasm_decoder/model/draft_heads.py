"""Trained draft heads, which guess the next token from the model's hidden state and the token after it.

Each is a small `TextModel` of its own behind an input projection. `runner/head_drafter.py` runs them.
"""

from copy import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from chiasm_core.checkpoint import Checkpoint, Part, plain_name, text_config_of
from chiasm_core.checkpoint.compression import Format
from chiasm_core.checkpoint.stored import Stored
from chiasm_core.compute.random_weights import implied_weights
from chiasm_core.compute.weights import Weights
from chiasm_core.errors import SetupError
from chiasm_decoder.model.architecture import read_architecture
from chiasm_decoder.model.layer import Layer
from chiasm_decoder.model.loading import load_norm
from chiasm_decoder.model.shapes import Architecture, AttentionShape
from chiasm_decoder.model.text import TextModel

MTP = "mtp"  # the value of --draft-head for the model's own head
ASSISTANTS = ("gemma4_assistant", "gemma4_unified_assistant")


@dataclass(frozen=True)
class MtpFormat:
    """Where a checkpoint keeps its multi-token prediction (MTP) layer."""

    part: Part
    prefix: str  # of the names below. {layers} stands for the model's number of layers.
    layer: str
    projection: str
    norms: tuple[str, str, str]  # of the embedding, of the hidden state, and of the layer's output
    chains_normed: bool  # the next draft token is guessed from the output after that last norm


QWEN_NORMS = ".pre_fc_norm_embedding", ".pre_fc_norm_hidden", ".norm"
QWEN_MTP = MtpFormat("draft", "mtp", ".layers.0", ".fc", QWEN_NORMS, chains_normed=True)
GLM_NORMS = ".enorm", ".hnorm", ".shared_head.norm"
GLM_MTP = MtpFormat("text", "text.layers.{layers}", "", ".eh_proj", GLM_NORMS, chains_normed=False)
# By the text config's `model_type`.
MTP_FORMATS = {"qwen3_5_text": QWEN_MTP, "qwen3_5_moe_text": QWEN_MTP, "glm_ocr_text": GLM_MTP}


class MtpHead:
    """One more attention layer, with a KV cache of its own. It shares the model's embedding and LM head."""

    def __init__(self, target: TextModel, weights: Weights, form: MtpFormat) -> None:
        shape, width = target.shape, target.shape.width
        prefix = form.prefix.format(layers=len(shape.layers))
        own = next(layer for layer in reversed(shape.layers) if isinstance(layer.mixer, AttentionShape))
        self.chains_normed = form.chains_normed
        self.projection = weights.linear(prefix + form.projection, bias=False, shape=(width, 2 * width))
        self.embedding_norm, self.hidden_norm, final_norm = (
            load_norm(shape, weights, prefix + name, width) for name in form.norms
        )
        self.model = model = copy(target)
        model.shape = replace(shape, layers=[own], deepstack=0, last_stage=False)  # so its output is unnormed
        model.layers, model.final_norm = [Layer(shape, own, weights, prefix + form.layer)], final_norm
        model.adapters = [""]

    def inputs(self, embeddings: Tensor, hidden: Tensor) -> Tensor:
        """The layer's input, from each token's embedding and the hidden state of the token before it."""
        norm = self.model.ops.norm
        both = norm(embeddings, self.embedding_norm), norm(hidden, self.hidden_norm)
        return self.projection(torch.cat(both, 1))

    def outputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """From the layer's output: the logits, and the hidden state for the next draft token."""
        normed = self.model.ops.norm(x, self.model.final_norm)
        return self.model.compute_logits(normed, None), normed if self.chains_normed else x


class AssistantHead:
    """Gemma 4's assistant: a few narrow layers that only read the model's own keys and values."""

    def __init__(self, target: TextModel, weights: Weights) -> None:
        config, width = weights.checkpoint.config, target.shape.width
        shape = read_architecture(config)
        if kv_layout(shape) != kv_layout(target.shape) or config.backbone_hidden_size != width:
            raise SetupError(f"--draft-head {weights.checkpoint.name} is the assistant of another model.")
        self.projection = weights.linear("text.pre_projection", bias=False, shape=(shape.width, 2 * width))
        self.to_target = weights.linear("text.post_projection", bias=False, shape=(width, shape.width))
        # Small assistants divide the vocabulary into clusters, and choose only within the best few.
        self.top_clusters = config.centroid_intermediate_top_k if config.use_ordered_embeddings else 0
        if self.top_clusters:
            count, name = config.num_centroids, "text.masked_embedding"
            self.centroids = weights.linear(f"{name}.centroids", bias=False, shape=(count, shape.width))
            order = weights.raw(f"{name}.token_ordering", (shape.vocabulary,), ("I64", "I32"))
            self.clusters = (order.argsort() // (shape.vocabulary // count)).to(weights.backend.device)
        self.model = TextModel(shape, weights)

    def inputs(self, embeddings: Tensor, hidden: Tensor) -> Tensor:
        return self.projection(torch.cat([embeddings, hidden], 1))

    def outputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model.compute_logits(x, None)
        if self.top_clusters:
            scores = self.centroids(x)
            best = scores.topk(self.top_clusters).indices
            is_skipped = torch.ones_like(scores, dtype=torch.bool).scatter_(1, best, False)
            logits = logits.masked_fill(is_skipped[:, self.clusters], -torch.inf)
        return logits, self.to_target(x)


DraftHead = MtpHead | AssistantHead


def kv_layout(shape: Architecture) -> tuple[int, list[tuple[int | None, int, int]]]:
    """What an assistant must have in common with its model: the vocabulary, and each KV cache group."""
    groups = sorted(shape.attention_by_group.items())
    return shape.vocabulary, [(shape.kv_cache_groups[n].window, x.kv_heads, x.head_dim) for n, x in groups]


def open_head_weights(name: str, target: TextModel, checkpoint: Checkpoint, format: Format | None) -> Weights:
    """The weights that --draft-head names, for the model of `checkpoint`. `format` quantises them."""
    if name not in (MTP, checkpoint.name):
        assistant = Checkpoint.open(name)
        if assistant.model_type not in ASSISTANTS:
            raise SetupError(f"--draft-head takes {MTP} or a Gemma 4 assistant, and {name} is neither.")
        return Weights(assistant, "text", target.backend, format)
    if form := MTP_FORMATS.get(text_config_of(checkpoint.config).model_type):
        weights = Weights(checkpoint, form.part, target.backend, format)
        prefix = form.prefix.format(layers=len(target.layers))
        weights.skip(*(name for name in weights.left if not name.startswith(f"{prefix}.")))
        weights.skip(f"{prefix}.embed_tokens.", f"{prefix}.shared_head.head.")  # the model's own are used
        if checkpoint.dummy:
            weights.left = dummy_mtp_weights(checkpoint, target.shape, form)
        if weights.left:
            return weights
    raise SetupError(
        f"{checkpoint.name} has no MTP weights for --draft-head {MTP}. Qwen3.5 to 3.8 and GLM-OCR are "
        "released with them. For Gemma 4, name its assistant."
    )


def dummy_mtp_weights(checkpoint: Checkpoint, shape: Architecture, form: MtpFormat) -> dict[str, Stored]:
    """For --load-format dummy: transformers builds no MTP layer, so it is shaped like the last layer."""
    last, prefix = f"text.layers.{len(shape.layers) - 1}.", form.prefix.format(layers=len(shape.layers))
    layer = {
        plain_name(x.name): x for x in implied_weights(checkpoint) if plain_name(x.name).startswith(last)
    }
    shapes = {f"{form.layer}.{name.removeprefix(last)}": stored.shape for name, stored in layer.items()}
    shapes |= {f"{name}.weight": (shape.width,) for name in form.norms}
    shapes[f"{form.projection}.weight"] = shape.width, 2 * shape.width
    dtype = next(iter(layer.values())).dtype
    return {prefix + name: Stored(None, prefix + name, size, dtype) for name, size in shapes.items()}


def load_draft_head(target: TextModel, weights: Weights) -> DraftHead:
    """Loads the head whose weights `open_head_weights` gave."""
    if weights.checkpoint.model_type in ASSISTANTS:
        return AssistantHead(target, weights)
    head = MtpHead(target, weights, MTP_FORMATS[text_config_of(weights.checkpoint.config).model_type])
    weights.finish()
    return head
