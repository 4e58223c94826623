#include "rowwise.h"

#include <cmath>

#include "vectors.h"

namespace jaxserve {

void rms_norm(const ThreadPool& pool, Matrix<const float> x, const Bf16* scale, float offset,
              float epsilon, Matrix<Bf16> out) {
  parallel_rows(pool, x.rows, x.columns, [&](Index row) {
    const float* from = x[row];
    Bf16* to = out[row];
    Floats squares = {};
    for_vectors(x.columns, [&](Index i, int count) {
      Floats values = load(from + i, count);
      squares = multiply_add(values, values, squares);
    });
    float factor = 1 / std::sqrt(sum_of(squares) / x.columns + epsilon);
    for_vectors(x.columns, [&](Index i, int count) {
      store(to + i, load(from + i, count) * factor * (offset + load(scale + i, count)), count);
    });
  });
}

template <class T>
void rotate(const ThreadPool& pool, Matrix<const T> x, Matrix<const float> cos,
            Matrix<const float> sin, Index head_dim, Matrix<T> out) {
  Index half = cos.columns;
  parallel_rows(pool, x.rows, x.columns, [&](Index row) {
    const T* from = x[row];
    T* to = out[row];
    if (2 * half < head_dim) std::memcpy(to, from, x.columns * sizeof *to);
    for_vectors(half, [&](Index start, int count) {
      Floats c = load(cos[row] + start, count), s = load(sin[row] + start, count);
      for (Index i = start; i < x.columns; i += head_dim) {
        Floats first = load(from + i, count), second = load(from + i + half, count);
        store(to + i, first * c - second * s, count);
        store(to + i + half, second * c + first * s, count);
      }
    });
  });
}

template void rotate(const ThreadPool&, Matrix<const Bf16>, Matrix<const float>,
                     Matrix<const float>, Index, Matrix<Bf16>);
template void rotate(const ThreadPool&, Matrix<const float>, Matrix<const float>,
                     Matrix<const float>, Index, Matrix<float>);

}  // namespace jaxserve
