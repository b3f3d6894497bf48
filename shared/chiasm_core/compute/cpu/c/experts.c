// A mixture-of-experts layer. Tokens are grouped by expert, so that each selected expert's weights are read once.
//
// A pair is a token with one of its top k experts, and has the index token * top_k + choice.
#include "kernels.h"

enum { BAND = 16 };  // tokens per work item, in routing, scattering and gathering

typedef struct {
  const Matrix *gate_up, *down;  // [num_experts]
  const float *scales;           // [num_experts] each multiplies its expert's routing weight, or NULL
  int32_t num_experts, top_k;
  int32_t renormalise;           // the softmax is over the chosen experts, and not over all
} Mixture;

typedef struct {
  const Mixture *mixture;
  const float *x, *logits;
  float *y;
  int tokens;
  int *choices, *rows;  // [pairs] the expert, and the row of `grouped`
  float *weights;          // [pairs]
  float *grouped;         // [pairs, width] by expert: first the inputs, and later the outputs
} Pairs;

// Picks one token's top k experts, the first of a tie.
static void route(const Mixture *mixture, const float *logits, int *choices, float *weights) {
  int num_experts = mixture->num_experts, top_k = mixture->top_k;
  for (int expert = 0; expert < num_experts; expert++) {
    int rank = min(expert, top_k);
    for (; rank > 0 && logits[expert] > logits[choices[rank - 1]]; rank--)
      if (rank < top_k) choices[rank] = choices[rank - 1];
    if (rank < top_k) choices[rank] = expert;
  }
  float sum = 0;
  for (int i = 0; i < top_k; i++) sum += weights[i] = expf(logits[choices[i]] - logits[choices[0]]);
  if (!mixture->renormalise) {
    sum = 0;
    for (int expert = 0; expert < num_experts; expert++) sum += expf(logits[expert] - logits[choices[0]]);
  }
  for (int i = 0; i < top_k; i++) weights[i] = weights[i] / sum * (mixture->scales ? mixture->scales[choices[i]] : 1);
}

static void route_band(const void *job, int item) {
  const Pairs *p = job;
  int num_experts = p->mixture->num_experts, top_k = p->mixture->top_k;
  for (long token = item * BAND; token < min((item + 1) * BAND, p->tokens); token++)
    route(p->mixture, p->logits + token * num_experts, p->choices + token * top_k, p->weights + token * top_k);
}

static void scatter_band(const void *job, int item) {
  const Pairs *p = job;
  long top_k = p->mixture->top_k, width = p->mixture->down->outputs;
  for (long pair = item * BAND * top_k; pair < min((item + 1) * BAND, p->tokens) * top_k; pair++)
    memcpy(p->grouped + p->rows[pair] * width, p->x + pair / top_k * width, width * sizeof(float));
}

// A token's experts are summed in the order of its choices, which does not depend on the batch.
static void gather_band(const void *job, int item) {
  const Pairs *p = job;
  long top_k = p->mixture->top_k, width = p->mixture->down->outputs;
  for (long token = item * BAND; token < min((item + 1) * BAND, p->tokens); token++) {
    float *y = memset(p->y + token * width, 0, width * sizeof(float));
    for (long pair = token * top_k; pair < (token + 1) * top_k; pair++) {
      const float *part = p->grouped + p->rows[pair] * width, weight = p->weights[pair];
      // Explicit fmaf: the compiler's vector and scalar loops must round alike.
      for (long i = 0; i < width; i++) y[i] = fmaf(weight, part[i], y[i]);
    }
  }
}

// x and y are [tokens, width], and logits [tokens, num_experts].
void experts(const Mixture *mixture, const float *x, const float *logits, float *y, int tokens) {
  if (!tokens) return;
  int num_experts = mixture->num_experts, bands = cdiv(tokens, BAND);
  long pairs = (long)tokens * mixture->top_k, width = mixture->down->outputs, inner = mixture->down->inputs;
  int *numbers = malloc(sizeof(int) * 2 * pairs);
  float *values = malloc(sizeof(float) * pairs * (width + inner + 1));
  float *grouped = values, *hidden = grouped + pairs * width, *weights = hidden + pairs * inner;
  Pairs all = {mixture, x, logits, y, tokens, numbers, numbers + pairs, weights, grouped};
  parallel(route_band, &all, bands);

  int sizes[num_experts], next[num_experts], used = 0;
  Matmul ups[num_experts], downs[num_experts];
  memset(sizes, 0, sizeof sizes);
  for (long pair = 0; pair < pairs; pair++) sizes[all.choices[pair]]++;
  for (long expert = 0, row = 0; expert < num_experts; row += sizes[expert++]) {
    next[expert] = row;
    if (!sizes[expert]) continue;
    ups[used] = (Matmul){mixture->gate_up + expert, grouped + row * width, hidden + row * inner, sizes[expert]};
    downs[used++] = (Matmul){mixture->down + expert, hidden + row * inner, grouped + row * width, sizes[expert]};
  }
  for (long pair = 0; pair < pairs; pair++) all.rows[pair] = next[all.choices[pair]]++;

  parallel(scatter_band, &all, bands);
  linears(ups, used);
  linears(downs, used);
  parallel(gather_band, &all, bands);
  free(numbers);
  free(values);
}
