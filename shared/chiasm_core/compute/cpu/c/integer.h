// Matmuls in int8. Their int32 sums are exact, so every instruction set gives the same result.
//
// A 32-bit word holds a quad of adjacent inputs: of one output in a panel, and of one row in x.
#pragma once
#include "kernels.h"

// add_quad_products adds, in each lane, the products of the four bytes of x and of w.
// ZERO_POINT is the byte that stands for a weight of zero. INTEGER_ROWS x PANEL sums stay in registers.
#define MULTIPLIES_INTEGERS 1
#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__))
enum { ZERO_POINT = 128, INTEGER_ROWS = ROWS };
INLINE ivec add_quad_products(ivec sum, ivec x, ivec w) {  // in assembly, as in fmadd
#ifdef __AVX512VNNI__
  __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
#else
  __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));
#endif
  return sum;
}
#elif defined(__AVX512BW__)
// vpmaddubsw takes one unsigned factor and saturates. With w's sign moved to x, no pair reaches its limit.
enum { ZERO_POINT = 0, INTEGER_ROWS = ROWS };
INLINE ivec add_quad_products(ivec sum, ivec x, ivec w) {
  __mmask64 negative = _mm512_movepi8_mask((__m512i)w);
  __m512i turned = _mm512_mask_sub_epi8((__m512i)x, negative, _mm512_setzero_si512(), (__m512i)x);
  sum += (ivec)_mm512_madd_epi16(_mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)w), turned), _mm512_set1_epi16(1));
  __asm__ volatile("" : "+v"(sum));  // or gcc puts off the additions, and spills what they add
  return sum;
}
#elif defined(__AVX2__) && !defined(__AVX512F__)
enum { ZERO_POINT = 0, INTEGER_ROWS = 4 };
INLINE ivec add_quad_products(ivec sum, ivec x, ivec w) {
  __m256i turned = _mm256_sign_epi8((__m256i)x, (__m256i)w);
  sum += (ivec)_mm256_madd_epi16(_mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)w), turned), _mm256_set1_epi16(1));
  __asm__ volatile("" : "+x"(sum));
  return sum;
}
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
enum { ZERO_POINT = 0, INTEGER_ROWS = ROWS };
INLINE ivec add_quad_products(ivec sum, ivec x, ivec w) {
  return (ivec)vdotq_s32((int32x4_t)sum, (int8x16_t)w, (int8x16_t)x);
}
#else
#undef MULTIPLIES_INTEGERS
#define MULTIPLIES_INTEGERS 0
enum { ZERO_POINT = 0, INTEGER_ROWS = ROWS };
INLINE ivec add_quad_products(ivec sum, ivec x, ivec w) { abort(); }
#endif

// sums[r] += row r of x times a panel, over `depth` words, which is a small constant. Strides count words.
INLINE void multiply_quads(int rows, ivec sums[][2], const word *x, long x_stride, const ivec *w, int depth) {
  EACH_ROW(k, depth) {
    ivec left = w[2 * k], right = w[2 * k + 1];
    EACH_ROW(r, rows) {
      ivec factor = (ivec){0} + x[r * x_stride + k];
      sums[r][0] = add_quad_products(sums[r][0], factor, left);
      sums[r][1] = add_quad_products(sums[r][1], factor, right);
    }
  }
}

// With 4-bit weights and no dot product instruction, x86 sums in 16 bits, which takes half of int8's instructions.
// A 16-bit lane gets two products from each of NIBBLE_WORDS words of x, at most 2 * 8 * 15 * 127, and cannot overflow.
enum { NIBBLE_WORDS = 8 };
#if defined(__AVX512BW__) && !defined(__AVX512VNNI__)
#define X86(operation) _mm512_##operation
typedef __m512i x86_vec;
#elif defined(__AVX2__) && !defined(__AVX512F__) && !defined(__AVXVNNI__)
#define X86(operation) _mm256_##operation
typedef __m256i x86_vec;
#endif
#ifdef X86
INLINE ivec begin_nibble_sum(ivec sum) { return (ivec){0}; }
INLINE ivec add_nibble_products(ivec part, ivec x, ivec w) {
  part = (ivec)X86(add_epi16)((x86_vec)part, X86(maddubs_epi16)((x86_vec)w, (x86_vec)x));
  __asm__ volatile("" : "+v"(part));  // as in add_quad_products
  return part;
}
INLINE ivec end_nibble_sum(ivec sum, ivec part) { return sum + (ivec)X86(madd_epi16)((x86_vec)part, X86(set1_epi16)(1)); }
#else
// Levels from 0 to 15 are the same whether the instruction takes them as signed or unsigned.
INLINE ivec begin_nibble_sum(ivec sum) { return sum; }
INLINE ivec add_nibble_products(ivec part, ivec x, ivec w) { return add_quad_products(part, x, w); }
INLINE ivec end_nibble_sum(ivec sum, ivec part) { return part; }
#endif

// `multiply_quads` over NIBBLE_WORDS words of x, for 4-bit levels. A word of w holds one quad in the low halves of
// its bytes, and the next quad in the high halves.
INLINE void multiply_nibbles(int rows, ivec sums[][2], const word *x, long x_stride, const ivec *w) {
  ivec parts[ROWS][2];
  EACH_ROW(r, rows) parts[r][0] = begin_nibble_sum(sums[r][0]), parts[r][1] = begin_nibble_sum(sums[r][1]);
  EACH_ROW(k, NIBBLE_WORDS) {
    ivec left = w[k / 2 * 2] >> k % 2 * 4 & 0x0f0f0f0f, right = w[k / 2 * 2 + 1] >> k % 2 * 4 & 0x0f0f0f0f;
    EACH_ROW(r, rows) {
      ivec factor = (ivec){0} + x[r * x_stride + k];
      parts[r][0] = add_nibble_products(parts[r][0], factor, left);
      parts[r][1] = add_nibble_products(parts[r][1], factor, right);
    }
  }
  EACH_ROW(r, rows) EACH_ROW(half, 2) sums[r][half] = end_nibble_sum(sums[r][half], parts[r][half]);
}

typedef union { float number; int32_t bits; } FloatBits;

// Magnitudes order as their bits do, with infinity and NaN last.
INLINE int32_t magnitude_bits(float x) { return (FloatBits){x}.bits & INT32_MAX; }

// The int8 scale of values whose largest magnitude has these bits. `inverse` is for `level_of`.
INLINE float scale_for(int32_t bits, float *inverse) {
  float peak = (FloatBits){.bits = bits}.number;
  *inverse = 127 / (peak < 1e-30f ? 1e-30f : peak);
  return peak * (1.0f / 127);
}

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
INLINE int32_t level_of(float x, float inverse) { return (FloatBits){x * inverse + 12582912.0f}.bits - 0x4b400000; }

// Quantises x to symmetric int8 and returns the scale, which is not finite if x is not.
// Dot products with it must start from `start`, which cancels the weights' ZERO_POINT.
INLINE float quantise_int8(const float *restrict x, int count, int8_t *restrict levels, int32_t *start) {
  int32_t largest = 0;
  uint32_t sum = 0;
  _Pragma("GCC unroll 1") for (int i = 0; i < count; i++) largest = max(largest, magnitude_bits(x[i]));
  float inverse, scale = scale_for(largest, &inverse);
  _Pragma("GCC unroll 1") for (int i = 0; i < count; i++)
    levels[i] = level_of(x[i], inverse), sum += level_of(x[i], inverse);
  *start = -ZERO_POINT * sum;
  return scale;
}
