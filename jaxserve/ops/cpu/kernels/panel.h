// The product of some rows with one panel, `[inputs / 2][Columns][2]`, at the speed of memory.
#pragma once

#include "grouped.h"

namespace jaxserve {

struct Run;

// The left side of a product: `count` rows, consecutive unless `picks` lists them.
struct LeftRows {
  const Bf16* data;
  Index stride, count;
  const int32_t* picks = nullptr;
  const Run* runs = nullptr;  // The same values as integers, if `RoundedRows` has made them.
  Index run_stride = 0;

  const Bf16* operator[](Index row) const { return data + (picks ? picks[row] : row) * stride; }
};

// Sets `sums`, `[x.count][Columns]`, and starts fetching `next`, the panel likely to follow.
template <int Columns, class Element>
void multiply_panel(const LeftRows& x, const Element* panel, Index inputs, const Element* next,
                    float* sums);

void multiply_panel(const LeftRows& x, const GroupedPanel& panel, Index inputs, float* sums);

}  // namespace jaxserve
