// The end of every matmul: adds LoRA and the bias, applies the activation and gate, and stores the result.
#include "linear_job.h"

INLINE vec activate(const Matrix *m, vec x) {
  if (m->linear == 0) return x;
  vec power = x * (m->linear + m->cubic * x * x);
  return x / (1.0f + power_of_two(-LOG2_E * vec_max(splat(-55), power)));
}

INLINE void put(const LinearJob *job, int row, int column, vec value) {
  int outputs = job->matrix->outputs;
  float *y = job->y + (long)row * outputs + column;
  if (column + LANES > outputs)
    for (int i = 0; i < outputs - column; i++) y[i] = job->accumulate ? y[i] + value[i] : value[i];
  else if (job->accumulate) VEC(y) += value;
  else VEC(y) = value;
}

// Adds (x A') B' to the sums of adjacent rows that have the same adapter.
INLINE void adapt(int rows, const AdaptedRow *first, int panel, vec spilled[][2]) {
  const LowRank *own = first->adapter;
  const float *up = own->up + (long)panel * own->depth * PANEL;
  const float *left = first->low + own->starts[2 * panel], *right = first->low + own->starts[2 * panel + 1];
  long ranks = own->down.outputs;
  vec sums[ROWS][2];
  EACH_ROW(r, rows) sums[r][0] = spilled[r][0], sums[r][1] = spilled[r][1];
  for (int k = 0; k < own->depth; k++, up += PANEL) {
    __builtin_prefetch(up + 2 * own->depth * PANEL, 0, 2);
    EACH_ROW(r, rows) {
      sums[r][0] += splat(left[r * ranks + k]) * VEC(up);
      sums[r][1] += splat(right[r * ranks + k]) * VEC(up + LANES);
    }
  }
  EACH_ROW(r, rows) spilled[r][0] = sums[r][0], spilled[r][1] = sums[r][1];
}

void finish_patch(const LinearJob *given, int row, int rows, int panel, vec sums[][2]) {
  for (int r = 0, run; given->adapted && r < rows; r += run) {
    const AdaptedRow *first = given->adapted + row + r;
    for (run = 1; run < ROWS && r + run < rows && first[run].adapter == first->adapter;) run++;
    if (first->adapter) { WITH_ROWS(run, adapt, first, panel, sums + r) }
  }
  // Copies, which the compiler need not read again after each write to y.
  const Matrix matrix = *given->matrix, *m = &matrix;
  const LinearJob copy = {m, .y = given->y, .accumulate = given->accumulate}, *job = &copy;
  for (int r = 0; r < rows; r++) {
    vec left = sums[r][0], right = sums[r][1];
    if (m->bias) left += VEC(m->bias + panel * PANEL), right += VEC(m->bias + panel * PANEL + LANES);
    if (m->gated) {
      put(job, row + r, panel * LANES, activate(m, left) * right);
    } else {
      put(job, row + r, panel * PANEL, activate(m, left));
      put(job, row + r, panel * PANEL + LANES, activate(m, right));
    }
  }
}
