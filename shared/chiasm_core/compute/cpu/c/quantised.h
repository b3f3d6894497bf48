// Weight-only quantised matmul: weights are dequantised to float32 as they are read.
#pragma once
#include "kernels.h"

INLINE vec level(int format, uvec words, int field) {
  // An fp8's bits, shifted into a float32, give its value times 2^-120. The packed scales include 2^120.
  if (format == FLOAT8) return (vec)((uvec)((ivec)(words << (24 - 8 * field)) >> 4) & 0x87f00000u);
  return __builtin_convertvector((ivec)(format == INT8 ? words >> 8 * field & 255 : words >> 4 * field & 15), vec);
}

// `multiply` for one panel. With no rows, it writes the panel to `dequantised` as [inputs, PANEL].
INLINE void multiply_quantised(int rows, int format, const Matrix *m, long panel, vec sums[ROWS][2],
                               const float *x, float *dequantised) {
  int fields = format == INT4 ? 8 : 4, depth = m->inputs, group = m->group;
  const uvec *words = (const uvec *)m->panels + panel * (depth / fields) * 2;
  const vec *scales = (const vec *)m->scales + panel * (depth / group) * 4;
  for (int k = 0; k < depth; scales += 4) {
    vec left_scale = scales[0], right_scale = scales[1], left_offset = scales[2], right_offset = scales[3];
    for (int line = 0; line < LANES / 4; line++) __builtin_prefetch((const char *)scales + 1024 + 64 * line, 0, 2);
    for (int end = k + group; k < end; k += fields, words += 2) {
      for (int line = 0; line < LANES / 8; line++) __builtin_prefetch((const char *)words + 2048 + 64 * line, 0, 2);
      _Pragma("GCC unroll 8") for (int field = 0; field < fields; field++) {
        vec left = level(format, words[0], field) * left_scale + left_offset;
        vec right = level(format, words[1], field) * right_scale + right_offset;
        if (rows) add_products(rows, sums, x + k + field, depth, left, right);
        else VEC(dequantised + (k + field) * PANEL) = left, VEC(dequantised + (k + field) * PANEL + LANES) = right;
      }
    }
  }
}
