// The vision towers' bidirectional attention in bfloat16 or int8. A run is one sequence, such as a tile's patches.
//
// PANEL queries lie side by side in the lanes, so the softmax needs no sums across a vector. Words hold two
// or four numbers: adjacent dimensions of a query or a key, and adjacent tokens' values or weights.
//
// In int8 there is a scale for each query, each key, each dimension of the values, and a query's weights in each
// key chunk. Keys and values are first centred: the softmax ignores the keys' mean, and the values' is added back.
#include "amx.h"
#include "integer.h"
#include "paired.h"

enum { TILE = LANES == 8 ? 4 : 8 };  // TILE x PANEL sums stay in registers: keys, or a value's dimensions
enum { KEY_CHUNK = 128, QUERIES = 4 * PANEL };
enum { TOP_WEIGHT = 127 };  // the level of a chunk's largest weight. Signed or not, the byte means the same.

typedef struct { float scale; int32_t start; } KeyScale;

// The keys and values of one head of one run, in bfloat16 or int8. Tokens past the run's end are zeros.
typedef struct {
  word *keys;            // [slots, depth]
  word *values;          // [chunks, padded / TILE, a chunk's words, TILE], until `transpose_values`
  KeyScale *key_scales;  // [slots]
  float *means, *scales; // [padded] of the values
} Head;

typedef struct { int token, tokens; long offset; } Run;  // `offset` is that of its first Head in `memory`
typedef struct { int run, head, query; } Group;

typedef struct {
  const float *qkv;  // [tokens, 3, heads, dim]
  float *out;        // [tokens, heads, dim]
  const Run *runs;
  const Group *groups;
  word *memory;
  int heads, dim;
  int per_word, depth, padded;  // numbers in a word, words in a key, and `dim` in whole tiles
  int amx;
} Job;

INLINE long slots_of(int tokens) { return (long)cdiv(tokens, KEY_CHUNK) * KEY_CHUNK; }

INLINE long head_words(const Job *job, int tokens) {
  return slots_of(tokens) * (job->depth + job->padded / job->per_word + 2) + 32 * cdiv(job->padded, 16);
}

INLINE Head head_of(const Job *job, Run run, int head) {
  long slots = slots_of(run.tokens);
  word *keys = job->memory + run.offset + head * head_words(job, run.tokens), *values = keys + slots * job->depth;
  float *rest = (float *)(values + slots * job->padded / job->per_word);
  return (Head){keys, values, (KeyScale *)rest, rest + 2 * slots, rest + 2 * slots + job->padded};
}

INLINE const float *part_of(const Job *job, long token, int part, int head) {
  return job->qkv + ((token * 3 + part) * job->heads + head) * job->dim;
}

// A token's head is a few lines, far from the next token's. That defeats the hardware prefetcher.
INLINE void prefetch_head(const float *x, int dim) {
  for (int d = 0; d < dim; d += 16) __builtin_prefetch(x + d, 0, 2);
}

// The words of the first dimensions of a token's value. Each further tile lies a chunk's words on.
INLINE word *values_at(int per_word, const Job *job, Head head, long token) {
  return head.values + token / KEY_CHUNK * (KEY_CHUNK / per_word) * job->padded + token % KEY_CHUNK / per_word * TILE;
}

// Copies one head's queries, keys or values to [tokens, padded], padding with zeros.
static void gather(const Job *job, Run run, int part, int head, int first, int tokens, float *rows) {
  int dim = job->dim, padded = job->padded;
  for (int t = 0; t < tokens; t++) {
    int d = 0;
    if (first + t < run.tokens) {
      const float *x = part_of(job, run.token + first + t, part, head);
      prefetch_head(part_of(job, run.token + first + t + 16, part, head), dim);
      for (; d + LANES <= dim; d += LANES) VEC(rows + t * padded + d) = VEC(x + d);
      if (d < dim) memcpy(rows + t * padded + d, x + d, (dim - d) * sizeof(float));
      d = dim;
    }
    if (d < padded) memset(rows + t * padded + d, 0, (padded - d) * sizeof(float));
  }
}

