#include "panel.h"

#include "codes.h"
#include "tile.h"

namespace jaxserve {
namespace {

// A slice of a panel stays in the first-level cache while all the rows pass over it.
constexpr Index kSliceInputs = 192;

// Walks the next slice while this one is in use, slowly enough to keep memory busy throughout.
struct Prefetcher {
  const char* next;
  Index stride;

  template <int Steps>
  ALWAYS_INLINE void advance() {
    UNROLLED for (int step = 0; step < Steps; ++step) prefetch(next + step * stride);
    next += Steps * stride;
  }
};

template <class Element>
constexpr bool kIsCoded = sizeof(Element) == 1;

template <int Rows, int Columns, class Element>
NEVER_INLINE void multiply_tile(const Left* const* x, const Element* slice, Index inputs,
                                bool is_first, float* sums, Prefetcher& shared) {
  Prefetcher prefetcher = shared;
  Tile<Rows, std::min(tile_vectors(Rows), Columns / kLanes)> tile;
  constexpr bool kDecodes = kIsCoded<Element> && std::is_same_v<Left, Bf16>;
  [[maybe_unused]] std::conditional_t<kDecodes, Decoder<Element>, int> decoder;
  for (int first = 0; first < Columns; first += tile.kColumns) {
    is_first ? tile.clear() : tile.load_from(sums + first, Columns);
    for (Index input = 0; input < inputs; input += 2) {
      auto add = [&](const auto* pairs) {
        tile.add_pair([&](int row) { return x[row] + input; },
                      [&](int column) { return pairs + 2 * column; });
      };
      const Element* stored = slice + input * Columns + 2 * first;
      prefetcher.advance<tile.kLines>();
      if constexpr (kDecodes) {
        alignas(64) Bf16 decoded[2 * tile.kColumns];
        decoder.template decode<2 * tile.kColumns>(stored, decoded);
        add(decoded);
      } else {
        add(stored);
      }
    }
    tile.store_to(sums + first, Columns);
  }
  shared.next = prefetcher.next;
}

template <int Columns, class Element>
ALWAYS_INLINE void multiply_slice(const LeftRows& x, const Element* slice, Index start,
                                  Index inputs, float* sums, Prefetcher& prefetcher) {
  for_row_tiles(x.count, [&](int first, int rows) {
    alignas(64) Left widened[kTileRows][kSliceInputs];
    const Left* left[kTileRows];
    for (int row = 0; row < rows; ++row) {
      left[row] = as_left(x[first + row] + start, inputs, widened[row]);
    }
    with_constant_rows(rows, [&](auto rows) {
      multiply_tile<rows, Columns>(left, slice, inputs, start == 0, sums + first * Columns,
                                   prefetcher);
    });
  });
}

}  // namespace

template <int Columns, class Element>
void multiply_panel(const LeftRows& x, const Element* panel, Index inputs, const Element* next,
                    float* sums) {
  // Several tiles share one decoding of a slice. A lone tile decodes in its registers.
  Index tiles = ceil_div(x.count, kTileRows);
  bool decodes_first = kIsCoded<Element> && tiles > 1;
  // The prefetcher steps once for each line of bfloat16 that is used, or of codes decoded first.
  Index stride = ceil_div(kLineBytes, tiles * sizeof(Bf16) / sizeof(Element) + decodes_first);
  Index slice_inputs = round_up(even_share(inputs, kSliceInputs), kLineElements);

  for (Index start = 0; start < inputs; start += slice_inputs) {
    Index end = start + slice_inputs, size = std::min(end, inputs) - start;
    const Element* slice = panel + start * Columns;
    const Element* ahead = end < inputs ? panel + end * Columns : next + (end - inputs) * Columns;
    Prefetcher prefetcher{reinterpret_cast<const char*>(ahead), stride};
    if constexpr (kIsCoded<Element>) {
      if (decodes_first) {
        alignas(64) Bf16 decoded[kSliceInputs * Columns];
        Decoder<Element>().decode_lines(slice, size * Columns, decoded, prefetcher);
        multiply_slice<Columns>(x, decoded, start, size, sums, prefetcher);
        continue;
      }
    }
    multiply_slice<Columns>(x, slice, start, size, sums, prefetcher);
  }
}

void multiply_panel(const LeftRows& x, const GroupedPanel& panel, Index inputs, float* sums) {
  alignas(64) Bf16 decoded[kSliceInputs * kGroupedColumns];
  Prefetcher idle{reinterpret_cast<const char*>(decoded), 0};  // Decoding does its own fetching.
  Index slice_inputs = round_up(even_share(inputs, kSliceInputs), kLineElements);
  for (Index start = 0; start < inputs; start += slice_inputs) {
    Index size = std::min(slice_inputs, inputs - start);
    panel.decode(start, size, decoded);
    multiply_slice<kGroupedColumns>(x, decoded, start, size, sums, idle);
  }
}

template void multiply_panel<64>(const LeftRows&, const Bf16*, Index, const Bf16*, float*);
template void multiply_panel<64>(const LeftRows&, const int8_t*, Index, const int8_t*, float*);
template void multiply_panel<32>(const LeftRows&, const Bf16*, Index, const Bf16*, float*);
template void multiply_panel<16>(const LeftRows&, const Bf16*, Index, const Bf16*, float*);

}  // namespace jaxserve
