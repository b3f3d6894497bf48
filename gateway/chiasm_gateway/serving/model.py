"""What the gateway loads of a model: its config, tokenizer, template and image preprocessing."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from chiasm_core.checkpoint import deepstack_sets, text_config_of
from chiasm_core.checkpoint.adapters import Adapter, open_adapters
from chiasm_core.checkpoint.pooling import PoolerConfig, Task
from chiasm_core.errors import RequestError, SetupError
from chiasm_core.families import Family, family_of
from chiasm_core.families.geometry import Geometry
from chiasm_core.families.video import VideoForm, load_video_form
from chiasm_core.loader import open_checkpoint
from chiasm_core.protocol.messages import NgramBan
from chiasm_core.settings import Api
from chiasm_gateway.conversation import Message, TemplateOptions
from chiasm_gateway.media.geometries import Geometries
from chiasm_gateway.prompt.pooling import load_task_prompter
from chiasm_gateway.prompt.prompter import Prompter
from chiasm_gateway.serving.adapter_store import LoadedAdapter
from chiasm_gateway.serving.generation_config import GenerationConfig, read_generation_config


@dataclass(frozen=True)
class Model:
    fingerprint: str
    context: int
    vocabulary: int
    embedding_width: int
    geometries: Geometries
    video: VideoForm
    prompter: Prompter
    adapters: Mapping[str, Adapter | LoadedAdapter]  # by name
    generation_config: GenerationConfig
    root: str  # its name on the Hub, or its folder's own name
    architecture: str
    takes_images: bool  # a text-only model has no encoders
    pooling: PoolerConfig | None  # set if it embeds or reranks
    hidden_width: int
    ngram_ban: NgramBan | None  # for requests that do not set one

    @property
    def task(self) -> Task:
        return self.pooling.task if self.pooling else "generate"

    @property
    def geometry(self) -> Geometry:
        return self.geometries.own


def load_model(settings: Api) -> Model:
    checkpoint = open_checkpoint(settings)
    geometries = Geometries(checkpoint, settings.mm_processor_kwargs)
    text = text_config_of(checkpoint.config)
    prompter = load_task_prompter(checkpoint, geometries.own, settings.chat_template)
    model = Model(
        checkpoint.fingerprint,
        checkpoint.context(settings.max_model_len),
        text.vocab_size,
        text.hidden_size * (1 + deepstack_sets(checkpoint.config)),
        geometries,
        load_video_form(checkpoint),
        prompter,
        {adapter.name: adapter for adapter in open_adapters(settings.lora)},
        read_generation_config(checkpoint, settings),
        checkpoint.name if checkpoint.commit else Path(checkpoint.name).expanduser().resolve().name,
        (checkpoint.description.get("architectures") or [checkpoint.model_type])[0],
        bool(family_of(checkpoint).tower),
        checkpoint.pooling,
        text.hidden_size,
        default_ngram_ban(family_of(checkpoint), prompter),
    )
    check_template_kwargs(model, settings.default_chat_template_kwargs)
    checkpoint.check_unchanged()
    return model


def default_ngram_ban(family: Family, prompter: Prompter) -> NgramBan | None:
    spellings = [prompter.tokenize(word, False) for word in family.repeatable_tokens]
    exempt = [tokens[0] for tokens in spellings if len(tokens) == 1]
    return family.ngram_ban and replace(family.ngram_ban, exempt=exempt)


def check_template_kwargs(model: Model, kwargs: dict[str, Any]) -> None:
    """Refuses at start the --default-chat-template-kwargs that would make every request fail."""
    flag = "--default-chat-template-kwargs"
    if not isinstance(kwargs.get("enable_thinking", False), bool):  # a template would take "false" as true
        raise SetupError(f"{flag}: enable_thinking must be true or false, without quotes.")
    try:
        if kwargs and not model.pooling:
            model.prompter.encode([Message("user", ["Hello"])], model.context, (), TemplateOptions(kwargs))
    except RequestError as error:
        raise SetupError(f"{flag}: {error}") from None
