// Matmuls in bfloat16 and int8. Each row of x is converted on its own, once for all the panels.
//
// A converted row is a series of pieces of PIECE_WORDS words, and in int8 each piece has its own scale. A patch's
// rows are stored as [pieces, rows], so that it reads x as one stream. Panels are padded to whole pieces.
#include "amx.h"
#include "integer.h"
#include "low_precision_linear.h"
#include "paired.h"
#include "pieces.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

// A band of rows goes through its panels at most SLICE pieces at a time, which keeps it in L2.
enum { SLICE = 144, CACHED_BYTES = 256 << 10, FEWEST_PATCHES = 8, SLICED_RUN = 8 };
enum { AMX_HEIGHT = 2 * AMX_ROWS, AMX_PIECES = 4 };  // of integers, whose sums are scaled together
enum { STREAMED_AHEAD = 4096 };  // bytes

typedef struct {
  int8_t levels[4 * PIECE_WORDS];
  float scale;
  int32_t start;  // the initial value of the piece's sums, which cancels the weights' ZERO_POINT
} IntegerPiece;

int multiplies_bfloat16(void) { return MULTIPLIES_PAIRS; }

// Whether bfloat16 is faster than float32: on AMX and on AMD's processors. Intel's vdpbf16ps is slower.
int prefers_bfloat16(void) {
  int amd = 0;
#ifdef __x86_64__
  unsigned highest, vendor[3];
  amd = __get_cpuid(0, &highest, vendor, vendor + 1, vendor + 2) && vendor[0] == signature_AMD_ebx;
#endif
  return MULTIPLIES_PAIRS && (amd || on_amx());
}

int multiplies_int8(void) { return MULTIPLIES_INTEGERS; }

int int8_zero_point(void) { return ZERO_POINT; }

int piece_words(void) { return PIECE_WORDS; }

INLINE int piece_inputs(int format) { return PIECE_WORDS * (format == PAIRED ? 2 : 4); }

INLINE int is_grouped(int format) { return format == GROUPED_INT8 || format == GROUPED_INT4; }

INLINE long piece_bytes(int format) {
  return format == PAIRED ? 4 * PIECE_WORDS : is_grouped(format) ? sizeof(GroupedPiece) : sizeof(IntegerPiece);
}

// The bytes of a panel's weights for one piece.
INLINE long panel_piece_bytes(int format) { return PIECE_WORDS * PANEL * (format == GROUPED_INT4 ? 2 : 4); }

INLINE int pieces_of(const Matrix *m) { return cdiv(m->inputs, piece_inputs(m->format)); }

long rounded_words(const Matrix *m) { return pieces_of(m) * PIECE_WORDS; }

void plan_rounded(LinearJob *job) {
  int paired = job->matrix->format == PAIRED, pieces = pieces_of(job->matrix);
  job->amx = on_amx() && (paired || (job->matrix->format == INTEGER && job->rows > INTEGER_ROWS));
  int patches = cdiv(job->rows, job->amx ? AMX_HEIGHT : paired ? ROWS : INTEGER_ROWS);
  long bytes = piece_bytes(job->matrix->format);
  job->stride = pieces * bytes;
  job->height = job->amx ? AMX_HEIGHT : cdiv(job->rows, patches);
  job->slice = patches == 1 ? pieces : cdiv(pieces, cdiv(pieces, SLICE));
  int tallest = max(FEWEST_PATCHES, CACHED_BYTES / (job->height * job->slice * bytes));
  job->band = job->height * cdiv(patches, cdiv(patches, tallest));
  if (job->slice < pieces) job->run = SLICED_RUN;
}

long rounded_bytes(const LinearJob *job) {
  long spare = AMX_ROWS * sizeof(IntegerPiece);  // AMX reads past a short patch
  return (job->rows * job->stride + spare + 63) / 64 * 64;
}

INLINE void round_patch_in(int format, const LinearJob *job, int patch) {
  int inputs = job->matrix->inputs, size = piece_inputs(format);
  long top = patch * job->height, rows = min(job->height, job->rows - top);
  for (long r = 0; r < rows; r++) {
    const float *x = job->x + (top + r) * inputs;
    char *piece = job->rounded + top * job->stride + r * piece_bytes(format);
    for (int at = 0; at < inputs; at += size, piece += rows * piece_bytes(format)) {
      float last[size];
      const float *own = x + at;
      if (inputs - at < size) own = memcpy(memset(last, 0, sizeof last), own, (inputs - at) * sizeof(float));
      for (int i = 0; i < size; i += 16) __builtin_prefetch(x + at + i + 512);
      IntegerPiece *integers = (IntegerPiece *)piece;
      if (format == PAIRED) round_row(own, size, (float *)piece);
      else if (is_grouped(format)) round_grouped_piece(job->matrix, own, (GroupedPiece *)piece);
      else integers->scale = quantise_int8(own, size, integers->levels, &integers->start);
    }
  }
}

