// Small types and helpers that every kernel uses.
#pragma once

#include <cstdint>
#include <cstring>

#define ALWAYS_INLINE inline __attribute__((always_inline))
// Keeps a hot loop from sharing its registers with the code around it.
#define NEVER_INLINE __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace jaxserve {

using Index = int64_t;
using Bf16 = uint16_t;  // The top half of a float32.

constexpr int kLineBytes = 64, kLineElements = kLineBytes / sizeof(Bf16);
constexpr int kTileRows = 6;  // The most that a product keeps in registers.

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
constexpr Index round_down(Index a, Index b) { return a / b * b; }
// The size that cuts `total` into the fewest and most even shares of at most `limit`.
constexpr Index even_share(Index total, Index limit) {
  return total <= limit ? total : ceil_div(total, ceil_div(total, limit));
}

template <class To, class From>
ALWAYS_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float to_float(Bf16 x) { return bit_cast<float>(uint32_t{x} << 16); }

// Into the second-level cache. An address outside any buffer is harmless.
ALWAYS_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// A dense row-major view.
template <class T>
struct Matrix {
  T* data;
  Index rows, columns;

  T* operator[](Index row) const { return data + row * columns; }
  Matrix from(Index row) const { return {(*this)[row], rows - row, columns}; }
};

// Borrows a callable. Unlike std::function, it never allocates.
template <class... Args>
class Callback {
 public:
  template <class F>
  Callback(const F& f)
      : target_(&f),
        call_([](const void* f, Args... args) { (*static_cast<const F*>(f))(args...); }) {}

  void operator()(Args... args) const { call_(target_, args...); }

 private:
  const void* target_;
  void (*call_)(const void*, Args...);
};

}  // namespace jaxserve
