// Matmuls in bfloat16, summed in float32, where the processor has vdpbf16ps. On AMD's that has twice float32's
// rate. On Intel's it has half, and amx.h takes its place.
//
// A 32-bit word holds a pair of adjacent inputs: of one output in a panel, and of one row in x.
#pragma once
#include "kernels.h"

#ifdef __AVX512BF16__
#define MULTIPLIES_PAIRS 1

// Converts two vectors to bfloat16, rounding to nearest even and keeping their order.
INLINE vec round_to_pairs(vec first, vec second) { return (vec)_mm512_cvtne2ps_pbh(second, first); }

// Converts a row to bfloat16. `words` is padded with zeros to a whole vector.
INLINE void round_row(const float *x, int count, float *words) {
  for (int i = 0; i < count; i += 2 * LANES) {
    uint32_t inside = count - i < 2 * LANES ? (1u << (count - i)) - 1 : ~0u;
    __m512 low = _mm512_maskz_loadu_ps(inside, x + i), high = _mm512_maskz_loadu_ps(inside >> LANES, x + i + LANES);
    VEC(words + i / 2) = round_to_pairs(low, high);
  }
}

// Writes LANES values to the low or the high halves of `words`. Another thread may be writing the others.
INLINE void store_halves(float *words, const uint16_t *values, int high) {
  __m512i wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)values));
  _mm512_mask_storeu_epi16(words, 0x55555555u << high, _mm512_slli_epi32(wide, 16 * high));
}

// Converts to bfloat16, and pairs each lane of `low` with the same lane of `high`.
INLINE vec round_lanes_to_pairs(vec low, vec high) {
  ivec order = (ivec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (LANES << 16);
  return (vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)round_to_pairs(low, high));
}

// Pairs eight values of `low` with eight of `high`.
INLINE void interleave_eight(const uint16_t *low, const uint16_t *high, word *words) {
  __m256i first = _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)low));
  __m256i second = _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)high));
  _mm256_storeu_si256((__m256i *)words, first | _mm256_slli_epi32(second, 16));
}

INLINE vec add_pair_products(vec sum, vec a, vec b) {
  __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // in assembly, as in fmadd
  return sum;
}
#else
#define MULTIPLIES_PAIRS 0

// Callers compile everywhere, and run only where the instructions are.
INLINE vec round_to_pairs(vec first, vec second) { abort(); }
INLINE void round_row(const float *x, int count, float *words) { abort(); }
INLINE void store_halves(float *words, const uint16_t *values, int high) { abort(); }
INLINE vec round_lanes_to_pairs(vec low, vec high) { abort(); }
INLINE void interleave_eight(const uint16_t *low, const uint16_t *high, word *words) { abort(); }
INLINE vec add_pair_products(vec sum, vec a, vec b) { abort(); }
#endif

INLINE void add_pairs(int rows, vec sums[][2], const float *x, long x_stride, vec left, vec right) {
  EACH_ROW(r, rows) {
    vec factor = (vec)((ivec){0} + *(const word *)(x + r * x_stride));
    sums[r][0] = add_pair_products(sums[r][0], factor, left);
    sums[r][1] = add_pair_products(sums[r][1], factor, right);
  }
}

// Like `multiply`, over `depth` words, with the panel's second half at `more`. Strides count words.
INLINE void multiply_pairs(int rows, vec sums[][2], const float *x, long x_stride, const float *w, long w_stride,
                           const float *more, int depth) {
  if (__builtin_constant_p(depth)) {
    EACH_ROW(k, depth) add_pairs(rows, sums, x + k, x_stride, VEC(w + k * w_stride), VEC(more + k * w_stride));
    return;
  }
  const float *end = x + depth;
  _Pragma("GCC unroll 1") do add_pairs(rows, sums, x, x_stride, VEC(w), VEC(more));
  while (w += w_stride, more += w_stride, ++x < end);
}
