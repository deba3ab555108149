// Products in bfloat16. Two neighbours along the summed axis share the room of one float, so such
// a product has the shape of a float32 one of half the depth. Sums stay in float32.
#pragma once
#include "vectors.h"

#if defined(__AVX512BF16__) && defined(__AVX512BW__)
#include <immintrin.h>

// Twice the rate of float32 on AMD. Intel's processors keep their speed for another instruction.
static bool pairs_are_faster() { return __builtin_cpu_is("amd"); }

INLINE Vector add_pair_products(Vector sums, Vector a, Vector b) {
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}

// Lanes 0 and 1 of `first` make the first pair, and the last two of `second` the last.
INLINE Vector pair_neighbours(Vector first, Vector second) {
  return (Vector)_mm512_cvtne2ps_pbh(second, first);
}

// Lane i of `first` with lane i of `second`.
INLINE Vector pair_lanes(Vector first, Vector second) {
  const Integers lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Integers order = lanes | (lanes + LANES) << 16;
  return (Vector)_mm512_permutexvar_epi16((__m512i)order, (__m512i)pair_neighbours(first, second));
}

// Zeros after `count` floats, which is all that is read.
INLINE Vector load_some(const float* from, long count) {
  return _mm512_maskz_loadu_ps(count >= LANES ? 0xffff : count > 0 ? (1 << count) - 1 : 0, from);
}
#else
static bool pairs_are_faster() { return false; }
INLINE Vector add_pair_products(Vector, Vector, Vector) { __builtin_trap(); }
INLINE Vector pair_neighbours(Vector, Vector) { __builtin_trap(); }
INLINE Vector pair_lanes(Vector, Vector) { __builtin_trap(); }
INLINE Vector load_some(const float*, long) { __builtin_trap(); }
#endif

INLINE long pairs_in(long count) { return (count + 1) / 2; }

// [rows, columns] -> [pairs_in(rows), columns]. Both kinds may write a vector past each row's end.
static void pair_rows(const float* from, long from_row, long rows, long columns, float* to,
                      long to_row) {
  for (long row = 0; row < rows; row += 2, from += 2 * from_row, to += to_row)
    for (long at = 0; at < columns; at += LANES)
      store(to + at, pair_lanes(load_some(from + at, columns - at),
                                load_some(from + from_row + at, row + 1 < rows ? columns - at : 0)));
}

// [rows, columns] -> [rows, pairs_in(columns)]
static void pair_columns(const float* from, long from_row, long rows, long columns, float* to,
                         long to_row) {
  for (long row = 0; row < rows; row++, from += from_row, to += to_row)
    for (long at = 0; at < columns; at += 2 * LANES)
      store(to + at / 2, pair_neighbours(load_some(from + at, columns - at),
                                         load_some(from + at + LANES, columns - at - LANES)));
}
