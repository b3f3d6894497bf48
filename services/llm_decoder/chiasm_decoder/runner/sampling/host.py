"""Samples on the host. A token depends only on the logits, seed and position, so any replica repeats it."""

import hashlib
import math
from collections.abc import Callable, Iterable

import numpy as np
from torch import Tensor

from chiasm_core.protocol.messages import NgramBan, SamplingParams, Token
from chiasm_decoder.runner.input_batch import SamplingMetadata

NOT_FINITE = "the logits are not finite, so the model may need a wider --dtype"
ALL_BANNED = (
    "its allowed tokens, bad words, n-gram ban, min_tokens and grammar leave no token that could come next"
)
MIN_LOGPROB = -9999  # JSON has no minus infinity
EMPTY_HASH = hashlib.blake2b(digest_size=8)  # a copy is quicker to make than a new one

# Each row's token id, for the next step to read, and a function that waits for each row's token or error.
Samples = tuple[Tensor | np.ndarray, Callable[[], list[Token | Exception]]]


def uniforms(seeds_and_positions: Iterable[tuple[int, int]]) -> np.ndarray:
    """For each seed and position, the random number in [0, 1) that picks the token there."""
    digests = []
    for pair in seeds_and_positions:
        hasher = EMPTY_HASH.copy()
        hasher.update(b"%d:%d" % pair)
        digests.append(hasher.digest())
    numbers: np.ndarray = (np.frombuffer(b"".join(digests), ">u8") >> 11) / 2**53
    return numbers


def best(scores: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` highest scores, highest first. Of equal ones, the lower index wins."""
    count = min(count, len(scores))
    top = np.flatnonzero(scores >= np.partition(scores, -count)[-count]) if count else np.empty(0, int)
    return top[np.argsort(-scores[top], kind="stable")[:count]]


def repeating(ban: NgramBan, recent: list[int]) -> list[int]:
    """The tokens that would complete an n-gram that `recent` already has."""
    before = ban.size - 1
    beginning = recent[len(recent) - before :]
    # Comparing one token first spares nearly all of the slices.
    ends = (end for end in range(before, len(recent)) if not before or recent[end - 1] == recent[-1])
    found = {recent[end] for end in ends if recent[end - before : end] == beginning}
    return list(found.difference(ban.exempt))


def banned(sampling: SamplingParams, tokens: list[int], prompt_length: int) -> list[int]:
    """The tokens that would end the output before min_tokens, or complete a bad word or a repeat in it."""
    said = len(tokens) - prompt_length
    found = list(sampling.stop_tokens) if said < sampling.min_tokens else []
    for *beginning, last in sampling.bad_words:
        if len(beginning) <= said and tokens[len(tokens) - len(beginning) :] == beginning:
            found.append(last)
    if ban := sampling.ngram_ban:
        found += repeating(ban, tokens[max(prompt_length, len(tokens) - ban.window) :])
    return found


def penalize(logits: np.ndarray, sampling: SamplingParams, token_counts: np.ndarray) -> np.ndarray:
    """Applies the penalties, in float64. Only the repetition penalty counts the prompt."""
    scores, seen, penalty = (
        logits.astype(np.float64),
        np.flatnonzero(token_counts > 0),
        sampling.repetition_penalty,
    )
    scores[seen] *= np.where(scores[seen] > 0, 1 / penalty, penalty)
    said = seen[token_counts[seen] > 1]
    scores[said] -= sampling.presence_penalty + sampling.frequency_penalty * (token_counts[said] >> 1)
    return scores


def adjust(logits: np.ndarray, sampling: SamplingParams, tokens: list[int], prompt_length: int) -> np.ndarray:
    """Applies the bias and the bans, in float64. Logits that need neither are returned as they are."""
    bans = banned(sampling, tokens, prompt_length)
    if not (sampling.logit_bias or bans):
        return logits
    scores = logits.astype(np.float64)
    scores[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
    scores[bans] = -np.inf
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
    token_counts: np.ndarray | None = None,
) -> Token:
    """The token to follow `tokens`. Log-probabilities are the model's own, before any adjustment."""
    token = int(logits.argmax())  # a NaN counts as the greatest
    peak = logits[token]
    if not math.isfinite(peak):
        raise FloatingPointError(NOT_FINITE)
    scores = logits if token_counts is None else penalize(logits, sampling, token_counts)
    scores = adjust(scores, sampling, tokens, prompt_length)
    if allowed is not None:
        scores = np.where(allowed, scores, -np.inf)
    if scores is not logits:
        token = int(scores.argmax())
        if scores[token] == -np.inf:
            raise ValueError(ALL_BANNED)
    if sampling.temperature:
        kept, weights = candidates(scores, sampling)
        edges = weights.cumsum()
        [number] = uniforms([(sampling.seed, len(tokens))])
        token = int(kept[np.searchsorted(edges, number * edges[-1], "right")])
    if sampling.top_logprobs is None:
        return Token(token)
    logprobs = np.maximum(logits - (peak + np.log(np.exp(logits - peak).sum())), MIN_LOGPROB)
    top = [(int(index), float(logprobs[index])) for index in best(logprobs, sampling.top_logprobs)]
    return Token(token, float(logprobs[token]), top)


def sample_batch(logits: np.ndarray, indices: list[int], metadata: SamplingMetadata) -> Samples:
    """Samples from `logits[indices]`, skipping the rows that follow a rejected draft token."""
    counts, masks = metadata.token_counts, metadata.masks
    token_counts = {} if counts is None else dict(zip(metadata.penalized, counts.numpy(), strict=True))
    samples: list[Token | Exception] = []
    ids = [0] * len(indices)
    for row, sequence in enumerate(metadata.sequences):
        if (draft := metadata.drafts[row]) and ids[row - 1] != draft[-1]:
            samples.append(samples[-1])  # which nobody reads
            continue
        own, tokens = logits[indices[row]], metadata.tokens(row) if draft else sequence.tokens
        try:
            token = sample(
                own, sequence.sampling, tokens, sequence.prompt_length, masks.get(row), token_counts.get(row)
            )
            samples.append(token)
            ids[row] = token.id
        except (FloatingPointError, ValueError) as error:
            samples.append(error)
    return np.array(ids), lambda: samples
