// The products of a mixture of experts, whose routing is given.
#pragma once

#include "block.h"
#include "parallel.h"

namespace jaxserve {

struct Mixture {
  Matrix<const Bf16> x;
  Matrix<const int32_t> experts;  // Each token's.
  Matrix<const float> weights;
  PackedWeight gate_up, down;  // The first expert's. The others' panels and scales follow.
  Index num_experts;
  Activation activation;
};

// Computes `x.rows` rows.
void add_experts(const ThreadPool&, const Mixture&, Matrix<float> residual);

}  // namespace jaxserve
