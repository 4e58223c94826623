#include "matmul.h"

#include "tile.h"

namespace jaxserve {
namespace {

// A slice of a panel stays in the first-level cache while a block of rows passes over it.
constexpr Index kSliceInputs = 192;
constexpr Index kBlockRows = 192;

// The finished sums of a block of rows against one panel.
struct Block {
  Index first_row, rows, panel;
  alignas(64) float sums[kBlockRows][kPanelColumns];
};

// Walks the next slice while this one is in use, slowly enough to keep memory busy throughout.
struct Prefetcher {
  const char* next;
  Index stride;
};

template <int Rows>
NEVER_INLINE void multiply_slice(const Left* x, Index x_stride, const Bf16* slice, Index inputs,
                                 bool is_first, float* sums, Prefetcher& prefetcher) {
  auto [next, stride] = prefetcher;
  Tile<Rows> tile;
  for (int first = 0; first < kPanelColumns; first += tile.kColumns) {
    is_first ? tile.clear() : tile.load_from(sums + first, kPanelColumns);
    for (Index input = 0; input < inputs; input += 2) {
      const Bf16* pairs = slice + input * kPanelColumns + 2 * first;
      UNROLLED for (int line = 0; line < tile.kLines; ++line) prefetch(next + line * stride);
      next += tile.kLines * stride;
      tile.add_pair(x + input, x_stride, [&](int column) { return pairs + 2 * column; });
    }
    tile.store_to(sums + first, kPanelColumns);
  }
  prefetcher.next = next;
}

void multiply_block(Matrix<const Bf16> x, PackedWeight weight, Block& block) {
  Index stride = ceil_div(64, ceil_div(block.rows, kTileRows));
  for (Index start = 0; start < weight.inputs; start += kSliceInputs) {
    Index inputs = std::min(kSliceInputs, weight.inputs - start);
    const Bf16* slice = weight.panel(block.panel) + start * kPanelColumns;
    Prefetcher prefetcher{reinterpret_cast<const char*>(slice + kSliceInputs * kPanelColumns),
                          stride};

    for_row_tiles(block.rows, [&](int first, int rows) {
      const Bf16* source = x[block.first_row + first] + start;
      auto multiply = [&](const Left* left, Index left_stride) {
        with_constant_rows(rows, [&](auto rows) {
          multiply_slice<rows>(left, left_stride, slice, inputs, start == 0, block.sums[first],
                               prefetcher);
        });
      };
      if constexpr (std::is_same_v<Left, Bf16>) {
        multiply(reinterpret_cast<const Left*>(source), x.columns);
      } else {
        alignas(64) Left widened[kTileRows * kSliceInputs];
        for (int row = 0; row < rows; ++row) {
          copy_to_left(source + row * x.columns, inputs, widened + row * kSliceInputs);
        }
        multiply(widened, kSliceInputs);
      }
    });
  }
}

void multiply(const ThreadPool& pool, Matrix<const Bf16> x, PackedWeight weight,
              Callback<const Block&> finish) {
  if (x.rows == 0) return;
  Index block_rows = round_up(ceil_div(x.rows, ceil_div(x.rows, kBlockRows)), kTileRows);
  parallel_for(pool, ceil_div(x.rows, block_rows) * weight.panels, [&](Index item) {
    Block block;
    block.first_row = item / weight.panels * block_rows;
    block.rows = std::min(block_rows, x.rows - block.first_row);
    block.panel = item % weight.panels;
    multiply_block(x, weight, block);
    finish(block);
  });
}

// Stores `value(sums, destination, count)` in the `panel`-th run of `width` columns of `out`.
template <class T, class Value>
void write(const Block& block, Matrix<T> out, Index panel, Index width, Value value) {
  Index columns = std::min(width, out.columns - panel * width);
  for (Index row = 0; row < block.rows; ++row) {
    T* to = out[block.first_row + row] + panel * width;
    for_vectors(columns, [&](Index i, int count) {
      store(to + i, value(block.sums[row] + i, to + i, count), count);
    });
  }
}

constexpr auto unchanged = [](const float* sums, auto*, int) { return load(sums); };

ALWAYS_INLINE Floats silu(Floats x) {
  return x / (1 + power_of_two(minimum(x * -kLog2E, splat(127))));
}

}  // namespace

void linear(const ThreadPool& pool, Matrix<const Bf16> x, PackedWeight weight,
            const std::vector<Matrix<Bf16>>& outs) {
  multiply(pool, x, weight, [&](const Block& block) {
    Index panel = block.panel;
    for (Matrix<Bf16> out : outs) {
      Index panels = ceil_div(out.columns, kPanelColumns);
      if (panel < panels) return write(block, out, panel, kPanelColumns, unchanged);
      panel -= panels;
    }
  });
}

void gated_linear(const ThreadPool& pool, Matrix<const Bf16> x, PackedWeight weight,
                  Matrix<Bf16> out) {
  static constexpr int kHalf = kPanelColumns / 2;
  multiply(pool, x, weight, [&](const Block& block) {
    write(block, out, block.panel, kHalf,
          [](const float* gate, Bf16*, int) { return silu(load(gate)) * load(gate + kHalf); });
  });
}

void add_linear(const ThreadPool& pool, Matrix<const Bf16> x, PackedWeight weight,
                Matrix<float> residual) {
  multiply(pool, x, weight, [&](const Block& block) {
    write(block, residual, block.panel, kPanelColumns,
          [](const float* sums, float* old, int count) { return load(old, count) + load(sums); });
  });
}

void logits(const ThreadPool& pool, Matrix<const Bf16> x, PackedWeight weight, Matrix<float> out) {
  multiply(pool, x, weight,
           [&](const Block& block) { write(block, out, block.panel, kPanelColumns, unchanged); });
}

void embed(const ThreadPool& pool, const int32_t* ids, PackedWeight weight, Matrix<float> out) {
  parallel_rows(pool, out.rows, out.columns * kLineElements / 2, [&](Index row) {
    Index id = std::clamp<Index>(ids[row], 0, weight.panels * kPanelColumns - 1);
    const Bf16* column = weight.panel(id / kPanelColumns) + id % kPanelColumns * 2;
    for (Index i = 0; i < out.columns; ++i) {
      out[row][i] = to_float(column[round_down(i, 2) * kPanelColumns + i % 2]);
    }
  });
}

}  // namespace jaxserve
