// The step of `Optimiser`, for one piece of a parameter at a time.
#pragma once
#include <cmath>

#include "matrices.h"
#include "threads.h"

// [rows, columns] of a parameter, which start at `offset` in the flat state.
struct Piece {
  float* weights;
  int64_t offset, rows, columns, orthogonalise;
};

// As `FusedStep._prepare` has it.
struct Step {
  const Piece* pieces;
  int64_t laprop, iterations, bfloat16, warmup;
  const bool* apply;
  const float *gradient, *quintics, *steps, *lr_scale;  // quintics: [iterations, 3]
  float *momentum, *square;
  double lr, beta1, beta2, epsilon, muon_rms;
};

// What follows from it and the count of steps.
struct Rates {
  float new_momentum, new_square, square_debias, epsilon, rate, muon_rate;

  explicit Rates(const Step& step) {
    const double steps = *step.steps, warmed = step.warmup ? std::min(steps / step.warmup, 1.) : 1;
    const double lr = step.lr * *step.lr_scale * warmed;
    new_momentum = 1 - step.beta1, new_square = 1 - step.beta2, epsilon = step.epsilon;
    square_debias = 1 - std::pow(step.beta2, steps + 1);
    rate = lr / (1 - std::pow(step.beta1, steps + 1)), muon_rate = lr * step.muon_rms;
  }
};

// Matrices of n columns, whose rows lie `stride` apart.
struct Matrices {
  long n, stride;

  // c [rows, n] = a [rows, n] times b [n, n]
  void product(const float* a, long rows, const float* b, float* c, bool pairs = false) const {
    for (long left = 0; left < n; left += 2 * LANES) {
      Product part = {rows, pairs ? pairs_in(n) : n, a, stride, 1, b + left, stride, c + left, stride};
      pairs ? multiply_pairs(part, n - left) : multiply(part, n - left);
    }
  }

  // c [n, n] = transpose(a) times b, of [depth, n] each, if that is symmetric: half is mirrored.
  void symmetric(const float* a, const float* b, long depth, float* c, bool pairs = false) const {
    for (long left = 0; left < n; left += 2 * LANES) {
      const long below = left + 2 * LANES;
      Product part = {n - left, depth, a + left, 1, stride, b + left, stride,
                      c + left * (stride + 1), stride};
      pairs ? multiply_pairs(part, n - left) : multiply(part, n - left);
      if (below < n)
        transpose(c + below * stride + left, stride, n - below, 2 * LANES,
                  c + left * stride + below, stride);
    }
  }

  // The square of g, in p, becomes q[0] + q[1] g + q[2] g².
  void polynomial(const float* q, const float* g, float* p) const {
    for (long i = 0; i < n; i++) {
      for (long at = i * stride; at < i * stride + n; at += LANES)
        store(p + at, q[1] * load(g + at) + q[2] * load(p + at));
      p[i * stride + i] += q[0];
    }
  }
};

// The iterations as they are written, on y [depth, n]. Returns where the result is.
static float* iterate(const Step& step, Matrices m, long depth, float* y) {
  const auto [n, stride] = m;
  const bool pairs = step.bfloat16 && n >= 2 * LANES;
  float *next = y + depth * stride, *g = next + depth * stride, *p = g + n * stride;
  auto gram = [&](const float* x, long rows, float* c) {
    if (pairs) pair_rows(x, m.stride, rows, m.n, next, m.stride), x = next, rows = pairs_in(rows);
    m.symmetric(x, x, rows, c, pairs);
  };
  for (const float* q = step.quintics; q < step.quintics + 3 * step.iterations; q += 3) {
    gram(y, depth, g);
    gram(g, n, p);
    m.polynomial(q, g, p);
    if (pairs) {  // With its pairs elsewhere, y can take the result.
      pair_columns(y, stride, depth, n, next, stride);
      pair_rows(p, stride, n, n, g, stride);
    } else {
      std::swap(y, next);
    }
    m.product(next, depth, pairs ? g : p, y, pairs);
  }
  return y;
}

