// A mixture of experts, routing included.
#pragma once

#include "block.h"
#include "parallel.h"

namespace jaxserve {

struct Mixture {
  Matrix<const Bf16> x;
  Matrix<const float> router_logits;
  PackedWeight gate_up, down;  // The first expert's. The others' panels and scales follow.
  Index top_k;
  bool renormalize;
};

// Computes `x.rows` rows.
void add_experts(const ThreadPool&, const Mixture&, Matrix<float> residual);

}  // namespace jaxserve
