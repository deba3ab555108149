// Convolutions of a tile whose values are [positions, channels, rows]. Each lane holds one image,
// so a few channels fill the vectors as well as many. convolutions.py makes the tables.
#pragma once
#include <algorithm>

#include "vectors.h"

struct Weights {
  const float *data, *bias;
  long out_stride, in_stride;
};

// Neighbouring columns of the operand, and where their weights start.
struct Run {
  int32_t tap, column, depth;
};

template <int CHANNELS, int VECTORS>
INLINE void convolve_channels(const Weights& weights, long first, const Run* run, const Run* end,
                              const float* operand, float* out) {
  constexpr long TILE = VECTORS * LANES;
  const long out_stride = weights.out_stride, in_stride = weights.in_stride;
  Vector sums[CHANNELS][VECTORS];
#pragma GCC unroll 16
  for (int i = 0; i < CHANNELS * VECTORS; i++)
    sums[i / VECTORS][i % VECTORS] = all(weights.bias ? weights.bias[first + i / VECTORS] : 0);
  for (; run < end; run++) {
    const float *w = weights.data + first * out_stride + run->tap, *x = operand + run->column * TILE;
    for (long turns = run->depth; turns; turns--, w += in_stride, x += TILE)
#pragma GCC unroll 16
      for (int i = 0; i < CHANNELS * VECTORS; i++)
        sums[i / VECTORS][i % VECTORS] +=
            repeated(w + i / VECTORS * out_stride) * load(x + i % VECTORS * LANES);
  }
#pragma GCC unroll 16
  for (int i = 0; i < CHANNELS * VECTORS; i++)
    store(out + first * TILE + i * LANES, sums[i / VECTORS][i % VECTORS]);
}

// `table`: the result's channels; each position's first run, and one more; the runs.
template <int VECTORS>
static void convolve(const Weights& weights, const int32_t* table, const float* operand, float* out,
                     long width) {
  const long channels = table[0], positions = width / channels;
  const Run* runs = (const Run*)(table + 2 + positions);
  for (long p = 0; p < positions; p++, out += channels * VECTORS * LANES) {
    const Run *run = runs + table[1 + p], *end = runs + table[2 + p];
    long c = 0;
    for (; c + 8 <= channels && (LANES == 16 || VECTORS == 1); c += 8)  // AVX2 lacks the registers.
      convolve_channels<8, VECTORS>(weights, c, run, end, operand, out);
    for (; c + 4 <= channels; c += 4) convolve_channels<4, VECTORS>(weights, c, run, end, operand, out);
    if (c + 3 == channels) convolve_channels<3, VECTORS>(weights, c, run, end, operand, out), c += 3;
    for (; c < channels; c++) convolve_channels<1, VECTORS>(weights, c, run, end, operand, out);
  }
}

// By halves.
INLINE float folded(Vector x) {
  typedef float Quarter __attribute__((vector_size(16)));
  Quarter parts[LANES / 4];
  std::memcpy(parts, &x, sizeof x);
#pragma GCC unroll 4
  for (int i = 1; i < LANES / 4; i++) parts[0] += parts[i];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

template <int OUTPUTS, int INPUTS>
static void correlate_channels(const Weights& weights, const int32_t* pair, const int32_t* end,
                               const float* gradient, const float* operand, float* out, long tile) {
  Vector sums[OUTPUTS][INPUTS] = {};
  for (; pair < end; pair += 2)
    for (long lane = 0; lane < tile; lane += LANES) {
      const float *g = gradient + pair[0] * tile + lane, *x = operand + pair[1] * tile + lane;
#pragma GCC unroll 32
      for (int k = 0; k < OUTPUTS * INPUTS; k++)
        sums[k / INPUTS][k % INPUTS] += load(g + k / INPUTS * tile) * load(x + k % INPUTS * tile);
    }
#pragma GCC unroll 32
  for (int k = 0; k < OUTPUTS * INPUTS; k++)
    out[k / INPUTS * weights.out_stride + k % INPUTS * weights.in_stride] +=
        folded(sums[k / INPUTS][k % INPUTS]);
}

// The weights' gradient, summed over the tile's rows. Its values lie `step` floats apart in `out`.
// `table`: the channels of both; a count of groups; each one's tap and count; their pairs of columns.
static void correlate(const Weights& weights, const int32_t* table, const float* gradient,
                      const float* operand, float* out, long step, long tile) {
  constexpr int MOST = LANES == 16 ? 4 : 3;  // Inputs at a time, as the registers allow.
  const long outputs = table[0], inputs = table[1];
  const int32_t *group = table + 3, *end = group + 2 * table[2], *pairs = end;
  const Weights to = {nullptr, nullptr, weights.out_stride * step, weights.in_stride * step};
  for (; group < end; pairs += 2 * group[1], group += 2)
    for (long o = 0, down; o < outputs; o += down) {
      down = outputs - o >= 4 ? 4 : 1;
      for (long c = 0, across; c < inputs; c += across) {
        across = inputs - c >= MOST ? MOST : inputs - c == 3 ? 3 : 1;
        auto kernel = down == 4 ? (across == 1   ? correlate_channels<4, 1>
                                   : across == 3 ? correlate_channels<4, 3>
                                                 : correlate_channels<4, MOST>)
                                : (across == 1   ? correlate_channels<1, 1>
                                   : across == 3 ? correlate_channels<1, 3>
                                                 : correlate_channels<1, MOST>);
        kernel(to, pairs, pairs + 2 * group[1], gradient + o * tile, operand + c * tile,
               out + group[0] * step + o * to.out_stride + c * to.in_stride, tile);
      }
    }
}
