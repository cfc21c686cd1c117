/* The weights of a stack of clients, and what becomes of their gradients. */
#include "vector.h"

/* Each array holds a row for each client, `stride` floats apart. */
typedef struct {
  long clients, stride;
  float *weights;
  float *gradient; /* NULL: a gradient is not kept, but spent at once on a step of SGD */
  float *velocity; /* NULL: no momentum */
  float lr, momentum, weight_decay;
} Stack;

/* Takes the gradient of the `count` weights from `at` on. The caller must be done reading them. */
INLINE void deliver(Stack stack, long at, Floats gradient, long count) {
  if (stack.gradient) {
    store(stack.gradient + at, gradient, count);
    return;
  }
  Floats weights = load(stack.weights + at, count);
  if (stack.weight_decay != 0) gradient += stack.weight_decay * weights;
  if (stack.velocity) {
    gradient += stack.momentum * load(stack.velocity + at, count);
    store(stack.velocity + at, gradient, count);
  }
  store(stack.weights + at, weights - stack.lr * gradient, count);
}

static inline void deliver_all(Stack stack, long at, const float *gradient, long count) {
  long whole = count / LANES * LANES;
  for (long i = 0; i < whole; i += LANES) deliver(stack, at + i, load(gradient + i, LANES), LANES);
  FOR(i, count % LANES) deliver(stack, at + whole + i, load(gradient + whole + i, 1), 1);
}
