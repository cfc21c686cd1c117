/* What every layer is handed. structs.py repeats `Stack` and `Layer` for Python. */
#include "vector.h"

/* Clients' weights, and what becomes of their gradients. A layer sees only the first client. */
typedef struct {
  long clients;
  long stride, width; /* floats from one client to the next: in `weights`, and in the other arrays */
  float *weights;
  float *gradient;     /* NULL: a gradient is not kept, but spent at once on a step of SGD */
  float *velocity;     /* NULL: no momentum */
  const float *offset; /* NULL, or a constant to add to the gradient */
  float lr, momentum, weight_decay;
} Stack;

/* One client's batch at one layer. Each array has a row for each example. */
typedef struct {
  long batch;
  const float *inputs;
  float *outputs;
  int32_t *winners;       /* NULL when no backward pass follows */
  float *gradients;       /* by the outputs; a layer may overwrite them */
  float *input_gradients; /* NULL when the inputs need none */
  void *work;             /* the layer's own memory, zero at first */
} Pass;

/* Tiles may read this many rows beyond a batch's gradients. */
enum { SPARE_ROWS = 5 };

typedef struct Layer {
  void (*forward)(const struct Layer *, const Stack *, const Pass *);
  void (*backward)(const struct Layer *, const Stack *, const Pass *);
  long work;               /* bytes */
  long weight_at, bias_at; /* in a client's weights; `bias_at` is negative without a bias */
  long inputs, outputs;    /* floats an example */
  long relu;
} Layer;

/* Takes the gradient of the `count` weights from `at` on. The caller must be done reading them. */
INLINE void deliver(Stack client, long at, Floats gradient, long count) {
  if (client.gradient) {
    store(client.gradient + at, gradient, count);
    return;
  }
  Floats weights = load(client.weights + at, count);
  if (client.offset) gradient += load(client.offset + at, count);
  gradient += client.weight_decay * weights;
  if (client.velocity) {
    gradient += client.momentum * load(client.velocity + at, count);
    store(client.velocity + at, gradient, count);
  }
  store(client.weights + at, weights - client.lr * gradient, count);
}

static inline void deliver_all(Stack client, long at, const float *gradient, long count) {
  for (long i = 0; i < count; i += LANES)
    deliver(client, at + i, load(gradient + i, count - i), count - i);
}
