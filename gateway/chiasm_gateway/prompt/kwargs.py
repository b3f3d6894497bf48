"""Turns a request's `chat_template_kwargs` and reasoning effort into the chat template's variables."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from chiasm_core.errors import RequestError
from chiasm_gateway.conversation import TemplateOptions
from chiasm_gateway.prompt.template import Template

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
RESERVED = {
    *("messages", "raise_exception", "strftime_now", "self"),
    *inspect.signature(render_jinja_template).parameters,
    *jinja2.Environment().globals,
    *PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES,
}


def nearest(effort: str, known: list[str]) -> str:
    """The known effort closest to `effort`. A tie goes to the higher one."""
    rank = EFFORTS.index
    return min(known, key=lambda other: (abs(rank(other) - rank(effort)), -rank(other)))


def with_defaults(options: TemplateOptions, defaults: Mapping[str, Any]) -> TemplateOptions:
    """Adds --default-chat-template-kwargs. What a request says about reasoning wins, in any spelling."""
    kept = dict(defaults)
    if options.effort or "reasoning_effort" in options.kwargs:
        kept = {name: v for name, v in kept.items() if name not in ("enable_thinking", "reasoning_effort")}
    elif "enable_thinking" in options.kwargs and kept.get("reasoning_effort") == "none":
        del kept["reasoning_effort"]
    return replace(options, kwargs=kept | options.kwargs)


class TemplateKwargs:
    def __init__(self, template: Template, thinks: bool) -> None:
        self.thinks = thinks
        self.reserved = RESERVED | set(template.variables)
        self.names = {word for _, kind, word in jinja2.Environment().lex(template.source) if kind == "name"}
        self.efforts = [
            e for e in EFFORTS if template.takes({"enable_thinking": True, "reasoning_effort": e})
        ]

    def of(self, options: TemplateOptions) -> dict[str, Any]:
        """The request's variables, less those the template never reads: clients send them to any model."""
        if reserved := self.reserved & set(options.kwargs):
            raise RequestError("the server sets this itself.", f"chat_template_kwargs.{min(reserved)}")
        kwargs = dict(options.kwargs)
        if options.effort and "reasoning_effort" not in kwargs:
            if options.effort.lower() in EFFORTS:
                kwargs["reasoning_effort"] = options.effort.lower()
            elif self.thinks:
                known = ", ".join(EFFORTS)
                raise RequestError(f"{options.effort[:40]!r} is none of {known}.", "reasoning_effort")
        if (effort := kwargs.get("reasoning_effort")) in EFFORTS:
            kwargs.setdefault("enable_thinking", effort != "none")
            del kwargs["reasoning_effort"]
            if self.efforts:
                kwargs["reasoning_effort"] = nearest(effort, self.efforts)
        return {name: value for name, value in kwargs.items() if name in self.names}
