"""What the bodies of all routes that run the model have in common."""

import secrets
from dataclasses import replace
from functools import cache
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from chiasm_core.errors import RequestError
from chiasm_core.protocol.messages import SamplingParams
from chiasm_gateway.api.common.constraints import ConstraintFields
from chiasm_gateway.api.common.fields import or_string, within
from chiasm_gateway.api.common.parts import VideoDefaults, VideoFields
from chiasm_gateway.api.common.peers import check_others
from chiasm_gateway.api.common.reasoning import ReasoningFields
from chiasm_gateway.conversation import (
    UNLIMITED,
    Attachment,
    Chat,
    Constraint,
    Message,
    Schema,
    TemplateOptions,
    Tool,
)

MOST_TOP_LOGPROBS = 20
FOR_VIDEOS = {*VideoFields.model_fields, "max_frames", "do_sample_frames"}  # among mm_processor_kwargs


def measure_stops(value: list[str], info: ValidationInfo) -> list[str]:
    within("max_stop_strings", len(value), "stop strings", info)
    within("max_stop_length", max(map(len, value), default=0), "characters", info)
    return list(filter(None, value))


StopStrings = Annotated[list[str], or_string(list[str], lambda text: [text]), AfterValidator(measure_stops)]


@cache
def field_names(body: type[BaseModel]) -> set[str]:
    """Every name under which a body takes one of its fields."""
    aliases = [field.validation_alias for field in body.model_fields.values()]
    others = [name for alias in aliases if isinstance(alias, AliasChoices) for name in alias.choices]
    return {*body.model_fields, *map(str, others)}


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
    seed: int = -1  # as in vLLM and llama.cpp, this one is drawn at random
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
    top_logprobs: int = Field(0, ge=0, le=MOST_TOP_LOGPROBS)
    prompt_logprobs: int | None = Field(None, ge=0, le=MOST_TOP_LOGPROBS)
    stop: StopStrings = Field([], validation_alias=AliasChoices("stop", "stop_sequences"))
    stop_token_ids: list[int] = Field([], max_length=256)
    include_stop_str_in_output: bool = False
    stream: bool = False
    parallel_tool_calls: bool = True
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: str = Field("", max_length=1024)
    max_tiles: int | None = Field(None, ge=1)
    mm_processor_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _take_pairs(cls, value: Any) -> Any:
        """llama.cpp takes a list of pairs too, and bars a token with `false`."""
        if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
            value = {str(token): bias for token, bias in value}
        if isinstance(value, dict):
            return {token: -100 if bias is False else bias for token, bias in value.items()}
        return value

    @model_validator(mode="before")
    @classmethod
    def _check_others(cls, value: Any) -> Any:
        if isinstance(value, dict):
            check_others(value, field_names(cls))
            if value.get("repeat_last_n") == 0:  # llama.cpp's way to turn its penalty off
                return {name: field for name, field in value.items() if name != "repeat_penalty"}
        return value

    @property
    def output_limit(self) -> int:
        """The most tokens that the answer may have, under whichever API's name the request gives that."""
        limits = (
            max(self.n_predict, 0) or self.max_completion_tokens or self.max_output_tokens or self.max_tokens
        )
        return UNLIMITED if limits is None else limits

    def free_chat(
        self, messages: list[Message[Attachment]], logprobs: bool = False, schema: Schema | None = None
    ) -> Chat:
        """The request, but for its tools."""
        form = self.form(schema)
        return Chat(
            messages,
            self._sampling(logprobs),
            model=self.model or "",
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt,
            max_tiles=self.max_tiles,
            schema=form if isinstance(form, Schema) else None,
            constraint=form if isinstance(form, Constraint) else None,
            skip_special_tokens=self.skip_special_tokens,
            options=self._options(messages),
            include_stop=self.include_stop_str_in_output,
            bad_words=self.bad_words,
            prompt_logprobs=self.prompt_logprobs,
            processor_kwargs={
                name: value
                for name, value in self.mm_processor_kwargs.items()
                if name not in FOR_VIDEOS and value is not None
            },
            video=self.video_options(),
        )

    def with_tools(self, chat: Chat, tools: list[Tool], mode: str, names: list[str] | None) -> Chat:
        """`mode` is none, auto, required, or function for one call. `names` narrows the choice."""
        known = {tool.name for tool in tools}
        if len(known) < len(tools):
            raise RequestError("two tools have the same name.", "tools")
        if unknown := set(names or ()) - known:
            raise RequestError(f"no tool is named {min(unknown)[:128]!r}.", "tool_choice")
        offered = known if names is None else set(names)
        must_call = mode in ("required", "function")
        if must_call and not offered:
            raise RequestError("a call is required, but there is no tool to call.", "tool_choice")
        return replace(
            chat,
            tools=[tool for tool in tools if tool.name in offered and mode != "none"],
            must_call=must_call,
            parallel_calls=self.parallel_tool_calls and mode != "function",
        )

    def _sampling(self, logprobs: bool) -> SamplingParams:
        if self.n_predict == 0:
            raise RequestError("an answer has at least one token. For no limit, send -1.", "n_predict")
        most = self.output_limit
        if self.min_tokens > most:
            raise RequestError(f"this is above the answer's limit of {most} tokens.", "min_tokens")
        return SamplingParams(
            max_tokens=most,
            min_tokens=self.min_tokens,
            stop_tokens=self.stop_token_ids,
            allowed_tokens=self.allowed_token_ids,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self.logit_bias,
            seed=secrets.randbits(63) if self.seed == -1 else self.seed % 2**63,
            top_logprobs=self.top_logprobs if logprobs else None,
        )

    def _options(self, messages: list[Message[Attachment]]) -> TemplateOptions:
        goes_on = self.continue_final_message
        if goes_on and self.add_generation_prompt:
            raise RequestError("needs `add_generation_prompt` to be false.", "continue_final_message")
        if goes_on and not (messages and messages[-1].role == "assistant" and not messages[-1].calls):
            raise RequestError(
                "the last message must be the assistant's, with no tool calls.", "continue_final_message"
            )
        kwargs, effort = self.template_kwargs(), self.effort
        if goes_on:
            return TemplateOptions(kwargs, effort, "open")
        return TemplateOptions(
            kwargs, effort, "closed" if self.add_generation_prompt is False else "new_turn"
        )
