"""The fields that every generating route takes, and their translation into the pipeline's request."""

import secrets
from functools import cache
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    AliasChoices,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from chiasm_core.errors import RequestError
from chiasm_core.protocol.messages import SamplingParams
from chiasm_gateway.api.common.constraints import ConstraintFields
from chiasm_gateway.api.common.fields import Fields, check_limit, or_string
from chiasm_gateway.api.common.parts import VideoDefaults, VideoFields
from chiasm_gateway.api.common.peers import check_unknown_fields
from chiasm_gateway.api.common.reasoning import ReasoningFields
from chiasm_gateway.api.common.tools import ToolChoice
from chiasm_gateway.conversation import (
    UNLIMITED,
    Attachment,
    Chat,
    Constraint,
    Ending,
    Message,
    Schema,
    TemplateOptions,
    Tool,
)

MAX_TOP_LOGPROBS = 20
MAX_NGRAM_WINDOW = 1024  # tokens, which every step scans
# The fields that have the same name in SamplingParams
SAMPLERS = ("temperature", "top_p", "top_k", "min_p", "min_tokens")
PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias")
VIDEO_KWARGS = {*VideoFields.model_fields, "max_frames", "do_sample_frames"}  # in mm_processor_kwargs


def check_stops(value: list[str], info: ValidationInfo) -> list[str]:
    check_limit("max_stop_strings", len(value), "stop strings", info)
    check_limit("max_stop_length", max(map(len, value), default=0), "characters", info)
    return list(filter(None, value))


StopStrings = Annotated[list[str], or_string(list[str], lambda text: [text]), AfterValidator(check_stops)]


@cache
def field_names(body: type[Fields]) -> set[str]:
    """Every name under which a body takes one of its fields."""
    aliases = [field.validation_alias for field in body.model_fields.values()]
    others = [name for alias in aliases if isinstance(alias, AliasChoices) for name in alias.choices]
    return {*body.model_fields, *map(str, others)}


class NgramFields(Fields):
    """The `vllm_xargs` of the logits processor that vLLM serves DeepSeek-OCR with. No others are taken."""

    model_config = ConfigDict(extra="forbid")

    size: int | None = Field(None, ge=0, le=MAX_NGRAM_WINDOW, validation_alias="ngram_size")  # 0: no ban
    window: int | None = Field(None, ge=1, le=MAX_NGRAM_WINDOW, validation_alias="window_size")
    exempt: list[int] | None = Field(None, max_length=256, validation_alias="whitelist_token_ids")


class Generation(ConstraintFields, ReasoningFields, VideoDefaults):
    model: str | None = None
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1, le=UNLIMITED)
    min_p: float = Field(0, ge=0, le=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float = Field(
        1, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({})
    seed: int = -1  # a random seed, as in vLLM and llama.cpp
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_output_tokens: int | None = Field(
        None, ge=1, validation_alias=AliasChoices("max_output_tokens", "max_new_tokens")
    )
    n_predict: int = Field(-1, ge=-2, validation_alias=AliasChoices("n_predict", "num_predict"))
    min_tokens: int = Field(
        0, ge=0, le=UNLIMITED, validation_alias=AliasChoices("min_tokens", "min_new_tokens")
    )
    allowed_token_ids: list[int] = Field([])
    bad_words: list[Annotated[str, Field(max_length=256)]] = Field([], max_length=1024)
    vllm_xargs: NgramFields = NgramFields()
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    stop: StopStrings = Field([], validation_alias=AliasChoices("stop", "stop_sequences"))
    stop_token_ids: list[int] = Field([], max_length=256)
    include_stop_str_in_output: bool = False
    stream: bool = False
    parallel_tool_calls: bool = True
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: str = Field("", max_length=1024)
    max_tiles: int | None = Field(None, ge=1)
    keep_images: int | None = Field(None, ge=1)
    mm_processor_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _take_pairs(cls, value: Any) -> Any:
        """llama.cpp also takes `logit_bias` as a list of pairs, where `false` bans a token."""
        if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
            value = {str(token): bias for token, bias in value}
        if isinstance(value, dict):
            return {token: -100 if bias is False else bias for token, bias in value.items()}
        return value

    @model_validator(mode="before")
    @classmethod
    def _check_unknown_fields(cls, value: Any) -> Any:
        if isinstance(value, dict):
            check_unknown_fields(value, field_names(cls))
            if value.get("repeat_last_n") == 0:  # llama.cpp's way to turn its penalty off
                return {name: field for name, field in value.items() if name != "repeat_penalty"}
        return value

    @property
    def output_limit(self) -> int:
        """The most tokens that the answer may have, under whichever API's name the request gives that."""
        named = self.max_completion_tokens or self.max_output_tokens or self.max_tokens
        return self.n_predict if self.n_predict > 0 else UNLIMITED if named is None else named

    def build_chat(
        self,
        messages: list[Message[Attachment]],
        tools: list[Tool] | None = None,
        choice: ToolChoice = ToolChoice(),  # noqa: B008 - it is frozen
        schema: Schema | None = None,
        logprobs: bool = False,
    ) -> Chat:
        """The pipeline's request. The arguments are what each API has its own format for."""
        constraint, kwargs = self.constraint(schema), self.mm_processor_kwargs
        return Chat(
            messages,
            self._sampling(logprobs),
            model=self.model or "",
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt,
            max_tiles=self.max_tiles,
            schema=constraint if isinstance(constraint, Schema) else None,
            constraint=constraint if isinstance(constraint, Constraint) else None,
            tools=choice.select(tools or []),
            must_call=choice.must_call,
            parallel_calls=self.parallel_tool_calls and choice.mode != "function",
            skip_special_tokens=self.skip_special_tokens,
            options=TemplateOptions(self.template_kwargs(), self.effort, self._ending(messages)),
            include_stop=self.include_stop_str_in_output,
            bad_words=self.bad_words,
            ngram_ban=self.vllm_xargs.model_dump(exclude_none=True),
            prompt_logprobs=self.prompt_logprobs,
            processor_kwargs={k: v for k, v in kwargs.items() if k not in VIDEO_KWARGS and v is not None},
            video=self.video_options(),
            keep_images=self.keep_images,
            thinking_budget=self.thinking_budget,
            budget_message=self.reasoning_budget_message,
        )

    def _sampling(self, logprobs: bool) -> SamplingParams:
        if self.n_predict == 0:
            raise RequestError("an answer has at least one token. For no limit, send -1.", "n_predict")
        if self.min_tokens > self.output_limit:
            raise RequestError(
                f"this is above the answer's limit of {self.output_limit} tokens.", "min_tokens"
            )
        return SamplingParams(
            max_tokens=self.output_limit,
            stop_tokens=self.stop_token_ids,
            allowed_tokens=self.allowed_token_ids,
            seed=secrets.randbits(63) if self.seed == -1 else self.seed % 2**63,
            top_logprobs=self.top_logprobs if logprobs else None,
            **{name: getattr(self, name) for name in (*SAMPLERS, *PENALTIES)},
        )

    def _ending(self, messages: list[Message[Attachment]]) -> Ending:
        if not self.continue_final_message:
            return "closed" if self.add_generation_prompt is False else "new_turn"
        if self.add_generation_prompt:
            raise RequestError("needs `add_generation_prompt` to be false.", "continue_final_message")
        if not messages or messages[-1].role != "assistant" or messages[-1].calls:
            reason = "the last message must be the assistant's, with no tool calls."
            raise RequestError(reason, "continue_final_message")
        return "open"
