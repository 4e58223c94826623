// From one row of logits to a token.
#pragma once

#include "common.h"

namespace jaxserve {

struct Logits {
  const float* data;
  Index size;
};

float cutoff(Logits, float temperature, float min_p, Index top_k, float top_p);
int32_t draw(Logits, float temperature, float cutoff, const uint32_t key[2]);
float log_normalizer(Logits);

}  // namespace jaxserve