void round_patch(const void *context, int patch) {
  const LinearJob *job = context;
  if (job->matrix->format == INTEGER) round_patch_in(INTEGER, job, patch);
  else if (is_grouped(job->matrix->format)) round_patch_in(GROUPED_INT8, job, patch);
  else round_patch_in(PAIRED, job, patch);
}

// totals += x w, over `pieces` pieces.
INLINE void patch_of_pairs(int rows, vec totals[][2], const float *x, const float *w, int pieces, Ahead ahead) {
  vec sums[ROWS][2];
  EACH_ROW(r, rows) sums[r][0] = totals[r][0], sums[r][1] = totals[r][1];
  for (; pieces; pieces--, x += rows * PIECE_WORDS)
    _Pragma("GCC unroll 1") for (int k = 0; k < PIECE_WORDS; k += STRIDE, w += STRIDE * PANEL) {
      fetch(&ahead);
      fetch_inputs(x + rows * PIECE_WORDS, rows * piece_bytes(PAIRED), k);
      multiply_pairs(rows, sums, x + k, PIECE_WORDS, w, PANEL, w + LANES, STRIDE);
    }
  EACH_ROW(r, rows) totals[r][0] = sums[r][0], totals[r][1] = sums[r][1];
}

INLINE void patch_of_integers(int rows, vec given[][2], const IntegerPiece *x, const ivec *w, int pieces,
                              Ahead ahead) {
  if (rows > INTEGER_ROWS) return;  // never happens, and keeps these cases from being compiled
  vec totals[ROWS][2];
  EACH_ROW(r, rows) totals[r][0] = given[r][0], totals[r][1] = given[r][1];
  for (; pieces; pieces--, x += rows) {
    ivec sums[ROWS][2];
    EACH_ROW(r, rows) sums[r][0] = sums[r][1] = (ivec){0} + (ZERO_POINT ? x[r].start : 0);
    _Pragma("GCC unroll 4") for (int k = 0; k < PIECE_WORDS; k += STRIDE, w += 2 * STRIDE) {
      fetch(&ahead);
      fetch_inputs(x + 2 * rows, rows * piece_bytes(INTEGER), k);
      multiply_quads(rows, sums, (const word *)x + k, sizeof *x / 4, w, STRIDE);
    }
    EACH_ROW(r, rows) {
      vec scale = splat(x[r].scale);
      totals[r][0] = fmadd(totals[r][0], __builtin_convertvector(sums[r][0], vec), scale);
      totals[r][1] = fmadd(totals[r][1], __builtin_convertvector(sums[r][1], vec), scale);
    }
  }
  EACH_ROW(r, rows) given[r][0] = totals[r][0], given[r][1] = totals[r][1];
}

static void __attribute__((noinline))
multiply_patch(int format, int rows, vec totals[][2], const void *x, const void *w, int pieces, const Ahead *ahead) {
  if (MULTIPLIES_PAIRS && format == PAIRED) { WITH_ROWS(rows, patch_of_pairs, totals, x, w, pieces, *ahead) }
  else if (MULTIPLIES_INTEGERS) { WITH_ROWS(rows, patch_of_integers, totals, x, w, pieces, *ahead) }
}

// On AMX `totals` has room for AMX_HEIGHT rows.
static void pairs_on_amx(int rows, vec totals[][2], const word *x, const word *w, int pieces, Ahead ahead) {
  amx_load(rows, totals, sizeof *totals);
  for (; pieces; pieces--, x += rows * PIECE_WORDS, w += PIECE_WORDS * PANEL) {
    for (int k = 0; k < PIECE_WORDS; k += STRIDE) fetch(&ahead);
    amx_add(0, rows, x, piece_bytes(PAIRED), w, w + LANES, 4 * PANEL);
  }
  amx_store(rows, totals, sizeof *totals);
}

