// A matmul as a job of the thread pool. linear.c plans and runs it, low_precision_linear.c has its bfloat16 and
// int8 kernels, and both end in linear_epilogue.c.
//
// A work item is a band of rows by a run of panels. A patch is the rows of one panel that are summed in registers.
#pragma once
#include "kernels.h"

// A row's adapter, or NULL, and its x A'. Adjacent rows with one adapter have adjacent `low`s.
typedef struct { const LowRank *adapter; const float *low; } AdaptedRow;

typedef struct {
  const Matrix *matrix;
  const float *x;
  float *y;
  int rows, accumulate, band, panels, run;  // an item is `band` rows by `run` panels
  const AdaptedRow *adapted;                // [rows], or NULL if no row has an adapter
  char *rounded;      // x converted to bfloat16 or int8, or NULL
  long stride;        // the bytes of one row of `rounded`
  int height, slice;  // the rows of a patch, and the pieces of a row that are multiplied at a time
  int amx;
} LinearJob;

typedef struct { int top, bottom, start, stop; } Item;  // a work item's rows, and its panels

INLINE Item item_of(const LinearJob *job, int item) {
  int runs = cdiv(job->panels, job->run), top = item / runs * job->band, start = item % runs * job->run;
  return (Item){top, min(top + job->band, job->rows), start, min(start + job->run, job->panels)};
}

INLINE void prefetch_outputs(int rows, const LinearJob *job, long row, int panel) {
  long outputs = job->matrix->outputs, column = panel * (job->matrix->gated ? LANES : PANEL);
  EACH_ROW(r, rows) __builtin_prefetch(job->y + (row + r) * outputs + column, 1);
}

// Applies the epilogue to a patch's sums, and stores them in y.
void finish_patch(const LinearJob *job, int row, int rows, int panel, vec sums[][2]);
