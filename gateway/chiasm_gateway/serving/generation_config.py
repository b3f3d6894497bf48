"""The checkpoint's generation_config.json. A field that changes answers is followed, or refused at start."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt, PositiveInt, ValidationError

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_core.settings import Api

# What transformers' `generate` can do and Chiasm cannot, each with the value that turns it off.
UNSUPPORTED: dict[str, float | None] = {
    "begin_suppress_tokens": 0,
    "constraints": 0,
    "dola_layers": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": 0,
    "force_words_ids": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": 0,
    "token_healing": 0,
    "top_h": 0,
    "typical_p": 1,
    "watermarking_config": 0,
}
TRANSFORMERS_MAX_LENGTH = 20  # its own default, which older versions wrote into the file


class RequestDefaults(BaseModel):
    """The fields that stand in for a request's own, under the same names and bounds."""

    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    min_p: float = Field(0, ge=0, le=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    stop: Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = Field(
        [], validation_alias="stop_strings"
    )


class GenerationConfig(RequestDefaults):
    do_sample: bool = True  # as in vLLM, a file that does not say leaves the API's temperature of 1
    max_new_tokens: PositiveInt | None = None
    min_new_tokens: NonNegativeInt | None = None
    max_length: PositiveInt = TRANSFORMERS_MAX_LENGTH  # of the prompt and the answer together
    min_length: NonNegativeInt = 0
    suppress_tokens: list[NonNegativeInt] = []
    bad_words_ids: list[Annotated[list[NonNegativeInt], Field(min_length=1)]] = []

    @property
    def request_defaults(self) -> dict[str, Any]:
        given = self.model_dump(include=set(RequestDefaults.model_fields), exclude_unset=True)
        return given if self.do_sample else given | {"temperature": 0}

    def max_tokens(self, prompt_tokens: int) -> int | None:
        """The limit of an answer whose request sets none. A prompt that is past `max_length` has no limit."""
        applies = self.max_length != TRANSFORMERS_MAX_LENGTH and self.max_length > prompt_tokens
        return self.max_new_tokens or (self.max_length - prompt_tokens if applies else None)

    def min_tokens(self, prompt_tokens: int) -> int:
        return max(0, self.min_length - prompt_tokens) if self.min_new_tokens is None else self.min_new_tokens

    def bad_words(self, eos_tokens: list[int], vocabulary: int) -> list[list[int]]:
        """The token sequences that no answer may hold. As in transformers, `bad_words_ids` bans no EOS."""
        words = [word for word in self.bad_words_ids if len(word) > 1 or word[0] not in eos_tokens]
        words += [[token] for token in self.suppress_tokens]
        return [word for word in words if max(word) < vocabulary]


def read_generation_config(checkpoint: Checkpoint, settings: Api) -> GenerationConfig:
    """The checkpoint's fields, unless --generation-config is none, under --override-generation-config."""
    overrides = settings.override_generation_config
    known = [str(field.validation_alias or name) for name, field in GenerationConfig.model_fields.items()]
    if unknown := [name for name in overrides if name not in (*known, *UNSUPPORTED)]:
        raise SetupError(
            f"--override-generation-config cannot set {unknown[0]}. It can set {', '.join(known)}."
        )
    published = checkpoint.read("generation_config.json") if settings.generation_config == "auto" else {}
    if overrides.get("temperature") is not None:
        published.pop("do_sample", None)  # or a greedy checkpoint would ignore the operator's temperature
    given = {name: value for name, value in (published | overrides).items() if value is not None}

    def refusal(name: str, reason: str) -> SetupError:
        setting = f"sets {name} to {given[name]!r:.80}. {reason}."
        if name in overrides:
            return SetupError(f"--override-generation-config {setting}")
        return SetupError(
            f"generation_config.json of {checkpoint.name} {setting} "
            "To serve the model without that file's settings, start with --generation-config none."
        )

    for name, off in UNSUPPORTED.items():
        if given.get(name, off) not in (off, []):
            raise refusal(name, "Chiasm does not support that")
    try:
        return GenerationConfig.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise refusal(str(first["loc"][0]), first["msg"]) from None
