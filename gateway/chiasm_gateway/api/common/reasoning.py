"""The fields by which a request controls reasoning. Clients spell them in many ways, and all are followed."""

from typing import Any, Literal

from pydantic import AliasChoices, ConfigDict, Field

from chiasm_gateway.api.common.fields import Fields
from chiasm_gateway.conversation import UNLIMITED

EFFORTS = {4096: "low", 16384: "medium"}  # the effort for a `budget_tokens` below each number


class ChatTemplateKwargs(Fields):
    model_config = ConfigDict(extra="allow")

    enable_thinking: bool | None = None  # validated, since a template would take "false" as true


class Reasoning(Fields):
    """OpenAI's `reasoning`, with the fields that OpenRouter adds."""

    effort: str | None = None
    enabled: bool | None = None
    exclude: bool = False
    max_tokens: int | None = Field(None, ge=-1)


class Thinking(Fields):
    """Anthropic's `thinking`, which some clients send to chat completions too."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] | None = None
    budget_tokens: int | None = Field(None, ge=0)

    @property
    def effort(self) -> str | None:
        if self.budget_tokens is None or self.type in (None, "disabled"):
            return None
        return next((effort for below, effort in EFFORTS.items() if self.budget_tokens < below), "high")


class ReasoningFields(Fields):
    reasoning_effort: str | None = None
    reasoning: Reasoning = Reasoning()
    thinking: Thinking = Thinking()
    # Ollama's name and DashScope's
    think: bool | Literal["low", "medium", "high", "max"] | None = Field(
        None, validation_alias=AliasChoices("think", "enable_thinking")
    )
    # vLLM's name and llama.cpp's two. -1 sets no budget.
    thinking_token_budget: int = Field(
        -1,
        ge=-1,
        validation_alias=AliasChoices(
            "thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens"
        ),
    )
    reasoning_budget_message: str = Field("", max_length=1024)  # llama.cpp's
    include_reasoning: bool = True
    chat_template_kwargs: ChatTemplateKwargs = ChatTemplateKwargs()

    @property
    def effort(self) -> str | None:
        level = self.think if isinstance(self.think, str) else None
        return self.reasoning_effort or self.reasoning.effort or level or self.thinking.effort

    @property
    def thinking_budget(self) -> int | None:
        """The most tokens of reasoning. Of several budgets, the smallest holds."""
        given = self.thinking_token_budget, self.thinking.budget_tokens, self.reasoning.max_tokens
        return min((min(n, UNLIMITED) for n in given if n is not None and n >= 0), default=None)

    @property
    def thinks(self) -> bool | None:
        """Whether the request turns thinking on or off. None leaves that to the effort or the template."""
        switches = [self.chat_template_kwargs.enable_thinking, self.think, self.reasoning.enabled]
        switches.append(self.thinking.type != "disabled" if self.thinking.type else None)
        return next((bool(switch) for switch in switches if switch is not None), None)

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not self.reasoning.exclude

    def template_kwargs(self) -> dict[str, Any]:
        given = self.chat_template_kwargs.model_dump(exclude_unset=True)
        return given if self.thinks is None else given | {"enable_thinking": self.thinks}
