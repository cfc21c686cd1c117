/* A linear layer from INPUTS to OUTPUTS features, then ReLU if RELU, for small batches.
 *
 * A small batch uses each weight too few times to repay the repacking that BLAS begins with, so
 * these loops stream the weights as they lie, [OUTPUTS][INPUTS], once in each direction.
 */
#include "stack.h"

enum {
  TALL = 5, /* a tile's rows: batches are mostly multiples of five */
  WIDE = SUMS / TALL,
  SPAN = WIDE * LANES,
  BLOCK = 4 * TALL, /* rows of weights that stay in the cache between their two uses */
};

/* Runs `call` over the inputs in steps, with a `count` that the compiler knows in each copy. */
#define ACROSS_INPUTS(step, call)                                         \
  do {                                                                    \
    long i = 0, count = step;                                             \
    for (; i + step <= INPUTS; i += step) call;                           \
    if (INPUTS % step) count = INPUTS % step, i = INPUTS - count, call;   \
  } while (0)

INLINE void add_dots(Floats sums[TALL][WIDE], const float *examples[TALL],
                     const float *units[WIDE], long i, long count) {
  UNROLLED(e, TALL) UNROLLED(u, WIDE)
    sums[e][u] += load(examples[e] + i, count) * load(units[u] + i, count);
}

/* `bias_at` is negative without a bias. Tiles at an edge repeat their last row. */
int forward(const Stack *stack, long weight_at, long bias_at, long batch, const float *inputs,
            float *outputs) {
  FOR(client, stack->clients) {
    const float *own = stack->weights + client * stack->stride;
    long end = (client + 1) * batch;
    for (long start = client * batch; start < end; start += BLOCK)
      for (long unit = 0; unit < OUTPUTS; unit += WIDE)
        for (long example = start; example < MIN(start + BLOCK, end); example += TALL) {
          const float *examples[TALL], *units[WIDE];
          UNROLLED(e, TALL) examples[e] = inputs + MIN(example + e, end - 1) * INPUTS;
          UNROLLED(u, WIDE) units[u] = own + weight_at + MIN(unit + u, OUTPUTS - 1) * INPUTS;
          Floats sums[TALL][WIDE];
          UNROLLED(e, TALL) UNROLLED(u, WIDE) sums[e][u] = (Floats){0};
          ACROSS_INPUTS(LANES, add_dots(sums, examples, units, i, count));
          UNROLLED(e, TALL) UNROLLED(u, WIDE) if (example + e < end && unit + u < OUTPUTS)
            outputs[(example + e) * OUTPUTS + unit + u] = sum_lanes(sums[e][u]);
        }
    for (long example = client * batch; example < end; example++) {
      float *row = outputs + example * OUTPUTS;
      for (long unit = 0; unit < OUTPUTS; unit += LANES) {
        Floats value = load(row + unit, OUTPUTS - unit);
        if (bias_at >= 0) value += load(own + bias_at + unit, OUTPUTS - unit);
        if (RELU) value = choose(value <= 0, (Floats){0}, value);
        store(row + unit, value, OUTPUTS - unit);
      }
    }
  }
  return DONE;
}

/* sums[t] = the sum over k of factors[t * t_step + k * k_step] * rows[k], for `count` inputs. */
INLINE void combine(Floats sums[TALL][WIDE], const float *factors, long t_step, long k_step,
                    const float *rows, long depth, long count) {
  UNROLLED(t, TALL) UNROLLED(v, WIDE) sums[t][v] = (Floats){0};
  FOR(k, depth) UNROLLED(t, TALL) UNROLLED(v, WIDE) if (v * LANES < count)
    sums[t][v] +=
        factors[t * t_step + k * k_step] * load(rows + k * INPUTS + v * LANES, count - v * LANES);
}

enum { PITCH = ROUND_UP(OUTPUTS, TALL) };

INLINE void add_to_inputs(const float *errors, const float *weights, long units, float *to,
                          long examples, long count) {
  Floats sums[TALL][WIDE];
  combine(sums, errors, PITCH, 1, weights, units, count);
  UNROLLED(e, TALL) UNROLLED(v, WIDE) if (e < examples && v * LANES < count) {
    float *at = to + e * INPUTS + v * LANES;
    store(at, load(at, count - v * LANES) + sums[e][v], count - v * LANES);
  }
}

INLINE void deliver_units(Stack stack, long at, long units, const float *errors,
                          const float *inputs, long batch, long count) {
  Floats sums[TALL][WIDE];
  combine(sums, errors, 1, PITCH, inputs, batch, count);
  UNROLLED(u, TALL) UNROLLED(v, WIDE) if (u < units && v * LANES < count)
    deliver(stack, at + u * INPUTS + v * LANES, sums[u][v], count - v * LANES);
}

/* `input_gradients` is NULL when the inputs need none. */
int backward(const Stack *shared, long weight_at, long bias_at, long batch, const float *inputs,
             const float *outputs, const float *gradients, float *input_gradients) {
  Stack stack = *shared; /* a copy, which no store can change, stays in registers */
  /* The gradients before the ReLU, padded to whole tiles, and then a row for their sum. */
  float *errors = scratch(sizeof(float[PITCH]) * (ROUND_UP(batch, TALL) + 1));
  if (!errors) return NO_MEMORY;
  float *bias_gradient = errors + ROUND_UP(batch, TALL) * PITCH;

  FOR(client, stack.clients) {
    long own = client * stack.stride, first = client * batch;
    for (long unit = 0; unit < OUTPUTS; unit += LANES) {
      Floats sum = {0};
      FOR(example, batch) {
        long at = (first + example) * OUTPUTS + unit, count = OUTPUTS - unit;
        Floats error = load(gradients + at, count);
        if (RELU) error = choose(load(outputs + at, count) <= 0, (Floats){0}, error);
        store(errors + example * PITCH + unit, error, count);
        sum += error;
      }
      store(bias_gradient + unit, sum, OUTPUTS - unit);
    }
    if (bias_at >= 0) deliver_all(stack, own + bias_at, bias_gradient, OUTPUTS);
    if (input_gradients) memset(input_gradients + first * INPUTS, 0, sizeof(float[INPUTS]) * batch);

    for (long start = 0; start < OUTPUTS; start += BLOCK) {
      long end = MIN(start + BLOCK, OUTPUTS);
      const float *block = stack.weights + own + weight_at + start * INPUTS;
      for (long example = 0; input_gradients && example < batch; example += TALL)
        ACROSS_INPUTS(SPAN, add_to_inputs(errors + example * PITCH + start, block + i, end - start,
                                          input_gradients + (first + example) * INPUTS + i,
                                          batch - example, count));
      for (long unit = start; unit < end; unit += TALL)
        ACROSS_INPUTS(SPAN, deliver_units(stack, own + weight_at + unit * INPUTS + i, end - unit,
                                          errors + unit, inputs + first * INPUTS + i, batch, count));
    }
  }
  free(errors);
  return DONE;
}
