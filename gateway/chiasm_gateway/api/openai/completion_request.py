"""The body of /v1/completions, whose prompts get no chat template."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from chiasm_core.errors import RequestError
from chiasm_gateway.api.common.fields import check_limit
from chiasm_gateway.api.common.generation import MAX_TOP_LOGPROBS, Generation
from chiasm_gateway.api.openai.chat_request import StreamOptions
from chiasm_gateway.conversation import BarePrompt, Chat

Prompt = str | list[int]


def is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(id_) is int for id_ in value))


def as_prompts(value: Any) -> Any:
    if is_prompt(value):
        return [value]
    if not (isinstance(value, list) and all(map(is_prompt, value))):
        raise ValueError("this must be a string, a list of token ids, or a list of either")
    return value


class CompletionRequest(Generation):
    prompt: Annotated[list[Prompt], BeforeValidator(as_prompts, json_schema_input_type=Prompt | list[Prompt])]
    add_special_tokens: bool = True
    max_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _limit_by_default(cls, value: Any) -> Any:
        """As in vLLM, an absent `max_tokens` is 16, and a null one is no limit."""
        if isinstance(value, dict) and not {"max_tokens", "n_predict", "num_predict"} & set(value):
            return value | {"max_tokens": 16}
        return value

    @field_validator("prompt", "n")
    @classmethod
    def _count_choices(cls, value: Any, info: ValidationInfo) -> Any:
        count = value * len(info.data.get("prompt", ())) if isinstance(value, int) else len(value)
        check_limit("max_choices", count, "choices", info)
        return value

    def chats(self) -> list[Chat]:
        """A request to the pipeline for each prompt."""
        top_counts = [self.prompt_logprobs, self.logprobs if self.echo else None]
        if self.max_tokens == 0:
            if not self.echo and self.prompt_logprobs is None:
                raise RequestError("0 needs `echo` or `prompt_logprobs`.", "max_tokens")
            top_counts.append(0)  # a decoder takes a request for 0 tokens only if it scores the prompt
        chat = self.build_chat([])
        chat = replace(
            chat,
            choices=self.n,
            sampling=replace(chat.sampling, top_logprobs=self.logprobs),
            prompt_logprobs=max((top for top in top_counts if top is not None), default=None),
            prompt_copies=self.n * len(self.prompt),
        )
        return [replace(chat, bare=BarePrompt(prompt, self.add_special_tokens)) for prompt in self.prompt]
