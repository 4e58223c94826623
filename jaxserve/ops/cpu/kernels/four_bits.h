// Products with 4-bit codes in integer arithmetic, which leaves memory as the bound on a decode.
#pragma once

#include <memory>

#include "block.h"
#include "parallel.h"

namespace jaxserve {

constexpr int kRunInputs = 32;

// Consecutive inputs of one row, as multiples of a step. The even ones come before the odd ones,
// to match the low and the high halves of a weight's bytes.
struct Run {
  int8_t codes[2][kRunInputs / 2];
  float step, total, half_totals[2];
};

// The left side of a product with `weight`. It has runs if that weight multiplies as integers.
class RoundedRows {
 public:
  // If `weight` is a stack, `matrices` says which of it each row is for.
  RoundedRows(const ThreadPool&, const LeftRows& x, const PackedWeight& weight,
              const int32_t* matrices = nullptr);

  LeftRows part(Index first, Index count) const;

 private:
  LeftRows rows_;
  int terms_ = 0;
  std::unique_ptr<Run[]> runs_;  // `[inputs / kRunInputs][rows][terms]`
};

// Sets `sums`, `[x.count][kPanelColumns]`, from the runs of `x`.
void multiply_runs(const LeftRows& x, const GroupedPanel&, Index inputs, float* sums);

}  // namespace jaxserve
