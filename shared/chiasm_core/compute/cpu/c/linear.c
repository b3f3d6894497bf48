// Linear layers, y = activation(x W' + bias): planning, and the kernels that multiply in float32.
#include "low_precision_linear.h"
#include "quantised.h"

enum { CACHED_BYTES = 192 << 10 };  // of x, kept in L2 while the panels pass over it
enum { MOST_RUNS = 64 };            // of rows with one adapter, in one job of the thread pool
enum { STREAMED_AHEAD = 2048 };     // bytes

int lanes(void) { return LANES; }

int reads_float16(void) { return READS_FLOAT16; }

INLINE int row_bytes(int format) { return PANEL * (format == FLOAT32 ? 4 : 2); }

INLINE void patch(int rows, int format, const LinearJob *job, int row, int panel, const char *weights,
                  const char *next, long pace, int read_once) {
  long depth = job->matrix->inputs;
  vec sums[ROWS][2] = {0}, spilled[ROWS][2];
  prefetch_outputs(rows, job, row, panel);
  if (format >= INT8) multiply_quantised(rows, format, job->matrix, panel, sums, job->x + row * depth, NULL);
  else multiply(rows, format, sums, job->x + row * depth, depth, weights, row_bytes(format), 4 * LANES, depth, next,
                pace, read_once);
  EACH_ROW(r, rows) spilled[r][0] = sums[r][0], spilled[r][1] = sums[r][1];
  finish_patch(job, row, rows, panel, spilled);
}

INLINE void band_in(int format, const LinearJob *job, int top, int bottom, int panel, const char *weights) {
  // Of two patches, each prefetches half of the next panel, so that memory is read while both multiply.
  // With more, the reads are a small part of the time, and the first patch streams its own weights.
  long patches = cdiv(bottom - top, ROWS), step = row_bytes(format), half = job->matrix->inputs * step / 2;
  for (int row = top, number = 0; number < patches; number++) {
    int rows = cdiv(bottom - row, patches - number);  // an even split keeps both FMA units busy
#define PATCH(next, pace, read_once) WITH_ROWS(rows, patch, format, job, row, panel, weights, next, pace, read_once)
    if (HAS_NON_TEMPORAL && job->rows <= ROWS) { PATCH(weights + STREAMED_AHEAD, step, 1) }
    else if (patches == 2) { PATCH(weights + (2 + number) * half, step / 2, 0) }
    else if (!number) { PATCH(weights + STREAMED_AHEAD, step, 0) }
    else { PATCH(NULL, 0, 0) }
    row += rows;
  }
}

static void __attribute__((noinline)) band_float32(const LinearJob *job, int top, int bottom, int panel, const void *w) {
  band_in(FLOAT32, job, top, bottom, panel, w);
}

INLINE void item_in(int format, const LinearJob *job, int index) {
  const Matrix *m = job->matrix;
  Item item = item_of(job, index);
  int top = item.top, bottom = item.bottom;
  // Up to four rows dequantise weights on the fly. More share one dequantised panel, with the same result.
  float *dequantised = format >= INT8 && bottom - top > 4 ? aligned_alloc(64, 4L * PANEL * m->inputs) : NULL;
  for (int panel = item.start; panel < item.stop; panel++) {
    const char *weights = (const char *)m->panels + (long)panel * m->inputs * row_bytes(format);
    if (format == FLOAT32) band_float32(job, top, bottom, panel, weights);
    else if (format < INT8) band_in(format, job, top, bottom, panel, weights);
    else if (dequantised) {
      multiply_quantised(0, format, m, panel, NULL, NULL, dequantised);
      band_float32(job, top, bottom, panel, dequantised);
    } else for (int row = top; row < bottom; row += 4) switch (bottom - row) {
      case 1: patch(1, format, job, row, panel, NULL, NULL, 0, 0); break;
      case 2: patch(2, format, job, row, panel, NULL, NULL, 0, 0); break;
      case 3: patch(3, format, job, row, panel, NULL, NULL, 0, 0); break;
      default: patch(4, format, job, row, panel, NULL, NULL, 0, 0);
    }
  }
  free(dequantised);
}

#define ITEM(format) static void item_##format(const void *job, int item) { item_in(format, job, item); }
ITEM(FLOAT32) ITEM(BFLOAT16) ITEM(FLOAT16) ITEM(INT8) ITEM(INT4) ITEM(FLOAT8)

