// All that depends on the instruction set. The rest is written in the compiler's vector types.
#pragma once

#if defined(__AVX__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <type_traits>

#include "common.h"

namespace jaxserve {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Mask = Ints;  // What a comparison gives.
using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));
using Bf16s = Bf16 __attribute__((vector_size(2 * kLanes)));

template <class T>
ALWAYS_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
ALWAYS_INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

ALWAYS_INLINE Floats splat(float x) { return x - Floats{}; }

// The build forbids the compiler to fuse on its own, as it might in one tile shape and not another.
ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__) && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

ALWAYS_INLINE bool any(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(mask));
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

ALWAYS_INLINE Floats widen(Bf16s x) {
#if defined(__AVX512F__)
  return Floats(Words(_mm512_cvtepu16_epi32(__m256i(x))) << 16);
#elif defined(__AVX2__)
  return Floats(Words(_mm256_cvtepu16_epi32(__m128i(x))) << 16);
#else
  return Floats(__builtin_convertvector(x, Words) << 16);
#endif
}

ALWAYS_INLINE Ints sign_extend(Shorts x) {
#if defined(__AVX512F__)
  return Ints(_mm512_cvtepi16_epi32(__m256i(x)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi16_epi32(__m128i(x)));
#else
  return __builtin_convertvector(x, Ints);
#endif
}

ALWAYS_INLINE Ints zero_extend(Bytes x) {
#if defined(__AVX512F__)
  return Ints(_mm512_cvtepu8_epi32(__m128i(x)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(&x))));
#else
  return __builtin_convertvector(x, Ints);
#endif
}

// Each byte, which is under 16, as an index into `table`.
ALWAYS_INLINE Words look_up_nibbles(Words bytes, const uint8_t* table) {
#if defined(__AVX512BW__)
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), __m512i(bytes)));
#elif defined(__AVX2__) && !defined(__AVX512F__)
  __m256i twice = _mm256_broadcastsi128_si256(read<__m128i>(table));
  return Words(_mm256_shuffle_epi8(twice, __m256i(bytes)));
#else
  Words values = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int bit = 0; bit < 32; bit += 8) values[lane] |= table[bytes[lane] >> bit & 15] << bit;
  }
  return values;
#endif
}

// Adds up the products of each lane's four unsigned bytes with four signed ones that all lanes
// share. Those of a lane's first two bytes must sum to 16 bits, and so must the others.
class ByteSums {
 public:
#if defined(__AVX512VNNI__)
  static constexpr bool kIsFast = true;
  ALWAYS_INLINE void add(Words own, const int8_t* shared) {
    __m512i others = _mm512_set1_epi32(read<int32_t>(shared));
    sums_ = Ints(_mm512_dpbusd_epi32(__m512i(sums_), __m512i(own), others));
  }
  ALWAYS_INLINE Ints total() const { return sums_; }
#elif defined(__AVX512BW__)
  static constexpr bool kIsFast = true;
  ALWAYS_INLINE void add(Words own, const int8_t* shared) {
    __m512i pairs = _mm512_maddubs_epi16(__m512i(own), _mm512_set1_epi32(read<int32_t>(shared)));
    sums_ = Ints(_mm512_add_epi16(__m512i(sums_), pairs));
  }
  ALWAYS_INLINE Ints total() const {
    return Ints(_mm512_madd_epi16(__m512i(sums_), _mm512_set1_epi16(1)));
  }
#elif defined(__AVX2__) && !defined(__AVX512F__)
  static constexpr bool kIsFast = true;
  ALWAYS_INLINE void add(Words own, const int8_t* shared) {
    __m256i pairs = _mm256_maddubs_epi16(__m256i(own), _mm256_set1_epi32(read<int32_t>(shared)));
    sums_ = Ints(_mm256_add_epi16(__m256i(sums_), pairs));
    asm volatile("" : "+x"(sums_));  // In order, or GCC runs out of registers.
  }
  ALWAYS_INLINE Ints total() const {
    return Ints(_mm256_madd_epi16(__m256i(sums_), _mm256_set1_epi16(1)));
  }
#else
  static constexpr bool kIsFast = false;
  ALWAYS_INLINE void add(Words own, const int8_t* shared) {
    for (int i = 0; i < 4; ++i) sums_ += Ints(own >> 8 * i & 0xFF) * int32_t{shared[i]};
  }
  ALWAYS_INLINE Ints total() const { return sums_; }
#endif

