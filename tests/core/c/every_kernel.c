// Runs each kernel on inputs that do not depend on the vector width, and prints "NAME value value ...".
#include <stdio.h>

#include "delta_net.c"
#include "integer.h"

typedef struct { const Matrix *gate_up, *down; const float *scales; int32_t num_experts, top_k, renormalise; } Mixture;
void experts(const Mixture *mixture, const float *x, const float *logits, float *y, int tokens);
void sigmoid_gate(const float *x, const float *gate, float *y, int rows, int width);
void tower_attention(const float *qkv, float *out, const int32_t *lengths, int count, int heads, int dim, int integer);
void grow_pool(int wanted);

static uint32_t random_bits(void) {
  static uint64_t state = 1;
  return (state = state * 6364136223846793005u + 1442695040888963407u) >> 32;
}

static float *floats(long count) {
  float *x = malloc(count * sizeof(float));
  for (long i = 0; i < count; i++) x[i] = (int32_t)random_bits() / 2147483648.0f;
  return x;
}

static void show(const char *name, const float *y, long count) {
  printf("%s", name);
  for (long i = 0; i < count; i++) printf(" %.9g", y[i]);
  printf("\n");
}

static Matrix matrix(int format, int inputs, int outputs, int gated) {
  int per_word = format == INT4 ? 8 : format >= INT8 ? 4 : 1, depth = inputs / per_word;
  char *panels = calloc((outputs + PANEL) * 2 * inputs, 4);
  float *scales = calloc((outputs + PANEL) * 4, 4);
  for (int half = 0; half <= gated; half++)
    for (int output = 0; output < outputs; output++) {
      int panel = output / (gated ? LANES : PANEL), column = gated ? half * LANES + output % LANES : output % PANEL;
      if (format == INTEGER) scales[panel * PANEL + column] = 0.002f;
      else scales[2 * panel * PANEL + column] = format == FLOAT8 ? 0x1p118f : 0.002f;
      for (int k = 0; k < depth; k++) {
        long at = (long)(panel * depth + k) * PANEL;
        uint32_t bits = random_bits();
        if (format == FLOAT32) ((float *)panels)[at + column] = (int32_t)bits / 2147483648.0f / 4;
        else if (format == BFLOAT16) ((uint16_t *)panels)[at + column % LANES * 2 + column / LANES] = (bits & 0x80ff) | 0x3d00;
        else if (format == FLOAT16) ((uint16_t *)panels)[at + column] = (bits & 0x87ff) | 0x2800;
        else if (format == FLOAT8) ((uint32_t *)panels)[at + column] = (bits & 0x8f8f8f8f) | 0x30303030;
        else ((uint32_t *)panels)[at + column] = bits ^ (format == INTEGER ? ZERO_POINT * 0x01010101u : 0);
      }
    }
  return (Matrix){panels, .scales = scales, .format = format, inputs, inputs, outputs, gated, .linear = gated};
}

static void matmuls(void) {
  const char *names[] = {"float32", "bfloat16", "float16", "int8", "int4", "fp8", NULL, "integer"};
  for (int format = FLOAT32; format <= INTEGER; format++)
    for (int rows = 1; rows < 20 && format != PAIRED; rows += rows < 9 ? 1 : 10) {
      Matrix m = matrix(format, 128, 37, rows % 2);
      float *x = floats(rows * 128), *y = floats(rows * 37);
      if ((format == INTEGER && !MULTIPLIES_INTEGERS) || (format == FLOAT16 && !READS_FLOAT16)) continue;
      linear(&m, x, y, rows, 1, NULL);
      show(names[format], y, rows * 37);
    }
}

static Matrix grouped_matrix(int format, int inputs, int outputs, int group) {
  int depth = inputs / (format == GROUPED_INT4 ? 8 : 4), groups = inputs / group;
  uint32_t *panels = calloc((outputs + PANEL) * depth, 4);
  float *scales = calloc((outputs + PANEL) * 2 * groups, 4);
  for (int output = 0; output < outputs; output++) {
    int panel = output / PANEL, column = output % PANEL;
    for (int k = 0; k < depth; k++)
      panels[(panel * depth + k) * PANEL + column] = random_bits() ^ (format == GROUPED_INT8 ? ZERO_POINT * 0x01010101u : 0);
    for (int n = 0; n < 2 * groups; n++) scales[(panel * 2 * groups + n) * PANEL + column] = *floats(1) / 100;
  }
  return (Matrix){panels, .scales = scales, .format = format, group, inputs, outputs};
}

