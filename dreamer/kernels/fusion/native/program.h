// Runs row programs. A tile of one or two vectors' worth of rows goes through a whole program
// while it is in the cache. Values are stored [columns, rows of the tile], so that each lane holds
// one row, and no width, slice or group needs a special case.
#pragma once
#include <cmath>
#include <vector>

#include "convolutions.h"
#include "matrices.h"
#include "threads.h"

// NAME(expression of the operands a and b, and the numbers x and y)
#define ELEMENTWISE(DO)                                              \
  DO(fill, all(x))                                                   \
  DO(affine, a * x + y)                                              \
  DO(clamp, clamp(a, x, y))                                          \
  DO(abs, absolute(a))                                               \
  DO(sign, a > 0 ? all(1) : a < 0 ? all(-1) : all(0))                \
  DO(floor, rounded_down(a))                                         \
  DO(sqrt, square_root(a))                                           \
  DO(exp, exponential(a))                                            \
  DO(log, logarithm(a))                                              \
  DO(log1p, log_one_plus(a))                                         \
  DO(tanh, hyperbolic_tangent(a))                                    \
  DO(sigmoid, sigmoid(a))                                            \
  DO(silu, a * sigmoid(a))                                           \
  DO(elu, a > 0 ? a : bounded_expm1(a))                              \
  DO(softplus, a > 20 ? a : log_one_plus(exponential(a)))            \
  DO(add, a + b)                                                     \
  DO(sub, a - b)                                                     \
  DO(mul, a * b)                                                     \
  DO(div, a / b)                                                     \
  DO(maximum, ((a > b) | (a != a)) ? a : b)                          \
  DO(equal, a == b ? all(1) : all(0))                                \
  DO(keep_where, b != 0 ? a : all(0))                                \
  DO(tanh_slope, b * (1 - a * a))                                    \
  DO(sigmoid_slope, b * a * (1 - a))                                 \
  DO(silu_slope, b * sigmoid(a) * (1 + a * (1 - sigmoid(a))))

#define STRUCTURED(DO)                                                                       \
  DO(read) DO(write) DO(constant) DO(gather) DO(scatter) DO(argmax) DO(largest) DO(product) \
  DO(pick) DO(unpick) DO(normalise) DO(normalise_slope) DO(outer_total) DO(total) \
  DO(convolve) DO(correlate) DO(flat_total) DO(unlargest)

#define ENUMERATE(name, ...) op_##name,
enum Operation { ELEMENTWISE(ENUMERATE) STRUCTURED(ENUMERATE) };

// As `assembly.INSTRUCTION` has it.
struct Instruction {
  int64_t operation;
  int64_t out, a, b;       // First columns: in scratch memory or, complemented, on the tape.
  int64_t width, a_width;  // Of `out`, and of `a`.
  int64_t tensor, offset, out_stride, a_stride;
  int64_t bias, bias_offset, table;
  int64_t paired;  // Where `Job::paired` has a product's weights in pairs, or -1.
  float x, y;
};

struct Tensor {
  float* data;
  int64_t step_stride, row_stride;
};

struct Job {
  const Instruction* instructions;
  int64_t per_tile;  // So many of them come first, and then the totals.
  int64_t turns;     // Of the products' inner loops, in a step.
  int64_t scratch_columns, operand_columns, tape_columns;
  int64_t steps, rows, tile, backward, bfloat16;
  float* paired;
  float* tape;  // [tiles, steps, tape_columns, tile]
  const Tensor* tensors;

  long tiles() const { return (rows + tile - 1) / tile; }
  float* at(long tensor, long offset) const {
    return tensor < 0 ? nullptr : tensors[tensor].data + offset;
  }
};

// Narrow products gain nothing, and among them are the heads' outputs, which need the precision.
static bool in_pairs(const Job& job, const Instruction& in) {
  return job.bfloat16 && std::min(in.width, in.a_width) >= LANES;
}

