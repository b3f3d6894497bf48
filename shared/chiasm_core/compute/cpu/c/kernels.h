// The CPU kernels. Matmuls run in float32 on weights in the checkpoint's own format, or in bfloat16 or int8.
//
// The kernels are batch-invariant: every output is summed in one fixed order, whatever the batch, the chunking
// or the number of threads. Weights are packed in panels of PANEL outputs, which is two vectors of LANES floats.
// Each struct that Python fills has a ctypes mirror of the same name in native.py, and a test compares the two.
#pragma once
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef __AVX__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// ROWS x PANEL sums stay in registers.
#ifdef __AVX512F__
enum { LANES = 16, ROWS = 8 };
#elif defined(__AVX__)
enum { LANES = 8, ROWS = 6 };
#elif defined(__aarch64__)
enum { LANES = 4, ROWS = 8 };
#else
enum { LANES = 4, ROWS = 6 };
#endif
enum { PANEL = 2 * LANES, BLOCK = 16 };
// Weight formats. Those up to FLOAT8 are converted to float32. PAIRED is multiplied in bfloat16, and the rest in
// int8: INTEGER has one scale for each output, and the GROUPED formats a scale and an offset for each group.
enum { FLOAT32, BFLOAT16, FLOAT16, INT8, INT4, FLOAT8, PAIRED, INTEGER, GROUPED_INT8, GROUPED_INT4 };

typedef struct {
  // [ceil(outputs / PANEL), inputs, PANEL]. If quantised, a 32-bit word holds 4 or 8 inputs of one output.
  const void *panels;
  const float *bias;   // padded like the panels, or NULL
  const float *scales; // if quantised: [panels, inputs / group, scale and offset, PANEL]. INTEGER: [panels, PANEL]
  const struct LowRank *adapters;      // a table indexed by adapter id, or NULL
  int32_t format, group, inputs, outputs;
  int32_t gated;       // if set, a panel is LANES gate outputs, then the LANES that they multiply
  float linear, cubic; // activation x * sigmoid(linear * x + cubic * x^3); none if linear is 0
} Matrix;

// One LoRA adapter of a layer, which adds (x A') B'. It is all zeros if the adapter leaves the layer alone.
typedef struct LowRank {
  Matrix down;            // A, whose outputs are the ranks of all the layer's fused parts
  const float *up;        // B: [the layer's panels, depth, PANEL]
  const int32_t *starts;  // [panels, 2] each half of a panel uses only `depth` ranks, from this one on
  int32_t depth;
} LowRank;

// Where a batch's tokens lie in the paged KV cache, and which keys each may see.
typedef struct {
  const int32_t *query_starts;           // [sequences + 1] each sequence's first token
  const int32_t *block_tables;           // [sequences, width]
  const int32_t *slot_mapping;           // [tokens] block * BLOCK + offset
  const int32_t *key_starts, *key_ends;  // [tokens] a token attends to [start, end) of its sequence
  int32_t sequences, width;
} AttentionMetadata;

typedef struct {
  float *keys;   // [blocks, kv_heads, dim, BLOCK]
  float *values; // [blocks, kv_heads, ceil(dim / PANEL), BLOCK, PANEL]
  int32_t heads, kv_heads, dim;
  float scale;
  int32_t value_norm;    // `rotate_heads` norms the values too, with no weight
  int32_t only_queries;  // qkv has no keys and values: another layer has stored them
  // If set, the cache and the matmuls are in bfloat16. A word holds two dimensions of a key, or two tokens' values.
  int32_t paired;
  // For sparse attention, or else NULL: [tokens, groups], whether a token sees each run of `group_size` keys.
  const uint8_t *selected;
  int32_t groups, group_size;
} Attention;

typedef struct {
  const float *cos, *sin;  // [tokens, pairs]
  int32_t pairs;           // the first 2 * pairs dimensions of a head rotate
  int32_t adjacent;        // a pair is 2i and 2i + 1, and not i and i + pairs
} Rotation;

typedef struct { const Matrix *matrix; const float *x; float *y; int rows; } Matmul;

typedef void (*Task)(const void *job, int item);
void parallel(Task task, const void *job, int items);
int thread_count(void);
// `adapter_ids` has each row's adapter. If it is NULL, all rows use adapter 1 of a matrix that has adapters.
void linear(const Matrix *matrix, const float *x, float *y, int rows, int accumulate, const int32_t *adapter_ids);
// Several `linear`s in one job of the thread pool. Each has at least one row, and no adapters.
void linears(const Matmul *matmuls, int count);
void attention(const Attention *layer, const AttentionMetadata *metadata, const float *qkv, float *out);
void rms_norm(const float *x, const float *weight, float *y, int rows, int width, float epsilon, int accumulate);
void rotate_heads(const Attention *layer, const Rotation *rotation, const float *query_norm,
                  const float *key_norm, float *qkv, int rows, float epsilon);

typedef int32_t word __attribute__((may_alias));
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define INLINE static inline __attribute__((always_inline))
#define VEC(pointer) (*(vec *)(pointer))
#define EACH_ROW(r, rows) _Pragma("GCC unroll 8") for (int r = 0; r < (rows); r++)
// Calls f with its first argument as a constant, so that the sums stay in registers.
#define WITH_ROWS(rows, f, ...)          \
  switch (rows) {                        \
    case 1: f(1, __VA_ARGS__); break;    \
    case 2: f(2, __VA_ARGS__); break;    \
    case 3: f(3, __VA_ARGS__); break;    \
    case 4: f(4, __VA_ARGS__); break;    \
    case 5: f(5, __VA_ARGS__); break;    \
    case 6: f(6, __VA_ARGS__); break;    \
    case 7: if (ROWS > 7) { f(ROWS - 1, __VA_ARGS__); break; } \
    default: f(ROWS, __VA_ARGS__);       \
  }

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int cdiv(int total, int size) { return (total + size - 1) / size; }
INLINE int heads_in_qkv(const Attention *a) { return a->heads + (a->only_queries ? 0 : 2 * a->kv_heads); }
INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec blend(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }

