// Recurrent layers over a ragged batch. `RecurrenceOps` in interface.py has their rules.
#pragma once

#include <vector>

#include "parallel.h"

namespace jaxserve {

// A request's part of a `RowBatch`.
struct Span {
  int32_t row, start, length, kept, position;
};

struct Convolution {
  float* windows;  // [rows][window][channels]
  Index window;
  Matrix<const float> x;
  Matrix<const Bf16> taps;
  const Bf16* bias;  // Or null.
  bool silu;
  Matrix<float> out;
};

struct Scan {
  float* matrices;  // [rows][heads][key_dim][value_dim]
  Index heads, key_heads, key_dim, value_dim;
  Matrix<const float> queries, keys, values, log_decays, rates;
  bool is_delta;
  Matrix<float> out;
};

void convolve(const ThreadPool&, const Convolution&, const std::vector<Span>&);
void scan(const ThreadPool&, const Scan&, const std::vector<Span>&);

// Memory, as a list of runs. One with null data is skipped.
struct Extent {
  char* data;
  Index size;
};

// As far as both reach.
void copy_runs(const ThreadPool&, std::vector<Extent> from, std::vector<Extent> to);

}  // namespace jaxserve
