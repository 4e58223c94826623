// LoRA: each row of a product may add `x @ a.T @ b.T`, with the factors of a slot that it chooses.
#pragma once

#include <memory>

#include "block.h"
#include "grouping.h"
#include "parallel.h"

namespace jaxserve {

// A whole panel would be mostly padding at the usual ranks.
constexpr int kStripColumns = 16;

// The factors are narrow panels, padded with zeros to an even rank:
//
//   shrink  [slots][strips][inputs / 2][kStripColumns][2]   the fused matrices' `a`, end to end
//   expand  [slots][panels][2][rank / 2][kHalfPanel][2]     their `b`, in the weight's column order
struct LowRank {
  const int32_t* row_slots;  // Null if there is no change at all.
  const Bf16 *shrink, *expand;
  Index slots, strips, panels, rank;

  bool has_slots_of(Index rows, Index num_experts = 1) const;
};

class LowRankChange {
 public:
  // Takes the first product, for the rows that have a slot.
  LowRankChange(const ThreadPool&, const LeftRows& x, const LowRank&);

  // Adds the second. `matrices` says which fused matrix each half of the panel belongs to.
  void add_to(Block&, Index first_row, Index panel, const Index (&matrices)[2]) const;

 private:
  Matrix<Bf16> narrow() const { return {narrow_.get(), 0, factors_.strips * kStripColumns}; }

  const LowRank& factors_;
  Grouping by_slot_;
  std::unique_ptr<Bf16[]> narrow_;  // `x @ a.T`, in the order of `by_slot_.members`.
};

}  // namespace jaxserve
