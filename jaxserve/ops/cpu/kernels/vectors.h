// Loads, stores, reductions and exponentials over simd.h.
#pragma once

#include <limits>

#include "simd.h"

namespace jaxserve {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;

// Lanes from `count` on are `fill`, and their memory isn't touched.
ALWAYS_INLINE Floats load(const float* from, int count = kLanes, float fill = 0) {
  if (count == kLanes) return read<Floats>(from);
  Floats x = splat(fill);
  std::memcpy(&x, from, count * sizeof *from);
  return x;
}

ALWAYS_INLINE Floats load(const Bf16* from, int count = kLanes) {
  Bf16s x = {};
  std::memcpy(&x, from, count * sizeof *from);
  return widen(x);
}

ALWAYS_INLINE void store(float* to, Floats x, int count = kLanes) {
  std::memcpy(to, &x, count * sizeof *to);
}

ALWAYS_INLINE void store(Bf16* to, Floats x, int count = kLanes) {
  Bf16s narrowed = narrow(x);
  std::memcpy(to, &narrowed, count * sizeof *to);
}

// Calls `visit(start, count)` over [0, size). All but the last count are a constant kLanes.
template <class Visit>
ALWAYS_INLINE void for_vectors(Index size, Visit visit) {
  Index start = 0;
  for (; start + kLanes <= size; start += kLanes) visit(start, kLanes);
  if (start < size) visit(start, int(size - start) % kLanes);
}

// These give `a` where either side is NaN.
constexpr auto maximum = [](auto a, auto b) { return b > a ? b : a; };
constexpr auto minimum = [](auto a, auto b) { return b < a ? b : a; };

template <int Lanes>
struct FloatVector {
  typedef float Type __attribute__((vector_size(4 * Lanes)));
};

// Combines the two halves of a vector until one lane is left.
template <class Vector, class Combine>
ALWAYS_INLINE float fold(Vector x, Combine combine) {
  if constexpr (sizeof x == 16) {
    return combine(combine(x[0], x[2]), combine(x[1], x[3]));
  } else {
    constexpr int kHalfLanes = sizeof x / sizeof(float) / 2;
    typename FloatVector<kHalfLanes>::Type low = {}, high = {};
#pragma GCC unroll 8
    for (int lane = 0; lane < kHalfLanes; ++lane)
      low[lane] = x[lane], high[lane] = x[kHalfLanes + lane];
    return fold(combine(low, high), combine);
  }
}

ALWAYS_INLINE float max_of(Floats x) { return fold(x, maximum); }
ALWAYS_INLINE float sum_of(Floats x) {
  return fold(x, [](auto a, auto b) { return a + b; });
}

// 2^x for x <= 127: exactly 1 at 0, and exactly 0 from -127 down. The relative error is 2e-7 at
// degree 6, and 6e-5 at degree 4, which is enough for a result that becomes bfloat16.
template <int Degree = 6>
ALWAYS_INLINE Floats power_of_two(Floats x) {
  constexpr float kTaylor[] = {
      1, kLn2, 0.240226507f, 5.55041087e-2f, 9.61812911e-3f, 1.33335581e-3f, 1.54035304e-4f};
  // Adding this rounds to an integer, and leaves its biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  x = maximum(x, splat(-127));
  Floats rounded = x + kRounder, fraction = x - (rounded - kRounder);
  Floats series = splat(kTaylor[Degree]);
#pragma GCC unroll 8
  for (int i = Degree - 1; i >= 0; --i) series = multiply_add(series, fraction, splat(kTaylor[i]));
  return series * Floats(Words(rounded) << 23);
}

ALWAYS_INLINE Floats times_sigmoid(Floats x, Floats z) {
  return x / (1 + power_of_two(minimum(z * -kLog2E, splat(127))));
}

}  // namespace jaxserve
