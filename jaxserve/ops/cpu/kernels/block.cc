#include "block.h"

#include <algorithm>

#include "four_bits.h"
#include "vectors.h"

namespace jaxserve {
namespace {

ALWAYS_INLINE Floats activate(Floats gate, Floats up, Activation activation) {
  if (activation.kind == Activation::kSilu) return times_sigmoid(gate, gate) * up;
  if (activation.kind == Activation::kGelu) {  // (1 + tanh(y)) / 2 is sigmoid(2 * y).
    return times_sigmoid(gate, 1.59576912f * (gate + 0.044715f * gate * gate * gate)) * up;
  }
  Floats limit = splat(activation.limit);
  gate = minimum(gate, limit);
  return times_sigmoid(gate, activation.alpha * gate) * (maximum(minimum(up, limit), -limit) + 1);
}

}  // namespace

Block::Block(const LeftRows& x, const PackedWeight& weight, Index panel, Index next_panel)
    : rows_(x.count) {
  auto multiply_as = [&](auto element) {
    using Element = decltype(element);
    multiply_panel<kPanelColumns>(x, weight.panel<Element>(panel), weight.inputs,
                                  weight.panel<Element>(next_panel), sums_[0]);
  };
  if (!weight.scales) {
    multiply_as(Bf16{});
    return;
  }
  const float* scales = weight.scales + panel * kPanelColumns;
  for (int i = 0; i < kPanelColumns; i += kLineBytes / sizeof *scales) prefetch(scales + i);
  if (x.runs) {
    multiply_runs(x, weight.grouped(panel), weight.inputs, sums_[0]);
  } else if (weight.groups) {
    multiply_panel(x, weight.grouped(panel), weight.inputs, sums_[0]);
  } else {
    multiply_as(int8_t{});
  }
  for (int i = 0; i < kPanelColumns; i += kLanes) {
    Floats scale = load(scales + i);
    for (Index row = 0; row < rows_; ++row) store(sums_[row] + i, load(sums_[row] + i) * scale);
  }
}

void Block::add_bias(const Bf16* bias, Index count, Index first) {
  for_vectors(std::min<Index>(count, kHalfPanel), [&](Index i, int lanes) {
    Floats values = load(bias + i, lanes);
    for (Index row = 0; row < rows_; ++row) {
      store(sums_[row] + first + i, load(sums_[row] + first + i) + values);
    }
  });
}

// Stores `value(sums, destination, count)` in up to `width` columns.
template <class T, class Value>
void Block::write_rows(Matrix<T> out, Index first, Index width, Value value) const {
  Index columns = std::min(width, out.columns - first);
  for (Index row = 0; row < rows_; ++row) {
    T* to = out[row] + first;
    for_vectors(columns, [&](Index i, int count) {
      store(to + i, value(sums_[row] + i, to + i, count), count);
    });
  }
}

template <class T>
void Block::store_to(Matrix<T> out, Index first) const {
  write_rows(out, first, kPanelColumns, [](const float* sums, T*, int) { return load(sums); });
}

template void Block::store_to(Matrix<Bf16>, Index) const;
template void Block::store_to(Matrix<float>, Index) const;

void Block::store_gated_to(Matrix<Bf16> out, Index first, Activation activation) const {
  write_rows(out, first, kHalfPanel, [=](const float* gate, Bf16*, int) {
    return activate(load(gate), load(gate + kHalfPanel), activation);
  });
}

void Block::store_squared_relu_to(Matrix<Bf16> out, Index first) const {
  write_rows(out, first, kPanelColumns, [](const float* sums, Bf16*, int) {
    Floats positive = maximum(load(sums), Floats{});
    return positive * positive;
  });
}

void Block::add_to(Matrix<float> out, Index first) const {
  write_rows(out, first, kPanelColumns, [](const float* sums, float* old, int count) {
    return load(old, count) + load(sums);
  });
}

}  // namespace jaxserve