// AMX reads a chunk's values as [padded, its words], and reads all of its words.
static void transpose_values(const Job *job, Head head, int tokens) {
  int words = KEY_CHUNK / job->per_word;
  word tile[words][TILE];
  for (int base = 0; base < tokens; base += KEY_CHUNK) {
    int filled = min(KEY_CHUNK, cdiv(tokens - base, TILE) * TILE) / job->per_word;
    word *values = values_at(job->per_word, job, head, base);
    for (int d = 0; d < job->padded; d += TILE, values += TILE * words) {
      memcpy(memset(tile, 0, sizeof tile), values, filled * sizeof *tile);
      for (int k = 0; k < words; k++) EACH_ROW(r, TILE) values[r * words + k] = tile[k][r];
    }
  }
}

static void pack_pairs(const void *context, int item) {
  const Job *job = context;
  Run run = job->runs[item / job->heads];
  int number = item % job->heads, padded = job->padded;
  Head head = head_of(job, run, number);
  float rows[TILE * padded], words[2][padded + LANES];
  for (int first = 0; first < run.tokens; first += TILE) {
    gather(job, run, 1, number, first, TILE, rows);
    for (int t = 0; t < TILE; t++) round_row(rows + t * padded, padded, (float *)head.keys + (first + t) * job->depth);
    gather(job, run, 2, number, first, TILE, rows);
    for (int t = 0; t < TILE; t += 2) {
      word *values = values_at(2, job, head, first + t);
      for (int n = 0; n < 2; n++) round_row(rows + (t + n) * padded, padded, words[n]);
      for (int d = 0; d < padded; d += TILE)
        interleave_eight((uint16_t *)words[0] + d, (uint16_t *)words[1] + d, values + d * (KEY_CHUNK / 2));
    }
  }
  if (job->amx) transpose_values(job, head, run.tokens);
}

static void centre(float *restrict rows, int tokens, int width, float *restrict means) {
  memset(means, 0, width * sizeof(float));
  for (long t = 0; t < tokens; t++)
    for (int d = 0; d < width; d++) means[d] += rows[t * width + d];
  for (int d = 0; d < width; d++) means[d] /= tokens;
  for (long t = 0; t < tokens; t++)
    for (int d = 0; d < width; d++) rows[t * width + d] -= means[d];
}

static void pack_integers(const void *context, int item) {
  const Job *job = context;
  Run run = job->runs[item / job->heads];
  int number = item % job->heads, padded = job->padded, tokens = cdiv(run.tokens, TILE) * TILE;
  Head head = head_of(job, run, number);
  float *rows = malloc(sizeof(float) * tokens * padded), inverses[padded];
  gather(job, run, 1, number, 0, tokens, rows);
  centre(rows, run.tokens, padded, head.means);
  for (long t = 0; t < tokens; t++) {
    KeyScale *own = head.key_scales + t;
    own->scale = quantise_int8(rows + t * padded, padded, (int8_t *)(head.keys + t * job->depth), &own->start);
  }

  gather(job, run, 2, number, 0, tokens, rows);
  centre(rows, run.tokens, padded, head.means);
  int32_t peaks[padded];
  memset(peaks, 0, sizeof peaks);
  for (long t = 0; t < run.tokens; t++)
    for (int d = 0; d < padded; d++) peaks[d] = max(peaks[d], magnitude_bits(rows[t * padded + d]));
  for (int d = 0; d < padded; d++) head.scales[d] = scale_for(peaks[d], inverses + d);
  for (long t = 0; t < tokens; t += 4) {
    int32_t words[padded];
    for (int d = 0; d < padded; d++) {
      uint32_t four = 0;
      for (int n = 0; n < 4; n++) four |= (uint32_t)(uint8_t)level_of(rows[(t + n) * padded + d], inverses[d]) << 8 * n;
      words[d] = four;
    }
    word *values = values_at(4, job, head, t);
    for (int d = 0; d < padded; d += TILE) memcpy(values + d * (KEY_CHUNK / 4), words + d, 4 * TILE);
  }
  free(rows);
  if (job->amx) transpose_values(job, head, run.tokens);
}

