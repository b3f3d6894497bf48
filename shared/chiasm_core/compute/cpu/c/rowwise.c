// Norms, RoPE and gates: the work between a layer's matmuls. step.c and the Python layer loop both call these.
#include "kernels.h"

enum { BAND = 16 };  // rows per work item

typedef struct { const float *x, *weight; float *y; int rows, width, accumulate; float epsilon; } NormJob;
typedef struct { const float *x, *weight, *bias; float *y; int rows, width; float epsilon; } LayerNormJob;
typedef struct { const float *x, *gate; float *y; int rows, width; } GateJob;
typedef struct {
  const Attention *layer;
  const Rotation *rotation;
  const float *query_norm, *key_norm;
  float *qkv;
  int rows;
  float epsilon;
} RotateJob;

#define EACH_ROW_OF_BAND(row, item, rows) for (long row = item * BAND; row < min((item + 1) * BAND, rows); row++)

INLINE float inverse_rms(const float *x, int width, float epsilon) {
  vec squares = {0};
  int i = 0;
  for (; i + LANES <= width; i += LANES) squares += VEC(x + i) * VEC(x + i);
  for (; i < width; i++) squares[0] += x[i] * x[i];
  return 1 / sqrtf(reduce_sum(squares) / width + epsilon);
}

INLINE void normalize(const float *x, const float *weight, float *y, int width, float epsilon, int accumulate) {
  float scale = inverse_rms(x, width, epsilon);
  if (accumulate) for (int i = 0; i < width; i++) y[i] += x[i] * scale * weight[i];
  else for (int i = 0; i < width; i++) y[i] = x[i] * scale * weight[i];
}

static void norm_band(const void *context, int item) {
  const NormJob *n = context;
  EACH_ROW_OF_BAND(row, item, n->rows)
    normalize(n->x + row * n->width, n->weight, n->y + row * n->width, n->width, n->epsilon, n->accumulate);
}

void rms_norm(const float *x, const float *weight, float *y, int rows, int width, float epsilon, int accumulate) {
  NormJob job = {x, weight, y, rows, width, accumulate, epsilon};
  parallel(norm_band, &job, cdiv(rows, BAND));
}

static void layer_norm_band(const void *context, int item) {
  const LayerNormJob n = *(const LayerNormJob *)context;
  EACH_ROW_OF_BAND(row, item, n.rows) {
    const float *restrict x = n.x + row * n.width;
    float *restrict y = n.y + row * n.width;
    vec sum = {0};
    int i = 0;
    for (; i + LANES <= n.width; i += LANES) sum += VEC(x + i), __builtin_prefetch(x + n.width + i);
    for (; i < n.width; i++) sum[0] += x[i];
    float mean = reduce_sum(sum) / n.width;
    for (i = 0; i < n.width; i++) y[i] = x[i] - mean;
    float scale = inverse_rms(y, n.width, n.epsilon);
    for (i = 0; i < n.width; i++) y[i] = fmaf(y[i] * scale, n.weight[i], n.bias[i]);
  }
}

void layer_norm(const float *x, const float *weight, const float *bias, float *y, int rows, int width, float epsilon) {
  LayerNormJob job = {x, weight, bias, y, rows, width, epsilon};
  parallel(layer_norm_band, &job, cdiv(rows, BAND));
}

// Explicit fmaf: the compiler's vector and scalar loops must round alike.
INLINE void rotate_pairs(float *a, float *b, int stride, const float *cos, const float *sin, int pairs) {
  for (int i = 0; i < pairs; i++) {
    float x = a[i * stride], y = b[i * stride];
    a[i * stride] = fmaf(x, cos[i], -y * sin[i]), b[i * stride] = fmaf(y, cos[i], x * sin[i]);
  }
}

static void rotate_band(const void *context, int item) {
  const RotateJob *job = context;
  const Attention *layer = job->layer;
  int heads = heads_in_qkv(layer), dim = layer->dim, pairs = job->rotation->pairs;
  EACH_ROW_OF_BAND(row, item, job->rows)
    for (int head = 0; head < heads; head++) {
      float *x = job->qkv + (row * heads + head) * dim;
      if (head >= layer->heads + layer->kv_heads) {
        if (!layer->value_norm) break;
        float scale = inverse_rms(x, dim, job->epsilon);
        for (int i = 0; i < dim; i++) x[i] *= scale;
        continue;
      }
      const float *cos = job->rotation->cos + row * pairs, *sin = job->rotation->sin + row * pairs;
      const float *weight = head < layer->heads ? job->query_norm : job->key_norm;
      if (weight) normalize(x, weight, x, dim, job->epsilon, 0);
      if (job->rotation->adjacent) rotate_pairs(x, x + 1, 2, cos, sin, pairs);
      else rotate_pairs(x, x + pairs, 1, cos, sin, pairs);
    }
}

// Norms the queries and keys in `qkv`, if there are weights for that, and rotates them.
void rotate_heads(const Attention *layer, const Rotation *rotation, const float *query_norm,
                  const float *key_norm, float *qkv, int rows, float epsilon) {
  RotateJob job = {layer, rotation, query_norm, key_norm, qkv, rows, epsilon};
  parallel(rotate_band, &job, cdiv(rows, BAND));
}

static void gelu_band(const void *context, int item) {
  const GateJob *job = context;
  EACH_ROW_OF_BAND(row, item, job->rows) {
    const float *gate = job->gate + 2 * row * job->width, *up = job->x + 2 * row * job->width;
    float *y = job->y + row * job->width;
    for (int i = 0; i < job->width; i++) y[i] = 0.5f * gate[i] * (1 + erff(gate[i] * (float)M_SQRT1_2)) * up[i];
  }
}

// [rows, 2 * width] of gate and up → exact GELU of the gate, times up.
void gelu_gate(const float *both, float *y, int rows, int width) {
  GateJob job = {both + width, both, y, rows, width};
  parallel(gelu_band, &job, cdiv(rows, BAND));
}

INLINE vec times_sigmoid(vec x, vec gate) { return x / (1.0f + power_of_two(-LOG2_E * vec_max(splat(-55), gate))); }

static void sigmoid_band(const void *context, int item) {
  const GateJob *job = context;
  EACH_ROW_OF_BAND(row, item, job->rows) {
    long at = row * job->width, end = at + job->width;
    for (; at + LANES <= end; at += LANES) VEC(job->y + at) = times_sigmoid(VEC(job->x + at), VEC(job->gate + at));
    for (; at < end; at++) job->y[at] = times_sigmoid(splat(job->x[at]), splat(job->gate[at]))[0];
  }
}

void sigmoid_gate(const float *x, const float *gate, float *y, int rows, int width) {
  GateJob job = {x, gate, y, rows, width};
  parallel(sigmoid_band, &job, cdiv(rows, BAND));
}
