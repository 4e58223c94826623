#include "packing.h"

#include <algorithm>

#include "block.h"

namespace jaxserve {
namespace {

// A transposition of this many pairs of inputs stays within the first-level cache.
constexpr Index kPairsAtOnce = 64, kPairStride = 2 * kPanelColumns;

void scatter_pairs(const Bf16* from, Index inputs, Bf16* to) {
  for (Index pair = 0; pair < inputs / 2; ++pair) {
    std::memcpy(to + pair * kPairStride, from + 2 * pair, 2 * sizeof(Bf16));
  }
  if (inputs % 2) {
    to[inputs / 2 * kPairStride] = from[inputs - 1];
    to[inputs / 2 * kPairStride + 1] = 0;
  }
}

}  // namespace

void pack_panels(const ThreadPool& pool, Matrix<const Bf16> matrix, Placement place) {
  static const Bf16 zeros[2 * kPairsAtOnce] = {};
  parallel_for(pool, place.panels, [&](Index panel) {
    Bf16* out = place.first_panel + panel * ceil_div(matrix.columns, 2) * kPairStride;
    for (Index first = 0; first < matrix.columns; first += 2 * kPairsAtOnce) {
      Index inputs = std::min(2 * kPairsAtOnce, matrix.columns - first);
      for (Index column = 0; column < place.columns; ++column) {
        Index row = panel * place.columns + column;
        const Bf16* from = row < matrix.rows ? matrix[row] + first : zeros;
        // The hardware follows fewer rows at once than a panel has.
        for (Index i = 0; i < inputs; i += kLineElements) prefetch(from + inputs + i);
        scatter_pairs(from, inputs, out + first * kPanelColumns + 2 * (place.first_column + column));
      }
    }
  });
}

}  // namespace jaxserve
