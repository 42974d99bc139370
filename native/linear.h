// Products with weight matrices, scheduled across threads.
#pragma once

#include <algorithm>
#include <vector>

#include "dispatch.h"
#include "threads.h"
#include "workspace.h"

namespace foveal {

constexpr int kTileInputs = 72;  // They stay in the second-level cache beside a task's strips.

// Quantises contiguous rows, [outputs][inputs], into strips_for(outputs) strips.
void pack(const void* rows, Storage storage, int outputs, int inputs, std::byte* strips);

// Writes the listed rows of an int8 matrix as floats, [count][inputs].
void unpack(const Matrix& matrix, const int64_t* rows, int64_t count, float* out);

// out[count][outputs] = input[count][inputs] times the matrix, plus its bias.
void linear(const Matrix& matrix, const float* input, int64_t count, float* out);

// Vectors in the form that a matrix multiplies.
class Inputs {
 public:
  Inputs(const Matrix& matrix, int64_t count, Workspace& memory) : matrix_(matrix), rows_(count) {
    const int64_t stride = groups_for(matrix.inputs) * input_group_bytes(matrix);
    std::byte* base = memory.reserve(count * stride);
    for (int64_t i = 0; i < count; ++i) rows_[i] = base + i * stride;
  }

  // Sets `count` channels of vector i, from the start of a group on.
  void set(int64_t i, const float* channels, int count, int group = 0) const {
    const Kernels& kernel = kernels();
    kernel.prepare_input(matrix_, channels, count, kernel.input_order,
                         rows_[i] + group * input_group_bytes(matrix_));
  }

  // Sets all vectors from [size()][inputs].
  void set_all(const float* input) const;

  const std::byte* const* rows() const { return rows_.data(); }
  int64_t size() const { return int64_t(rows_.size()); }

 private:
  const Matrix& matrix_;
  std::vector<std::byte*> rows_;
};

// Calls body(i, worker) for each of `count` vectors, in parallel if there are enough.
template <class Body>
void for_each_vector(int64_t count, Body body) {
  constexpr int kBatch = 16;
  parallel_for((count + kBatch - 1) / kBatch, thread_count(), [&](int64_t task, int worker) {
    for (int64_t i = task * kBatch; i < std::min(count, (task + 1) * kBatch); ++i) body(i, worker);
  });
}

// Calls body(matrix, strips) in parallel, on runs that cover the strips of each matrix, where
// strips_of(matrix) counts them. Runs are long for streaming, and shorter towards the end, so that
// the threads finish together.
template <class Count, class Body>
void for_each_run(int matrices, Count strips_of, Body body) {
  constexpr int kLongest = 8;
  struct Run {
    int matrix;
    Range strips;
  };
  const int threads = thread_count();
  int64_t left = 0;
  for (int m = 0; m < matrices; ++m) left += strips_of(m);
  std::vector<Run> runs;
  for (int m = 0; m < matrices; ++m) {
    for (int64_t begin = 0; begin < strips_of(m); begin = runs.back().strips.end) {
      const int64_t size = std::clamp<int64_t>(left / (2 * threads), 1, kLongest);
      runs.push_back({m, {begin, std::min<int64_t>(begin + size, strips_of(m))}});
      left -= runs.back().strips.end - begin;
    }
  }
  parallel_for(runs.size(), threads, [&](int64_t i, int) { body(runs[i].matrix, runs[i].strips); });
}

// Calls body(strip, first input, number of inputs) on tiles that cover the strips and the inputs.
template <class Body>
void for_each_tile(Range strips, int64_t inputs, Body body) {
  for (int64_t first = 0; first < inputs; first += kTileInputs) {
    for (int64_t strip = strips.begin; strip < strips.end; ++strip) {
      body(int(strip), first, int(std::min<int64_t>(inputs - first, kTileInputs)));
    }
  }
}

// Multiplies strips by inputs, and calls emit(input, first output, results, number of results).
template <class Emit>
void multiply(const Matrix& matrix, Range strips, const std::byte* const* inputs, int64_t count,
              Emit emit) {
  alignas(64) float tile[kTileInputs * kStrip];
  for_each_tile(strips, count, [&](int strip, int64_t first, int size) {
    kernels().multiply(matrix, strip, inputs + first, size, tile);
    const int outputs = std::min(matrix.outputs - strip * kStrip, kStrip);
    for (int i = 0; i < size; ++i) emit(first + i, strip * kStrip, tile + i * kStrip, outputs);
  });
}

// Writes the products with several matrices side by side, as [inputs][all their outputs].
void project(const Matrix* matrices, int count, const Inputs& inputs, float* out);

}  // namespace foveal
