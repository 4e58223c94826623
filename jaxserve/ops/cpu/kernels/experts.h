// The products of a mixture of experts, whose routing is given.
#pragma once

#include "low_rank.h"

namespace jaxserve {

struct Mixture {
  Matrix<const Bf16> x;
  Matrix<const int32_t> experts;  // Each token's.
  Matrix<const float> weights;
  PackedWeight gate_up, down;  // The first expert's. The others' panels and scales follow.
  Index num_experts;
  Activation activation;
  Matrix<const Bf16> gate_biases = {}, up_biases = {};  // A row for each expert, or null.
  // Their `row_slots` are by token, and their factors by slot and then by expert.
  LowRank gate_up_change = {}, down_change = {};
};

// Computes `x.rows` rows.
void add_experts(const ThreadPool&, const Mixture&, Matrix<float> residual);

}  // namespace jaxserve
