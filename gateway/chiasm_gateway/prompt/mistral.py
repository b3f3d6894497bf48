"""Turns messages into token ids with mistral_common, for checkpoints that have a tekken.json."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from mistral_common.exceptions import MistralCommonException
from mistral_common.protocol.instruct.chunk import ImageChunk, TextChunk, ThinkChunk
from mistral_common.protocol.instruct.messages import (
    AssistantMessage,
    SystemMessage,
    ToolMessage,
    UserMessage,
)
from mistral_common.protocol.instruct.normalize import get_normalizer
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.tool_calls import FunctionCall, ToolCall
from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy, TokenizerVersion
from mistral_common.tokens.tokenizers.image import ImageEncoding
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from PIL import Image

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import RequestError, SetupError
from chiasm_core.families.geometry import Layout
from chiasm_gateway.conversation import Message, TemplateOptions, Tool
from chiasm_gateway.prompt.length import refuse_early
from chiasm_gateway.prompt.template import all_text, alternate_roles, has_image
from chiasm_gateway.prompt.tool_turns import render_with_tools
from chiasm_gateway.structured.reasoning import find_reasoning_markers
from chiasm_gateway.structured.tool_formats.json_format import mistral_format

STAND_IN = ImageChunk(image=Image.new("RGB", (1, 1)))
THINK_BLOCK = re.compile(r"\[THINK\](.*?)\[/THINK\]", re.DOTALL)


def as_mistral(message: Message[Layout], thinking_roles: Collection[str]) -> Any:
    """Converts a message. Those in `thinking_roles` may hold reasoning, which other messages lose."""
    chunks: list[Any] = [TextChunk(text=p) if isinstance(p, str) else STAND_IN for p in message.parts]
    if message.role == "user":
        return UserMessage(content=chunks)
    if has_image(message):
        raise RequestError("this model takes no image in an assistant message.", "messages")
    if message.role == "system":
        if "system" in thinking_roles:  # the reasoning models' system prompt shows them a block
            chunks = [
                ThinkChunk(thinking=text) if n % 2 else TextChunk(text=text)
                for chunk in chunks
                for n, text in enumerate(THINK_BLOCK.split(chunk.text))
            ]
        return SystemMessage(content=chunks)
    if message.role == "tool":
        return ToolMessage(content=chunks, tool_call_id=message.call_id)
    chunks = chunks if any(message.parts) else []
    if message.reasoning and "assistant" in thinking_roles:
        chunks.insert(0, ThinkChunk(thinking=message.reasoning))
    if message.calls:
        calls = [
            ToolCall(id=c.id, function=FunctionCall(name=c.name, arguments=c.arguments or "{}"))
            for c in message.calls
        ]
        return AssistantMessage(content=chunks or None, tool_calls=calls)
    # mistral_common refuses an empty answer, but strips the space from this one.
    return AssistantMessage(content=chunks or " ")


def without_text(turn: Message[Layout]) -> Message[Layout]:
    return replace(turn, parts=[""]) if turn.calls and not has_image(turn) else turn


class MistralPrompter:
    """Control tokens are added as ids and never looked for in a message, so a typed one stays text."""

    def __init__(self, checkpoint: Checkpoint, template: str | None) -> None:
        if template:
            raise SetupError(
                f"--chat-template cannot be used with {checkpoint.name}, whose prompts mistral_common writes."
            )
        path = checkpoint.folder / "tekken.json"
        try:
            instruct: Any = MistralTokenizer.from_file(path).instruct_tokenizer
            self.ids: Any = instruct.image_encoder.special_ids
        except Exception as error:
            raise SetupError(f"mistral_common cannot read {path}: {error!r}") from error
        # The geometry has sized each image already, so a single placeholder token stands for it.
        instruct.image_encoder = lambda _: ImageEncoding([self.placeholder], np.empty(0))
        self.instruct = instruct
        self.tokenizer: Any = instruct.tokenizer
        # mistral_common's validator is skipped: it applies the rules of Mistral's API to names and schemas.
        self.normalizer: Any = get_normalizer(self.tokenizer.version, self.tokenizer.model_settings_builder)
        self.placeholder: int = self.ids.img
        self.video_placeholder = self.placeholder
        self.stop_tokens: list[int] = [self.tokenizer.eos_id]
        self.controls = {self.bytes_of(t).decode(): t for t in range(self.tokenizer.num_special_tokens)}
        self.tokenizer_info: dict[str, str | None] = {
            "bos_token": self.bytes_of(self.tokenizer.bos_id).decode(),
            "eos_token": self.bytes_of(self.tokenizer.eos_id).decode(),
            "chat_template": None,
        }
        self.typed_control = re.compile(f"({'|'.join(map(re.escape, self.controls))})")
        thinks = getattr(instruct, "BEGIN_THINK", None) is not None
        self.reasoning_markers = find_reasoning_markers(self.controls, None) if thinks else None
        self.thinking_roles = ["assistant"] if thinks else []
        if thinks and self.tokenizer.version == TokenizerVersion.v13:  # later ones refuse it there
            self.thinking_roles.append("system")
        used = [
            name for name in ("TOOL_CALLS", "ARGS", "CALL_ID") if getattr(instruct, name, None) is not None
        ]
        self.tool_format = mistral_format({f"[{name}]": getattr(instruct, name) for name in used})

    def encode(
        self,
        messages: Sequence[Message[Layout]],
        context: int,
        tools: Sequence[Tool] = (),
        options: TemplateOptions | None = None,
    ) -> list[int]:
        """Mistral's format has no generation prompt, so `add_generation_prompt` changes nothing."""
        tokens = render_with_tools(lambda turns: self._encode(turns, context, tools), messages)
        is_open = options is not None and options.ending == "open"
        return tokens[:-1] if is_open and tokens[-1] == self.tokenizer.eos_id else tokens

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        tokens: list[int] = [self.tokenizer.bos_id] if add_special_tokens else []
        for piece in self.typed_control.split(text):
            is_special = piece in self.controls
            tokens += (
                [self.controls[piece]] if is_special else self.tokenizer.encode(piece, bos=False, eos=False)
            )
        return tokens

    def detokenize(self, tokens: list[int]) -> str:
        return b"".join(map(self.bytes_of, tokens)).decode(errors="replace")

    def _encode(self, messages: Sequence[Message[Layout]], context: int, tools: Sequence[Tool]) -> list[int]:
        parts = [part for message in messages for part in message.parts]
        layouts = [part for part in parts if isinstance(part, Layout)]
        refuse_early(
            all_text(messages, tools),
            layouts,
            lambda text: self.tokenizer.encode(text, bos=False, eos=False),
            context,
        )

        keep_system = not any(message.role == "system" and has_image(message) for message in messages)
        try:
            marked = self._encode_with_placeholders(alternate_roles(messages, keep_system), tools)
        except (MistralCommonException, AssertionError, ValueError, RecursionError) as error:
            raise RequestError(
                f"mistral_common cannot write this conversation: {error}", "messages"
            ) from error
        images = iter(layouts)
        tokens: list[int] = []
        for token in marked:
            tokens += self._expand(next(images)) if token == self.placeholder else [token]
        return tokens

    def bytes_of(self, token: int) -> bytes:
        if token >= self.tokenizer.n_words:
            return b""
        return bytes(self.tokenizer.id_to_byte_piece(token, SpecialTokenPolicy.KEEP))

    def is_special(self, token: int) -> bool:
        return bool(self.tokenizer.is_special(token))

    def _encode_with_placeholders(self, turns: Sequence[Message[Layout]], tools: Sequence[Tool]) -> list[int]:
        """The prompt, with one placeholder for each image."""
        if self.tokenizer.version >= TokenizerVersion.v7:
            return self._encode_messages(turns, tools)
        # Older versions take a turn with text or with calls. The text goes where the model would write it.
        texts = ("\n".join(map(str, turn.parts)) for turn in turns if turn.calls)
        tokens: list[int] = []
        for token in self._encode_messages([without_text(turn) for turn in turns], tools):
            if token == self.instruct.TOOL_CALLS:
                tokens += self.tokenizer.encode(next(texts), bos=False, eos=False)
            tokens.append(token)
        return tokens

    def _encode_messages(self, turns: Sequence[Message[Layout]], tools: Sequence[Tool]) -> list[int]:
        functions: Any = [{"function": tool.function} for tool in tools] or None
        messages = [as_mistral(turn, self.thinking_roles) for turn in turns]
        request: Any = ChatCompletionRequest(messages=messages, tools=functions)
        return list(
            self.instruct.encode_instruct(self.normalizer.from_chat_completion_request(request)).tokens
        )

    def _expand(self, layout: Layout) -> list[int]:
        lines = [[self.placeholder] * piece.count + [self.ids.img_break] for piece in layout.pieces]
        lines[-1][-1] = self.ids.img_end
        return [token for row in lines for token in row]
