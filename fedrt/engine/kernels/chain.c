/* Consecutive layers, with the batches before them and the loss after them.
 *
 * Clients take their turns one after another, so that each one's weights stay in the cache.
 */
#include <math.h>

#include "layer.h"

enum Status { DONE, NO_MEMORY, OUT_OF_RANGE };
enum { DEEPEST = 32, PREDICTION_BATCH = 20 };

typedef struct {
  long depth;
  const Layer *layers;
  long frozen; /* a bit for each layer whose weights stay as they are */
} Chain;

/* Examples, as [count][channels][pixels]. A model sees `stored * scale + shift`, by channel. */
typedef struct {
  const void *stored;
  const int64_t *labels;
  const float *scale, *shift;
  long count, channels, pixels, bytes; /* `bytes`: whether they are uint8, or else float */
  long channels_last;                  /* in a batch */
} Table;

/* Batches */

#define CONVERT(source, channels, pixels, step)                                  \
  FOR(p, pixels) UNROLLED(k, channels)                                           \
    to[(p * channels + k) * step] = source[k * pixels + p] * scale[k] + shift[k]

INLINE void convert(const Table *table, long at, long first, long channels, long step,
                    float *restrict to) {
  const float *restrict scale = table->scale + first, *restrict shift = table->shift + first;
  const uint8_t *restrict bytes = (const uint8_t *)table->stored + at;
  const long pixels = table->pixels;
  if (table->bytes) CONVERT(bytes, channels, pixels, step);
  else CONVERT(((const float *)table->stored + at), channels, pixels, step);
}

int gather(const Table *table, const int64_t *rows, long count, float *batch) {
  const long channels = table->channels, pixels = table->pixels, size = channels * pixels;
  const long row_bytes = size * (table->bytes ? 1 : 4);
  FOR(n, count) if (rows[n] < 0 || rows[n] >= table->count) return OUT_OF_RANGE;
  FOR(n, count) {
    long at = rows[n] * size;
    float *to = batch + n * size;
    for (long i = 0; n + 1 < count && i < row_bytes; i += 64)
      __builtin_prefetch((const char *)table->stored + rows[n + 1] * row_bytes + i);
    /* Known counts let the compiler vectorise. */
    if (!table->channels_last || channels == 1)
      FOR(c, channels) convert(table, at + c * pixels, c, 1, 1, to + c * pixels);
    else if (channels == 3)
      convert(table, at, 0, 3, 1, to);
    else
      FOR(c, channels) convert(table, at + c * pixels, c, 1, channels, to + c);
  }
  return DONE;
}

/* Each example's loss, and its slopes: the gradient of that loss by the example's logits. */
int cross_entropy(const float *logits, const int64_t *labels, long count, long classes,
                  float *losses, float *slopes) {
  FOR(n, count) {
    if (labels[n] < 0 || labels[n] >= classes) return OUT_OF_RANGE;
    const float *row = logits + n * classes;
    float *slope = slopes + n * classes, largest = row[0];
    double total = 0;
    FOR(c, classes) largest = MAX(largest, row[c]);
    FOR(c, classes) total += slope[c] = expf(row[c] - largest);
    FOR(c, classes) slope[c] /= (float)total;
    slope[labels[n]] -= 1;
    losses[n] = logf(total) - (row[labels[n]] - largest);
  }
  return DONE;
}

/* Passes */

/* The memory of one client's way through a chain. */
typedef struct {
  Pass passes[DEEPEST];
  float *inputs;
  char *memory;
} Route;

static void *take(Route *route, size_t *used, size_t bytes) {
  size_t start = *used;
  *used += ROUND_UP(bytes, 64);
  return route->memory ? route->memory + start : NULL;
}

static size_t lay_out(Route *route, const Chain *chain, long batch) {
  size_t used = 0;
  route->inputs = take(route, &used, sizeof(float) * batch * chain->layers[0].inputs);
  FOR(i, chain->depth) {
    Pass *pass = &route->passes[i];
    size_t row = sizeof(float) * chain->layers[i].outputs;
    pass->inputs = i ? pass[-1].outputs : route->inputs;
    pass->input_gradients = i ? pass[-1].gradients : NULL;
    pass->outputs = take(route, &used, row * batch);
    pass->winners = take(route, &used, row * batch);
    pass->gradients = take(route, &used, row * (batch + SPARE_ROWS));
    pass->work = take(route, &used, chain->layers[i].work);
  }
  return used;
}

/* False when there is no memory. Otherwise the caller frees `route->memory`. */
static int prepare(Route *route, const Chain *chain, long batch) {
  route->memory = NULL;
  if (!(route->memory = aligned_alloc(64, lay_out(route, chain, batch)))) return 0;
  lay_out(route, chain, batch);
  FOR(i, chain->depth) {
    memset(route->passes[i].work, 0, chain->layers[i].work);
    memset(route->passes[i].gradients, 0,
           sizeof(float) * chain->layers[i].outputs * (batch + SPARE_ROWS));
  }
  return 1;
}

static void run_forward(Route *route, const Chain *chain, const Stack *client, long batch) {
  FOR(i, chain->depth) {
    route->passes[i].batch = batch;
    chain->layers[i].forward(&chain->layers[i], client, &route->passes[i]);
  }
}

