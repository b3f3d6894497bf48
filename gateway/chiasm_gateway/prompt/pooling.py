"""The prompts of embedding and reranking models, as sentence-transformers and colpali-engine write them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.checkpoint.pooling import CONCATENATION, PoolerConfig
from chiasm_core.errors import RequestError, SetupError
from chiasm_core.families import family_of
from chiasm_core.families.geometry import Geometry, Layout
from chiasm_gateway.conversation import Ending, Message, Role, TemplateOptions, Tool
from chiasm_gateway.prompt.prompter import Prompter, TemplatePrompter, load_prompter
from chiasm_gateway.prompt.template import Kwargs, find_template


class PoolingPrompter(TemplatePrompter):
    """Gives the template each message as it is. A reranker's takes only the roles `query` and `document`,
    so it would fail the trial conversations by which `Template` adapts a chat to its template.
    """

    def __init__(
        self, checkpoint: Checkpoint, geometry: Geometry, template: str | None, config: PoolerConfig
    ) -> None:
        super().__init__(checkpoint, geometry, CONCATENATION)
        self.config = config
        own = None if template else config.template
        self.source = own or find_template(checkpoint, template, self.tokenizer.template)
        self.tokenizer_info["chat_template"] = self.source
        stand_ins = family_of(checkpoint).stand_ins
        self.written_image = stand_ins(checkpoint.config).image_prompt if stand_ins else self.template.marker
        roles: list[Role] = ["query", "document"] if config.task == "score" else ["user"]
        self.takes_parts = self.takes_video_parts = True
        if not self._shows(roles):
            self.takes_parts = False
            if not self._shows(roles):
                raise SetupError(f"The chat template leaves out a message of the role {' or '.join(roles)}.")
        if video := self.template.video:
            clip = Layout((), (), "", (), video=True)
            self.takes_video_parts = video.marker in self._probe([Message(role, [clip]) for role in roles])

    def encode(
        self,
        messages: Sequence[Message[Layout]],
        context: int,
        tools: Sequence[Tool] = (),
        options: TemplateOptions | None = None,
    ) -> list[int]:
        options = options or TemplateOptions()
        if options.add_special_tokens is None:
            options = replace(options, add_special_tokens=self.config.add_special_tokens)
        return super().encode(messages, context, (), options)

    def _render(
        self, messages: Sequence[Message[Layout]], tools: Sequence[Tool], kwargs: Kwargs, ending: Ending
    ) -> list[str]:
        try:
            texts = self.template.split(self._apply(messages, ending))
        except Exception as error:
            raise RequestError(
                f"the model's template cannot write this input: {error}", "messages"
            ) from error
        if len(texts) != 1 + sum(not isinstance(part, str) for message in messages for part in message.parts):
            raise RequestError("the model's template has no place for an image or a video here.", "messages")
        return texts

    def _apply(self, messages: Sequence[Message[Layout]], ending: Ending) -> str:
        def content(message: Message[Layout]) -> Any:
            if self.takes_parts:
                return [self._part(part) for part in message.parts]
            return "".join(map(self._written, message.parts))

        [text], _ = render_jinja_template(
            [[{"role": message.role, "content": content(message)} for message in messages]],
            chat_template=self.source,
            add_generation_prompt=ending == "new_turn",
            continue_final_message=ending == "open",
            **self.tokenizer.named | self.config.template_kwargs,
        )
        return str(text)

    def _part(self, part: str | Layout) -> dict[str, str]:
        if isinstance(part, Layout) and (self.takes_video_parts or not part.video):
            return {"type": "video" if part.video and self.template.video else "image"}
        return {"type": "text", "text": self._written(part)}

    def _written(self, part: str | Layout) -> str:
        if isinstance(part, str):
            return part
        return self.template.video.written if part.video and self.template.video else self.written_image

    def _shows(self, roles: list[Role]) -> bool:
        """Whether each role's text reaches the prompt, as text and not as a printed list of parts."""
        prompt = self._probe([Message(role, [f"{role}\0"]) for role in roles])
        return all(f"{role}\0" in prompt for role in roles)

    def _probe(self, messages: Sequence[Message[Layout]]) -> str:
        try:
            return self._apply(messages, "closed")
        except Exception:
            return ""


def load_task_prompter(checkpoint: Checkpoint, geometry: Geometry, template: str | None) -> Prompter:
    """A pooling checkpoint's own prompter, and otherwise the one for chat."""
    if checkpoint.pooling and not checkpoint.pooling.converted:
        return PoolingPrompter(checkpoint, geometry, template, checkpoint.pooling)
    return load_prompter(checkpoint, geometry, template)
