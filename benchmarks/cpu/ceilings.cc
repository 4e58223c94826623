// The most that one core can read and multiply. Python runs these on every core at once.

#include <cstddef>
#include <cstdint>
#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif

// A vector wider than a register would go through the stack, and measure that instead.
typedef uint64_t Words __attribute__((vector_size(kBytes), aligned(8)));
typedef Words CacheLine[64 / kBytes];
typedef float Floats __attribute__((vector_size(kBytes)));

// Reads `bytes` as several streams side by side. The best number differs between CPUs.
extern "C" uint64_t read_memory(const CacheLine* data, size_t bytes, size_t streams) {
  const size_t length = bytes / sizeof(CacheLine) / streams;
  Words seen = {};
  for (size_t i = 0; i < length; ++i) {
    for (size_t stream = 0; stream < streams; ++stream) {
      __builtin_prefetch(data + stream * length + i + 64);
      for (int part = 0; part < 64 / kBytes; ++part) seen ^= data[stream * length + i][part];
    }
  }
  uint64_t result = 0;
  for (int lane = 0; lane < kBytes / 8; ++lane) result ^= seen[lane];
  return result;
}

// Returns the number of operations done, with the widest instruction that takes bfloat16.
extern "C" double multiply(size_t rounds) {
  constexpr int kChains = 14;  // Enough to hide the instruction's latency.
  static volatile float opaque = 0;
  const Floats factor = Floats{} + opaque;
  Floats sums[kChains];
  for (Floats& sum : sums) sum = Floats{} + opaque;
  for (size_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 16
    for (Floats& sum : sums) {
#if defined(__AVX512BF16__)
      sum = _mm512_dpbf16_ps(sum, (__m512bh)factor, (__m512bh)factor);
#else
      sum = sum * factor + factor;
#endif
    }
  }
  for (Floats& sum : sums) opaque = sum[0];
#if defined(__AVX512BF16__)
  return 2.0 * rounds * kChains * kBytes / 2;
#else
  return 2.0 * rounds * kChains * kBytes / 4;
#endif
}
