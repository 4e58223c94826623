// The register tile behind every matrix product, attention's included.
//
// Each sum takes its terms one after another, so the tile's shape never shows in a result.
#pragma once

#include <algorithm>
#include <type_traits>

#include "vectors.h"

namespace jaxserve {

constexpr int kMaxTileColumns = 64;

// The widest tile whose sums and operands stay in registers.
constexpr int tile_vectors(int rows) {
  int vectors = kMaxTileColumns / kLanes;
  while (vectors * (rows == 1 ? 1 : rows + 1) + 2 > kRegisters) vectors /= 2;
  return vectors;
}

template <int Rows, int Vectors = tile_vectors(Rows)>
struct Tile {
  static constexpr int kVectors = Vectors, kColumns = Vectors * kLanes;
  static constexpr int kLines = ceil_div(2 * kColumns, kLineElements);  // Read by `add_pair`.

  Floats sums[Rows][Vectors];

  template <class Visit>
  ALWAYS_INLINE void for_each(Visit visit) {
    UNROLLED for (int row = 0; row < Rows; ++row) {
      UNROLLED for (int v = 0; v < Vectors; ++v) visit(sums[row][v], row, v * kLanes);
    }
  }

  ALWAYS_INLINE void clear() {
    for_each([](Floats& sum, int, int) { sum = Floats{}; });
  }

  ALWAYS_INLINE void load_from(const float* from, Index stride) {
    for_each([&](Floats& sum, int row, int column) { sum = load(from + row * stride + column); });
  }

  ALWAYS_INLINE void store_to(float* to, Index stride) {
    for_each([&](Floats& sum, int row, int column) { store(to + row * stride + column, sum); });
  }

  // Adds two terms to every sum. `left_at(row)` locates a pair of the left side, and
  // `pairs_at(column)` a vector of the right side.
  template <class LeftAt, class PairsAt>
  ALWAYS_INLINE void add_pair(LeftAt left_at, PairsAt pairs_at) {
    UNROLLED for (int step = 0; step < kPairSteps; ++step) {
      decltype(right_operand(pairs_at(0), 0)) right[Vectors];
      UNROLLED for (int v = 0; v < Vectors; ++v) {
        right[v] = right_operand(pairs_at(v * kLanes), step);
      }
      UNROLLED for (int row = 0; row < Rows; ++row) {
        auto scalar = left_operand(left_at(row), step);
        UNROLLED for (int v = 0; v < Vectors; ++v) {
          sums[row][v] = add_product(sums[row][v], scalar, right[v]);
        }
      }
    }
  }
};

// Calls `body` with `rows` as a compile-time constant.
template <int Rows = kTileRows, class Body>
ALWAYS_INLINE void with_constant_rows(int rows, Body body) {
  if (rows == Rows) return body(std::integral_constant<int, Rows>{});
  if constexpr (Rows > 1) with_constant_rows<Rows - 1>(rows, body);
}

// Calls `visit(first, count)` on tiles of even height: 4 + 4 rows hide more latency than 6 + 2.
template <class Visit>
ALWAYS_INLINE void for_row_tiles(int rows, Visit visit) {
  for (int first = 0, tiles = ceil_div(rows, kTileRows); tiles > 0; --tiles) {
    int count = tiles == 1 ? rows - first : ceil_div(rows - first, tiles);
    visit(first, count);
    first += count;
  }
}

ALWAYS_INLINE void copy_to_left(const Bf16* from, Index size, Left* to) {
  for_vectors(size, [&](Index i, int count) { store(to + i, load(from + i, count), count); });
}

// The same values as a left side, in `spare` if they need converting.
ALWAYS_INLINE const Left* as_left(const Bf16* from, Index size, Left* spare) {
  if constexpr (std::is_same_v<Left, Bf16>) return reinterpret_cast<const Left*>(from);
  copy_to_left(from, size, spare);
  return spare;
}

}  // namespace jaxserve
