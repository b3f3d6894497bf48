// What the bfloat16 and integer matmuls share: the pieces of a converted row of x, and prefetching.
#pragma once
#include "kernels.h"

enum { PIECE_WORDS = 16, STRIDE = 4 };  // STRIDE words of x are multiplied between prefetches

// 64 inputs in int8, for grouped weights. They are one block, or two if the weights' groups need that.
typedef struct {
  int8_t levels[4 * PIECE_WORDS];
  struct {
    float scale, sum;  // the sum of the rounded inputs, which the weights' offset multiplies
    int32_t start;     // the initial value of the block's sums, which cancels an 8-bit weight's ZERO_POINT
  } blocks[2];
} GroupedPiece;

// The weights to prefetch during a matmul: `lines` cache lines from `next`, which then advances by `pace` bytes.
typedef struct { const char *next; long pace, lines; int read_once; } Ahead;

INLINE void fetch(Ahead *ahead) {
  _Pragma("GCC unroll 1") for (long line = 0; line < ahead->lines; line++)
    prefetch_weights(ahead->next + 64 * line, ahead->read_once);
  ahead->next += ahead->pace;
}

// Prefetches later pieces of x into L1, a part at each stride.
INLINE void fetch_inputs(const void *later, int bytes, int word) {
  int share = bytes / (PIECE_WORDS / STRIDE);
  for (int at = 0; at < share; at += 64) __builtin_prefetch((const char *)later + word / STRIDE * share + at);
}

// From grouped_linear.c.
void round_grouped_piece(const Matrix *m, const float *x, GroupedPiece *piece);
// totals += x w, over the pieces [first, last) of one panel. x and w point at the first.
void grouped_patch(const Matrix *m, int panel, int first, int last, int rows, vec totals[][2], const void *x,
                   const void *w, const Ahead *ahead);
