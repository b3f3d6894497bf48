// Integer matmuls for 4-bit and 8-bit weights that have a scale and an offset for each group of inputs.
//
// A block of inputs, which lies within one group, is rounded to int8. It adds to an output
//   (its levels . the weights' levels) * its scale * the group's scale + its sum * the group's offset.
// The dot product is exact and blocks are added in order, so any batch and any instruction set give the same bits.
#include "integer.h"
#include "pieces.h"

enum { PIECE_INPUTS = 4 * PIECE_WORDS, SCALES_AHEAD = 1024 };  // SCALES_AHEAD counts bytes

INLINE int blocks_in_piece(const Matrix *m) { return m->group % PIECE_INPUTS ? 2 : 1; }

INLINE void round_blocks(int blocks, const float *x, GroupedPiece *piece) {
  for (int block = 0, size = PIECE_INPUTS / blocks; block < blocks; block++) {
    int8_t *levels = piece->levels + block * size;
    float scale = quantise_int8(x + block * size, size, levels, &piece->blocks[block].start);
    int sum = 0;
    _Pragma("GCC unroll 1") for (int i = 0; i < size; i++) sum += levels[i];
    piece->blocks[block].scale = scale, piece->blocks[block].sum = scale * sum;
  }
}

void round_grouped_piece(const Matrix *m, const float *x, GroupedPiece *piece) {
  if (blocks_in_piece(m) == 1) round_blocks(1, x, piece);
  else round_blocks(2, x, piece);
}

// A position in a panel's [groups, scale and offset, PANEL], with the inputs that are left in its group.
typedef struct { const vec *scales; int left, size; } Group;

// The dot products of one block, which is `words` words of x from `first` on. Returns the next block's weights.
INLINE const ivec *multiply_block(int rows, int bits, ivec sums[][2], const GroupedPiece *x, const ivec *w, int first,
                                  int words, Ahead *ahead) {
  _Pragma("GCC unroll 2") for (int k = first; k < first + words; k += NIBBLE_WORDS) {
    EACH_ROW(n, NIBBLE_WORDS / STRIDE) {
      fetch(ahead);
      if (rows > 1) fetch_inputs(x + 2 * rows, rows * sizeof *x, k + n * STRIDE);
    }
    if (bits == 4) multiply_nibbles(rows, sums, (const word *)x + k, sizeof *x / 4, w);
    else multiply_quads(rows, sums, (const word *)x + k, sizeof *x / 4, w, NIBBLE_WORDS);
    w += 2 * NIBBLE_WORDS * bits / 8;
  }
  return w;
}

INLINE void patch_of_groups(int rows, int bits, int blocks, vec totals[][2], const GroupedPiece *x, const ivec *w,
                            int pieces, Group group, Ahead ahead) {
  if (rows > INTEGER_ROWS) return;  // never happens, and keeps these cases from being compiled
  for (; pieces; pieces--, x += rows)
    _Pragma("GCC unroll 1") for (int block = 0; block < blocks; block++) {
      ivec sums[ROWS][2];
      EACH_ROW(r, rows) sums[r][0] = sums[r][1] = (ivec){0} + (bits == 8 && ZERO_POINT ? x[r].blocks[block].start : 0);
      w = multiply_block(rows, bits, sums, x, w, block * PIECE_WORDS / blocks, PIECE_WORDS / blocks, &ahead);
      EACH_ROW(r, rows) EACH_ROW(half, 2) {
        vec scale = group.scales[half] * splat(x[r].blocks[block].scale);
        vec total = fmadd(totals[r][half], __builtin_convertvector(sums[r][half], vec), scale);
        totals[r][half] = fmadd(total, group.scales[2 + half], splat(x[r].blocks[block].sum));
      }
      if ((group.left -= PIECE_INPUTS / blocks)) continue;
      group.scales += 4, group.left = group.size;
      EACH_ROW(line, LANES / 4) __builtin_prefetch((const char *)group.scales + SCALES_AHEAD + 64 * line, 0, 2);
    }
}

#define PATCH(bits, blocks)                                                                                  \
  static void __attribute__((noinline)) patch_##bits##_##blocks(int rows, vec totals[][2], const void *x,    \
                                                                const void *w, int pieces, Group group,      \
                                                                const Ahead *ahead) {                        \
    if (MULTIPLIES_INTEGERS) { WITH_ROWS(rows, patch_of_groups, bits, blocks, totals, x, w, pieces, group, *ahead) } \
  }
PATCH(4, 1) PATCH(4, 2) PATCH(8, 1) PATCH(8, 2)

void grouped_patch(const Matrix *m, int panel, int first, int last, int rows, vec totals[][2], const void *x,
                   const void *w, const Ahead *ahead) {
  int start = first * PIECE_INPUTS, whole = blocks_in_piece(m) == 1;
  long groups = cdiv(cdiv(m->inputs, PIECE_INPUTS) * PIECE_INPUTS, m->group);
  Group group = {(const vec *)m->scales + 4 * (panel * groups + start / m->group), m->group - start % m->group, m->group};
  (m->format == GROUPED_INT4 ? (whole ? patch_4_1 : patch_4_2)
                             : (whole ? patch_8_1 : patch_8_2))(rows, totals, x, w, last - first, group, ahead);
}
