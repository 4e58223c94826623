#include "packing.h"

#include "block.h"

namespace jaxserve {
namespace {

constexpr Index kPairStride = 2 * kPanelColumns;
constexpr int kRun = kLineElements / 2;  // The rows whose pairs fill a cache line.

// The hardware follows neither side of a transposition, so the next panel is fetched by hand.
void pack_run(const Bf16* from, Index inputs, Bf16* to, const Bf16* reads, const Bf16* writes) {
  for (Index pair = 0; pair < inputs / 2; ++pair) {
    prefetch(reads + pair * kLineElements);
    prefetch(writes + pair * kLineElements);
    UNROLLED for (int row = 0; row < kRun; ++row) {
      std::memcpy(to + pair * kPairStride + 2 * row, from + row * inputs + 2 * pair, 4);
    }
  }
}

// For a run that overhangs the matrix, or whose last pair does.
void pack_edge(Matrix<const Bf16> rows, Bf16* to) {
  for (Index input = 0; input < round_up(rows.columns, 2); ++input) {
    for (int row = 0; row < kRun; ++row) {
      bool exists = row < rows.rows && input < rows.columns;
      to[input / 2 * kPairStride + 2 * row + input % 2] = exists ? rows[row][input] : 0;
    }
  }
}

}  // namespace

void pack_panels(const ThreadPool& pool, Matrix<const Bf16> matrix, Placement place) {
  Index inputs = matrix.columns, panel_size = ceil_div(inputs, 2) * kPairStride;
  parallel_for(pool, place.panels, [&](Index panel) {
    Bf16* out = place.first_panel + panel * panel_size;
    for (Index own = 0; own < place.columns; own += kRun) {
      Index row = panel * place.columns + own, column = place.first_column + own;
      if (row + kRun > matrix.rows || inputs % 2) {
        pack_edge(matrix.from(row), out + 2 * column);
      } else {
        const Bf16* next_writes = out + panel_size + column * inputs;
        pack_run(matrix[row], inputs, out + 2 * column, matrix[row + place.columns], next_writes);
      }
    }
  });
}

}  // namespace jaxserve