/* Goes no further back than the first layer that learns, unless the inputs need a gradient. */
static void run_backward(Route *route, const Chain *chain, const Stack *client, long batch) {
  long first = route->passes[0].input_gradients ? 0 : __builtin_ctzl(~chain->frozen);
  Stack still = {.weights = client->weights, .gradient = client->gradient};
  for (long i = chain->depth - 1; i >= first; i--) {
    Pass pass = route->passes[i];
    pass.batch = batch;
    if (i && i == first) pass.input_gradients = NULL;
    chain->layers[i].backward(&chain->layers[i], chain->frozen >> i & 1 ? &still : client, &pass);
  }
}

static Stack client_of(const Stack *stack, long index) {
  Stack client = *stack;
  client.weights += index * stack->stride;
  if (client.gradient) client.gradient += index * stack->width;
  if (client.velocity) client.velocity += index * stack->width;
  return client;
}

/* A step of a stack, driven from Python */

/* Puts a client's outputs and winners in its part of `saved`, which holds two floats for each. */
static void save_in(Route *route, const Chain *chain, long batch, const float *inputs, float **saved) {
  FOR(i, chain->depth) {
    Pass *pass = &route->passes[i];
    long size = batch * chain->layers[i].outputs;
    pass->inputs = i ? pass[-1].outputs : inputs;
    pass->winners = *saved ? (int32_t *)*saved + size : NULL;
    if (*saved) pass->outputs = *saved, *saved += 2 * size;
  }
}

/* `saved` is NULL when no backward pass follows. */
int forward(const Chain *chain, const Stack *stack, long batch, const float *inputs, float *saved,
            float *outputs) {
  Route route;
  if (!prepare(&route, chain, batch)) return NO_MEMORY;
  long last = chain->depth - 1, size = batch * chain->layers[last].outputs;
  FOR(index, stack->clients) {
    Stack client = client_of(stack, index);
    save_in(&route, chain, batch, inputs + index * batch * chain->layers[0].inputs, &saved);
    run_forward(&route, chain, &client, batch);
    memcpy(outputs + index * size, route.passes[last].outputs, sizeof(float) * size);
  }
  free(route.memory);
  return DONE;
}

/* `input_gradients` is NULL when the inputs need none. */
int backward(const Chain *chain, const Stack *stack, long batch, const float *inputs, float *saved,
             const float *gradients, float *input_gradients) {
  Route route;
  if (!prepare(&route, chain, batch)) return NO_MEMORY;
  long last = chain->depth - 1, size = batch * chain->layers[last].outputs;
  FOR(index, stack->clients) {
    Stack client = client_of(stack, index);
    long start = index * batch * chain->layers[0].inputs;
    save_in(&route, chain, batch, inputs + start, &saved);
    route.passes[0].input_gradients = input_gradients ? input_gradients + start : NULL;
    memcpy(route.passes[last].gradients, gradients + index * size, sizeof(float) * size);
    run_backward(&route, chain, &client, batch);
  }
  free(route.memory);
  return DONE;
}

int descend(const Stack *stack, const float *gradient, long count) {
  FOR(index, stack->clients)
    deliver_all(client_of(stack, index), 0, gradient + index * stack->width, count);
  return DONE;
}

/* Whole passes over one client's examples, for a model that is one chain */

int predict(const Chain *chain, const Stack *client, const Table *table, const int64_t *rows,
            long count, float *logits) {
  Route route;
  if (!prepare(&route, chain, PREDICTION_BATCH)) return NO_MEMORY;
  long last = chain->depth - 1, classes = chain->layers[last].outputs, status = DONE;
  FOR(i, chain->depth) route.passes[i].winners = NULL;
  for (long start = 0; start < count; start += PREDICTION_BATCH) {
    long batch = MIN(count - start, PREDICTION_BATCH);
    if ((status = gather(table, rows + start, batch, route.inputs))) break;
    route.passes[last].outputs = logits + start * classes;
    run_forward(&route, chain, client, batch);
  }
  free(route.memory);
  return status;
}

/* SGD on cross-entropy. Step s takes the first `sizes[s]` of `rows[s]`, and notes their mean loss.
 * If `after` is given, each step ends with a second one, whose gradient is `after->offset`. */
int train(const Chain *chain, const Stack *client, const Stack *after, const Table *table,
          const int64_t *rows, const int64_t *sizes, long steps, long width, float *losses) {
  Route route;
  if (!prepare(&route, chain, width)) return NO_MEMORY;
  const Pass *last = &route.passes[chain->depth - 1];
  long classes = chain->layers[chain->depth - 1].outputs, status = DONE;
  for (long step = 0; step < steps; step++, rows += width) {
    long batch = sizes[step];
    float share = 1.0 / batch, loss;
    if ((status = gather(table, rows, batch, route.inputs))) break;
    run_forward(&route, chain, client, batch);
    losses[step] = 0;
    for (long n = 0; n < batch && !status; n++) {
      float *slopes = last->gradients + n * classes;
      status = cross_entropy(last->outputs + n * classes, table->labels + rows[n], 1, classes,
                             &loss, slopes);
      FOR(c, classes) slopes[c] *= share;
      losses[step] += loss * share;
    }
    if (status) break;
    run_backward(&route, chain, client, batch);
    if (after) for (long at = 0; at < after->width; at += LANES)
      deliver(*after, at, (Floats){0}, after->width - at);
  }
  free(route.memory);
  return status;
}
