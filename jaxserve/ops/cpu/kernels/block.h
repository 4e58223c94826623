// A packed weight, and the unit of work in every product with one.
#pragma once

#include "panel.h"

namespace jaxserve {

constexpr int kPanelColumns = kGroupedColumns, kHalfPanel = kPanelColumns / 2;
constexpr Index kBlockRows = 192;

// `[panels][inputs / 2][kPanelColumns][2]`, padded with zeros. Each fused matrix starts a new
// panel. In a gated weight, a panel is half gate columns and half the matching up columns.
struct PackedWeight {
  const void* data;     // Words if there are groups, int8 if only scales, and else bfloat16.
  const float* scales;  // `[panels][kPanelColumns]`, or null.
  Index panels, inputs;
  GroupedPanel first_grouped = {};
  Index groups = 0;

  // Panels count on through a stack of matrices, each of which has its own index.
  GroupedPanel grouped(Index index) const {
    GroupedPanel own = first_grouped;
    own.words += index * ceil_div(inputs, codes_in_word(own.code)) * kPanelColumns;
    own.entries += index * groups * kPanelColumns * entry_bytes(own.code);
    Index first_input = index / panels * round_up(inputs, kMostCodesInWord);
    own.index += first_input;
    if (own.balance) own.balance += first_input;
    return own;
  }

  Index bytes() const {
    Index bits = groups ? 32 / codes_in_word(first_grouped.code) : scales ? 8 : 16;
    return panels * inputs * kPanelColumns * bits / 8;
  }

  template <class Element>
  const Element* panel(Index index) const {
    return static_cast<const Element*>(data) + index * inputs * kPanelColumns;
  }
};

struct Activation {
  enum Kind { kSilu, kGelu, kClamped, kRelu2 } kind;
  float alpha, limit;  // Of kClamped, which is `ClampedSwiGLU` in interface.py.
};

// The sums of up to kBlockRows rows against one panel.
class Block {
 public:
  // `next_panel` is the one that this thread is likely to want next.
  Block(const LeftRows& x, const PackedWeight&, Index panel, Index next_panel);

  Index rows() const { return rows_; }
  float* operator[](Index row) { return sums_[row]; }

  // Adds up to half a panel of values to every row, from column `first` on.
  void add_bias(const Bf16* bias, Index count, Index first);

  // Row 0 of `out` takes the block's first row, from column `first` on and as far as it reaches.
  template <class T>
  void store_to(Matrix<T> out, Index first) const;
  void store_gated_to(Matrix<Bf16> out, Index first, Activation) const;
  void store_squared_relu_to(Matrix<Bf16> out, Index first) const;
  void add_to(Matrix<float> out, Index first) const;

 private:
  template <class T, class Value>
  void write_rows(Matrix<T> out, Index first, Index width, Value) const;

  Index rows_;
  alignas(64) float sums_[kBlockRows][kPanelColumns];
};

}  // namespace jaxserve