// Computes LoRA's x A' for each run of rows that share an adapter. Returns one allocation, or NULL if none has one.
static AdaptedRow *project_down(const LinearJob *job, const int32_t *adapter_ids) {
  const LowRank *table = job->matrix->adapters;
  long values = 0;
  for (int row = 0; row < job->rows; row++) values += table[adapter_ids ? adapter_ids[row] : 1].down.outputs;
  if (!values) return NULL;
  AdaptedRow *adapted = malloc(sizeof(AdaptedRow) * job->rows + sizeof(float) * values);
  float *low = (float *)(adapted + job->rows);
  Matmul runs[MOST_RUNS];
  int count = 0;
  for (long row = 0; row < job->rows; row++) {
    const LowRank *own = table + (adapter_ids ? adapter_ids[row] : 1);
    adapted[row] = (AdaptedRow){own->depth ? own : NULL, low};
    if (!own->depth) continue;
    if (!row || adapted[row - 1].adapter != own) {
      if (count == MOST_RUNS) linears(runs, count), count = 0;
      runs[count++] = (Matmul){&own->down, job->x + row * own->down.inputs, low, 0};
    }
    runs[count - 1].rows++;
    low += own->down.outputs;
  }
  linears(runs, count);
  return adapted;
}

static const Task TASKS[] = {item_FLOAT32, item_BFLOAT16, item_FLOAT16, item_INT8,    item_INT4,
                             item_FLOAT8,  item_rounded,  item_rounded, item_rounded, item_rounded};

// Splits a matmul into work items. It is one of `together` that share a job of the thread pool.
static LinearJob plan(Matmul matmul, int accumulate, int together) {
  const Matrix *matrix = matmul.matrix;
  int rows = matmul.rows, panels = cdiv(matrix->outputs, matrix->gated ? LANES : PANEL);
  int tallest = ROWS * max(4, CACHED_BYTES / (ROWS * 4 * matrix->inputs));
  int band = ROWS * cdiv(cdiv(rows, ROWS), cdiv(rows, tallest));
  LinearJob job = {matrix, matmul.x, matmul.y, rows, accumulate, band, panels, .run = 64};
  if (rounds_inputs(matrix)) plan_rounded(&job);
  // Threads wait for the last item, so large matmuls get more items. Small ones get few, to stream their weights.
  int items = (rows > 4 * ROWS ? 32 : 6) * thread_count();
  job.run = min(cdiv(panels, cdiv(items, cdiv(rows, job.band) * together)), job.run);
  return job;
}

typedef struct {
  const LinearJob *jobs;
  const int *starts;  // [jobs + 1] each one's first item
  Task task;          // or NULL, to run each job's matmul
} Jobs;

static void item_of_any(const void *context, int item) {
  const Jobs *all = context;
  int n = 0;
  while (item >= all->starts[n + 1]) n++;
  (all->task ? all->task : TASKS[all->jobs[n].matrix->format])(all->jobs + n, item - all->starts[n]);
}

static void run_jobs(LinearJob *jobs, int count) {
  int roundings[count + 1], matmuls[count + 1];
  roundings[0] = matmuls[0] = 0;
  for (int n = 0; n < count; n++) {
    LinearJob *job = jobs + n;
    if (job->stride) job->rounded = aligned_alloc(64, rounded_bytes(job));
    roundings[n + 1] = roundings[n] + (job->stride ? cdiv(job->rows, job->height) : 0);
    matmuls[n + 1] = matmuls[n] + cdiv(job->rows, job->band) * cdiv(job->panels, job->run);
  }
  if (roundings[count]) parallel(item_of_any, &(Jobs){jobs, roundings, round_patch}, roundings[count]);
  parallel(item_of_any, &(Jobs){jobs, matmuls}, matmuls[count]);
  for (int n = 0; n < count; n++) free(jobs[n].rounded);
}

void linear(const Matrix *matrix, const float *x, float *y, int rows, int accumulate, const int32_t *adapter_ids) {
  if (!rows) return;
  LinearJob job = plan((Matmul){matrix, x, y, rows}, accumulate, 1);
  AdaptedRow *adapted = matrix->adapters ? project_down(&job, adapter_ids) : NULL;
  job.adapted = adapted;
  run_jobs(&job, 1);
  free(adapted);
}

void linears(const Matmul *matmuls, int count) {
  LinearJob jobs[count];
  for (int n = 0; n < count; n++) jobs[n] = plan(matmuls[n], 0, count);
  run_jobs(jobs, count);
}
