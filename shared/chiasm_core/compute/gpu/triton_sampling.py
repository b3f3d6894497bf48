"""Samples with top_k, top_p and min_p in two Triton kernels, without sorting the vocabulary.

Laid end to end from the best score down, tokens' weights cover a line. Each filter keeps a first part of that
line, and the random number picks a point in what is left. Bisection over the scores finds the token at a
point. Weights are summed as integers, called masses, so no sum depends on the order of its terms.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# A row of settings: its row of the scores, temperature, top_k, top_p, min_p and the random number.
SETTINGS = tl.constexpr(6)
INFINITY = tl.constexpr(float("inf"))
LARGEST_BLOCK = 4096  # scores that `pick_kernel` reads at a time
WEIGHED = 512  # by one program of `weigh_kernel`


@triton.jit
def mass_of(score: tl.tensor, peak: tl.tensor, temperature: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """The weight in fixed point, where the best token has UNIT. A weight that is not a number gives 0."""
    weight = tl.exp((score.to(tl.float64) - peak) / temperature)
    return tl.where(weight > 0, weight * UNIT, 0.0).to(tl.int64)


@triton.jit
def widened(scores: tl.tensor) -> tl.tensor:
    return scores.to(tl.float64 if scores.dtype.is_fp64() else tl.float32)


@triton.jit
def weigh_kernel(
    candidates: tl.tensor,
    peaks: tl.tensor,
    settings: tl.tensor,
    masses: tl.tensor,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Runs on the whole GPU, because most cards are slow at float64's exponential."""
    sample, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row, temperature = (
        tl.load(settings + sample * SETTINGS).to(tl.int64),
        tl.load(settings + sample * SETTINGS + 1),
    )
    scores = widened(tl.load(candidates + row * WIDTH + at, at < WIDTH, 0.0))
    peak = widened(tl.load(peaks + row)).to(tl.float64)
    tl.store(masses + sample * WIDTH + at, mass_of(scores, peak, temperature, UNIT), at < WIDTH)


