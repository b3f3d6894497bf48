"""What the gateway loads of a model: its config, tokenizer, template and image preprocessing."""

from dataclasses import dataclass

from chiasm_core.checkpoint import deepstack_sets
from chiasm_core.checkpoint.adapters import Adapter, open_adapters
from chiasm_core.families.geometry import Geometry
from chiasm_core.families.video import VideoForm, load_video_form
from chiasm_core.loader import open_checkpoint
from chiasm_core.settings import Api
from chiasm_gateway.media.geometries import Geometries
from chiasm_gateway.prompt.prompter import Prompter, load_prompter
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
    adapters: dict[str, Adapter]  # by name
    generation_config: GenerationConfig

    @property
    def geometry(self) -> Geometry:
        return self.geometries.own


def load_model(settings: Api) -> Model:
    checkpoint = open_checkpoint(settings)
    geometries = Geometries(checkpoint, settings.mm_processor_kwargs)
    model = Model(
        checkpoint.fingerprint,
        checkpoint.context(settings.max_model_len),
        checkpoint.config.text_config.vocab_size,
        checkpoint.config.text_config.hidden_size * (1 + deepstack_sets(checkpoint.config)),
        geometries,
        load_video_form(checkpoint),
        load_prompter(checkpoint, geometries.own, settings.chat_template),
        {adapter.name: adapter for adapter in open_adapters(settings.lora)},
        read_generation_config(checkpoint) if settings.generation_config == "auto" else GenerationConfig(),
    )
    checkpoint.check_unchanged()
    return model
