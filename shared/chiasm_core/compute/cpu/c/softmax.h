// The online softmax over chunks of one query's scores, which are in base 2.
#pragma once
#include "paired.h"

// Masks the scores outside [first, last) and returns the highest, or `peak` if that is higher.
INLINE float highest_score(float *scores, int from, int to, int first, int last, float peak) {
  for (int i = from; i < min(first, to); i++) scores[i] = -INFINITY;
  for (int i = max(last, from); i < to; i++) scores[i] = -INFINITY;
  vec left = splat(peak), right = left;
  for (int i = from; i < to; i += PANEL)
    left = vec_max(VEC(scores + i), left), right = vec_max(VEC(scores + i + LANES), right);
  return reduce_max(vec_max(left, right));
}

// Turns one query's scores into weights in place, and rescales its output and denominator so far.
// If `paired`, the weights are bfloat16, and fill the first half of `scores`.
INLINE void update_softmax(int paired, float *scores, int from, int to, float highest, float *peak, vec *denominator,
                           float *out, int padded) {
  vec sum = *denominator;
  if (highest > *peak) {
    vec shrink = power_of_two(splat(*peak - highest));
    for (int d = 0; d < padded; d += LANES) VEC(out + d) *= shrink;
    sum *= shrink, *peak = highest;
  }
  for (int i = from; i < to; i += PANEL) {
    vec left = VEC(scores + i) - highest, right = VEC(scores + i + LANES) - highest;
    if (paired) {
      left = rough_power_of_two(left), right = rough_power_of_two(right);
      VEC(scores + i / 2) = round_to_pairs(left, right);
    } else {
      VEC(scores + i) = left = power_of_two(left), VEC(scores + i + LANES) = right = power_of_two(right);
    }
    sum += left + right;
  }
  *denominator = sum;
}