@triton.jit
def bisect(
    candidates: tl.tensor,
    masses: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    point: tl.tensor,
    BY_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The score of the token at `point`, and the count and mass of all better scores.

    The score is between `low` and the best, `high`. If BY_COUNT, `point` is a rank, from 0.
    """
    count_above, mass_above = tl.full([], 0, tl.int32), tl.full([], 0, tl.int64)
    while low < high:
        pivot = low * 0.5 + high * 0.5
        pivot = tl.where((low <= pivot) & (pivot < high), pivot, low)  # the middle may round to an end
        count, mass = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int64)
        next_up, next_down = tl.zeros([BLOCK], low.dtype) + high, tl.zeros([BLOCK], low.dtype) + low
        for start in range(0, WIDTH, BLOCK):
            at = start + tl.arange(0, BLOCK)
            scores = tl.where(at < WIDTH, widened(tl.load(candidates + at, at < WIDTH, 0.0)), low)
            better = scores > pivot
            count += better.to(tl.int32)
            mass += tl.where(better, tl.load(masses + at, at < WIDTH, 0), 0)
            next_up = tl.minimum(next_up, tl.where(better, scores, high))
            next_down = tl.maximum(next_down, tl.where(better, low, scores))
        counted, weighed = tl.sum(count, 0), tl.sum(mass, 0)
        if (counted if BY_COUNT else weighed) > point:
            low = tl.min(next_up, 0)
        else:
            high, count_above, mass_above = tl.max(next_down, 0), counted, weighed
    return low, count_above, mass_above


@triton.jit
def token_at(
    scores: tl.tensor,
    masses: tl.tensor,
    least: tl.tensor,
    point: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The token at `point` in order of id, among those whose mass is at least `least`.

    Without `masses`, each token whose score equals `least` has a mass of 1.
    """
    start, token = tl.full([], 0, tl.int32), tl.full([], -1, tl.int32)
    while (start < WIDTH) & (point >= 0):
        at = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
        if masses is None:
            mass = ((at < WIDTH) & (widened(tl.load(scores + at, at < WIDTH, 0.0)) == least)).to(tl.int64)
        else:
            mass = tl.load(masses + at, at < WIDTH, 0)
            mass = tl.where(mass >= least, mass, 0)
        total = tl.sum(mass, 0)
        if total > 0:
            token = tl.max(tl.where((mass > 0) & (tl.cumsum(mass, 0) - mass <= point), at, -1), 0)
        point -= total
        start += BLOCK
    return token


@triton.jit
def pick_kernel(
    scores: tl.tensor,
    candidates: tl.tensor,
    peaks: tl.tensor,
    settings: tl.tensor,
    masses: tl.tensor,
    chosen: tl.tensor,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    VOCABULARY: tl.constexpr,
    VOCABULARY_BLOCK: tl.constexpr,
) -> None:
    own = settings + tl.program_id(0) * SETTINGS
    row, temperature = tl.load(own).to(tl.int64), tl.load(own + 1)
    top_k, top_p, min_p, random = tl.load(own + 2), tl.load(own + 3), tl.load(own + 4), tl.load(own + 5)
    candidates += row * WIDTH
    masses += tl.program_id(0).to(tl.int64) * WIDTH
    best, least_mass = widened(tl.load(peaks + row)), (min_p * UNIT).to(tl.int64)
    peak = best.to(tl.float64)

    counts, totals, likely = (
        tl.zeros([BLOCK], tl.int32),
        tl.zeros([BLOCK], tl.int64),
        tl.zeros([BLOCK], tl.int64),
    )
    lows = tl.zeros([BLOCK], best.dtype) + best
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        mass = tl.load(masses + at, at < WIDTH, 0)
        counts += (mass > 0).to(tl.int32)
        totals += mass
        likely += tl.where(mass >= least_mass, mass, 0)
        lows = tl.where(mass > 0, tl.minimum(lows, widened(tl.load(candidates + at, at < WIDTH, 0.0))), lows)
    kept, low = tl.sum(totals, 0), tl.min(lows, 0)

    if top_k < tl.sum(counts, 0):
        low, count, above = bisect(candidates, masses, low, best, top_k.to(tl.int32) - 1, True, WIDTH, BLOCK)
        kept = above + (top_k.to(tl.int32) - count) * mass_of(low, peak, temperature, UNIT)
    if (top_p < 1) & (kept > 0):  # keeps the token that reaches top_p, whole
        last = tl.minimum(tl.maximum(tl.ceil(top_p * kept.to(tl.float64)).to(tl.int64), 1), kept) - 1
        low, count, above = bisect(candidates, masses, low, best, last, False, WIDTH, BLOCK)
        each = tl.maximum(mass_of(low, peak, temperature, UNIT), 1)
        kept = tl.minimum(kept, above + ((last - above) // each + 1) * each)
    kept = tl.minimum(kept, tl.sum(likely, 0))
    point = tl.minimum((random * kept.to(tl.float64)).to(tl.int64), kept - 1)

    if ((top_k < INFINITY) | (top_p < 1)) & (kept > 0):
        low, count, above = bisect(candidates, masses, low, best, point, False, WIDTH, BLOCK)
        among_equals = (point - above) // tl.maximum(mass_of(low, peak, temperature, UNIT), 1)
        token = token_at(scores + row * VOCABULARY, None, low, among_equals, VOCABULARY, VOCABULARY_BLOCK)
    else:
        token = token_at(None, masses, least_mass, point, WIDTH, BLOCK)
    tl.store(chosen + row, token.to(tl.int64))


def sample_rows(scores: Tensor, candidates: Tensor, peaks: Tensor, settings: Tensor, chosen: Tensor) -> None:
    """Writes a token to `chosen` for each row of `settings`, or -1 where the weights are not numbers.

    `candidates` is `scores` itself, or at least the top_k of each of its rows, in any order.
    """
    vocabulary, width = scores.shape[1], candidates.shape[1]
    block, vocabulary_block = (min(LARGEST_BLOCK, triton.next_power_of_2(n)) for n in (width, vocabulary))
    unit = 2 ** (62 - vocabulary.bit_length())  # so that a whole row's mass fits in an int64
    masses = candidates.new_empty(len(settings), width, dtype=torch.int64)
    weighed = min(block, WEIGHED)
    weigh_kernel[len(settings), triton.cdiv(width, weighed)](
        candidates, peaks, settings, masses, unit, width, weighed
    )
    pick_kernel[(len(settings),)](
        *(scores, candidates, peaks, settings, masses, chosen),
        *(unit, width, block, vocabulary, vocabulary_block),
        num_warps=16,
    )
