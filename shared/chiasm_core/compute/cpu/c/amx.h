// Matmuls on Intel's AMX, whose eight tile registers each hold AMX_ROWS rows of AMX_WORDS words.
//
// Operands are laid out as in paired.h and integer.h. An output depends only on its own row and column, so unused
// rows may hold anything. int8 sums equal integer.h's. bfloat16 sums differ from paired.h's, so to stay
// batch-invariant a bfloat16 matmul that uses AMX uses it for every number of rows.
#pragma once
#include "kernels.h"

enum { AMX_ROWS = 16, AMX_WORDS = 16 };

#if defined(__AMX_BF16__) && defined(__AMX_INT8__) && defined(__AVX512BF16__) && defined(__AVX512VNNI__) && \
    defined(__linux__)
#define HAS_AMX 1
// Not the intrinsics, which in gcc do not tell the compiler that they read memory.
#define AMX(code, ...) __asm__ volatile(code ::__VA_ARGS__ : "memory")
#else
#define HAS_AMX 0
#define AMX(code, ...) abort()  // callers compile everywhere, and run only where the instructions are
#endif
#define AMX_LOAD(n, from, stride) AMX("tileloadd (%0,%1,1), %%tmm" #n, "r"(from), "r"((long)(stride)))
#define AMX_STORE(n, to, stride) AMX("tilestored %%tmm" #n ", (%0,%1,1)", "r"(to), "r"((long)(stride)))
#define AMX_ADD(integer, sums, x, w)                                  \
  if (integer) AMX("tdpbsud %%tmm" #w ", %%tmm" #x ", %%tmm" #sums); \
  else AMX("tdpbf16ps %%tmm" #w ", %%tmm" #x ", %%tmm" #sums)

int uses_amx(void);
INLINE int on_amx(void) { return HAS_AMX && uses_amx(); }

// A thread calls these around its matmuls, since torch may use the registers in between.
// With `shallow`, matmuls have at most AMX_ROWS rows, and the registers that this frees serve amx_add_shallow.
void amx_begin(int shallow);
INLINE void amx_end(void) { AMX("tilerelease"); }

// The sums are [rows, PANEL], in registers 0 to 3. `rows` is at most 2 * AMX_ROWS, and counts as the next
// multiple of AMX_ROWS in what is read and written. Strides count bytes.
INLINE void amx_clear(int rows) {
  AMX("tilezero %%tmm0\ntilezero %%tmm1");
  if (rows > AMX_ROWS) AMX("tilezero %%tmm2\ntilezero %%tmm3");
}

INLINE void amx_load(int rows, const void *sums, long stride) {
  const char *top = sums, *bottom = top + AMX_ROWS * stride;
  AMX_LOAD(0, top, stride);
  AMX_LOAD(1, top + 64, stride);
  if (rows <= AMX_ROWS) return;
  AMX_LOAD(2, bottom, stride);
  AMX_LOAD(3, bottom + 64, stride);
}

INLINE void amx_store(int rows, void *sums, long stride) {
  char *top = sums, *bottom = top + AMX_ROWS * stride;
  AMX_STORE(0, top, stride);
  AMX_STORE(1, top + 64, stride);
  if (rows <= AMX_ROWS) return;
  AMX_STORE(2, bottom, stride);
  AMX_STORE(3, bottom + 64, stride);
}

// sums += x w, over AMX_WORDS words. `left` and `right` are the halves of w's panel.
INLINE void amx_add(int integer, int rows, const void *x, long x_stride, const void *left, const void *right,
                    long w_stride) {
  AMX_LOAD(4, x, x_stride);
  AMX_LOAD(6, left, w_stride);
  AMX_ADD(integer, 0, 4, 6);
  AMX_LOAD(7, right, w_stride);
  AMX_ADD(integer, 1, 4, 7);
  if (rows <= AMX_ROWS) return;
  AMX_LOAD(5, (const char *)x + AMX_ROWS * x_stride, x_stride);
  AMX_ADD(integer, 2, 5, 6);
  AMX_ADD(integer, 3, 5, 7);
}

// `amx_add` in bfloat16 over half as many words, where w is [words, PANEL].
INLINE void amx_add_shallow(const void *x, long x_stride, const float *w) {
  AMX_LOAD(5, x, x_stride);
  AMX_LOAD(2, w, 4 * PANEL);
  AMX_ADD(0, 0, 5, 2);
  AMX_LOAD(3, w + LANES, 4 * PANEL);
  AMX_ADD(0, 1, 5, 3);
}

// Sets sums, which are [rows, PANEL], to x times w, which is [words, PANEL].
INLINE void amx_multiply(int integer, int rows, void *sums, const word *x, long x_stride, const word *w, int words) {
  amx_clear(rows);
  for (int k = 0; k < words; k += AMX_WORDS)
    amx_add(integer, rows, x + k, x_stride, w + k * PANEL, w + k * PANEL + LANES, 4 * PANEL);
  amx_store(rows, sums, 4 * PANEL);
}
