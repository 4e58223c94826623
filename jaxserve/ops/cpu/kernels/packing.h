// Lays bfloat16 matrices out as the panels that block.h describes.
#pragma once

#include "parallel.h"

namespace jaxserve {

// Where a matrix goes: `columns` of its rows to each of `panels` panels, from this column on.
struct Placement {
  Bf16* first_panel;
  Index panels, first_column, columns;
};

// What the matrix is too small to fill gets zeros.
void pack_panels(const ThreadPool&, Matrix<const Bf16> matrix, Placement);

}  // namespace jaxserve
