"""Samples a whole step where its logits are, by host.py's rules. Only the results come back to the host."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.protocol.messages import Token
from chiasm_decoder.runner.input_batch import InputBatch, SamplingMetadata, Upload
from chiasm_decoder.runner.sampling.host import ALL_BANNED, MIN_LOGPROB, NOT_FINITE, Samples, banned, uniforms
from chiasm_decoder.scheduling.sequence import Sequence

SCORED_ROWS_AT_ONCE = 64  # which bounds the float32 copies
CANDIDATES = 1024  # a row whose top_k is no larger is sampled from only so many of its best scores
WIDE_ROWS_AT_ONCE = 128  # of the other rows, which need a weight for each token of the vocabulary


def adjust(logits: Tensor, metadata: SamplingMetadata, upload: Upload) -> Tensor:
    """Applies the penalties, the bias and the masks, in float64. Logits that need none stay as they are."""
    vocabulary = logits.shape[1]
    biases, bans = [], []  # (flat indices, amounts)
    for row in metadata.adjusted:
        sequence = metadata.sequences[row]
        sampling, start = sequence.sampling, row * vocabulary
        if bias := sampling.logit_bias:
            biases.append((start + np.array(list(bias)), np.array(list(bias.values()), np.float64)))
        if tokens := banned(sampling, metadata.tokens(row), sequence.prompt_length):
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


def choose(scores: Tensor, peaks: Tensor, chosen: Tensor, metadata: SamplingMetadata, upload: Upload) -> None:
    """Replaces the best token, in `chosen`, by a random one in each row that has a temperature."""
    settings = metadata.settings[metadata.slots, :4]
    if not (is_random := settings[:, 0] > 0).any():
        return
    pairs = zip(metadata.sequences, metadata.drafts, strict=True)
    numbers = uniforms([(each.sampling.seed, len(each.tokens) + len(draft)) for each, draft in pairs])
    table = np.column_stack([np.arange(len(settings)), settings, numbers])
    is_narrow = (settings[:, 1] <= CANDIDATES) & (scores.shape[1] > CANDIDATES)
    if len(narrow := table[is_random & is_narrow]):
        sample_rows(scores, scores.topk(CANDIDATES, sorted=False).values, peaks, upload(narrow), chosen)
    wide = table[is_random & ~is_narrow]
    for start in range(0, len(wide), WIDE_ROWS_AT_ONCE):
        sample_rows(scores, scores, peaks, upload(wide[start : start + WIDE_ROWS_AT_ONCE]), chosen)


def sample_rows(*tensors: Tensor) -> None:
    from chiasm_core.compute.gpu import triton_sampling  # CPU installs have no Triton

    triton_sampling.sample_rows(*tensors)


def most_likely(logprobs: Tensor, count: int) -> Tensor:
    """The ids of each row's `count` best tokens. topk leaves ties in any order, so the id is in its key."""
    keys = logprobs.abs().view(torch.int32).long().bitwise_left_shift_(32)
    keys |= torch.arange(logprobs.shape[1], device=logprobs.device)
    return keys.topk(count, largest=False).indices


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
    logits = logits.contiguous()
    scores = adjust(logits, metadata, upload)
    peaks, chosen = scores.max(1)
    choose(scores, peaks, chosen, metadata, upload)
    if scores is not logits:
        chosen.masked_fill_(peaks == -torch.inf, -1)
        peaks = logits.amax(1)
    ids = chosen.clamp(min=0)

    # Columns: the token, the peak logit, the token's log-probability, the top ones, and their ids.
    num_logprobs = [sequence.sampling.top_logprobs for sequence in metadata.sequences]
    most = min(logits.shape[1], max(filter(None, num_logprobs), default=0))
    table = logits.new_zeros(len(logits), 3 + 2 * most, dtype=torch.float64)
    table[:, 0], table[:, 1] = chosen, peaks
    if with_logprobs := [row for row, count in enumerate(num_logprobs) if count is not None]:
        rows = upload(np.array(with_logprobs))
        logprobs = logits[rows].float().log_softmax(1).clamp_(min=MIN_LOGPROB)
        columns = [logprobs.gather(1, ids[rows, None])]
        if most:
            top = most_likely(logprobs, most)
            columns += logprobs.gather(1, top), top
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

    def results() -> list[Token | Exception]:
        table = wait()
        if with_logprobs or not np.isfinite(table[:, 1]).all() or table[:, 0].min() < 0:
            return list(map(result, table.tolist(), num_logprobs))
        return list(map(Token, table[:, 0].astype(int).tolist()))

    return ids, results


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
