"""Samples a whole step where its logits are, by host.py's rules. Only the results come back to the host."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.protocol.messages import Token
from chiasm_decoder.runner.input_batch import InputBatch, SamplingMetadata, Upload
from chiasm_decoder.runner.sampling.host import ALL_BANNED, MIN_LOGPROB, NOT_FINITE, Samples, banned, uniform
from chiasm_decoder.scheduling.sequence import Sequence

SCORED_ROWS_AT_ONCE = 64  # which bounds the float32 copies


def adjust(logits: Tensor, metadata: SamplingMetadata, upload: Upload) -> Tensor:
    """Applies the penalties, the bias and the masks, in float64. Logits that need none stay as they are."""
    vocabulary = logits.shape[1]
    biases, bans = [], []  # (flat indices, amounts)
    for row, sequence in enumerate(metadata.sequences):
        sampling, start = sequence.sampling, row * vocabulary
        if bias := sampling.logit_bias:
            biases.append((start + np.array(list(bias)), np.array(list(bias.values()), np.float64)))
        may_ban = sampling.min_tokens or sampling.bad_words
        if may_ban and (tokens := banned(sampling, metadata.tokens(row), sequence.prompt_length)):
            bans.append((start + np.array(tokens), np.full(len(tokens), -np.inf)))
    if not (metadata.penalized or metadata.masks or biases or bans):
        return logits

    scores = logits.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
    if (counts := metadata.token_counts) is not None:
        penalized = np.array(metadata.penalized)
        repetition, presence, frequency = upload(metadata.settings[metadata.slots][penalized, 4:]).split(1, 1)
        rows = upload(penalized)
        own = scores[rows]
        own *= torch.where(own > 0, 1 / repetition, repetition).masked_fill_(counts == 0, 1)
        scores[rows] = own.sub_((frequency * (counts >> 1)).add_(presence).masked_fill_(counts < 2, 0))
    for pairs in filter(None, (biases, bans)):
        indices, amounts = (upload(np.concatenate(column)) for column in zip(*pairs, strict=True))
        scores.view(-1)[indices] += amounts
    if masks := metadata.masks:
        rows = upload(np.array(list(masks)))
        scores[rows] = scores[rows].masked_fill(~upload(np.array(list(masks.values()))), -torch.inf)
    return scores


def random_tokens(scores: Tensor, settings: Tensor, by_rank: bool) -> Tensor:
    """A token for each row, or -1 where the weights are not numbers. A filtered token weighs nothing."""
    temperature, top_k, top_p, min_p, random = settings.split(1, 1)
    weights = (scores.double() - scores.amax(1, keepdim=True)).div_(temperature).exp_()
    if by_rank:
        weights, order = weights.sort(dim=1, descending=True, stable=True)
        rank = torch.arange(scores.shape[1], device=scores.device)
        edges = weights.masked_fill_(rank >= top_k, 0).cumsum(1)
        weights.masked_fill_(rank > (edges < top_p * edges[:, -1:]).sum(1, keepdim=True), 0)
    weights.masked_fill_(weights < min_p, 0)
    # A parallel sum may creep up by a rounding where it adds nothing, and that must not pick a token.
    edges = weights.cumsum(1).masked_fill_(weights == 0, 0)
    mass = edges.amax(1, keepdim=True)
    chosen = (edges > random * mass).byte().argmax(1, keepdim=True)
    return (order.gather(1, chosen) if by_rank else chosen).masked_fill(~(mass > 0), -1)[:, 0]


def choose(scores: Tensor, metadata: SamplingMetadata, upload: Upload) -> Tensor:
    """Picks each row's token. Sampling goes through tokens by rank with top_k or top_p, and else by id."""
    chosen, settings = scores.argmax(1), metadata.settings[metadata.slots, :5]
    is_random, is_ranked = settings[:, 0] > 0, np.isfinite(settings[:, 1:3]).any(1)
    if is_random.any():
        pairs = zip(metadata.sequences, metadata.drafts, strict=True)
        settings[:, 4] = [uniform(each.sampling.seed, len(each.tokens) + len(draft)) for each, draft in pairs]
    for by_rank in (False, True):
        if len(group := np.flatnonzero(is_random & (is_ranked == by_rank))):
            rows = upload(group)
            chosen[rows] = random_tokens(scores[rows], upload(settings[group]), by_rank)
    return chosen


