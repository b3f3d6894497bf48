"""Turns messages into the token ids that transformers' processor would give."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.checkpoint.tokenizer import MARKERS, markup_tokens
from chiasm_core.errors import SetupError
from chiasm_core.families import family_of
from chiasm_core.families.geometry import Geometry, Layout
from chiasm_core.families.video import load_video_form
from chiasm_gateway.conversation import BarePrompt, Ending, Message, TemplateOptions, Tool
from chiasm_gateway.prompt.kwargs import TemplateKwargs
from chiasm_gateway.prompt.length import refuse_early
from chiasm_gateway.prompt.template import Kwargs, Template, all_text, find_template
from chiasm_gateway.prompt.tokenizer import Tokenizer
from chiasm_gateway.prompt.tool_turns import Turns, plain_turns, render_with_tools, with_tool_prompt
from chiasm_gateway.structured.reasoning import ReasoningMarkers, find_reasoning_markers
from chiasm_gateway.structured.tool_formats.detect import detect_tool_format
from chiasm_gateway.structured.tool_formats.format import ToolFormat

NO_TOKEN = -1  # the image placeholder of a text-only model
UNCOUNTED = 2**17  # characters that a template may add before the prompt's length is checked again


class Prompter(Protocol):
    """A model's prompt format and tokenizer: a Jinja chat template, or mistral_common."""

    placeholder: int  # the token whose embedding an image embedding replaces
    video_placeholder: int
    stop_tokens: list[int]
    tool_format: ToolFormat
    reasoning_markers: ReasoningMarkers | None  # None if the model does not reason
    tokenizer_info: dict[str, str | None]  # the named special tokens and the chat template

    def encode(
        self,
        messages: Sequence[Message[Layout]],
        context: int,
        tools: Sequence[Tool] = (),
        options: TemplateOptions | None = None,
    ) -> list[int]:
        """The prompt's token ids. A prompt far beyond `context` is refused before it is all tokenized."""

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        """Tokenizes a completion's prompt, in which typed control tokens are real ones."""

    def detokenize(self, tokens: list[int]) -> str: ...

    def bytes_of(self, token: int) -> bytes: ...

    def is_special(self, token: int) -> bool:
        """Whether `skip_special_tokens` leaves this token out of an answer."""


