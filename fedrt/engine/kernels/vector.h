/* Vectors of the processor's own width, in the extensions that GCC and Clang share. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifndef LANES
#if defined(__AVX512F__)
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

/* `load` gives the first `count` lanes and zeros after them, and `store` writes only those. Nothing
 * beyond them is touched. Builtins, because <immintrin.h> takes longer to read than a kernel. */
#if LANES == 16
#define FIRST(count) ((count) > 0 ? (1u << (count)) - 1 : 0)
#define LOAD_SOME(from, count) __builtin_ia32_loadups512_mask(from, (Floats){0}, FIRST(count))
#define STORE_SOME(to, lanes, count) __builtin_ia32_storeups512_mask(to, lanes, FIRST(count))
#elif LANES == 8
#define FIRST(count) ((Ints){0, 1, 2, 3, 4, 5, 6, 7} < (int)(count))
#define LOAD_SOME(from, count) __builtin_ia32_maskloadps256((const void *)(from), FIRST(count))
#define STORE_SOME(to, lanes, count) __builtin_ia32_maskstoreps256((void *)(to), FIRST(count), lanes)
#else
#define LOAD_SOME(from, count) \
  ((Floats){count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0})
#define STORE_SOME(to, lanes, count) UNROLLED(i, 3) if (i < count) to[i] = lanes[i]
#endif

INLINE Floats load(const float *from, long count) {
  if (count >= LANES) return *(const Floats *)from;
  return LOAD_SOME(from, count);
}

INLINE void store(float *to, Floats lanes, long count) {
  if (count >= LANES) *(Floats *)to = lanes;
  else STORE_SOME(to, lanes, count);
}

INLINE Floats choose(Ints mask, Floats yes, Floats no) {
  return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

#if LANES == 16
#define EVENS 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#elif LANES == 8
#define EVENS 0, 2, 4, 6, 8, 10, 12, 14
#else
#define EVENS 0, 2, 4, 6
#endif

/* The sums of neighbouring lanes: those of `a`, and then those of `b`. */
INLINE Floats add_neighbours(Floats a, Floats b) {
#ifdef __clang__
  Floats after[2] = {a, b}, evens = __builtin_shufflevector(a, b, EVENS);
  UNROLLED(i, LANES) a[i] = after[2 * i / LANES][2 * i % LANES + 1];
  return evens + a;
#else
  return __builtin_shuffle(a, b, (Ints){EVENS}) + __builtin_shuffle(a, b, (Ints){EVENS} + 1);
#endif
}

/* Lane i of the result is the sum of the lanes of vectors[i]. `count` is 2 or 4. */
INLINE Floats sum_each(const Floats *vectors, long count) {
  Floats sums = add_neighbours(vectors[0], vectors[1]);
  sums = add_neighbours(sums, count == 4 ? add_neighbours(vectors[2], vectors[3]) : sums);
  UNROLLED(i, LANES / 8) sums = add_neighbours(sums, sums);
  return sums;
}
