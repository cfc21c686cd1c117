/* Vectors of the processor's own width, in the extensions that GCC and Clang share. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifndef LANES
#if defined(__AVX512F__) && !NARROW
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#ifndef REGISTERS
#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif
#endif
/* How many sums a tile may keep in registers, leaving room for its operands. */
#define SUMS (REGISTERS * 3 / 4)

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL(a, b) * (b))
/* The size of the fewest equal parts, of at most `limit`, that cover `total`. */
#define EVEN_PART(total, limit) CEIL(total, CEIL(total, limit))

#define FOR(i, count) for (long i = 0; i < (count); i++)
/* Arrays that are indexed only by unrolled loops live in registers. */
#define UNROLLED(i, count) _Pragma("GCC unroll 32") FOR(i, count)
#define ROLLED(i, count) _Pragma("GCC unroll 1") FOR(i, count)
#define INLINE static inline __attribute__((always_inline))

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

enum Status { DONE, NO_MEMORY, OUT_OF_RANGE };

/* The first `count` lanes, and zeros after them. Nothing beyond them is read. */
INLINE Floats load(const float *from, long count) {
  if (count >= LANES) return *(const Floats *)from;
  Floats lanes = {0};
  UNROLLED(i, LANES) if (i < count) lanes[i] = from[i];
  return lanes;
}

INLINE void store(float *to, Floats lanes, long count) {
  if (count >= LANES) *(Floats *)to = lanes;
  else UNROLLED(i, LANES) if (i < count) to[i] = lanes[i];
}

INLINE Floats choose(Ints mask, Floats yes, Floats no) {
  return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

INLINE float sum_lanes(Floats lanes) {
  typedef float Four __attribute__((vector_size(16)));
  union { Floats whole; Four parts[LANES / 4]; } split = {lanes};
  Four sum = split.parts[0];
  UNROLLED(i, LANES / 4 - 1) sum += split.parts[i + 1];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* Zeroed and aligned to cache lines; NULL when there is no memory. */
static inline void *scratch(size_t bytes) {
  void *memory = aligned_alloc(64, ROUND_UP(bytes, 64));
  return memory ? memset(memory, 0, bytes) : NULL;
}