static void grouped_matmuls(void) {
  for (int format = GROUPED_INT8; format <= GROUPED_INT4 && MULTIPLIES_INTEGERS; format++)
    for (int group = 32; group <= 128; group *= 4)
      for (int rows = 1; rows < 20; rows += rows < 9 ? 1 : 10) {
        Matrix m = grouped_matrix(format, 256, 37, group);
        float *x = floats(rows * 256), *y = floats(rows * 37);
        linear(&m, x, y, rows, 0, NULL);
        show("grouped", y, rows * 37);
      }
}

// One sequence in scattered blocks, through a sliding window: a prompt, and then one token.
static void attend_in_steps(void) {
  enum { TOKENS = 300, HEADS = 4, KV_HEADS = 2, DIM = 20, BLOCKS = 19, WIDTH = (HEADS + 2 * KV_HEADS) * DIM };
  int32_t table[BLOCKS], slots[TOKENS], first[TOKENS], last[TOKENS];
  for (int b = 0; b < BLOCKS; b++) table[b] = b * 7 % BLOCKS;
  for (int t = 0; t < TOKENS; t++)
    slots[t] = table[t / BLOCK] * BLOCK + t % BLOCK, first[t] = max(0, t - 200), last[t] = t + 1;
  long room = BLOCKS * KV_HEADS * BLOCK * 32;
  Attention layer = {floats(room), floats(room), HEADS, KV_HEADS, DIM, 0.5f};
  float *qkv = floats(TOKENS * WIDTH), *out = floats(TOKENS * HEADS * DIM), *norm = floats(DIM);
  float *cos = floats(TOKENS * DIM / 2), *sin = floats(TOKENS * DIM / 2);
  rotate_heads(&layer, &(Rotation){cos, sin, DIM / 2}, norm, norm, qkv, TOKENS, 1e-5f);
  attention(&layer, &(AttentionMetadata){(int32_t[]){0, TOKENS - 1}, table, slots, first, last, 1, BLOCKS}, qkv, out);
  int t = TOKENS - 1;
  attention(&layer, &(AttentionMetadata){(int32_t[]){0, 1}, table, slots + t, first + t, last + t, 1, BLOCKS}, qkv + t * WIDTH,
            out + t * HEADS * DIM);
  show("attention", out, TOKENS * HEADS * DIM);
}

static void attend_in_int8(void) {
  enum { TOKENS = 150, HEADS = 2, DIM = 20 };
  float *qkv = floats(TOKENS * 3 * HEADS * DIM), *out = floats(TOKENS * HEADS * DIM);
  if (!MULTIPLIES_INTEGERS) return;
  tower_attention(qkv, out, (int32_t[]){TOKENS - 9, 9}, 2, HEADS, DIM, 1);
  show("int8_attention", out, TOKENS * HEADS * DIM);
}

static void other_layers(void) {
  enum { TOKENS = 21, WIDTH = 22, HEADS = 2, DIM = 11, CHANNELS = 2 * DIM + HEADS * DIM };
  float *x = floats(TOKENS * WIDTH), *y = floats(TOKENS * WIDTH), *logits = floats(TOKENS * 3);
  rms_norm(x, floats(WIDTH), y, TOKENS, WIDTH, 1e-5f, 1);
  sigmoid_gate(x, y, y, TOKENS, WIDTH);
  show("rowwise", y, TOKENS * WIDTH);

  Matrix ups[3], downs[3];
  for (int n = 0; n < 3; n++) ups[n] = matrix(FLOAT32, WIDTH, 13, 1), downs[n] = matrix(BFLOAT16, 13, WIDTH, 0);
  experts(&(Mixture){ups, downs, NULL, 3, 2, 1}, x, logits, y, TOKENS);
  show("experts", y, TOKENS * WIDTH);

  float *conv = floats(4 * CHANNELS), *bias = floats(HEADS), *norm = floats(DIM);
  float *projected = floats(TOKENS * (CHANNELS + WIDTH)), *gates = floats(TOKENS * 2 * HEADS);
  int32_t none[] = {-1};
  delta_net(&(DeltaStep){conv, (float[]){0.5f, 2}, bias, norm, NULL, NULL, (int32_t[]){0, TOKENS}, none, none,
                         projected, gates, y, 1, 1, HEADS, DIM, DIM, 4, 0, 1e-5f});
  show("delta_net", y, TOKENS * WIDTH);
}

int main(void) {
  grow_pool(3);
  matmuls();
  attend_in_steps();
  attend_in_int8();
  other_layers();
  grouped_matmuls();
}
