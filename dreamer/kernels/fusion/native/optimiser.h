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

struct Step {
  const Piece* pieces;
  int64_t count, threads, laprop, iterations, bfloat16;
  const float *gradient, *quintics;  // quintics: [iterations, 3]
  float *momentum, *square;
  float new_momentum, new_square;  // 1 - beta
  float square_debias, epsilon, rate, muon_rate;
};

// c [n, n] = transpose(y) times y, for y [depth, n]. Half is computed, and half is mirrored.
// Given `spare` memory of y's size, it multiplies in bfloat16.
static void gram(const float* y, long depth, long n, long stride, float* c, float* spare) {
  if (spare) pair_rows(y, stride, depth, n, spare, stride), y = spare, depth = pairs_in(depth);
  for (long left = 0; left < n; left += 2 * LANES) {
    long below = left + 2 * LANES, columns = std::min(2 * LANES, n - left);
    Product part = {n - left, depth, y + left, 1, stride, y + left, stride, c + left * stride + left,
                    stride};
    spare ? multiply_pairs(part, columns) : multiply(part, columns);
    if (below < n)
      transpose(c + below * stride + left, stride, n - below, 2 * LANES, c + left * stride + below,
                stride);
  }
}

// `orthogonalised` of matrix [rows, columns], in place. `memory` is 2 (long + short) * stride.
static void orthogonalise(const Step& step, float* matrix, long rows, long columns, long stride,
                          float* memory) {
  const long n = std::min(rows, columns), depth = std::max(rows, columns);
  float *y = memory, *next = y + depth * stride, *g = next + depth * stride, *p = g + n * stride;
  std::fill_n(y, depth * stride, 0.f);
  if (rows > columns)
    for (long i = 0; i < rows; i++) std::copy_n(matrix + i * n, n, y + i * stride);
  else
    transpose(matrix, columns, rows, columns, y, stride);
  Vector squares = {};
  for (long at = 0; at < depth * stride; at += LANES) squares += load(y + at) * load(y + at);
  const float scale = 1 / (std::sqrt(sum_of_lanes(squares)) + step.epsilon);
  for (long at = 0; at < depth * stride; at += LANES) store(y + at, load(y + at) * scale);

  for (const float* q = step.quintics; q < step.quintics + 3 * step.iterations; q += 3) {
    float* spare = step.bfloat16 && n >= 2 * LANES ? next : nullptr;
    gram(y, depth, n, stride, g, spare);
    gram(g, n, n, stride, p, spare);
    for (long i = 0; i < n; i++) {
      for (long at = i * stride; at < i * stride + n; at += LANES)
        store(p + at, q[1] * load(g + at) + q[2] * load(p + at));
      p[i * stride + i] += q[0];
    }
    if (spare) {  // With its pairs elsewhere, y can take the result.
      pair_columns(y, stride, depth, n, next, stride);
      pair_rows(p, stride, n, n, g, stride);
    } else {
      std::swap(y, next);
    }
    for (long left = 0; left < n; left += 2 * LANES) {
      long columns = std::min(2 * LANES, n - left);
      if (spare)
        multiply_pairs({depth, pairs_in(n), next, stride, 1, g + left, stride, y + left, stride}, columns);
      else
        multiply({depth, n, next, stride, 1, p + left, stride, y + left, stride}, columns);
    }
  }
  if (rows > columns)
    for (long i = 0; i < rows; i++) std::copy_n(y + i * stride, n, matrix + i * n);
  else
    transpose(y, stride, columns, rows, matrix, columns);
}

static void step_piece(const Step step, const Piece piece) {
  const long size = piece.rows * piece.columns;
  const float* __restrict gradient = step.gradient + piece.offset;
  float* __restrict momentum = step.momentum + piece.offset;
  float* __restrict square = step.square + piece.offset;
  float* __restrict weights = piece.weights;
  auto finite = [&](long i) { return std::fabs(gradient[i]) < INF ? gradient[i] : 0.f; };
  auto root = [&](long i) { return std::sqrt(square[i] / step.square_debias) + step.epsilon; };
#pragma omp simd
  for (long i = 0; i < size; i++) square[i] += step.new_square * (finite(i) * finite(i) - square[i]);
  if (step.laprop) {
#pragma omp simd
    for (long i = 0; i < size; i++) {
      momentum[i] += step.new_momentum * (finite(i) / root(i) - momentum[i]);
      weights[i] -= step.rate * momentum[i];
    }
    return;
  }
#pragma omp simd
  for (long i = 0; i < size; i++) momentum[i] += step.new_momentum * (finite(i) - momentum[i]);
  if (!piece.orthogonalise) {
#pragma omp simd
    for (long i = 0; i < size; i++) weights[i] -= step.rate * (momentum[i] / root(i));
    return;
  }
  // An odd number of vectors, or a column would fall on a few sets of the cache.
  const long stride = ((std::min(piece.rows, piece.columns) + LANES - 1) / LANES | 1) * LANES;
  const long working = 2 * (piece.rows + piece.columns) * stride;
  float *memory = scratch(working + size), *ahead = memory + working;
#pragma omp simd
  for (long i = 0; i < size; i++) ahead[i] = momentum[i] + step.new_momentum * (finite(i) - momentum[i]);
  orthogonalise(step, ahead, piece.rows, piece.columns, stride, memory);
  const float rate = step.muon_rate * std::sqrt((float)std::max(piece.rows, piece.columns));
#pragma omp simd
  for (long i = 0; i < size; i++) weights[i] -= rate * ahead[i];
}

extern "C" void step_optimiser(const Step* step) {
  Team::run(step->threads, step->count, [&](long task) { step_piece(*step, step->pieces[task]); });
}