// `queries` becomes [depth, PANEL]. A score times its query's factor is a logarithm to base 2.
INLINE void round_queries(int integer, const Job *job, Run run, int head, int first, word *queries, float *factors) {
  int padded = job->padded;
  float rows[PANEL * padded];
  int32_t words[padded + LANES], start;
  gather(job, run, 0, head, first, PANEL, rows);
  for (int q = 0; q < PANEL; q++) {
    float scale = 1;
    if (integer) scale = quantise_int8(rows + q * padded, padded, (int8_t *)words, &start);
    else round_row(rows + q * padded, padded, (float *)words);
    factors[q] = scale * (LOG2_E / sqrtf(job->dim)) + 1e-30f;  // never zero, which would make NaN of -inf
    for (int k = 0; k < padded / job->per_word; k++)
      queries[k * PANEL + q] = ((word *)words)[k] ^ (integer ? ZERO_POINT * 0x01010101u : 0);
  }
}

// The scores of TILE keys, from `key` on.
INLINE void score(int integer, const Job *job, Head head, long key, const word *queries, vec scores[TILE][2]) {
  const word *keys = head.keys + key * job->depth;
  int depth = job->padded / (integer ? 4 : 2);
  for (int k = 0; k < TILE * job->depth; k += 16) __builtin_prefetch(keys + 2 * TILE * job->depth + k);
  if (!integer) {
    EACH_ROW(r, TILE) scores[r][0] = scores[r][1] = splat(0);
    multiply_pairs(TILE, scores, (const float *)keys, job->depth, (const float *)queries, PANEL,
                   (const float *)queries + LANES, depth);
    return;
  }
  ivec sums[TILE][2];
  const KeyScale *scales = head.key_scales + key;
  EACH_ROW(r, TILE) sums[r][0] = sums[r][1] = (ivec){0} + (ZERO_POINT ? scales[r].start : 0);
  const word *end = keys + depth;
  _Pragma("GCC unroll 1") do multiply_quads(TILE, sums, keys, job->depth, (const ivec *)queries, 1);
  while (queries += PANEL, ++keys < end);
  EACH_ROW(r, TILE)
    for (int h = 0; h < 2; h++) scores[r][h] = __builtin_convertvector(sums[r][h], vec) * scales[r].scale;
}

// The scores of a chunk's `keys`, of which the first `seen` are real, and each query's highest.
INLINE void score_chunk(int integer, const Job *job, Head head, int base, int seen, int keys, const word *queries,
                          vec scores[][2], vec highest[2]) {
  for (int key = 0; key < keys; key += TILE) {
    vec some[TILE][2];
    score(integer, job, head, base + key, queries, some);
    if (key + TILE > seen) EACH_ROW(r, TILE) if (key + r >= seen) some[r][0] = some[r][1] = splat(-INFINITY);
    EACH_ROW(r, TILE) for (int h = 0; h < 2; h++) {
      scores[key + r][h] = some[r][h];
      highest[h] = vec_max(highest[h], some[r][h]);
    }
  }
}

INLINE void score_chunk_on_amx(int integer, const Job *job, Head head, int base, int seen, int keys,
                                 const word *queries, vec scores[][2], vec highest[2]) {
  for (long key = 0; key < seen; key += 2 * AMX_ROWS)
    amx_multiply(integer, 2 * AMX_ROWS, scores + key, head.keys + (base + key) * job->depth, 4 * job->depth, queries,
                 job->depth);
  for (int key = 0; key < seen; key++)
    _Pragma("GCC unroll 2") for (int h = 0; h < 2; h++) {
      const KeyScale *own = head.key_scales + base + key;
      if (integer) scores[key][h] = __builtin_convertvector((ivec)scores[key][h] + own->start, vec) * own->scale;
      highest[h] = vec_max(highest[h], scores[key][h]);
    }
  for (int key = seen; key < keys; key++) scores[key][0] = scores[key][1] = splat(-INFINITY);
}