// RMS normalisation of `in.y` columns or, given the result's gradient `b`, its derivative.
template <int VECTORS>
static void normalise(const Instruction& in, float* out, const float* a, const float* b,
                      const float* gains) {
  auto at = [](long c, int v) { return (c * VECTORS + v) * LANES; };
  auto gain = [&](long c) { return gains ? gains[c] : 1.f; };
  const long width = in.y;
  Vector scale[VECTORS] = {}, along[VECTORS] = {};
  for (long c = 0; c < width; c++)
#pragma GCC unroll 2
    for (int v = 0; v < VECTORS; v++) {
      Vector x = load(a + at(c, v));
      scale[v] += x * x;
      if (b) along[v] += load(b + at(c, v)) * gain(c) * x;
    }
#pragma GCC unroll 2
  for (int v = 0; v < VECTORS; v++) {
    scale[v] = 1 / square_root(scale[v] / (float)width + in.x);
    along[v] = along[v] * scale[v] * scale[v] / (float)width;
  }
  for (long c = 0; c < width; c++)
#pragma GCC unroll 2
    for (int v = 0; v < VECTORS; v++) {
      Vector x = load(a + at(c, v));
      x = b ? load(b + at(c, v)) * gain(c) - x * along[v] : x * gain(c);
      store(out + at(c, v), x * scale[v]);
    }
}

// The operations that relate a row's columns, for one vector of rows.
static void across_columns(const Instruction& in, long tile, float* out, const float* a,
                           const float* b, const float* tensor) {
  const long width = in.width;
  const int32_t* index = (const int32_t*)tensor;
  switch (in.operation) {
    case op_constant:
      for (long c = 0; c < width; c++) store(out + c * tile, all(tensor[c]));
      break;
    case op_gather:
      for (long c = 0; c < width; c++) store(out + c * tile, load(a + index[c] * tile));
      break;
    case op_scatter:
      for (long c = 0; c < width; c++) store(out + c * tile, Vector{});
      for (long c = 0; c < in.a_width;) {
        const long target = index[c];
        Vector sum = load(out + target * tile);
        for (; c < in.a_width && index[c] == target; c++) sum += load(a + c * tile);
        store(out + target * tile, sum);
      }
      break;
    case op_pick:  // In each row, the columns of a that b names. Torch raises where this gives NaN.
      for (long c = 0; c < width; c++)
        for (long lane = 0; lane < LANES; lane++) {
          const float place = b[c * tile + lane];
          out[c * tile + lane] = 0 <= place && place < in.a_width ? a[(long)place * tile + lane] : NAN;
        }
      break;
    case op_unpick:  // Its derivative.
      for (long c = 0; c < width; c++) store(out + c * tile, Vector{});
      for (long c = 0; c < in.a_width; c++)
        for (long lane = 0; lane < LANES; lane++)
          if (const float place = b[c * tile + lane]; 0 <= place && place < width)
            out[(long)place * tile + lane] += a[c * tile + lane];
      break;
    case op_unlargest:  // The derivative of `largest`, given its gradient and the argmax.
      for (long c = 0, group = width / in.a_width; c < in.a_width; c++)
        for (long member = 0; member < group; member++, out += tile)
          store(out, load(b + c * tile) == all(member) ? load(a + c * tile) : Vector{});
      break;
    case op_argmax:
    case op_largest:
      for (long c = 0, group = in.a_width / width; c < width; c++, a += group * tile) {
        Vector best = load(a), place = {};
        for (long member = 1; member < group; member++) {
          Vector rival = load(a + member * tile);
          Integers wins = ~(rival <= best) & (best == best);  // The first NaN wins, as in torch.
          best = wins ? rival : best, place = wins ? all(member) : place;
        }
        store(out + c * tile, in.operation == op_argmax ? place : best);
      }
      break;
  }
}