class TemplatePrompter:
    def __init__(self, checkpoint: Checkpoint, geometry: Geometry, template: str | None) -> None:
        video = load_video_form(checkpoint).marks
        controls = [geometry.marker, geometry.placeholder, *MARKERS]
        controls += [video.marker, video.placeholder] if video else []
        self.tokenizer = tokenizer = Tokenizer(checkpoint.folder, controls)
        source = find_template(checkpoint, template, tokenizer.template)
        self.tokenizer_info: dict[str, str | None] = {**tokenizer.named, "chat_template": source}
        self.template = Template(source, tokenizer.named, geometry.marker, tokenizer.escape, video)
        added = {word: token for token, word in tokenizer.controls.items()}
        markup = markup_tokens(added) - set(controls)
        markers = [word for word in MARKERS if word in added]
        # These appear in answers as text: markup always, and <tool_call> if no tool was offered.
        spelled = markup | {word for word in markers if not tokenizer.added[added[word]].special}
        self.controls = {token for word, token in added.items() if word not in spelled}
        # Mistral's reasoning models are told to think by a system prompt that holds their markers.
        think = [word for word in ("[THINK]", "[/THINK]") if word in added and word in source]
        tasks = list(family_of(checkpoint).task_tokens)
        self.unescaped = {"assistant": [*markers, *markup, *think], "system": think, "user": tasks}
        self.tool_format = detect_tool_format(added, self.template.example_call())
        self.reasoning_markers = find_reasoning_markers(added, source)
        self.kwargs = TemplateKwargs(self.template, thinks=self.reasoning_markers is not None)
        self.text_only = not family_of(checkpoint).tower
        if (placeholder := NO_TOKEN if self.text_only else tokenizer.id_of(geometry.placeholder)) is None:
            raise SetupError(f"The tokenizer of {checkpoint.name} has no {geometry.placeholder} token.")
        self.placeholder = placeholder
        own = tokenizer.id_of(video.placeholder) if video else placeholder
        self.video_placeholder = placeholder if own is None else own
        # Gemma 4's first tokenizers lack a video token. Any will do, since its embedding is replaced.
        self.replacements = (
            [(re.escape(video.placeholder), geometry.placeholder)] if video and own is None else []
        )

        configured = checkpoint.read("generation_config.json") or checkpoint.read("config.json")
        ends = configured.get("eos_token_id")
        end_of_turn = [t for t in tokenizer.encode(self.template.after_answer()) if self.is_special(t)][:1]
        stops = [*(ends if isinstance(ends, list) else [ends]), *end_of_turn]
        stops.append(tokenizer.id_of(tokenizer.named.get("eos_token", "")))
        self.stop_tokens = sorted({token for token in stops if token is not None})

    def encode(
        self,
        messages: Sequence[Message[Layout]],
        context: int,
        tools: Sequence[Tool] = (),
        options: TemplateOptions | None = None,
    ) -> list[int]:
        options = options or TemplateOptions()
        kwargs = self.kwargs.of(options)
        parts = [part for message in messages for part in message.parts]
        layouts = [part for part in parts if isinstance(part, Layout)]
        # A template may drop the reasoning in assistant messages, so those count only after rendering.
        kept = [
            message for message in messages if not (self.reasoning_markers and message.role == "assistant")
        ]
        certain_text = all_text(kept, tools)
        refuse_early(certain_text, layouts, self.tokenizer.encode, context)
        texts = self._render([*map(self._escaped, messages)], tools, kwargs, options.ending)
        if sum(map(len, texts)) > len(certain_text) + UNCOUNTED:
            refuse_early("".join(texts), layouts, self.tokenizer.encode, context)

        # Expanded as text and tokenized once: an image's newlines may merge with the user's.
        prompt = texts[0] + "".join(
            layout.text + text for layout, text in zip(layouts, texts[1:], strict=True)
        )
        seams = dict.fromkeys(seam for layout in layouts for seam in layout.seams)
        for pattern, replacement in (*seams, *self.replacements):
            prompt = re.sub(pattern, replacement, prompt)
        bos = self.tokenizer.named.get("bos_token")
        # transformers' processors add a BOS that the template leaves out, and its tokenizers do not.
        wanted = not self.text_only if options.add_special_tokens is None else options.add_special_tokens
        return self.tokenize(prompt, wanted and not (bos and prompt.startswith(bos)))

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        return self.tokenizer.encode(text, add_bos=add_special_tokens)

    def detokenize(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens)

    def bytes_of(self, token: int) -> bytes:
        return self.tokenizer.bytes_of(token)

    def is_special(self, token: int) -> bool:
        return token in self.controls

    def _escaped(self, message: Message[Layout]) -> Message[Layout]:
        """Keeps typed control tokens as text, except the model's task tokens and those that it writes."""

        def escape(text: str) -> str:
            text = self.tokenizer.escape(text)
            for marker in self.unescaped.get(message.role, ()):
                text = text.replace(self.tokenizer.escape(marker), marker)
            return text

        return replace(message, parts=[escape(p) if isinstance(p, str) else p for p in message.parts])

    def _render(self, messages: Turns, tools: Sequence[Tool], kwargs: Kwargs, ending: Ending) -> list[str]:
        template, escape = self.template, self.tokenizer.escape
        if not self.tool_format.native:
            turns = plain_turns(with_tool_prompt(messages, tools, escape), escape)
            return template.render(turns, (), kwargs, ending)
        write = partial(template.render, tools=tools, kwargs=kwargs, ending=ending)
        return render_with_tools(write, messages, template.takes_result_images, escape)


def load_prompter(checkpoint: Checkpoint, geometry: Geometry, template: str | None) -> Prompter:
    if checkpoint.mistral_prompts:
        from chiasm_gateway.prompt.mistral import MistralPrompter  # only such models need mistral_common

        return MistralPrompter(checkpoint, template)
    return TemplatePrompter(checkpoint, geometry, template)


def bare_tokens(prompt: BarePrompt, prompter: Prompter, context: int) -> list[int]:
    """Tokenizes a completion's prompt, to which no chat template is applied."""
    if isinstance(prompt.value, list):
        return prompt.value
    refuse_early(prompt.value, (), lambda text: prompter.tokenize(text, False), context)
    return prompter.tokenize(prompt.value, prompt.add_special_tokens)
