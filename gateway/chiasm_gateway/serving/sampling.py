"""Completes a request's sampling parameters with what depends on the model: token ids and defaults."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace

from chiasm_core.errors import RequestError
from chiasm_core.protocol.messages import NgramBan, SamplingParams, ThinkingBudget
from chiasm_gateway.conversation import UNLIMITED, Chat
from chiasm_gateway.prompt.prompter import Prompter
from chiasm_gateway.serving.generation_config import GenerationConfig
from chiasm_gateway.serving.model import Model
from chiasm_gateway.structured.reasoning import reasoning_after

MAX_PROMPT_LOGPROBS = 2**20  # in one reply, top tokens included
LOGPROB_BYTES = 512  # the memory that one takes while the reply is built
BLANKS = (" ", "  ", "\t", "\n", "\n\n", "\n\n\n", " \n", " \n\n", "\r\n")


def check_ids(tokens: Iterable[int], vocabulary: int, where: str) -> None:
    if unknown := [token for token in tokens if not 0 <= token < vocabulary]:
        raise RequestError(f"token {unknown[0]} is not among the model's {vocabulary}.", where)


def bad_word_tokens(words: Iterable[str], prompter: Prompter) -> list[list[int]]:
    """Each word's tokens, with and without a leading space, since it is tokenized differently after one."""
    spellings = (space + word.lstrip() for word in words if word.strip() for space in ("", " "))
    return [tokens for text in dict.fromkeys(spellings) if (tokens := prompter.tokenize(text, False))]


def prompt_logprobs_bytes(chat: Chat, prompt_tokens: int) -> int:
    """The memory that the prompt's log-probabilities will take."""
    if chat.prompt_logprobs is None:
        return 0
    scores = prompt_tokens * (1 + chat.prompt_logprobs)
    if (total := scores * chat.prompt_copies) > MAX_PROMPT_LOGPROBS:
        raise RequestError(
            f"prompts of this length would have {total} log-probabilities, and the limit is "
            f"{MAX_PROMPT_LOGPROBS}. Ask for fewer top tokens, choices or prompts.",
            "prompt_logprobs",
        )
    return scores * chat.choices * LOGPROB_BYTES if chat.bare else scores * LOGPROB_BYTES


def with_length_limits(
    sampling: SamplingParams, config: GenerationConfig, prompt_tokens: int, context: int
) -> SamplingParams:
    """Takes the checkpoint's limits where the request sets none, and keeps the answer within the context."""
    min_tokens, max_tokens = sampling.min_tokens or config.min_tokens(prompt_tokens), sampling.max_tokens
    if max_tokens == UNLIMITED:
        max_tokens = max(config.max_tokens(prompt_tokens) or UNLIMITED, sampling.min_tokens)
    return replace(sampling, min_tokens=min_tokens, max_tokens=min(max_tokens, context - prompt_tokens))


def thinking_budget_for(chat: Chat, prompter: Prompter, prompt: list[int]) -> ThinkingBudget | None:
    """The request's thinking budget in token ids, or None if it sets none or no reasoning can follow."""
    if chat.thinking_budget is None:
        return None
    if not (reasoning := reasoning_after(prompter.reasoning_markers, prompt, prompter.bytes_of)):
        return None
    markers, call_tokens = reasoning.markers, prompter.tool_format.tokens
    message = prompter.tokenize(chat.budget_message, False) if chat.budget_message else []
    if any(prompter.is_special(t) or t in (markers.opener, markers.closer, *call_tokens) for t in message):
        raise RequestError("this must be plain text, with no special token.", "reasoning_budget_message")
    is_closed_by_call = chat.tools and len(call_tokens) == 1  # Mistral's calls have an opener and no closer
    blanks = {token for text in BLANKS for token in prompter.tokenize(text, False)}
    return ThinkingBudget(
        chat.thinking_budget,
        markers.opener,
        [markers.closer, *(call_tokens if is_closed_by_call else ())],
        reasoning.begun,
        markers.reopens,
        sorted(token for token in blanks if prompter.bytes_of(token).isspace()),
        message,
    )


def ngram_ban_for(chat: Chat, model: Model) -> NgramBan | None:
    """The model's own ban does not apply where the request confines the answer, which may need a repeat."""
    is_confined = chat.has_grammar or chat.sampling.allowed_tokens
    default = model.ngram_ban if model.ngram_ban and (chat.ngram_ban or not is_confined) else NgramBan(0)
    ban = replace(default, **chat.ngram_ban)
    if ban.size > ban.window:
        raise RequestError(f"this is above the window_size of {ban.window}.", "vllm_xargs.ngram_size")
    return ban if ban.size else None


async def sampling_for(chat: Chat, model: Model) -> SamplingParams:
    asked, prompter, vocabulary = chat.sampling, model.prompter, model.vocabulary
    check_ids(asked.logit_bias, vocabulary, "logit_bias")
    check_ids(asked.stop_tokens, vocabulary, "stop_token_ids")
    check_ids(asked.allowed_tokens, vocabulary, "allowed_token_ids")
    if chat.has_grammar and not all(map(prompter.is_special, asked.stop_tokens)):
        raise RequestError(
            "beside a schema, a grammar or tools, these must be special tokens.", "stop_token_ids"
        )
    ends = [] if chat.ignore_eos and not chat.has_grammar else prompter.stop_tokens
    bad_words = await asyncio.to_thread(bad_word_tokens, chat.bad_words, prompter) if chat.bad_words else []
    banned = model.generation_config.bad_words(list(prompter.stop_tokens), vocabulary)
    bad_words += [word for word in banned if word[-1] not in asked.allowed_tokens]  # the request's list wins
    stop_tokens = sorted({*ends, *asked.stop_tokens})
    return replace(asked, stop_tokens=stop_tokens, bad_words=bad_words, ngram_ban=ngram_ban_for(chat, model))
