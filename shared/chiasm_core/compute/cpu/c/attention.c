// Paged attention, which reads the KV cache in place, with an online softmax over chunks of keys.
#include "amx.h"
#include "softmax.h"

// Key chunks start at multiples of KEY_CHUNK in the sequence, so results do not depend on chunked prefill.
// AT_ONCE of an item's QUERIES go through a chunk together. With 16 lanes it is faster to keep a few
// queries' scores in L1 and stream the keys; with 8, to keep the keys and stream the queries.
enum { QUERIES = 96, KEY_CHUNK = (LANES == 16 ? 32 : 8) * BLOCK, AT_ONCE = LANES == 16 ? ROWS : QUERIES };
enum { SPAN = (PANEL + BLOCK - 1) / BLOCK };  // the blocks that PANEL keys lie in

typedef struct { int sequence, token, tokens; } Group;
typedef struct {
  const Attention *layer;
  const AttentionMetadata *metadata;
  const float *qkv;  // [tokens, heads + 2 * kv_heads, dim]
  float *out;        // [tokens, heads, dim]
  const Group *groups;
  int count, padded;
  int key_words, value_words;  // of one token in the cache
} Job;

INLINE const float *head_of(const Job *job, int token, int head) {
  const Attention *a = job->layer;
  return job->qkv + ((long)token * heads_in_qkv(a) + head) * a->dim;
}

INLINE void store_floats(const Job *job, long page, int offset, const float *key, const float *value) {
  const Attention *a = job->layer;
  for (int d = 0; d < a->dim; d++) a->keys[(page * a->dim + d) * BLOCK + offset] = key[d];
  for (int d = 0; d < a->dim; d += PANEL)
    memcpy(a->values + (page * job->padded + d) * BLOCK + offset * PANEL, value + d,
           min(PANEL, a->dim - d) * sizeof(float));
}

INLINE void store_pairs(const Job *job, long page, int offset, const float *key, const float *value) {
  const Attention *a = job->layer;
  word *keys = (word *)a->keys + page * job->key_words * BLOCK + offset;
  float *values = a->values + page * job->value_words * BLOCK + offset / 2 * PANEL, rounded[job->value_words];
  round_row(key, a->dim, rounded);
  for (int k = 0; k < job->key_words; k++) keys[k * BLOCK] = ((word *)rounded)[k];
  round_row(value, a->dim, rounded);
  for (int d = 0; d < job->padded; d += LANES)
    store_halves(values + d / PANEL * PANEL * BLOCK / 2 + d % PANEL, (uint16_t *)rounded + d, offset % 2);
}

static void store(const void *context, int item) {
  const Job *job = context;
  const Attention *a = job->layer;
  Group group = job->groups[item];
  for (int head = 0; head < a->kv_heads; head++)
    for (int token = group.token; token < group.token + group.tokens; token++) {
      int slot = job->metadata->slot_mapping[token];
      long page = (long)(slot / BLOCK) * a->kv_heads + head;
      const float *key = head_of(job, token, a->heads + head);
      const float *value = head_of(job, token, a->heads + a->kv_heads + head);
      if (MULTIPLIES_PAIRS && a->paired) store_pairs(job, page, slot % BLOCK, key, value);
      else store_floats(job, page, slot % BLOCK, key, value);
    }
}

// Scores queries against PANEL keys, which lie in one block or two: `more` is their second half.
INLINE void score(int rows, int paired, const float *queries, int stride, int depth, const float *keys,
                  const float *more, long ahead, float *scores) {
  vec sums[ROWS][2] = {0};
  if (paired) multiply_pairs(rows, sums, queries, stride, keys, BLOCK, more, depth);
  else multiply(rows, FLOAT32, sums, queries, stride, (const char *)keys, 4 * BLOCK, 4 * (more - keys), depth,
                (const char *)keys + ahead, ahead ? 4 * BLOCK : 0, 0);
  EACH_ROW(r, rows) VEC(scores + r * KEY_CHUNK) = sums[r][0], VEC(scores + r * KEY_CHUNK + LANES) = sums[r][1];
}

// out += weights[from:to] . values, for PANEL columns. Slots outside the range may hold anything.
INLINE void mix(int rows, const float *weights, const float **values, int column, int padded,
                int from, int to, float *out) {
  vec sums[ROWS][2];
  EACH_ROW(r, rows) sums[r][0] = VEC(out + r * padded), sums[r][1] = VEC(out + r * padded + LANES);
  for (unsigned at = from, count; at < to; at += count) {
    const char *start = (const char *)(values[at / BLOCK] + column * BLOCK + at % BLOCK * PANEL);
    count = at % BLOCK || to - at < BLOCK ? 1 : BLOCK;  // constant depths, which unroll with no remainder
    if (count == 1) multiply(rows, FLOAT32, sums, weights + at, KEY_CHUNK, start, 4 * PANEL, 4 * LANES, 1, NULL, 0, 0);
    else multiply(rows, FLOAT32, sums, weights + at, KEY_CHUNK, start, 4 * PANEL, 4 * LANES, BLOCK, NULL, 0, 0);
  }
  EACH_ROW(r, rows) VEC(out + r * padded) = sums[r][0], VEC(out + r * padded + LANES) = sums[r][1];
}

