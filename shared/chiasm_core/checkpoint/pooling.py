"""Reads what an embedding or reranking checkpoint says about its pooling and its prompt.

config.json calls most of these models generative. sentence-transformers' files tell them apart, and for late
interaction, the name of colpali-engine's class does.
"""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from chiasm_core.errors import SetupError
from chiasm_core.protocol.messages import PoolingMethod

if TYPE_CHECKING:
    from chiasm_core.checkpoint import Checkpoint

Runner = Literal["auto", "generate", "pooling"]
# vLLM's names: text, a vector for each input, a vector for each token, and a cross-encoder's score.
Task = Literal["generate", "embed", "token_embed", "score"]

PROJECTION = "text.projection"  # the plain name of a late-interaction model's last layer
METHODS: dict[str, PoolingMethod] = {"lasttoken": "last", "mean": "mean", "mean_tokens": "mean"}
# For a text model whose prompt is a plain prefix.
CONCATENATION = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
# A page has a fixed frame and caption. A query is padded with ten tokens, whose vectors count as its own.
LATE_INTERACTION_TEMPLATE = """\
{%- set parts = messages | map(attribute='content') | sum(start=[]) -%}
{%- set text = parts | selectattr('type', 'eq', 'text') | map(attribute='text') | join -%}
{%- set images = parts | rejectattr('type', 'eq', 'text') | list -%}
{%- if not images -%}
  {{- text + (PADDING * 10 if messages[-1].role != 'document' else '') -}}
{%- else -%}
  {{- BEFORE -}}
  {%- for part in images -%}{{- VIDEO if part.type == 'video' else IMAGE -}}{%- endfor -%}
  {{- (text or 'Describe the image.') + AFTER -}}
{%- endif -%}
"""
QWEN_WORDS = {
    "BEFORE": "<|im_start|>user\n",
    "IMAGE": "<|vision_start|><|image_pad|><|vision_end|>",
    "VIDEO": "<|vision_start|><|video_pad|><|vision_end|>",
    "AFTER": "<|im_end|><|endoftext|>",
    "PADDING": "<|endoftext|>",
}
SMOLVLM_WORDS = {
    "BEFORE": "<|im_start|>User:",
    "IMAGE": "<image>",
    "AFTER": "<end_of_utterance>\nAssistant:",
    "PADDING": "<end_of_utterance>",
}
# By colpali-engine's class: the words of the template above, and the width of the projection.
LATE_INTERACTION = {
    "ColIdefics3": (SMOLVLM_WORDS, 128),
    "ColQwen2_5": (QWEN_WORDS, 128),
    "ColQwen3": (QWEN_WORDS, 320),
    "ColQwen3_5": (QWEN_WORDS, 128),
}


@dataclass(frozen=True)
class PoolerConfig:
    task: Task
    method: PoolingMethod = "last"
    normalize: bool = True
    bidirectional: bool = False  # every token of a prompt attends to every other
    projection: int = 0  # the outputs of a linear layer that follows the final norm, if there is one
    # A cross-encoder's score is the first token's logit, less the second's if there is one.
    score_tokens: tuple[int, ...] = ()
    template: str | None = None  # in place of the chat template
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = False
    add_special_tokens: bool | None = None  # None is as in a chat
    prompts: dict[str, str] = field(default_factory=dict)  # instructions, by sentence-transformers' names
    default_prompt: str = ""
    converted: bool = False  # a generative model under --runner pooling, which keeps its chat prompt


def read_pooler_config(checkpoint: "Checkpoint", runner: Runner) -> PoolerConfig | None:
    """None for a model that generates text."""
    if runner == "generate":
        return None
    try:
        config = late_interaction(checkpoint) or sentence_transformer(checkpoint)
    except (AttributeError, KeyError, TypeError) as error:
        raise SetupError(
            f"The sentence-transformers files of {checkpoint.name} are malformed: {error!r}."
        ) from error
    if not config and runner == "pooling":
        config = PoolerConfig("embed", add_generation_prompt=True, converted=True)
    levels = checkpoint.description, checkpoint.description.get("text_config") or {}
    return config and replace(config, bidirectional=any(x.get("is_causal") is False for x in levels))