// Turns scores into weights, in place and in low precision. The `highest` gets 1, or in int8 TOP_WEIGHT.
INLINE void weigh(int integer, vec scores[][2], int keys, const vec factors[2], const vec highest[2], vec denominator[2]) {
  float top = integer ? log2f(TOP_WEIGHT) : 0;
  denominator[0] = denominator[1] = splat(0);
  for (int key = 0; key < keys; key += 4)
    _Pragma("GCC unroll 2") for (int h = 0; h < 2; h++) {
      vec weights[4];
      EACH_ROW(n, 4) weights[n] = rough_power_of_two((scores[key + n][h] - highest[h]) * factors[h] + top);
      denominator[h] += (weights[0] + weights[1]) + (weights[2] + weights[3]);
      if (integer) {
        uvec levels[4];
        EACH_ROW(n, 4) levels[n] = (uvec)(weights[n] + 8388608.0f);  // 2^23 leaves the nearest integer in the low bits
        scores[key / 4][h] = (vec)((levels[0] & 255) | levels[1] << 8 | levels[2] << 16 | levels[3] << 24);
      } else {
        scores[key / 2][h] = round_lanes_to_pairs(weights[0], weights[1]);
        scores[key / 2 + 1][h] = round_lanes_to_pairs(weights[2], weights[3]);
      }
    }
}

// For TILE dimensions, the weights times the values.
INLINE void mix(int integer, const word *values, const vec *weights, int keys, vec mixed[TILE][2]) {
  const int words = integer ? TILE / 4 : TILE / 2;
  ivec sums[TILE][2] = {0};
  EACH_ROW(r, TILE) mixed[r][0] = mixed[r][1] = splat(0);
  _Pragma("GCC unroll 1") do {
    __builtin_prefetch(values + 128);
    EACH_ROW(k, words) {
      if (k == 2) __builtin_prefetch(values + 128);
      if (integer) multiply_quads(TILE, sums, values, 1, (const ivec *)weights, 1);
      else add_pairs(TILE, mixed, (const float *)values, 1, weights[0], weights[1]);
      values += TILE, weights += 2;
    }
  } while (keys -= TILE);
  if (integer) EACH_ROW(r, TILE) for (int h = 0; h < 2; h++) mixed[r][h] = __builtin_convertvector(sums[r][h], vec);
}

// `mix` for all dimensions. `mixed` has room for whole registers.
INLINE void mix_on_amx(int integer, const Job *job, const word *values, vec weights[][2], int keys, vec mixed[][2]) {
  int words = keys / job->per_word, stride = KEY_CHUNK / job->per_word;
  memset(weights + words, 0, (-words & (AMX_WORDS - 1)) * sizeof *weights);
  for (int d = 0; d < job->padded; d += 2 * AMX_ROWS)
    amx_multiply(integer, job->padded - d, mixed + d, values + d * stride, 4 * stride, (const word *)weights, words);
}