// The mask for the word that holds the tokens `at` and `at` + 1.
INLINE uint32_t halves_inside(int at, int from, int to) {
  return (from <= at && at < to ? 0xffffu : 0) | (from <= at + 1 && at + 1 < to ? 0xffff0000u : 0);
}

// `mix` in bfloat16, where a word holds two tokens. At either end, a half outside the range is zeroed.
INLINE void mix_pairs(int rows, const float *weights, const float **values, int column, int padded,
                      int from, int to, float *out) {
  vec sums[ROWS][2];
  EACH_ROW(r, rows) sums[r][0] = VEC(out + r * padded), sums[r][1] = VEC(out + r * padded + LANES);
  for (unsigned at = from / 2 * 2; at < to;) {
    const float *start = values[at / BLOCK] + column * BLOCK / 2 + at % BLOCK / 2 * PANEL;
    if (at % BLOCK || at < from || to - at < BLOCK) {
      uint32_t inside = halves_inside(at, from, to);
      vec left = (vec)((uvec)VEC(start) & inside), right = (vec)((uvec)VEC(start + LANES) & inside);
      add_pairs(rows, sums, weights + at / 2, KEY_CHUNK, left, right);
      at += 2;
    } else {
      multiply_pairs(rows, sums, weights + at / 2, KEY_CHUNK, start, PANEL, start + LANES, BLOCK / 2);
      at += BLOCK;
    }
  }
  EACH_ROW(r, rows) VEC(out + r * padded) = sums[r][0], VEC(out + r * padded + LANES) = sums[r][1];
}

// `score` and `mix_pairs` for AMX_ROWS rows, of which the unused ones may hold anything.
INLINE void score_on_amx(const float *queries, int depth, const float *keys, const float *more, float *scores) {
  amx_clear(AMX_ROWS);
  for (int k = 0; k < depth; k += AMX_WORDS)
    amx_add(0, AMX_ROWS, queries + k, 4 * depth, keys + k * BLOCK, more + k * BLOCK, 4 * BLOCK);
  amx_store(AMX_ROWS, scores, 4 * KEY_CHUNK);
}

INLINE void mix_on_amx(const float *weights, const float **values, int column, int padded, int from, int to,
                       float *out) {
  amx_load(AMX_ROWS, out, 4 * padded);
  for (int at = from / BLOCK * BLOCK; at < to; at += BLOCK) {
    const float *block = values[at / BLOCK] + column * BLOCK / 2;
    _Alignas(64) uvec cleared[BLOCK];
    if (at < from || to - at < BLOCK) {
      for (int n = 0; n < BLOCK; n++) cleared[n] = (uvec)VEC(block + n * LANES) & halves_inside(at + n / 2 * 2, from, to);
      block = (const float *)cleared;
    }
    amx_add_shallow(weights + at / 2, 4 * KEY_CHUNK, block);
  }
  amx_store(AMX_ROWS, out, 4 * padded);
}

INLINE void prefetch_block(const float *block, int words) {
  for (int k = 0; k < words; k++) __builtin_prefetch(block + k * BLOCK, 0, 2);
}

// Masks one token's scores for the keys from base + `from` to base + `to` that its indexer did not select.
static void mask_unselected(const Attention *a, long token, int base, int from, int to, float *scores) {
  const uint8_t *selected = a->selected + token * a->groups;
  for (int at = from; at < to; at++)
    if (!selected[(base + at) / a->group_size]) scores[at] = -INFINITY;
}

