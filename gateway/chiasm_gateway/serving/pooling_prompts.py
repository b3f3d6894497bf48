"""Turns an input, or a query and a document, into a prompt: its instruction, its roles and its length."""

from dataclasses import dataclass, replace

from chiasm_core.checkpoint.pooling import PoolerConfig
from chiasm_core.errors import RequestError, error_param
from chiasm_core.families.geometry import Layout
from chiasm_gateway.conversation import Input, Message, Pooling, TemplateOptions
from chiasm_gateway.media.preprocessing import PlannedImage
from chiasm_gateway.prompt.truncation import cut_message, fit
from chiasm_gateway.serving.model import Model
from chiasm_gateway.serving.sampling import check_ids

# The names under which sentence-transformers looks for each kind of input's instruction, in order.
PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus"), None: ()}
TOO_LONG = "context_length_exceeded"


@dataclass(frozen=True)
class ReadInput:
    """An input whose files have been read."""

    given: Input
    messages: list[Message[Layout]]
    images: list[PlannedImage]


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    images: list[PlannedImage]
    where: str


class PromptWriter:
    def __init__(self, model: Model, config: PoolerConfig, request: Pooling, context: int) -> None:
        if request.instruction and config.task == "token_embed":
            raise RequestError("a late-interaction model takes no instruction.", "instruction")
        self.model = model
        self.config = config
        self.request = request
        self.context = context
        self.limit = min(context, request.max_tokens or context)
        self.total_tokens = 0  # of the prompts written so far
        ending = request.ending or ("new_turn" if config.add_generation_prompt else "closed")
        self.options = TemplateOptions(ending=ending, add_special_tokens=request.add_special_tokens)

    def write(self, inputs: list[ReadInput]) -> Prompt:
        """`inputs` are one to embed, or a cross-encoder's query and document."""
        where = inputs[-1].given.where
        with error_param(where):
            tokens = self._tokens(inputs)
            if not tokens:
                raise RequestError("this is empty.")
            if len(tokens) > self.limit:
                raise self._too_long(len(tokens))
        self.total_tokens += len(tokens)
        return Prompt(tokens, [image for each in inputs for image in each.images], where)

    def _tokens(self, inputs: list[ReadInput]) -> list[int]:
        prompter, side = self.model.prompter, self.request.truncation_side
        if ids := inputs[0].given.tokens:
            check_ids(ids, self.model.vocabulary, "input")
            if any(map(prompter.is_special, ids)):  # a whole prompt, such as /tokenize gives
                return ids if not side else ids[: self.limit] if side == "right" else ids[-self.limit :]
            inputs = [replace(inputs[0], messages=[Message("user", [self._text_of(ids)])])]
        messages = [message for each in inputs for message in self._messages(each)]
        if (instruction := self._instruction(inputs)) and messages[0].role != "system":
            messages.insert(0, Message("system", [instruction]))

        def encode(messages: list[Message[Layout]]) -> list[int]:
            most = (len(messages) + 1) * self.context if side else self.context + 1
            try:
                return prompter.encode(messages, most, (), self.options)
            except RequestError as error:
                raise self._too_long(f"at least {most}") if error.code == TOO_LONG else error from None

        return fit(messages, self.limit, side, prompter, encode) if side else encode(messages)

    def _text_of(self, ids: list[int]) -> str:
        """LangChain sends the ids of OpenAI's tokenizer by default. Few such lists survive a round trip."""
        text = self.model.prompter.detokenize(ids)
        if self.model.prompter.tokenize(text, False) != ids:
            raise RequestError(
                "these token ids are not from this model's tokenizer. Send the text. In LangChain's "
                "OpenAIEmbeddings, set check_embedding_ctx_length=False."
            )
        return text

    def _messages(self, read: ReadInput) -> list[Message[Layout]]:
        messages, kind = read.messages, read.given.kind
        if limit := read.given.max_tokens:
            messages = [cut_message(message, limit, "right", self.model.prompter)[0] for message in messages]
        if kind and self.config.task != "embed":  # the templates of the others tell the two apart by role
            messages = [replace(x, role=kind) if x.role == "user" else x for x in messages]
        return messages

    def _instruction(self, inputs: list[ReadInput]) -> str:
        """In scoring by cosine, a request's instruction is for the query, and documents keep their own."""
        kind = inputs[0].given.kind
        if self.request.instruction is not None and inputs[0].given.instructed:
            return self.request.instruction
        names = PROMPT_NAMES[kind] if self.config.task == "embed" else ()
        return next(filter(None, map(self.config.prompts.get, names)), self.config.default_prompt)

    def _too_long(self, tokens: int | str) -> RequestError:
        advice = (
            "Send less text, fewer pages or a lower `detail`, or ask for a cut with `truncate_prompt_tokens`."
        )
        if self.request.truncation_side:
            advice = "Only text is cut, and not the template, the instruction or images."
        source = "--max-model-len" if self.limit == self.context else "the request's"
        return RequestError(
            f"its prompt has {tokens} tokens, and the limit is {self.limit} ({source}). {advice}",
            code=TOO_LONG,
        )
