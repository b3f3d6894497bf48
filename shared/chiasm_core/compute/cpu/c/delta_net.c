// The gated delta-net, from projected tokens to gated outputs. delta_net.py has the plain torch reference.
//
// A panel of a head's matrix stays in L1 while a band of tokens passes through it, one by one. That takes
// no more arithmetic than the chunked form, and the result does not depend on chunked prefill.
#include "kernels.h"

enum { BAND = 16 };

typedef struct {
  const float *conv;             // [conv_width, channels]: queries, keys, values
  const float *rates, *dt_bias;  // [value_heads]
  const float *norm;             // [value_dim]
  float *matrices;               // [slots, value_heads, ceil(value_dim / PANEL), key_dim, PANEL]
  float *history;                // [slots, conv_width - 1, channels]
  const int32_t *starts;         // [sequences + 1]
  const int32_t *state_in, *state_out;  // [sequences] slots, or -1
  const float *projected;        // [tokens, the channels and z]
  const float *gates;            // [tokens, b and a, value_heads]
  float *out;                    // [tokens, value_heads, value_dim]
  int32_t sequences, key_heads, value_heads, key_dim, value_dim, conv_width;
  int32_t sigmoid_gate;          // the output's gate is sigmoid(z), and not SiLU(z)
  float epsilon;
} DeltaStep;

// What the convolution reads for one sequence.
typedef struct {
  const float *tokens, *history;  // the history is NULL at the start of a prompt
  long width, channels;
  int taps;
} Inputs;

// Loads up to `count` floats, padded with zeros to a vector.
INLINE vec load(const float *x, int count) {
  if (count >= LANES) return VEC(x);
  vec v = {0};
  for (int i = 0; i < count; i++) v[i] = x[i];
  return v;
}

INLINE void store(float *y, vec v, int count) {
  if (count >= LANES) VEC(y) = v;
  else for (int i = 0; i < count; i++) y[i] = v[i];
}

INLINE vec times_sigmoid(vec y, vec x) { return y / (1 + power_of_two(-vec_max(x * LOG2_E, splat(-80)))); }
INLINE vec silu(vec x) { return times_sigmoid(x, x); }
INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

INLINE float squares(const float *x, int dim) {
  vec sum = {0};
  for (int d = 0; d < dim; d += LANES) sum = fmadd(sum, VEC(x + d), VEC(x + d));
  return reduce_sum(sum);
}

// A token's channels, counting back into the history from -1. NULL stands for zeros.
INLINE const float *input(const Inputs *in, int token) {
  if (token >= 0) return in->tokens + token * in->width;
  return in->history ? in->history + (in->taps - 1 + token) * in->channels : NULL;
}

// One head of one token, through the convolution and SiLU. `y` is padded to a whole panel.
static void convolve(const Inputs *in, const float *conv, int token, int channel, int dim, float *y) {
  const float *rows[in->taps];
  for (int tap = 0; tap < in->taps; tap++) rows[tap] = input(in, token + 1 + tap - in->taps);
  for (int d = 0; d < cdiv(dim, PANEL) * PANEL; d += LANES) {
    vec sum = {0};
    for (int tap = 0; tap < in->taps; tap++) {
      vec x = rows[tap] ? load(rows[tap] + channel + d, dim - d) : splat(0);
      sum = fmadd(sum, x, load(conv + tap * in->channels + channel + d, dim - d));
    }
    VEC(y + d) = silu(sum);
    __builtin_prefetch(rows[in->taps - 1] + BAND * in->width + channel + d, 0, 2);  // rows are pages apart
  }
}

static void to_length(float *x, int dim, float length) {
  float scale = length / sqrtf(squares(x, dim) + 1e-6f);
  for (int d = 0; d < dim; d += LANES) VEC(x + d) *= scale;
}

static void keep_history(const Inputs *in, int tokens, int channel, int dim, float *history) {
  for (int row = 0; row < in->taps - 1; row++) {
    const float *x = input(in, tokens + 1 + row - in->taps);
    float *y = history + row * in->channels + channel;
    if (x) memcpy(y, x + channel, dim * sizeof(float));
    else memset(y, 0, dim * sizeof(float));
  }
}

// One head's tokens, ready for the delta rule.
typedef struct {
  float *queries, *keys;  // [BAND + 1, key_stride]: the last token, too, reads a next key
  float *values;          // [BAND, value_stride], each replaced by what its token reads
  float decay[BAND], beta[BAND];
  int tokens, key_dim, key_stride, value_stride;
} Band;