// The same for a tall y, which it reads only twice. A step takes y to y p, and so its Gram matrix g
// to p g p. All of these are polynomials in the first g, so their products are symmetric.
static float* iterate_on_gram(const Step& step, Matrices m, long depth, float* y) {
  const long n = m.n, square = n * m.stride;
  float *result = y + depth * m.stride, *g = result + depth * m.stride, *p = g + square;
  float *all_steps = p + square, *spare = all_steps + square;
  m.symmetric(y, y, depth, g);
  for (long i = 0; i < step.iterations; i++) {
    m.symmetric(g, g, n, p);
    m.polynomial(step.quintics + 3 * i, g, p);
    if (i + 1 < step.iterations) m.symmetric(p, g, n, spare), m.symmetric(spare, p, n, g);
    if (i) m.symmetric(all_steps, p, n, spare);
    std::swap(all_steps, i ? spare : p);
  }
  m.product(y, depth, all_steps, result);
  return result;
}

// `orthogonalised` of matrix [rows, columns], in place. `y` has (2 long + 4 short) * stride.
static void orthogonalise(const Step& step, float* matrix, long rows, long columns, long stride,
                          float* y) {
  const long n = std::min(rows, columns), depth = std::max(rows, columns);
  std::fill_n(y, depth * stride, 0.f);
  if (rows > columns)
    for (long i = 0; i < rows; i++) std::copy_n(matrix + i * n, n, y + i * stride);
  else
    transpose(matrix, columns, rows, columns, y, stride);
  Vector squares = {};
  for (long at = 0; at < depth * stride; at += LANES) squares += load(y + at) * load(y + at);
  const float scale = 1 / (std::sqrt(sum_of_lanes(squares)) + (float)step.epsilon);
  for (long at = 0; at < depth * stride; at += LANES) store(y + at, load(y + at) * scale);

  // Each step magnifies the rounding of the first g, which float32 can bear for a few steps.
  const bool on_gram = 4 * depth >= 5 * n && !step.bfloat16 &&
                       0 < step.iterations && step.iterations <= 3;
  y = (on_gram ? iterate_on_gram : iterate)(step, {n, stride}, depth, y);
  if (rows > columns)
    for (long i = 0; i < rows; i++) std::copy_n(y + i * stride, n, matrix + i * n);
  else
    transpose(y, stride, columns, rows, matrix, columns);
}

extern "C" void step_piece(const Step* job, long task, long) {
  if (!*job->apply) return;
  const Step& step = *job;
  const Piece piece = step.pieces[task];
  const Rates rates(step);
  const long size = piece.rows * piece.columns;
  const float* __restrict gradient = step.gradient + piece.offset;
  float* __restrict momentum = step.momentum + piece.offset;
  float* __restrict square = step.square + piece.offset;
  float* __restrict weights = piece.weights;
  auto finite = [&](long i) { return std::fabs(gradient[i]) < INF ? gradient[i] : 0.f; };
  auto root = [&](long i) { return std::sqrt(square[i] / rates.square_debias) + rates.epsilon; };
#pragma omp simd
  for (long i = 0; i < size; i++) square[i] += rates.new_square * (finite(i) * finite(i) - square[i]);
  if (step.laprop) {
#pragma omp simd
    for (long i = 0; i < size; i++) {
      momentum[i] += rates.new_momentum * (finite(i) / root(i) - momentum[i]);
      weights[i] -= rates.rate * momentum[i];
    }
    return;
  }
#pragma omp simd
  for (long i = 0; i < size; i++) momentum[i] += rates.new_momentum * (finite(i) - momentum[i]);
  if (!piece.orthogonalise) {
#pragma omp simd
    for (long i = 0; i < size; i++) weights[i] -= rates.rate * (momentum[i] / root(i));
    return;
  }
  // An odd number of vectors, or a column would fall on a few sets of the cache.
  const long stride = ((std::min(piece.rows, piece.columns) + LANES - 1) / LANES | 1) * LANES;
  const long working = 2 * (piece.rows + piece.columns + stride) * stride;
  float *memory = scratch(working + size), *ahead = memory + working;
#pragma omp simd
  for (long i = 0; i < size; i++) ahead[i] = momentum[i] + rates.new_momentum * (finite(i) - momentum[i]);
  orthogonalise(step, ahead, piece.rows, piece.columns, stride, memory);
  const float rate = rates.muon_rate * std::sqrt((float)std::max(piece.rows, piece.columns));
#pragma omp simd
  for (long i = 0; i < size; i++) weights[i] -= rate * ahead[i];
}
