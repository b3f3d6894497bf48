// The matmul kernels of the formats that convert x to bfloat16 or int8. Their tasks take a LinearJob.
#pragma once
#include "linear_job.h"

INLINE int rounds_inputs(const Matrix *m) { return m->format >= PAIRED; }
long rounded_words(const Matrix *matrix);  // the words of one output's weights
void plan_rounded(LinearJob *job);         // sets `band` and the fields from `stride` on, and may lower `run`
long rounded_bytes(const LinearJob *job);  // the size of the job's `rounded`
void round_patch(const void *job, int patch);
void item_rounded(const void *job, int item);
