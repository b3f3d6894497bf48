"""Validates a request and makes its sequence, so that a malformed request cannot fail a whole batch."""

import math

from chiasm_core.errors import RequestError
from chiasm_core.protocol.messages import GenerateRequest, Span
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.scheduling.sequence import Sequence
from chiasm_decoder.startup.pools import largest_chunk

MAX_ADVANCE = 2**22  # so that positions stay within 32 bits


def is_valid(span: Span, longest_chunk: int) -> bool:
    if span.count <= 0 or span.first_embedding < 0:
        return False
    if not (0 <= span.time <= MAX_ADVANCE and 0 <= (span.advance or 0) <= MAX_ADVANCE):
        return False
    if span.grid and (min(span.grid) <= 0 or math.prod(span.grid) != span.count):
        return False
    return span.count <= longest_chunk or not span.bidirectional


def check(request: GenerateRequest, engine: Engine) -> None:
    sampling, context = request.sampling, engine.capacity.context
    length = len(request.prompt) + len(request.emitted)
    if length + min(1, sampling.max_tokens) > context:
        message = f"{length} tokens leave no room in the decoder's context of {context}."
        raise RequestError(message, "messages", "context_length_exceeded")
    ids = [
        *request.prompt,
        *request.emitted,
        *request.hint,
        *sampling.logit_bias,
        *(sampling.stop_tokens if sampling.grammar or sampling.min_tokens else []),
        *sampling.allowed_tokens,
        *(token for word in sampling.bad_words for token in word),
        *([*budget.closers, *budget.message] if (budget := sampling.thinking_budget) else []),
    ]
    numbers = [sampling.presence_penalty, sampling.frequency_penalty, *sampling.logit_bias.values()]
    edges = [0, *(edge for span in request.spans for edge in (span.position, span.end)), len(request.prompt)]
    longest = largest_chunk(engine.capacity.step_tokens, engine.model.shape)
    has_prompt_output = request.prompt_logprobs is not None or request.pooling
    only_scores = has_prompt_output and sampling.max_tokens == len(request.emitted) == 0
    if bool(request.pooling) != bool(engine.model.pooling):
        raise RequestError("The gateway and the decoder were started with different values of --runner.")
    rules = {
        "prompt": request.prompt and min(ids) >= 0 and max(ids) < engine.model.shape.vocabulary,
        "spans": edges == sorted(edges) and all(is_valid(span, longest) for span in request.spans),
        "grammar": engine.grammars or not sampling.grammar,
        "max_tokens": sampling.max_tokens > len(request.emitted) or only_scores,
        "pooling": not request.pooling or (only_scores and request.prompt_logprobs is None),
        "bad_words": all(sampling.bad_words),
        "ngram_ban": not sampling.ngram_ban or min(sampling.ngram_ban.size, sampling.ngram_ban.window) > 0,
        "thinking_budget": not budget or budget.closers,
        "prompt_logprobs": 0 <= (request.prompt_logprobs or 0) <= 20,
        "sampling": all(map(math.isfinite, numbers))
        and 0 <= sampling.temperature < math.inf
        and 0 < sampling.repetition_penalty < math.inf
        and 0 <= sampling.top_p <= 1
        and 0 <= sampling.min_p <= 1
        and 0 <= (sampling.top_logprobs or 0) <= 20,
    }
    for name, holds in rules.items():
        if not holds:
            raise RequestError("out of range for this decoder.", name)


async def admit(request: GenerateRequest, engine: Engine) -> Sequence:
    check(request, engine)
    grammars = engine.grammars if request.sampling.grammar else None
    return Sequence(request, await grammars.matcher(request) if grammars else None)
