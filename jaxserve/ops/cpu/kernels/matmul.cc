#include "matmul.h"

#include <algorithm>

#include "four_bits.h"

namespace jaxserve {
namespace {

// Every step takes its weights in one order, so the one that followed last time will again.
// A wrong guess, even of memory that has been freed, only wastes a prefetch.
Upcoming follower_of(const PackedWeight& weight) {
  constexpr size_t kSlots = 4093;
  thread_local std::vector<Upcoming> followers(kSlots);
  thread_local size_t last = 0;
  followers[last] = {static_cast<const char*>(weight.data), weight.bytes()};
  last = reinterpret_cast<uintptr_t>(weight.data) % kSlots;
  return followers[last];
}

// Calls `finish(block, its first row, its panel)` on every block of the product.
void multiply(const ThreadPool& pool, const Product& product,
              Callback<Block&, Index, Index> finish) {
  Matrix<const Bf16> x = product.x;
  if (x.rows == 0) return;
  Index panels = product.weight.panels;
  Index block_rows = round_up(even_share(x.rows, kBlockRows), kTileRows);
  RoundedRows left(pool, product.rows(), product.weight);
  auto compute = [&](Index item) {
    Index first_row = item / panels * block_rows, panel = item % panels;
    LeftRows rows = left.part(first_row, std::min(block_rows, x.rows - first_row));
    Block block(rows, product.weight, panel, panel + 1);
    finish(block, first_row, panel);
  };
  parallel_for(pool, ceil_div(x.rows, block_rows) * panels, compute, follower_of(product.weight));
}

void embed_grouped(const PackedWeight& weight, Index id, float* out, Index width) {
  GroupedPanel panel = weight.grouped(id / kPanelColumns);
  Bf16 decoded[kMostCodesInWord / 2][kPanelColumns][2];
  for (Index start = 0; start < width; start += kMostCodesInWord) {
    Index size = std::min<Index>(kMostCodesInWord, width - start);
    panel.decode(start, size, decoded[0][0]);
    for (Index i = 0; i < size; ++i) {
      out[start + i] = to_float(decoded[i / 2][id % kPanelColumns][i % 2]) * weight.scales[id];
    }
  }
}

}  // namespace

void linear(const ThreadPool& pool, const Product& product, const std::vector<Matrix<Bf16>>& outs) {
  LowRankChange change(pool, product.rows(), product.low_rank);
  multiply(pool, product, [&](Block& block, Index first_row, Index panel) {
    Index matrix = 0, column = panel * kPanelColumns;
    while (column >= outs[matrix].columns) {
      column -= round_up(outs[matrix++].columns, kPanelColumns);
    }
    change.add_to(block, first_row, panel, {matrix, matrix});
    block.store_to(outs[matrix].from(first_row), column);
  });
}

void gated_linear(const ThreadPool& pool, const Product& product, Activation activation,
                  Matrix<Bf16> out) {
  LowRankChange change(pool, product.rows(), product.low_rank);
  multiply(pool, product, [&](Block& block, Index first_row, Index panel) {
    change.add_to(block, first_row, panel, {0, 1});
    block.store_gated_to(out.from(first_row), panel * kHalfPanel, activation);
  });
}

void add_linear(const ThreadPool& pool, const Product& product, Matrix<float> residual) {
  LowRankChange change(pool, product.rows(), product.low_rank);
  multiply(pool, product, [&](Block& block, Index first_row, Index panel) {
    change.add_to(block, first_row, panel, {0, 0});
    block.add_to(residual.from(first_row), panel * kPanelColumns);
  });
}

void logits(const ThreadPool& pool, const Product& product, Matrix<float> out) {
  multiply(pool, product, [&](Block& block, Index first_row, Index panel) {
    block.store_to(out.from(first_row), panel * kPanelColumns);
  });
}

void embed(const ThreadPool& pool, const int32_t* ids, PackedWeight weight, Matrix<float> out) {
  parallel_rows(pool, out.rows, out.columns * kLineElements / 2, [&](Index row) {
    Index id = std::clamp<Index>(ids[row], 0, weight.panels * kPanelColumns - 1);
    auto gather = [&](auto element, auto value_of) {
      auto* column = weight.panel<decltype(element)>(id / kPanelColumns) + id % kPanelColumns * 2;
      for (Index i = 0; i < out.columns; ++i) {
        out[row][i] = value_of(column[round_down(i, 2) * kPanelColumns + i % 2]);
      }
    };
    if (weight.groups) return embed_grouped(weight, id, out[row], out.columns);
    if (!weight.scales) return gather(Bf16{}, [](Bf16 x) { return to_float(x); });
    gather(int8_t{}, [scale = weight.scales[id]](int8_t code) { return code * scale; });
  });
}

}  // namespace jaxserve