def late_interaction(checkpoint: "Checkpoint") -> PoolerConfig | None:
    description = checkpoint.description
    if not (name := next((x for x in description.get("architectures") or () if x in LATE_INTERACTION), None)):
        return None
    words, width = LATE_INTERACTION[name]
    return PoolerConfig(
        "token_embed",
        "all",
        projection=description.get("dim", width) if name == "ColQwen3_5" else width,
        template=LATE_INTERACTION_TEMPLATE,
        template_kwargs=words,
    )


def sentence_transformer(checkpoint: "Checkpoint") -> PoolerConfig | None:
    if not (modules := checkpoint.read_json("modules.json")):
        return None
    steps = [module["type"].rpartition(".")[2] for module in modules]
    if steps not in (
        ["Transformer", "Pooling"],
        ["Transformer", "Pooling", "Normalize"],
        ["Transformer", "LogitScore"],
    ):
        raise unsupported(checkpoint, f"the modules {', '.join(steps)}")
    if not (settings := checkpoint.read(file := f"{modules[1]['path']}/config.json")):
        raise SetupError(f"The model {checkpoint.name} has no {file}, which its modules.json names.")
    if steps[1] == "LogitScore":
        tokens = settings["true_token_id"], settings.get("false_token_id")
        config = PoolerConfig("score", score_tokens=tuple(token for token in tokens if token is not None))
    else:
        config = PoolerConfig("embed", pooling_method(checkpoint, settings), normalize="Normalize" in steps)
    config = with_prompt(checkpoint, config)
    if config.method == "mean" and config.template == CONCATENATION and not settings.get("include_prompt", 1):
        raise unsupported(checkpoint, "a mean that leaves out the prompt (include_prompt)")
    return config


def pooling_method(checkpoint: "Checkpoint", settings: dict[str, Any]) -> PoolingMethod:
    """Older files have a flag for each mode, such as `pooling_mode_lasttoken`."""
    flagged = [key.removeprefix("pooling_mode_") for key in settings if "mode_" in key and settings[key]]
    modes = settings.get("pooling_mode") or flagged or "mean"
    if (mode := modes if isinstance(modes, str) else " and ".join(modes)) not in METHODS:
        raise unsupported(checkpoint, f"the pooling mode {mode}")
    return METHODS[mode]


def with_prompt(checkpoint: "Checkpoint", config: PoolerConfig) -> PoolerConfig:
    model = checkpoint.read("config_sentence_transformers.json")
    prompts = {name: text for name, text in (model.get("prompts") or {}).items() if text}
    config = replace(
        config, prompts=prompts, default_prompt=prompts.get(model.get("default_prompt_name"), "")
    )
    if "message" not in checkpoint.read("sentence_bert_config.json").get("modality_config", ()):
        if config.task == "score":
            raise unsupported(checkpoint, "no chat template for a query and a document")
        return replace(config, template=CONCATENATION, add_special_tokens=True)
    kwargs = checkpoint.processing_kwargs("chat_template")
    template = kwargs.pop("chat_template", None)
    if template and "{" not in template:  # the name of a template, and not its source
        file = (
            "chat_template.jinja" if template == "default" else f"additional_chat_templates/{template}.jinja"
        )
        if not checkpoint.has(file):
            raise SetupError(f"The model {checkpoint.name} has no {file}, which its settings name.")
        template = (checkpoint.folder / file).read_text("utf-8-sig")
    return replace(
        config,
        template=template,
        add_generation_prompt=bool(kwargs.pop("add_generation_prompt", False)),
        template_kwargs=kwargs,
    )


def unsupported(checkpoint: "Checkpoint", what: str) -> SetupError:
    return SetupError(
        f"The sentence-transformers model {checkpoint.name} has {what}, which is not supported. Chiasm "
        "serves last-token and mean pooling, rerankers with a LogitScore module, and "
        f"{', '.join(LATE_INTERACTION)}."
    )