static void integers_on_amx(int rows, vec totals[][2], const IntegerPiece *x, const word *w, int pieces, Ahead ahead) {
  _Alignas(64) ivec sums[AMX_PIECES][AMX_HEIGHT][2];
  for (int count; (count = min(pieces, AMX_PIECES)); pieces -= count, x += count * rows) {
    for (int n = 0; n < count; n++, w += PIECE_WORDS * PANEL) {
      for (int k = 0; k < PIECE_WORDS; k += STRIDE) fetch(&ahead);
      amx_multiply(1, rows, sums[n], (const word *)(x + n * rows), sizeof *x, w, PIECE_WORDS);
    }
    for (int r = 0; r < rows; r++) {
      vec left = totals[r][0], right = totals[r][1];
      for (int n = 0; n < count; n++) {
        const IntegerPiece *own = x + n * rows + r;
        left = fmadd(left, __builtin_convertvector(sums[n][r][0] + own->start, vec), splat(own->scale));
        right = fmadd(right, __builtin_convertvector(sums[n][r][1] + own->start, vec), splat(own->scale));
      }
      totals[r][0] = left, totals[r][1] = right;
    }
  }
}

// Multiplies a band by the pieces [first, last) of one panel. `kept` holds the sums between slices.
static void slice_of_panel(const LinearJob *job, Item item, int panel, int first, int last, vec kept[][2]) {
  const Matrix *m = job->matrix;
  int pieces = pieces_of(m), patches = cdiv(item.bottom - item.top, job->height);
  long piece_of_panel = panel_piece_bytes(m->format);
  const char *panels = m->panels, *w = panels + ((long)panel * pieces + first) * piece_of_panel;
  // Each patch prefetches a part of the next slice, so that memory is read at an even pace.
  long following = panel + 1 < item.stop ? (panel + 1L) * pieces + first
                   : last < pieces       ? (long)item.start * pieces + last
                                         : (long)item.stop * pieces;
  Ahead ahead = {panels + following * piece_of_panel, cdiv(piece_of_panel * STRIDE / PIECE_WORDS, patches)};
  if (job->rows <= job->height) ahead.next = w + STREAMED_AHEAD, ahead.read_once = 1;
  ahead.lines = cdiv(ahead.pace, 64);

  for (int row = item.top; row < item.bottom; row += job->height) {
    int rows = min(job->height, item.bottom - row);
    _Alignas(64) vec own[HAS_AMX ? AMX_HEIGHT : ROWS][2];
    vec(*totals)[2] = kept ? kept + (row - item.top) : own;
    if (!first) for (int r = 0; r < rows; r++) totals[r][0] = totals[r][1] = splat(0);
    if (last == pieces) prefetch_outputs(rows, job, row, panel);
    const void *x = job->rounded + row * job->stride + first * rows * piece_bytes(m->format);
    if (is_grouped(m->format)) grouped_patch(m, panel, first, last, rows, totals, x, w, &ahead);
    else if (!HAS_AMX || !job->amx) multiply_patch(m->format, rows, totals, x, w, last - first, &ahead);
    else if (m->format == PAIRED) pairs_on_amx(rows, totals, x, (const word *)w, last - first, ahead);
    else integers_on_amx(rows, totals, x, (const word *)w, last - first, ahead);
    ahead.next += ahead.pace * (last - first) * (PIECE_WORDS / STRIDE);
    if (last < pieces) continue;
    if (m->format == INTEGER) {
      vec left = VEC(m->scales + panel * PANEL), right = VEC(m->scales + panel * PANEL + LANES);
      for (int r = 0; r < rows; r++) totals[r][0] *= left, totals[r][1] *= right;
    }
    finish_patch(job, row, rows, panel, totals);
  }
}

void item_rounded(const void *context, int index) {
  const LinearJob *job = context;
  Item item = item_of(job, index);
  int pieces = pieces_of(job->matrix), rows = cdiv(item.bottom - item.top, job->height) * job->height;
  vec(*kept)[2] = job->slice < pieces ? aligned_alloc(64, sizeof *kept * 2 * cdiv(rows * job->run, 2)) : NULL;
  if (job->amx) amx_begin(0);
  for (int first = 0; first < pieces; first += job->slice)
    for (int panel = item.start; panel < item.stop; panel++)
      slice_of_panel(job, item, panel, first, min(first + job->slice, pieces),
                     kept ? kept + (panel - item.start) * rows : NULL);
  if (job->amx) amx_end();
  free(kept);
}