INLINE void attend(int paired, int amx, const Job *job, int item) {
  const Attention *a = job->layer;
  const AttentionMetadata *metadata = job->metadata;
  Group group = job->groups[job->count - 1 - item % job->count];  // late tokens cost most: start them first
  int head = item / job->count, share = a->heads / a->kv_heads, dim = a->dim, padded = job->padded;
  int rows = group.tokens * share, low = INT32_MAX, high = 0;
  int depth = job->key_words, stride = paired ? job->value_words : dim;  // of a query, in words
  const int32_t *table = metadata->block_tables + (long)group.sequence * metadata->width;
  const int at_once = amx ? AMX_ROWS : AT_ONCE, room = amx ? cdiv(rows, AMX_ROWS) * AMX_ROWS : rows;
  _Alignas(64) float queries[room * stride], scaled[dim], out[room * padded], scores[at_once * KEY_CHUNK];
  float peak[rows], highest[at_once];  // scores are logarithms to base 2
  int first[rows], last[rows];
  vec denominator[rows];
  for (int token = group.token; token < group.token + group.tokens; token++)
    for (int d = 0; d < share * dim; d += 16) __builtin_prefetch(head_of(job, token, head * share) + d);
  memset(out, 0, sizeof out);
  for (int r = 0; r < rows; r++) {
    int token = group.token + r / share;
    const float *query = head_of(job, token, head * share + r % share);
    for (int d = 0; d < dim; d++) (paired ? scaled : queries + r * dim)[d] = query[d] * (a->scale * LOG2_E);
    if (paired) round_row(scaled, dim, queries + r * stride);
    first[r] = metadata->key_starts[token], last[r] = metadata->key_ends[token];
    low = min(low, first[r]), high = max(high, last[r]);
    peak[r] = -1e30f, denominator[r] = splat(0);
  }

  for (int base = low / KEY_CHUNK * KEY_CHUNK; base < high; base += KEY_CHUNK) {
    int from = max(low - base, 0), to = min(high - base, KEY_CHUNK);
    int start = from / PANEL * PANEL, stop = cdiv(to, PANEL) * PANEL;
    const float *keys[KEY_CHUNK / BLOCK + SPAN], *values[KEY_CHUNK / BLOCK + SPAN];
    for (int b = start / BLOCK; b < cdiv(stop, BLOCK) + SPAN; b++) {  // a masked block repeats its neighbour
      long page = (long)table[max(low, min(base + b * BLOCK, high - 1)) / BLOCK] * a->kv_heads + head;
      keys[b] = a->keys + page * depth * BLOCK, values[b] = a->values + page * job->value_words * BLOCK;
    }
    for (int top = 0; top < rows; top += at_once) {
      int count = min(at_once, rows - top);
      for (int at = start; at < stop; at += PANEL) {
        int b = at / BLOCK;
        const float *some = keys[b] + at % BLOCK, *more = keys[(at + LANES) / BLOCK] + (at + LANES) % BLOCK;
        if (!top) {  // blocks are scattered, which defeats the hardware prefetcher
          for (int n = 0; n < SPAN && at % BLOCK == 0; n++) {
            prefetch_block(keys[b + SPAN + n], depth);
            if (paired) prefetch_block(values[b + n], job->value_words);
          }
          long to_values = (const char *)values[b] - (const char *)keys[b];
          if (!amx) { WITH_ROWS(count, score, paired, queries, stride, depth, some, more, to_values, scores + at) }
        }
        if (amx) score_on_amx(queries + top * stride, depth, some, more, scores + at);
        else for (int i = top ? 0 : ROWS; i < count; i += ROWS) {
          const float *own = queries + (top + i) * stride;
          WITH_ROWS(count - i, score, paired, own, stride, depth, some, more, 0, scores + i * KEY_CHUNK + at)
        }
      }
      for (int i = 0; a->selected && i < count; i++)
        mask_unselected(a, group.token + (top + i) / share, base, from, to, scores + i * KEY_CHUNK);
      for (int i = 0, r = top; i < count; i++, r++)
        highest[i] = highest_score(scores + i * KEY_CHUNK, start, stop, first[r] - base, last[r] - base, peak[r]);
      for (int i = 0, r = top; i < count; i++, r++)
        update_softmax(paired, scores + i * KEY_CHUNK, start, stop, highest[i], peak + r, denominator + r,
                       out + r * padded, padded);
      for (int column = 0; column < padded; column += PANEL)
        if (amx) mix_on_amx(scores, values, column, padded, from, to, out + top * padded + column);
        else for (int i = 0; i < count; i += ROWS) {
          float *weights = scores + i * KEY_CHUNK, *own = out + (top + i) * padded + column;
          if (paired) { WITH_ROWS(count - i, mix_pairs, weights, values, column, padded, from, to, own) }
          else { WITH_ROWS(count - i, mix, weights, values, column, padded, from, to, own) }
        }
    }
  }

  for (int r = 0; r < rows; r++) {
    float *target = job->out + ((long)(group.token + r / share) * a->heads + head * share + r % share) * dim;
    float scale = 1 / reduce_sum(denominator[r]);
    for (int d = 0; d < dim; d++) target[d] = out[r * padded + d] * scale;
  }
}

static void attend_floats(const void *job, int item) { attend(0, 0, job, item); }

static void attend_pairs(const void *job, int item) { attend(1, 0, job, item); }

static void attend_on_amx(const void *job, int item) {
  amx_begin(1);
  attend(1, 1, job, item);
  amx_end();
}

// Writes the step's keys and values to the cache, then attends.
void attention(const Attention *layer, const AttentionMetadata *metadata, const float *qkv, float *out) {
  int size = max(1, QUERIES / (layer->heads / layer->kv_heads)), count = 0;
  Group groups[metadata->query_starts[metadata->sequences] / size + metadata->sequences];
  for (int s = 0; s < metadata->sequences; s++)
    for (int token = metadata->query_starts[s]; token < metadata->query_starts[s + 1]; token += size)
      groups[count++] = (Group){s, token, min(size, metadata->query_starts[s + 1] - token)};
  int paired = MULTIPLIES_PAIRS && layer->paired, padded = cdiv(layer->dim, PANEL) * PANEL;
  Job job = {layer, metadata, qkv, out, groups, count, padded, cdiv(layer->dim, 1 + paired), padded / (1 + paired)};
  if (!layer->only_queries) parallel(store, &job, count);
  int amx = paired && layer->dim % PANEL == 0 && on_amx();  // a key must fill whole registers
  parallel(amx ? attend_on_amx : paired ? attend_pairs : attend_floats, &job, count * layer->kv_heads);
}
