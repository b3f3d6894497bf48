// The whole forward pass of a text model with attention and dense MLPs, with no Python between its layers.
// `TextModel.forward` calls the same kernels one by one, and gives the same bits.
#include "kernels.h"

typedef struct {
  Matrix qkv, out, gate_up, down;
  Attention attention;
  const float *before_attention, *before_mlp;                        // RMSNorm weights
  const float *after_attention, *after_mlp, *query_norm, *key_norm;  // each may be NULL
  int32_t group;
} Layer;

typedef struct { AttentionMetadata metadata; Rotation rotation; } KVCacheGroup;

typedef struct {
  const Layer *layers;
  const float *final_norm;                   // NULL in all but the last pipeline stage
  void (*all_reduce)(float *y, long count);  // NULL without tensor parallelism
  int32_t depth, width;
  float epsilon;
} Model;

typedef struct {
  const KVCacheGroup *groups;
  float *hidden;                  // [tokens, width] the embeddings. The outputs overwrite its first rows.
  const float *deepstack;         // [deepstack_sets, tokens, width] set i joins the residual after layer i
  const int32_t *output_indices;  // [outputs] the tokens whose hidden states are returned, ascending
  const int32_t *adapter_ids;     // [tokens]
  float *scratch;                 // for each token, room for the outputs of a norm, qkv, attention and gate_up
  int32_t tokens, deepstack_sets, outputs;
} Step;

static void add(float *y, const float *x, long count) {
  for (long i = 0; i < count; i++) y[i] += x[i];
}

// hidden += x W'. The branch goes through `spare` if it must first be all-reduced or normed.
static void add_branch(const Model *model, const Matrix *matrix, const float *norm, const float *x, float *spare,
                       float *hidden, int rows, const int32_t *adapter_ids) {
  int apart = norm || model->all_reduce;
  long count = (long)rows * matrix->outputs;
  linear(matrix, x, apart ? spare : hidden, rows, !apart, adapter_ids);
  if (model->all_reduce) model->all_reduce(spare, count);
  if (norm) rms_norm(spare, norm, hidden, rows, matrix->outputs, model->epsilon, 1);
  else if (apart) add(hidden, spare, count);
}

static void keep_rows(float *x, long width, const int32_t *rows, int count) {
  for (int i = 0; i < count; i++) memmove(x + i * width, x + rows[i] * width, width * sizeof(float));
}

void step(const Model *model, const Step *batch) {
  const int32_t *kept = batch->output_indices, *adapter_ids = batch->adapter_ids;
  int32_t kept_adapter_ids[batch->outputs + 1];
  long width = model->width;
  int rows = batch->tokens;
  float *hidden = batch->hidden, *normed = batch->scratch, epsilon = model->epsilon;
  for (int index = 0; index < model->depth; index++) {
    const Layer *layer = model->layers + index;
    const KVCacheGroup *group = batch->groups + layer->group;
    int last = index == model->depth - 1;
    float *qkv = normed + rows * width, *mixed = qkv + (long)rows * layer->qkv.outputs;
    float *inner = mixed + (long)rows * layer->out.inputs;

    rms_norm(hidden, layer->before_attention, normed, rows, width, epsilon, 0);
    linear(&layer->qkv, normed, qkv, rows, 0, adapter_ids);
    rotate_heads(&layer->attention, &group->rotation, layer->query_norm, layer->key_norm, qkv, rows, epsilon);
    attention(&layer->attention, &group->metadata, qkv, mixed);
    if (last) {  // the KV cache is complete, so only the output tokens need the rest
      rows = batch->outputs;
      if (!rows) return;
      keep_rows(hidden, width, kept, rows);
      keep_rows(mixed, layer->out.inputs, kept, rows);
      for (int i = 0; i < rows; i++) kept_adapter_ids[i] = adapter_ids[kept[i]];
      adapter_ids = kept_adapter_ids;
    }
    add_branch(model, &layer->out, layer->after_attention, mixed, normed, hidden, rows, adapter_ids);

    rms_norm(hidden, layer->before_mlp, normed, rows, width, epsilon, 0);
    linear(&layer->gate_up, normed, inner, rows, 0, adapter_ids);
    for (long i = 0; i < rows && index < batch->deepstack_sets; i++)
      add(hidden + i * width, batch->deepstack + ((long)index * batch->tokens + (last ? kept[i] : i)) * width, width);
    add_branch(model, &layer->down, layer->after_mlp, inner, normed, hidden, rows, adapter_ids);
  }
  if (!model->final_norm) return;
  rms_norm(hidden, model->final_norm, normed, rows, width, epsilon, 0);
  memcpy(hidden, normed, rows * width * sizeof(float));
}