static void run_step(const Job& job, long tile_index, long step, float* memory) {
  const long tile = job.tile, first_row = tile_index * tile;
  const long rows = std::min<long>(tile, job.rows - first_row);
  float* tape = job.tape + (tile_index * job.steps + step) * job.tape_columns * tile;
  // The next page of the tape is fetched while the products keep the core busy.
  const long page_bytes = 4 * job.tape_columns * tile;
  const long next = job.backward && job.steps > 1 ? -page_bytes : page_bytes;
  Prefetch ahead = {(uintptr_t)tape + next, std::min(64L, page_bytes / job.turns + 1)};
  auto column = [&](long c) { return c < 0 ? tape + ~c * tile : memory + c * tile; };
  for (long i = 0; i < job.per_tile; i++) {
    const Instruction& in = job.instructions[i];
    float *out = column(in.out), *as = column(in.a), *bs = column(in.b);
    float* tensor = job.at(in.tensor, in.offset);
    const long size = in.width * tile;
    const float x = in.x, y = in.y;
    switch (in.operation) {
// An operand that the expression does not name is not loaded.
#define a load(as + at)
#define b load(bs + at)
#define APPLY(name, expression)                                            \
  case op_##name:                                                          \
    for (long at = 0; at < size; at += LANES) store(out + at, expression); \
    break;
      ELEMENTWISE(APPLY)
#undef a
#undef b
      case op_read:
      case op_write: {
        const Tensor& t = job.tensors[in.tensor];
        tensor += step * t.step_stride + first_row * t.row_stride;
        if (in.operation == op_write) {
          transpose(as, tile, in.a_width, rows, tensor, t.row_stride);
          break;
        }
        transpose(tensor, t.row_stride, rows, in.width, out, tile);
        // Spare lanes repeat a row, so that they are finite if it is, and get no gradient.
        for (long at = 0; at < size && rows < tile; at += tile)
          std::fill(out + at + rows, out + at + tile, job.backward ? 0 : out[at]);
        break;
      }
      case op_product:
        if (in.paired >= 0) {
          const long pairs = pairs_in(in.a_width);
          const bool by_row = in.a_stride == 1;
          const float* paired = job.paired + in.paired;
          float* operand = memory + job.scratch_columns * tile;
          pair_rows(as, tile, in.a_width, tile, operand, tile);
          multiply_pairs({in.width, pairs, paired, by_row ? pairs : 1, by_row ? 1 : in.width, operand,
                          tile, out, tile, job.at(in.bias, in.bias_offset), false, 1, 0, &ahead},
                         tile);
          break;
        }
        multiply({in.width, in.a_width, tensor, in.out_stride, in.a_stride, as, tile, out, tile,
                  job.at(in.bias, in.bias_offset), false, 1, 0, &ahead},
                 tile);
        break;
      case op_normalise:
      case op_normalise_slope:
        for (long at = 0; at < size; at += (long)y * tile)
          (tile > LANES ? normalise<2> : normalise<1>)(
              in, out + at, as + at, in.operation == op_normalise ? nullptr : bs + at, tensor);
        break;
      case op_convolve:
      case op_correlate: {
        if (!tensor && in.operation == op_convolve) {  // The weights are b's, the same in all rows.
          tensor = memory + job.scratch_columns * tile;
          for (long c = 0; c < (long)x; c++) tensor[c] = bs[c * tile];
        }
        const Weights weights = {tensor, job.at(in.bias, in.bias_offset), in.out_stride, in.a_stride};
        const int32_t* table = (const int32_t*)job.at(in.table, 0);
        if (in.operation == op_correlate)  // Side by side for `flat_total`, or one to a column.
          std::fill_n(out, size, 0.f), correlate(weights, table, as, bs, out, tensor ? 1 : tile, tile);
        else
          (tile > LANES ? convolve<2> : convolve<1>)(weights, table, as, out, in.width);
        break;
      }
      default:
        for (long lane = 0; lane < tile; lane += LANES)
          across_columns(in, tile, out + lane, as + lane, bs + lane, tensor);
    }
  }
}

