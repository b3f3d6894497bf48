"""Logits → a token. The draw depends on the seed and the position alone, so any replica repeats it."""

import hashlib

import numpy as np

from chiasm_core.protocol.messages import SamplingParams, Token

NOT_FINITE = "the logits are not finite, so the model may need a wider --dtype"
ALL_BARRED = "its allowed tokens, bad words, min_tokens and grammar leave no token that could come next"
LEAST_LOGPROB = -9999  # JSON has no minus infinity


def draw(seed: int, position: int) -> float:
    """Uniform in [0, 1)."""
    bits = hashlib.blake2b(f"{seed}:{position}".encode(), digest_size=8).digest()
    return (int.from_bytes(bits) >> 11) / 2**53


def best(scores: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` highest scores, highest first. Of equal ones, the lower index wins."""
    count = min(count, len(scores))
    top = np.flatnonzero(scores >= np.partition(scores, -count)[-count]) if count else np.empty(0, int)
    return top[np.argsort(-scores[top], kind="stable")[:count]]


def barred(sampling: SamplingParams, tokens: list[int], prompt_length: int) -> list[int]:
    """The tokens that would end the answer too early, or complete a bad word in it."""
    said = len(tokens) - prompt_length
    found = list(sampling.stop_tokens) if said < sampling.min_tokens else []
    for *beginning, last in sampling.bad_words:
        if len(beginning) <= said and tokens[len(tokens) - len(beginning) :] == beginning:
            found.append(last)
    return found


def adjust(logits: np.ndarray, sampling: SamplingParams, tokens: list[int], prompt_length: int) -> np.ndarray:
    """Applies the penalties, the bias and the bars. Only the repetition penalty counts the prompt.

    The result is in float64. Logits that need none of these are returned as they are.
    """
    bars = barred(sampling, tokens, prompt_length)
    penalised = sampling.presence_penalty or sampling.frequency_penalty
    if not (sampling.repetition_penalty != 1 or penalised or sampling.logit_bias or bars):
        return logits
    scores = logits.astype(np.float64)
    if sampling.repetition_penalty != 1:
        seen = np.unique(tokens)
        scores[seen] *= np.where(
            scores[seen] > 0, 1 / sampling.repetition_penalty, sampling.repetition_penalty
        )
    if penalised and len(tokens) > prompt_length:
        said, counts = np.unique(tokens[prompt_length:], return_counts=True)
        scores[said] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if sampling.logit_bias:
        scores[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
    scores[bars] = -np.inf
    return scores


def candidates(scores: np.ndarray, sampling: SamplingParams) -> tuple[np.ndarray, np.ndarray]:
    """The tokens left after top_k, top_p and min_p, in that order, with their relative weights."""
    with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to minus infinity
        weights = np.exp(np.subtract(scores, scores.max(), dtype=np.float64) / sampling.temperature)
    kept = best(weights, sampling.top_k) if sampling.top_k > 0 else np.arange(len(weights))
    weights = weights[kept]
    if sampling.top_p < 1:
        mass = weights.sum()
        # Together, tokens under this floor hold too little to matter, so only the rest are sorted.
        floor = min(1.0, (1 - sampling.top_p) * mass / len(weights))
        order = np.flatnonzero(weights >= floor)
        order = order[np.argsort(-weights[order], kind="stable")]
        order = order[: np.searchsorted(weights[order].cumsum(), sampling.top_p * mass) + 1]
        kept, weights = kept[order], weights[order]
    if sampling.min_p:
        likely = weights >= sampling.min_p
        kept, weights = kept[likely], weights[likely]
    return kept, weights


def sample(
    logits: np.ndarray,
    sampling: SamplingParams,
    tokens: list[int],
    prompt_length: int,
    allowed: np.ndarray | None = None,
) -> Token:
    """The token to follow `tokens`. Log-probabilities are the model's own, before any adjustment."""
    token = int(logits.argmax())  # a NaN counts as the greatest
    peak = logits[token]
    if not np.isfinite(peak):
        raise FloatingPointError(NOT_FINITE)
    scores = adjust(logits, sampling, tokens, prompt_length)
    if allowed is not None:
        scores = np.where(allowed, scores, -np.inf)
    if scores is not logits:
        token = int(scores.argmax())
        if scores[token] == -np.inf:
            raise ValueError(ALL_BARRED)
    if sampling.temperature:
        kept, weights = candidates(scores, sampling)
        edges = weights.cumsum()
        token = int(kept[np.searchsorted(edges, draw(sampling.seed, len(tokens)) * edges[-1], "right")])
    if sampling.top_logprobs is None:
        return Token(token)
    logprobs = np.maximum(logits - (peak + np.log(np.exp(logits - peak).sum())), LEAST_LOGPROB)
    top = [(int(index), float(logprobs[index])) for index in best(logprobs, sampling.top_logprobs)]
    return Token(token, float(logprobs[token]), top)