 private:
  Ints sums_ = {};
};

// The two bytes of the bfloat16 that each non-negative one-byte code stands for.
constexpr int kMagnitudes = 128;
struct alignas(64) MagnitudeTable {
  uint8_t low[kMagnitudes], high[kMagnitudes];
};

// Decodes a cache line. A code is its sign and magnitude, or in two's complement if it is int8_t.
template <class Code>
ALWAYS_INLINE void look_up_line(const Code* from, const MagnitudeTable&, Bf16* to);

#if defined(__AVX512VBMI__)

constexpr bool kHasByteLookup = true;

template <class Code>
ALWAYS_INLINE void look_up_line(const Code* from, const MagnitudeTable& table, Bf16* to) {
  // Unpacking works within 16 bytes, and this order makes up for it.
  __m512i codes = _mm512_permutexvar_epi64(__m512i{0, 4, 1, 5, 2, 6, 3, 7}, read<__m512i>(from));
  __m512i index = std::is_same_v<Code, int8_t> ? _mm512_abs_epi8(codes) : codes;
  auto look_up = [&](const uint8_t* bytes) {
    return _mm512_permutex2var_epi8(read<__m512i>(bytes), index, read<__m512i>(bytes + 64));
  };
  __m512i low = look_up(table.low), high = look_up(table.high) | (codes & _mm512_set1_epi8(-128));
  write(to, _mm512_unpacklo_epi8(low, high));
  write(to + kLineElements, _mm512_unpackhi_epi8(low, high));
}

#else

constexpr bool kHasByteLookup = false;

#endif

// Products take their right side as vectors of bfloat16 pairs, consecutive along the summed axis,
// and their left side as `Left` scalars. `add_product` covers a pair in `kPairSteps` steps.
// Where `Left` is float, the pairs may be int8 too.
#if defined(__AVX512BF16__)

using Left = Bf16;
constexpr int kPairSteps = 1;

ALWAYS_INLINE Words left_operand(const Left* pair, int) { return Words{} + read<uint32_t>(pair); }
ALWAYS_INLINE Words right_operand(const Bf16* pairs, int) { return read<Words>(pairs); }
ALWAYS_INLINE Floats add_product(Floats sum, Words left, Words right) {
  return _mm512_dpbf16_ps(sum, __m512bh(left), __m512bh(right));
}

ALWAYS_INLINE Bf16s narrow(Floats x) { return Bf16s(_mm512_cvtneps_pbh(x)); }

#else

using Left = float;
constexpr int kPairSteps = 2;

ALWAYS_INLINE Floats left_operand(const Left* pair, int step) { return splat(pair[step]); }
ALWAYS_INLINE Floats right_operand(const Bf16* pairs, int step) {
  return Floats(step == 0 ? read<Words>(pairs) << 16 : read<Words>(pairs) & 0xFFFF0000);
}
ALWAYS_INLINE Floats right_operand(const int8_t* pairs, int step) {
  Ints both = sign_extend(read<Shorts>(pairs));
  return __builtin_convertvector(step == 0 ? Ints(Words(both) << 24) >> 24 : both >> 8, Floats);
}
ALWAYS_INLINE Floats add_product(Floats sum, Floats left, Floats right) {
#if defined(__AVX2__) && defined(__FMA__) && !defined(__AVX512F__)
  // In place and in order. GCC would defer some products, and run out of the 16 registers.
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(left), "x"(right));
  return sum;
#else
  return multiply_add(left, right, sum);
#endif
}

// Rounds to nearest, ties to even.
ALWAYS_INLINE Bf16s narrow(Floats x) {
  Words bits = Words(x), rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(x == x ? rounded : Words{} + 0x7FC0, Bf16s);
}

#endif

}  // namespace jaxserve
