/* What surrounds the model in a step: its batch, its loss and its update. */
#include <math.h>

#include "stack.h"

/* Stored images are [channels][pixels]. They become floats, with their channels last if asked. */
INLINE void convert(const uint8_t *restrict image, long channels, long pixels,
                    const float *restrict scale, const float *restrict shift, float *restrict to) {
  FOR(pixel, pixels) UNROLLED(channel, channels)
    to[pixel * channels + channel] = image[channel * pixels + pixel] * scale[channel] + shift[channel];
}

int gather(const uint8_t *images, long stored, long channels, long pixels, const int64_t *rows,
           long count, const float *scale, const float *shift, long channels_last, float *batch) {
  long size = channels * pixels;
  FOR(n, count) if (rows[n] < 0 || rows[n] >= stored) return OUT_OF_RANGE;
  FOR(n, count) {
    const uint8_t *image = images + rows[n] * size;
    float *to = batch + n * size;
    if (n + 1 < count)
      for (long i = 0; i < size; i += 64) __builtin_prefetch(images + rows[n + 1] * size + i);
    if (!channels_last || channels == 1)
      FOR(c, channels) convert(image + c * pixels, 1, pixels, scale + c, shift + c, to + c * pixels);
    else if (channels == 3)
      convert(image, 3, pixels, scale, shift, to); /* a known count lets the compiler vectorise */
    else
      FOR(c, channels) FOR(p, pixels) to[p * channels + c] = image[c * pixels + p] * scale[c] + shift[c];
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

int descend(const Stack *stack, const float *gradient) {
  deliver_all(*stack, 0, gradient, stack->clients * stack->stride);
  return DONE;
}
