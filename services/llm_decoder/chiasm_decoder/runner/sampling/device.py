"""host.py's choices, made for a whole step where the logits are. Only the results come back."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.protocol.messages import SamplingParams, Token
from chiasm_decoder.runner.sampling.host import ALL_BARRED, LEAST_LOGPROB, NOT_FINITE, barred, draw
from chiasm_decoder.scheduling.sequence import Sequence

Upload = Callable[[np.ndarray], Tensor]


def adjust(logits: Tensor, sequences: list[Sequence], upload: Upload) -> Tensor:
    """Applies the penalties, the bias and the masks, in float64. Logits that need none stay as they are."""
    repeated, said, biased, bars, masked = [], [], [], [], []  # all but the last: (flat indices, amounts)
    for row, sequence in enumerate(sequences):
        sampling, start = sequence.sampling, row * logits.shape[1]
        if sampling.repetition_penalty != 1:
            seen = np.unique(sequence.tokens)
            repeated.append((start + seen, np.full(len(seen), sampling.repetition_penalty, np.float64)))
        penalised = sampling.presence_penalty or sampling.frequency_penalty
        if penalised and (answer := sequence.tokens[sequence.prompt_length :]):
            seen, counts = np.unique(answer, return_counts=True)
            said.append((start + seen, -(sampling.presence_penalty + sampling.frequency_penalty * counts)))
        if bias := sampling.logit_bias:
            biased.append((start + np.array(list(bias)), np.array(list(bias.values()), np.float64)))
        if tokens := barred(sampling, sequence.tokens, sequence.prompt_length):
            bars.append((start + np.array(tokens), np.full(len(tokens), -np.inf)))
        if (allowed := sequence.allowed(logits.shape[1])) is not None:
            masked.append((row, allowed))
    if not (repeated or said or biased or bars or masked):
        return logits

    def joined(pairs: list[tuple[np.ndarray, np.ndarray]]) -> list[Tensor]:
        return [upload(np.concatenate(column)) for column in zip(*pairs, strict=True)]

    scores = logits.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
    flat = scores.view(-1)
    if repeated:
        at, penalty = joined(repeated)
        flat[at] *= torch.where(flat[at] > 0, 1 / penalty, penalty)
    for at, amount in map(joined, filter(None, (said, biased, bars))):
        flat[at] += amount
    if masked:
        rows, masks = (upload(np.array(column)) for column in zip(*masked, strict=True))
        scores[rows] = scores[rows].masked_fill(~masks, -torch.inf)
    return scores


def ranks(sampling: SamplingParams) -> bool:
    """Whether the draw goes through the tokens by weight, and not by id."""
    return sampling.top_k > 0 or sampling.top_p < 1


def drawn(scores: Tensor, sequences: list[Sequence], ranked: bool, upload: Upload) -> Tensor:
    """A token for each row, or -1 where the weights are not numbers. A dropped token weighs nothing."""
    vocabulary = scores.shape[1]
    settings = [
        (
            (sampling := sequence.sampling).temperature,
            min(sampling.top_k, vocabulary) if sampling.top_k > 0 else vocabulary,
            sampling.top_p if sampling.top_p < 1 else np.inf,
            sampling.min_p,
            draw(sampling.seed, len(sequence.tokens)),
        )
        for sequence in sequences
    ]
    temperature, top_k, top_p, min_p, uniform = upload(np.array(settings, np.float64)).split(1, 1)
    weights = (scores.double() - scores.amax(1, keepdim=True)).div_(temperature).exp_()
    if ranked:
        weights, order = weights.sort(dim=1, descending=True, stable=True)
        rank = torch.arange(vocabulary, device=scores.device)
        edges = weights.masked_fill_(rank >= top_k, 0).cumsum(1)
        weights.masked_fill_(rank > (edges < top_p * edges[:, -1:]).sum(1, keepdim=True), 0)
    weights.masked_fill_(weights < min_p, 0)
    # A parallel sum may creep up by a rounding where it adds nothing, and that must not pick a token.
    edges = weights.cumsum(1).masked_fill_(weights == 0, 0)
    mass = edges.amax(1, keepdim=True)
    chosen = (edges > uniform * mass).byte().argmax(1, keepdim=True)
    return (order.gather(1, chosen) if ranked else chosen).masked_fill(~(mass > 0), -1)[:, 0]


def choose(scores: Tensor, sequences: list[Sequence], upload: Upload) -> Tensor:
    chosen, samplings = scores.argmax(1), [sequence.sampling for sequence in sequences]
    for ranked in (False, True):
        if rows := [row for row, each in enumerate(samplings) if each.temperature and ranks(each) == ranked]:
            at = upload(np.array(rows))
            chosen[at] = drawn(scores[at], [sequences[row] for row in rows], ranked, upload)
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


class Draw:
    """The token to follow each sequence, from [sequences, vocabulary] logits. Only `results` waits."""

    def __init__(self, backend: Backend, logits: Tensor, sequences: list[Sequence]) -> None:
        self.sequences = sequences
        scores = adjust(logits, sequences, backend.upload)
        chosen = choose(scores, sequences, backend.upload)
        if scores is not logits:
            chosen.masked_fill_(scores.amax(1) == -torch.inf, -1)
        self.chosen = chosen.clamp(min=0)  # [sequences], to be fed to the next step

        # A row of the table: the token, the peak, the token's log-probability, the top ones' and their ids.
        wanted = [sequence.sampling.top_logprobs for sequence in sequences]
        self.most = most = min(logits.shape[1], max(count or 0 for count in wanted))
        table = logits.new_zeros(len(sequences), 3 + 2 * most, dtype=torch.float64)
        table[:, 0], table[:, 1] = chosen, logits.amax(1)
        if rows := [row for row, count in enumerate(wanted) if count is not None]:
            at = backend.upload(np.array(rows))
            logprobs = logits[at].float().log_softmax(1).clamp_(min=LEAST_LOGPROB)
            # topk would order equal values as it liked.
            top = logprobs.sort(dim=1, descending=True, stable=True) if most else ()
            columns = [logprobs.gather(1, self.chosen[at, None]), *(part[:, :most] for part in top)]
            table[at, 2:] = torch.cat([column.double() for column in columns], 1)
        self.table = download(table)

    def results(self) -> list[Token | Exception]:
        return list(map(self._result, self.sequences, self.table().tolist()))

    def _result(self, sequence: Sequence, row: list[float]) -> Token | Exception:
        token, peak, logprob, *rest = row
        if not math.isfinite(peak):
            return FloatingPointError(NOT_FINITE)
        if token < 0:
            return ValueError(ALL_BARRED)
        if (count := sequence.sampling.top_logprobs) is None:
            return Token(int(token))
        best = list(zip(map(int, rest[self.most :]), rest[: self.most], strict=True))
        return Token(int(token), logprob, best[:count])


def sample_all(backend: Backend, logits: Tensor, sequences: list[Sequence]) -> list[Token]:
    """A draw that waits for its tokens, and raises if any sequence has none."""
    tokens = []
    for result in Draw(backend, logits, sequences).results() if sequences else ():
        if isinstance(result, Exception):
            raise result
        tokens.append(result)
    return tokens
