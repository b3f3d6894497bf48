// y = activation(x W' + bias), for one row or thousands.
#include "kernels.h"

enum { CACHED_BYTES = 192 << 10 };  // of x, kept in L2 while the panels pass over it

typedef struct {
  const Matrix *matrix;
  const float *x;
  float *y;
  int rows, accumulate, band, panels, run;  // an item is `band` rows by `run` panels
} Job;

int reads_float16(void) {
#ifdef __F16C__
  return 1;
#else
  return 0;
#endif
}

INLINE vec activate(const Matrix *m, vec x) {
  if (m->linear == 0) return x;
  vec power = x * (m->linear + m->cubic * x * x);
  return x / (1.0f + power_of_two(-LOG2_E * greater(splat(-55), power)));
}

INLINE void put(const Job *job, int row, int column, vec value) {
  int outputs = job->matrix->outputs;
  float *y = job->y + (long)row * outputs + column;
  if (column + LANES > outputs)
    for (int i = 0; i < outputs - column; i++) y[i] = job->accumulate ? y[i] + value[i] : value[i];
  else if (job->accumulate) VEC(y) += value;
  else VEC(y) = value;
}

static void finish(const Job *job, int row, int rows, int panel, vec sums[ROWS][2]) {
  const Matrix *m = job->matrix;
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

INLINE void patch(int rows, int format, const Job *job, int row, int panel, long ahead) {
  long depth = job->matrix->inputs, stride = PANEL * (format == FLOAT32 ? 4 : 2);
  const char *weights = (const char *)job->matrix->panels + panel * depth * stride;
  vec sums[ROWS][2] = {0}, spilled[ROWS][2];
  long outputs = job->matrix->outputs, column = panel * (job->matrix->gated ? LANES : PANEL);
  EACH_ROW(r, rows) __builtin_prefetch(job->y + (row + r) * outputs + column, 1);
  multiply(rows, format, sums, job->x + row * depth, depth, weights, stride, depth, ahead);
  EACH_ROW(r, rows) spilled[r][0] = sums[r][0], spilled[r][1] = sums[r][1];
  finish(job, row, rows, panel, spilled);
}

INLINE void item_in(int format, const Job *job, int item) {
  int runs = parts(job->panels, job->run);
  int top = item / runs * job->band, bottom = least(top + job->band, job->rows);
  int start = item % runs * job->run, stop = least(start + job->run, job->panels);
  for (int panel = start; panel < stop; panel++)
    for (int row = top, left = parts(bottom - top, ROWS); left; left--) {
      int rows = parts(bottom - row, left);  // 8 rows go as 4 and 4, which keeps both FMA units busy
      if (row == top) { WITH_ROWS(rows, patch, format, job, row, panel, 2048) }
      else { WITH_ROWS(rows, patch, format, job, row, panel, 0) }
      row += rows;
    }
}

static void item_float32(const void *job, int item) { item_in(FLOAT32, job, item); }
static void item_bfloat16(const void *job, int item) { item_in(BFLOAT16, job, item); }
static void item_float16(const void *job, int item) { item_in(FLOAT16, job, item); }

void linear(const Matrix *matrix, const float *x, float *y, int rows, int accumulate) {
  static const Task tasks[] = {item_float32, item_bfloat16, item_float16};
  if (!rows) return;
  int tallest = ROWS * most(4, CACHED_BYTES / (4 * ROWS * matrix->inputs));
  int band = ROWS * parts(parts(rows, ROWS), parts(rows, tallest)), bands = parts(rows, band);
  int panels = parts(matrix->outputs, matrix->gated ? LANES : PANEL);
  // Threads wait for the last item, so long work is cut finer. Short work is cut less, to stream its weights.
  int run = least(parts(panels, parts((rows > 4 * ROWS ? 32 : 6) * thread_count(), bands)), 64);
  Job job = {matrix, x, y, rows, accumulate, band, panels, run};
  parallel(tasks[matrix->format], &job, bands * parts(panels, run));
}