// One pass for each token writes to S, reads S'q, and reads S'k for the token after it.
static void delta_rule(const Band *band, int column, const float *before, float *after) {
  int dim = band->key_dim;
  vec known[2] = {0};
  for (int d = 0; d < dim; d++) {
    __builtin_prefetch(before + (dim + d) * PANEL, 0, 2);
    __builtin_prefetch(before + (dim + d) * PANEL + LANES, 0, 2);
    for (int h = 0; h < 2; h++)
      known[h] = fmadd(known[h], splat(band->keys[d]), VEC(before + d * PANEL + h * LANES));
  }
  for (int t = 0; t < band->tokens; t++, before = after) {
    const float *query = band->queries + t * band->key_stride, *key = band->keys + t * band->key_stride;
    const float *next_key = key + band->key_stride;
    float *value = band->values + t * band->value_stride + column;
    vec decay = splat(band->decay[t]), change[2], read[2] = {0};
    for (int h = 0; h < 2; h++) {
      change[h] = fmadd(VEC(value + h * LANES), -decay, known[h]) * band->beta[t];
      known[h] = splat(0);
    }
    _Pragma("GCC unroll 4") for (int d = 0; d < dim; d++) {
      vec q = splat(query[d]), k = splat(key[d]), next = splat(next_key[d]);
      for (int h = 0; h < 2; h++) {
        vec s = fmadd(VEC(before + d * PANEL + h * LANES) * decay, k, change[h]);
        VEC(after + d * PANEL + h * LANES) = s;
        read[h] = fmadd(read[h], q, s);
        known[h] = fmadd(known[h], next, s);
      }
    }
    VEC(value) = read[0], VEC(value + LANES) = read[1];
  }
}

static void gated_norm(const DeltaStep *step, const float *x, const float *z, float *y) {
  int dim = step->value_dim;
  float scale = 1 / sqrtf(squares(x, dim) / dim + step->epsilon);
  for (int d = 0; d < dim; d += LANES) {
    vec gate = load(z + d, dim - d);
    gate = times_sigmoid(step->sigmoid_gate ? splat(1) : gate, gate);
    store(y + d, VEC(x + d) * scale * load(step->norm + d, dim - d) * gate, dim - d);
  }
}

// Runs one value head of one sequence.
static void run_head(const void *context, int item) {
  const DeltaStep *step = context;
  int heads = step->value_heads, share = heads / step->key_heads, sequence = item / heads, head = item % heads;
  int key_dim = step->key_dim, value_dim = step->value_dim, key_width = step->key_heads * key_dim;
  int key_stride = cdiv(key_dim, PANEL) * PANEL, value_stride = cdiv(value_dim, PANEL) * PANEL;
  int channels = 2 * key_width + heads * value_dim, width = channels + heads * value_dim;
  int query_at = head / share * key_dim, key_at = key_width + query_at;
  int value_at = 2 * key_width + head * value_dim, z_at = channels + head * value_dim;
  long first = step->starts[sequence], slot_in = step->state_in[sequence], slot_out = step->state_out[sequence];
  long matrix_size = key_dim * value_stride, history_size = (step->conv_width - 1) * channels;
  int tokens = step->starts[sequence + 1] - first;
  const float *history = slot_in < 0 ? NULL : step->history + slot_in * history_size;
  Inputs in = {step->projected + first * width, history, width, channels, step->conv_width};

  _Alignas(64) float unkept[slot_out < 0 ? matrix_size : 1];
  float *after = slot_out < 0 ? unkept : step->matrices + (slot_out * heads + head) * matrix_size;
  const float *before = slot_in < 0 ? after : step->matrices + (slot_in * heads + head) * matrix_size;
  if (slot_in < 0) memset(after, 0, matrix_size * sizeof(float));

  _Alignas(64) float queries[BAND * key_stride], keys[(BAND + 1) * key_stride], values[BAND * value_stride];
  Band band = {queries, keys, values, .key_dim = key_dim, key_stride, value_stride};
  for (int top = 0; top < tokens; top += BAND, before = after) {
    band.tokens = min(BAND, tokens - top);
    for (int t = 0; t < band.tokens; t++) {
      for (int d = 0; d < value_dim; d += LANES) __builtin_prefetch(input(&in, top + t) + z_at + d, 0, 2);
      convolve(&in, step->conv, top + t, query_at, key_dim, queries + t * key_stride);
      convolve(&in, step->conv, top + t, key_at, key_dim, keys + t * key_stride);
      convolve(&in, step->conv, top + t, value_at, value_dim, values + t * value_stride);
      to_length(queries + t * key_stride, key_dim, 1 / sqrtf(key_dim));
      to_length(keys + t * key_stride, key_dim, 1);
      const float *b = step->gates + (first + top + t) * 2 * heads + head, *a = b + heads;
      float log_decay = -step->rates[head] * softplus(*a + step->dt_bias[head]);
      band.decay[t] = power_of_two(splat(LOG2_E * log_decay))[0];
      band.beta[t] = 1 / (1 + expf(-*b));
    }
    memset(keys + band.tokens * key_stride, 0, key_stride * sizeof(float));
    for (int column = 0; column < value_stride; column += PANEL)
      delta_rule(&band, column, before + column * key_dim, after + column * key_dim);
    for (int t = 0; t < band.tokens; t++) {
      float *out = step->out + ((first + top + t) * heads + head) * value_dim;
      gated_norm(step, values + t * value_stride, input(&in, top + t) + z_at, out);
    }
  }

  if (slot_out < 0) return;
  float *kept = step->history + slot_out * history_size;
  keep_history(&in, tokens, value_at, value_dim, kept);
  if (head % share) return;  // the first head of those that share a key head keeps its channels
  keep_history(&in, tokens, query_at, key_dim, kept);
  keep_history(&in, tokens, key_at, key_dim, kept);
}

void delta_net(const DeltaStep *step) { parallel(run_head, step, step->sequences * step->value_heads); }
