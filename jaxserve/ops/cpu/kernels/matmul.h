// Products of activations with packed weights.
#pragma once

#include <vector>

#include "low_rank.h"

namespace jaxserve {

struct Product {
  Matrix<const Bf16> x;
  PackedWeight weight;
  LowRank low_rank;

  LeftRows rows() const { return {x.data, x.columns, x.rows}; }
};

// All of these compute `x.rows` rows.
void linear(const ThreadPool&, const Product&, const std::vector<Matrix<Bf16>>& outs);
void gated_linear(const ThreadPool&, const Product&, Activation, Matrix<Bf16> out);
void add_linear(const ThreadPool&, const Product&, Matrix<float> residual);
void logits(const ThreadPool&, const Product&, Matrix<float> out);

// Ids are clamped, since those of padding rows may hold anything.
void embed(const ThreadPool&, const int32_t* ids, PackedWeight, Matrix<float> out);

}  // namespace jaxserve