def download(tensor: Tensor) -> Callable[[], np.ndarray]:
    """Queues a copy to the host. The function that it returns waits for that, and for no later work."""
    if not tensor.is_cuda:
        return tensor.numpy
    copy, done = tensor.to("cpu", non_blocking=True), torch.cuda.Event(blocking=True)
    done.record()

    def wait() -> np.ndarray:
        done.synchronize()
        return copy.numpy()

    return wait


def sample_batch(logits: Tensor, metadata: SamplingMetadata, upload: Upload) -> Samples:
    """Queues the sampling of each row of [rows, vocabulary] logits, without waiting for the device."""
    scores = adjust(logits, metadata, upload)
    chosen = choose(scores, metadata, upload)
    if scores is not logits:
        chosen.masked_fill_(scores.amax(1) == -torch.inf, -1)
    ids = chosen.clamp(min=0)

    # Columns: the token, the peak logit, the token's log-probability, the top ones, and their ids.
    num_logprobs = [sequence.sampling.top_logprobs for sequence in metadata.sequences]
    most = min(logits.shape[1], max(filter(None, num_logprobs), default=0))
    table = logits.new_zeros(len(logits), 3 + 2 * most, dtype=torch.float64)
    table[:, 0], table[:, 1] = chosen, logits.amax(1)
    if with_logprobs := [row for row, count in enumerate(num_logprobs) if count is not None]:
        rows = upload(np.array(with_logprobs))
        logprobs = logits[rows].float().log_softmax(1).clamp_(min=MIN_LOGPROB)
        top = logprobs.sort(dim=1, descending=True, stable=True) if most else ()  # topk's ties have no order
        columns = [logprobs.gather(1, ids[rows, None]), *(part[:, :most] for part in top)]
        table[rows, 2:] = torch.cat([column.double() for column in columns], 1)
    wait = download(table)

    def result(row: list[float], count: int | None) -> Token | Exception:
        if not math.isfinite(row[1]):
            return FloatingPointError(NOT_FINITE)
        if row[0] < 0:
            return ValueError(ALL_BANNED)
        if count is None:
            return Token(int(row[0]))
        best = list(zip(map(int, row[3 + most :]), row[3 : 3 + most], strict=True))
        return Token(int(row[0]), row[2], best[:count])

    return ids, lambda: list(map(result, wait().tolist(), num_logprobs))


def sample_all(backend: Backend, logits: Tensor, sequences: list[Sequence]) -> list[Token | Exception]:
    """Samples once for each sequence and waits for the results, for the checks at start-up."""
    metadata = InputBatch(*logits.shape).sampling_metadata(sequences, [()] * len(sequences), backend.upload)
    return sample_batch(logits, metadata, backend.upload)[1]()


def score(logits: Tensor | np.ndarray, tokens: list[int], top: int) -> list[Token]:
    """A prompt's log-probabilities. Each row of `logits` is from the position before its token."""
    scored: list[Token] = []
    for start in range(0, len(tokens), SCORED_ROWS_AT_ONCE):
        ids = tokens[start : start + SCORED_ROWS_AT_ONCE]
        logprobs = torch.as_tensor(logits[start : start + SCORED_ROWS_AT_ONCE]).float().log_softmax(1)
        own = logprobs.gather(1, torch.tensor(ids, device=logprobs.device)[:, None])
        ranks = (logprobs > own).sum(1) + 1
        values, best = logprobs.topk(min(top, logprobs.shape[1]))
        own_values = own[:, 0].clamp(min=MIN_LOGPROB).tolist()
        if np.isnan(own_values).any():
            raise FloatingPointError(NOT_FINITE)
        pairs = zip(best.tolist(), values.clamp(min=MIN_LOGPROB).tolist(), strict=True)
        tops = [list(zip(*pair, strict=True)) for pair in pairs]
        scored += map(Token, ids, own_values, tops, ranks.tolist())
    return scored