// Adds to a parameter's gradient a sum over the whole tape, in an order that no thread can change.
// `total` gives [a_width], `outer_total` [a_width, width], and `flat_total` [x].
static void run_total(const Job& job, const Instruction& in) {
  const long tile = job.tile, pages = job.tiles() * job.steps, page = job.tape_columns * tile;
  const float* a = job.tape + ~in.a * tile;
  float* result = job.at(in.tensor, in.offset);
  if (in.operation == op_flat_total) {
    for (long p = 0; p < pages; p++)
#pragma omp simd
      for (long i = 0; i < (long)in.x; i++) result[i] += a[p * page + i];
    return;
  }
  if (in.operation == op_total) {
    Vector* sums = (Vector*)scratch(in.a_width * LANES);
    std::fill_n(sums, in.a_width, Vector{});
    for (long p = 0; p < pages; p++)
      for (long c = 0; c < in.a_width; c++)
        for (long lane = 0; lane < tile; lane += LANES) sums[c] += load(a + p * page + c * tile + lane);
    for (long c = 0; c < in.a_width; c++) result[c] += sum_of_lanes(sums[c]);
    return;
  }
  constexpr long WIDE = 2 * LANES, PANEL_ROWS = 128;
  const float* b = job.tape + ~in.b * tile;
  const bool paired = in_pairs(job, in);
  const long pairs = tile / 2, strips = (in.width + WIDE - 1) / WIDE;
  const long pairs_size = paired * (in.a_width * PANEL_ROWS / 2 + WIDE * pairs + 2 * LANES);
  float* panel = scratch((PANEL_ROWS + strips * in.a_width) * WIDE + pairs_size);
  float *sums = panel + PANEL_ROWS * WIDE, *operand = sums + strips * in.a_width * WIDE;
  std::fill_n(panel, PANEL_ROWS * WIDE, 0.f);
  for (long p = 0; p < pages; p += PANEL_ROWS / tile) {
    const long pieces = std::min(PANEL_ROWS / tile, pages - p);
    for (long i = 0; i < pieces && paired; i++)
      pair_columns(a + (p + i) * page, 0, 1, in.a_width * tile, operand + i * in.a_width * pairs, 0);
    for (long left = 0; left < in.width; left += WIDE) {  // These rows of a are now in the cache.
      const long columns = std::min(WIDE, in.width - left);
      float* strip = sums + left * in.a_width;
      for (long i = 0; i < pieces; i++) {
        const float* from = b + (p + i) * page + left * tile;
        const long depth = paired ? pairs : tile;
        if (paired) {
          float* spare = operand + in.a_width * PANEL_ROWS / 2 + LANES;
          pair_columns(from, 0, 1, columns * tile, spare, 0), from = spare;
        }
        transpose(from, depth, columns, depth, panel + i * depth * WIDE, WIDE);
      }
      if (paired)
        multiply_pairs({in.a_width, pairs, operand, pairs, 1, panel, WIDE, strip, WIDE, nullptr, p > 0,
                        pieces, in.a_width * pairs},
                       columns);
      else
        multiply({in.a_width, tile, a + p * page, tile, 1, panel, WIDE, strip, WIDE, nullptr, p > 0,
                  pieces, page},
                 columns);
    }
  }
  for (long c = 0; c < in.a_width; c++, result += in.a_stride) {
    auto sum = [&](long i) { return sums + (i - i % WIDE) * in.a_width + c * WIDE + i % WIDE; };
    long i = 0;
    for (; i + LANES <= in.width; i += LANES) store(result + i, load(result + i) + load(sum(i)));
    for (; i < in.width; i++) result[i] += *sum(i);
  }
}

extern "C" {

#define NAME(name, ...) #name " "
const char* operations() { return ELEMENTWISE(NAME) STRUCTURED(NAME); }

long lanes() { return LANES; }

long gains_from_bfloat16() { return pairs_are_faster(); }

// A job's three stages, as tasks.
void pair_weights(const Job* job, long task, long tasks) {
  long seen = 0;
  for (const Instruction* in = job->instructions; in < job->instructions + job->per_tile; in++) {
    if (in->paired < 0 || seen++ % tasks != task) continue;
    const float* from = job->at(in->tensor, in->offset);
    float* to = job->paired + in->paired;
    if (in->a_stride == 1)
      pair_columns(from, in->out_stride, in->width, in->a_width, to, pairs_in(in->a_width));
    else
      pair_rows(from, in->a_stride, in->a_width, in->width, to, in->width);
  }
}

void run_tiles(const Job* job, long task, long tasks) {
  float* memory = scratch((job->scratch_columns + job->operand_columns) * job->tile);
  for (long tile = job->tiles() * task / tasks; tile < job->tiles() * (task + 1) / tasks; tile++)
    for (long step = 0; step < job->steps; step++)
      run_step(*job, tile, job->backward ? job->steps - 1 - step : step, memory);
}

void add_total(const Job* job, long task, long) {
  run_total(*job, job->instructions[job->per_tile + task]);
}
}
