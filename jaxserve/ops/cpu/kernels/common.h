// Small types and helpers that every kernel uses.
#pragma once

#include <cstdint>
#include <cstring>

#define ALWAYS_INLINE inline __attribute__((always_inline))
// Keeps a hot loop from sharing its registers with the code around it.
#define NEVER_INLINE __attribute__((noinline))

namespace jaxserve {

using Index = int64_t;
using Bf16 = uint16_t;  // The top half of a float32.

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
constexpr Index round_down(Index a, Index b) { return a / b * b; }

template <class To, class From>
ALWAYS_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float to_float(Bf16 x) { return bit_cast<float>(uint32_t{x} << 16); }

// A dense row-major view.
template <class T>
struct Matrix {
  T* data;
  Index rows, columns;

  T* operator[](Index row) const { return data + row * columns; }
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
