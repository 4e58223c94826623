// Products of activations with packed weights.
#pragma once

#include <vector>

#include "parallel.h"

namespace jaxserve {

constexpr int kPanelColumns = 64;

// `[panels][inputs / 2][kPanelColumns][2]`, padded with zeros. Each fused matrix starts a new
// panel. In a gated weight, a panel is half gate columns and half the matching up columns.
struct PackedWeight {
  const Bf16* data;
  Index panels, inputs;

  const Bf16* panel(Index index) const { return data + index * inputs * kPanelColumns; }
};

// All of these compute `x.rows` rows.
void linear(const ThreadPool&, Matrix<const Bf16> x, PackedWeight,
            const std::vector<Matrix<Bf16>>& outs);
void gated_linear(const ThreadPool&, Matrix<const Bf16> x, PackedWeight, Matrix<Bf16> out);
void add_linear(const ThreadPool&, Matrix<const Bf16> x, PackedWeight, Matrix<float> residual);
void logits(const ThreadPool&, Matrix<const Bf16> x, PackedWeight, Matrix<float> out);

// Ids are clamped, since those of padding rows may hold anything.
void embed(const ThreadPool&, const int32_t* ids, PackedWeight, Matrix<float> out);

}  // namespace jaxserve
