"""The log-probabilities of a prompt's own tokens, worked out where the logits are."""

import numpy as np
import torch

from chiasm_core.protocol.messages import Token
from chiasm_decoder.runner.runner import Logits
from chiasm_decoder.runner.sampling.host import LEAST_LOGPROB, NOT_FINITE

ROWS_AT_ONCE = 64  # which bounds the float32 copies


def score(logits: Logits, tokens: list[int], top: int) -> list[Token]:
    """Each row of [tokens, vocabulary] logits is from the position before its token."""
    scored: list[Token] = []
    for start in range(0, len(tokens), ROWS_AT_ONCE):
        ids = tokens[start : start + ROWS_AT_ONCE]
        logprobs = torch.as_tensor(logits[start : start + ROWS_AT_ONCE]).float().log_softmax(1)
        own = logprobs.gather(1, torch.tensor(ids, device=logprobs.device)[:, None])
        ranks = (logprobs > own).sum(1) + 1
        values, best = logprobs.topk(min(top, logprobs.shape[1]))
        own_values = own[:, 0].clamp(min=LEAST_LOGPROB).tolist()
        if np.isnan(own_values).any():
            raise FloatingPointError(NOT_FINITE)
        pairs = zip(best.tolist(), values.clamp(min=LEAST_LOGPROB).tolist(), strict=True)
        tops = [list(zip(*pair, strict=True)) for pair in pairs]
        scored += map(Token, ids, own_values, tops, ranks.tolist())
    return scored