INLINE void attend_panel(int integer, int amx, const Job *job, Run run, int number, int first) {
  Head head = head_of(job, run, number);
  int dim = job->dim, padded = job->padded, per_word = integer ? 4 : 2, count = min(PANEL, run.tokens - first);
  float *target = job->out + ((long)(run.token + first) * job->heads + number) * dim;
  _Alignas(64) word queries[(amx ? cdiv(job->depth, AMX_WORDS) * AMX_WORDS : padded / per_word) * PANEL];
  _Alignas(64) vec scores[KEY_CHUNK][2], out[padded][2], all_mixed[amx ? padded + AMX_ROWS : 1][2];
  vec factors[2], peak[2] = {splat(-1e30f), splat(-1e30f)}, denominator[2] = {0};
  if (amx) memset(queries, 0, sizeof queries);
  round_queries(integer, job, run, number, first, queries, (float *)factors);
  for (long q = 0; q < count; q++) prefetch_head(target + q * job->heads * dim, dim);
  memset(out, 0, sizeof out);

  for (int base = 0; base < run.tokens; base += KEY_CHUNK) {
    int seen = min(KEY_CHUNK, run.tokens - base), keys = cdiv(seen, TILE) * TILE;
    vec highest[2] = {splat(-INFINITY), splat(-INFINITY)}, added[2], shrink[2], share[2];
    if (amx) score_chunk_on_amx(integer, job, head, base, seen, keys, queries, scores, highest);
    else score_chunk(integer, job, head, base, seen, keys, queries, scores, highest);
    weigh(integer, scores, keys, factors, highest, added);
    for (int h = 0; h < 2; h++) {
      vec own = highest[h] * factors[h], top = vec_max(peak[h], own);
      shrink[h] = power_of_two(peak[h] - top), share[h] = power_of_two(own - top), peak[h] = top;
      denominator[h] = denominator[h] * shrink[h] + added[h] * share[h];
    }
    const word *values = values_at(per_word, job, head, base);
    if (amx) mix_on_amx(integer, job, values, scores, keys, all_mixed);
    for (int d = 0; d < padded; d += TILE) {
      vec mixed[TILE][2];
      if (!amx) mix(integer, values + d * (KEY_CHUNK / per_word), scores[0], keys, mixed);
      else EACH_ROW(r, TILE) for (int h = 0; h < 2; h++)
        mixed[r][h] = integer ? __builtin_convertvector((ivec)all_mixed[d + r][h], vec) : all_mixed[d + r][h];
      EACH_ROW(r, TILE) for (int h = 0; h < 2; h++) out[d + r][h] = out[d + r][h] * shrink[h] + mixed[r][h] * share[h];
    }
  }

  for (int h = 0; h < 2; h++) {
    vec inverse = 1.0f / denominator[h];
    for (int d = 0; d < dim; d++) {
      out[d][h] *= inverse;
      if (integer) out[d][h] = out[d][h] * head.scales[d] + head.means[d];
    }
  }
  long width = job->heads * dim;
  for (const float *own = (const float *)out; count; count--, own++, target += width)
    _Pragma("GCC unroll 8") for (long d = 0; d < dim; d++) target[d] = own[d * PANEL];
}

INLINE void attend(int integer, const Job *job, int item) {
  Group group = job->groups[item];
  Run run = job->runs[group.run];
  if (job->amx) amx_begin(0);
  for (int first = group.query; first < min(group.query + QUERIES, run.tokens); first += PANEL)
    if (HAS_AMX && job->amx) attend_panel(integer, 1, job, run, group.head, first);
    else attend_panel(integer, 0, job, run, group.head, first);
  if (job->amx) amx_end();
}

static void attend_pairs(const void *job, int item) {
  if (MULTIPLIES_PAIRS) attend(0, job, item);
}

static void attend_integers(const void *job, int item) {
  if (MULTIPLIES_INTEGERS) attend(1, job, item);
}

// `lengths` has the tokens of each run.
void tower_attention(const float *qkv, float *out, const int32_t *lengths, int count, int heads, int dim, int integer) {
  int padded = cdiv(dim, TILE) * TILE, items = 0;
  // round_row writes whole vectors.
  int depth = integer ? padded / 4 : cdiv(padded, PANEL) * LANES;
  Run *runs = malloc(sizeof(Run) * count);
  Job job = {qkv, out, runs, NULL, NULL, heads, dim, integer ? 4 : 2, depth, padded, on_amx()};
  long words = 0;
  for (int run = 0, token = 0; run < count; token += lengths[run++]) {
    runs[run] = (Run){token, lengths[run], words};
    words += heads * head_words(&job, lengths[run]), items += heads * cdiv(lengths[run], QUERIES);
  }
  Group *groups = malloc(sizeof(Group) * items), *next = groups;
  for (int run = 0; run < count; run++)
    for (int head = 0; head < heads; head++)
      for (int query = 0; query < lengths[run]; query += QUERIES) *next++ = (Group){run, head, query};
  job.groups = groups, job.memory = aligned_alloc(64, 4 * (words + AMX_ROWS * KEY_CHUNK));  // AMX reads whole rows
  parallel(integer ? pack_integers : pack_pairs, &job, count * heads);
  parallel(integer ? attend_integers : attend_pairs, &job, items);
  free(job.memory);
  free(groups);
  free(runs);
}
