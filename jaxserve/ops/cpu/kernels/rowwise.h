// The cheap layers between the products. Each computes `x.rows` rows.
#pragma once

#include "parallel.h"

namespace jaxserve {

void rms_norm(const ThreadPool&, Matrix<const float> x, const Bf16* scale, float offset,
              float epsilon, Matrix<Bf16> out);

// A row of `x` is whole heads, each at least twice as wide as `cos`. T is Bf16 or float.
template <class T>
void rotate(const ThreadPool&, Matrix<const T> x, Matrix<const float> cos, Matrix<const float> sin,
            Index head_dim, Matrix<T> out);

}  // namespace jaxserve
