"""Messages → the token ids that transformers' processor would give."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_core.families.geometry import Geometry, Layout
from chiasm_gateway.conversation import Message, Tool
from chiasm_gateway.prompt.calls import PLAIN, CallFormat, mistral_format
from chiasm_gateway.prompt.length import refuse_early
from chiasm_gateway.prompt.template import Template, all_text, find_template
from chiasm_gateway.prompt.tokenizer import Tokenizer


class Prompter(Protocol):
    placeholder: int  # the token that a row stands in for
    stop_tokens: list[int]
    calls: CallFormat  # unless it is PLAIN, `encode` takes tools, calls and results

    def encode(
        self, messages: Sequence[Message[Layout]], context: int, tools: Sequence[Tool] = ()
    ) -> list[int]:
        """The prompt. One far past `context` is refused without being read to its end."""

    def bytes_of(self, token: int) -> bytes: ...

    def is_control(self, token: int) -> bool: ...


class TemplatePrompter:
    def __init__(self, checkpoint: Checkpoint, geometry: Geometry, template: str | None) -> None:
        self.tokenizer = tokenizer = Tokenizer(checkpoint.folder, [geometry.marker, geometry.placeholder])
        source = find_template(checkpoint, template, tokenizer.template)
        self.template = Template(source, tokenizer.named, geometry.marker, tokenizer.literal)
        self.calls = self._call_format()
        if (placeholder := tokenizer.id_of(geometry.placeholder)) is None:
            raise SetupError(f"The tokenizer of {checkpoint.name} has no {geometry.placeholder} token.")
        self.placeholder = placeholder

        configured = checkpoint.read("generation_config.json") or checkpoint.read("config.json")
        ends = configured.get("eos_token_id")
        end_of_turn = [t for t in tokenizer.encode(self.template.after_answer()) if self.is_control(t)][:1]
        stops = [*(ends if isinstance(ends, list) else [ends]), *end_of_turn]
        stops.append(tokenizer.id_of(tokenizer.named.get("eos_token", "")))
        self.stop_tokens = sorted({token for token in stops if token is not None})

    def encode(
        self, messages: Sequence[Message[Layout]], context: int, tools: Sequence[Tool] = ()
    ) -> list[int]:
        parts = [part for message in messages for part in message.parts]
        layouts = [part for part in parts if isinstance(part, Layout)]
        refuse_early(all_text(messages, tools), layouts, self.tokenizer.encode, context)

        literal = self.tokenizer.literal
        texts = self.template.render(
            [replace(m, parts=[literal(p) if isinstance(p, str) else p for p in m.parts]) for m in messages],
            tools,
        )
        # Expanded as text and tokenized once: an image's newlines may merge with the user's.
        prompt = texts[0] + "".join(
            layout.text + text for layout, text in zip(layouts, texts[1:], strict=True)
        )
        for pattern, replacement in dict.fromkeys(seam for layout in layouts for seam in layout.seams):
            prompt = re.sub(pattern, replacement, prompt)
        bos = self.tokenizer.named.get("bos_token")
        return self.tokenizer.encode(prompt, add_bos=not (bos and prompt.startswith(bos)))

    def bytes_of(self, token: int) -> bytes:
        return self.tokenizer.bytes_of(token)

    def is_control(self, token: int) -> bool:
        return token in self.tokenizer.controls

    def _call_format(self) -> CallFormat:
        example = self.template.written_call()
        ids = {word: token for token, word in self.tokenizer.controls.items() if word in example}
        if "[TOOL_CALLS]" not in ids:
            return PLAIN
        return mistral_format(ids["[TOOL_CALLS]"], ids.get("[ARGS]"), ids.get("[CALL_ID]"))


def load_prompter(checkpoint: Checkpoint, geometry: Geometry, template: str | None) -> Prompter:
    if checkpoint.mistral_prompts:
        from chiasm_gateway.prompt.mistral import MistralPrompter  # only such models need mistral_common

        return MistralPrompter(checkpoint, template)
    return TemplatePrompter(checkpoint, geometry, template)
