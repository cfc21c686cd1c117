/* A linear layer and an optional ReLU, for small batches.
 *
 * A small batch uses each weight too few times to repay the repacking that BLAS begins with, so
 * these loops stream the weights as they lie, [outputs][inputs], once in each direction. Sizes are
 * variables, so one compilation serves every layer.
 */
#include "layer.h"

enum {
  TALL = SPARE_ROWS, /* a tile's rows: batches are mostly multiples of five */
  WIDE = SUMS / TALL,
  SPAN = WIDE * LANES,
  BLOCK = 4 * TALL, /* rows that stay in the cache between their uses */
};

typedef Floats Tile[TALL][WIDE];
#define EACH_SUM(t, v) UNROLLED(t, TALL) UNROLLED(v, WIDE)

INLINE void add_dots(Tile sums, const float *examples[TALL], const float *units[WIDE], long i,
                     long count) {
  Floats weights[WIDE];
  UNROLLED(u, WIDE) weights[u] = load(units[u] + i, count);
  UNROLLED(e, TALL) {
    Floats inputs = load(examples[e] + i, count);
    UNROLLED(u, WIDE) sums[e][u] += inputs * weights[u];
  }
}

/* Tiles at an edge repeat their last row. */
void linear_forward(const Layer *layer, const Stack *client, const Pass *pass) {
  const long inputs = layer->inputs, outputs = layer->outputs, batch = pass->batch;
  const float *weights = client->weights + layer->weight_at;
  for (long start = 0; start < batch; start += BLOCK)
    for (long unit = 0; unit < outputs; unit += WIDE)
      for (long example = start; example < MIN(start + BLOCK, batch); example += TALL) {
        const float *examples[TALL], *units[WIDE];
        UNROLLED(e, TALL) examples[e] = pass->inputs + MIN(example + e, batch - 1) * inputs;
        UNROLLED(u, WIDE) units[u] = weights + MIN(unit + u, outputs - 1) * inputs;
        Tile sums;
        EACH_SUM(e, u) sums[e][u] = (Floats){0};
        long i = 0;
        for (; i + LANES <= inputs; i += LANES) add_dots(sums, examples, units, i, LANES);
        if (i < inputs) add_dots(sums, examples, units, i, inputs % LANES);
        UNROLLED(e, TALL) if (example + e < batch)
          store(pass->outputs + (example + e) * outputs + unit, sum_each(sums[e], WIDE),
                MIN(outputs - unit, WIDE));
      }
  FOR(example, batch) for (long unit = 0; unit < outputs; unit += LANES) {
    float *at = pass->outputs + example * outputs + unit;
    Floats value = load(at, outputs - unit);
    if (layer->bias_at >= 0) value += load(client->weights + layer->bias_at + unit, outputs - unit);
    if (layer->relu) value = choose(value <= 0, (Floats){0}, value);
    store(at, value, outputs - unit);
  }
}

/* sums[t] = the sum over k of factors[t * t_step + k * k_step] * rows[k], for `count` columns. */
INLINE void combine(Tile sums, const float *factors, long t_step, long k_step, const float *rows,
                    long pitch, long depth, long count) {
  EACH_SUM(t, v) sums[t][v] = (Floats){0};
  FOR(k, depth) UNROLLED(v, WIDE) if (v * LANES < count) {
    Floats row = load(rows + k * pitch + v * LANES, count - v * LANES);
    UNROLLED(t, TALL) sums[t][v] += factors[t * t_step + k * k_step] * row;
  }
}

/* Runs `call` along a row: in whole tiles, and then in single vectors, of which the last is short. */
#define ALONG(length, call)                                                        \
  do {                                                                             \
    long i = 0, count = SPAN;                                                      \
    for (; i + SPAN <= length; i += SPAN) call;                                    \
    for (; i < length; i += LANES) count = MIN(length - i, LANES), call;           \
  } while (0)

INLINE void add_to_inputs(const Layer layer, const float *errors, const float *weights, long units,
                          float *to, long examples, long count) {
  Tile sums;
  combine(sums, errors, layer.outputs, 1, weights, layer.inputs, units, count);
  EACH_SUM(e, v) if (e < examples && v * LANES < count) {
    float *at = to + e * layer.inputs + v * LANES;
    store(at, load(at, count - v * LANES) + sums[e][v], count - v * LANES);
  }
}

INLINE void deliver_units(const Layer layer, Stack client, long at, long units, const float *errors,
                          const float *inputs, long batch, long count) {
  Tile sums;
  combine(sums, errors, 1, layer.outputs, inputs, layer.inputs, batch, count);
  EACH_SUM(u, v) if (u < units && v * LANES < count)
    deliver(client, at + u * layer.inputs + v * LANES, sums[u][v], count - v * LANES);
}

void linear_backward(const Layer *shared, const Stack *stack, const Pass *pass) {
  /* Copies, which no store can change, stay in registers. */
  const Layer layer = *shared;
  const Stack client = *stack;
  const long inputs = layer.inputs, outputs = layer.outputs, batch = pass->batch;
  float *errors = pass->gradients, *input_gradients = pass->input_gradients;

  for (long unit = 0; unit < outputs; unit += LANES) {
    Floats sum = {0};
    FOR(example, batch) {
      long at = example * outputs + unit, count = outputs - unit;
      Floats error = load(errors + at, count);
      if (layer.relu) error = choose(load(pass->outputs + at, count) <= 0, (Floats){0}, error);
      store(errors + at, error, count);
      sum += error;
    }
    if (layer.bias_at >= 0) deliver(client, layer.bias_at + unit, sum, outputs - unit);
  }
  if (input_gradients) memset(input_gradients, 0, sizeof(float) * inputs * batch);

  for (long start = 0; start < outputs; start += BLOCK) {
    long end = MIN(start + BLOCK, outputs);
    const float *block = client.weights + layer.weight_at + start * inputs;
    for (long example = 0; input_gradients && example < batch; example += TALL)
      ALONG(inputs, add_to_inputs(layer, errors + example * outputs + start, block + i, end - start,
                                  input_gradients + example * inputs + i, batch - example, count));
    for (long unit = start; unit < end; unit += TALL)
      ALONG(inputs, deliver_units(layer, client, layer.weight_at + unit * inputs + i, end - unit,
                                  errors + unit, pass->inputs + i, batch, count));
  }
}