#if defined(__F16C__) || defined(__aarch64__)
#define READS_FLOAT16 1
#else
#define READS_FLOAT16 0
#endif

#ifdef __AVX512F__
INLINE vec vec_max(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE float reduce_max(vec v) { return _mm512_reduce_max_ps(v); }
INLINE float reduce_sum(vec v) { return _mm512_reduce_add_ps(v); }
INLINE vec from_float16(const char *w) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)w)); }
#elif defined(__AVX__)
INLINE vec vec_max(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE float reduce_max(vec v) {
  v = vec_max(v, (vec){v[4], v[5], v[6], v[7], v[0], v[1], v[2], v[3]});
  v = vec_max(v, (vec){v[2], v[3], v[0], v[1], v[6], v[7], v[4], v[5]});
  return v[0] > v[1] ? v[0] : v[1];
}
INLINE float reduce_sum(vec v) { return ((v[0] + v[4]) + (v[1] + v[5])) + ((v[2] + v[6]) + (v[3] + v[7])); }
#ifdef __F16C__
INLINE vec from_float16(const char *w) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)w)); }
#endif
#else
INLINE float reduce_sum(vec v) { return (v[0] + v[1]) + (v[2] + v[3]); }
#ifdef __aarch64__
INLINE vec vec_max(vec a, vec b) { return (vec)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE float reduce_max(vec v) { return vmaxvq_f32((float32x4_t)v); }
INLINE vec from_float16(const char *w) { return (vec)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8((const uint8_t *)w))); }
#else
INLINE vec vec_max(vec a, vec b) { return blend(a > b, a, b); }
INLINE float reduce_max(vec v) {
  v = vec_max(v, (vec){v[2], v[3], v[0], v[1]});
  return v[0] > v[1] ? v[0] : v[1];
}
#endif
#endif

// A decode step reads each weight once. Prefetched as non-temporal, the weights do not evict the rest of the step's
// code and data from L3. That has been timed only on Zen 5, so it is limited to AMD's (SSE4A) with AVX-512.
#if defined(__SSE4A__) && defined(__AVX512F__)
#define HAS_NON_TEMPORAL 1
#else
#define HAS_NON_TEMPORAL 0
#endif

INLINE void prefetch_weights(const char *address, int read_once) {
  if (HAS_NON_TEMPORAL && read_once) __builtin_prefetch(address, 0, 0);
  else __builtin_prefetch(address, 0, 2);
}

#define LOG2_E 1.44269504f

// 2^x to float32's precision for x up to 80, and exactly 0 below -80, which keeps subnormals out.
INLINE vec power_of_two(vec x) {
  vec shifted = x + 12583039.0f;  // 1.5 * 2^23 + 127 leaves the result's exponent in the low bits
  vec r = x - (shifted - 12583039.0f);
  vec p = (((r * 0.00132647273f + 0.00967151305f) * r + 0.0555073375f) * r + 0.240222421f) * r + 0.693146978f;
  return (vec)((ivec)((p * r + 1.0f) * (vec)((uvec)shifted << 23)) & ~(x < splat(-80)));
}

// 2^x to within 0.02%, for a result that is then rounded to 8 bits.
INLINE vec rough_power_of_two(vec x) {
#ifdef __AVX512DQ__
  vec r = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  vec p = ((r * 0.0770670420f + 0.227644991f) * r + 0.695116786f) * r + 1.0f;
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-80), _CMP_NLT_UQ), p, x);
#else
  return power_of_two(x);
#endif
}

INLINE vec fmadd(vec sum, vec a, vec b) {
#ifdef __FMA__
  // In assembly, because gcc otherwise loads every factor first and then spills the sums.
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#elif defined(__aarch64__)
  return (vec)vfmaq_f32((float32x4_t)sum, (float32x4_t)a, (float32x4_t)b);
#else
  return sum + a * b;
#endif
}

INLINE void add_products(int rows, vec sums[ROWS][2], const float *x, long x_stride, vec left, vec right) {
  EACH_ROW(r, rows) {
    vec factor = splat(x[r * x_stride]);
    sums[r][0] = fmadd(sums[r][0], factor, left);
    sums[r][1] = fmadd(sums[r][1], factor, right);
  }
}

// sums[r] += sum over k of x[r * x_stride + k] * (the PANEL weights at w + k * w_stride bytes).
// In float32 their second half lies `half` bytes on. Unless `pace` is 0, step k prefetches next + k * pace.
INLINE void multiply(int rows, int format, vec sums[ROWS][2], const float *x, long x_stride,
                     const char *w, long w_stride, long half, int depth, const char *next, long pace,
                     int read_once) {
  _Pragma("GCC unroll 8") for (int k = 0; k < depth; k++, w += w_stride, next += pace) {
    vec left, right;
    if (pace) prefetch_weights(next, read_once);
    if (pace && format == FLOAT32 && LANES == 16) prefetch_weights(next + half, read_once);
    if (format == BFLOAT16) {  // columns i and i + LANES share a word
      uvec pairs = *(const uvec *)w;
      left = (vec)(pairs << 16), right = (vec)(pairs & 0xffff0000u);
#if READS_FLOAT16
    } else if (format == FLOAT16) {
      left = from_float16(w), right = from_float16(w + 2 * LANES);
#endif
    } else {
      left = VEC(w), right = VEC(w + half);
    }
    add_products(rows, sums, x + k, x_stride, left, right);
  }
}
