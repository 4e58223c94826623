// Values of one byte. Each is exact in bfloat16, so products decode them and use the usual tile.
#pragma once

#include "vectors.h"

namespace jaxserve {

enum class Fp8 : uint8_t {};  // float8_e4m3fn: a sign, 4 bits of exponent and 3 of fraction.

constexpr float kFp8Largest = 448, kFp8LeastNormal = 0x1p-6f, kFp8Step = 0x1p-9f;
constexpr int kFp8NaN = 0x7F;
// A normal magnitude is a float32's bits less this many, with a bias that is this much lower.
constexpr int kFp8DroppedBits = 20, kFp8Rebias = (127 - 7) << 3;

ALWAYS_INLINE Floats magnitude_of(Floats x) { return Floats(Words(x) & 0x7FFFFFFF); }

// To nearest, ties to even: the addition leaves the integer in the low bits.
ALWAYS_INLINE Words low_byte_rounded(Floats x) { return Words(x + 0x1.8p23f) & 0xFF; }

// The two roundings of ops/quantize.py. Each fills `codes` up to a whole vector.

// Returns the scale.
inline float to_int8(const Bf16* from, Index size, int8_t* codes) {
  Floats largest = {};
  Mask has_nan = {};
  for_vectors(size, [&](Index i, int count) {
    Floats x = load(from + i, count);
    largest = maximum(largest, magnitude_of(x));
    has_nan |= x != x;
  });
  float scale = any(has_nan) ? kNaN : max_of(largest) / 127, step = scale > 0 ? scale : 1;
  for_vectors(size, [&](Index i, int count) {
    Words code = low_byte_rounded(load(from + i, count) / step);
    write(codes + i, __builtin_convertvector(code, Bytes));
  });
  return scale;
}

inline void to_fp8(const Bf16* from, Index size, Fp8* codes) {
  for_vectors(size, [&](Index i, int count) {
    Floats x = load(from + i, count), clipped = minimum(magnitude_of(x), splat(kFp8Largest));
    Words bits = Words(clipped), is_odd = bits >> kFp8DroppedBits & 1;
    Words normal = (bits + (1 << (kFp8DroppedBits - 1)) - 1 + is_odd) >> kFp8DroppedBits;
    Words code =
        clipped < kFp8LeastNormal ? low_byte_rounded(clipped / kFp8Step) : normal - kFp8Rebias;
    code = (x == x ? code : Words{} + kFp8NaN) | (Words(x) >> 24 & 0x80);
    write(codes + i, __builtin_convertvector(code, Bytes));
  });
}

// The codes are in the low byte of each lane, sign-extended.
ALWAYS_INLINE Floats value_of(Ints codes, int8_t) { return __builtin_convertvector(codes, Floats); }

ALWAYS_INLINE Floats value_of(Ints codes, Fp8) {
  Ints code = codes & 0x7F;
  Floats normal = Floats((code + kFp8Rebias) << kFp8DroppedBits);
  Floats value = code < 8 ? __builtin_convertvector(code, Floats) * kFp8Step : normal;
  value = code == kFp8NaN ? splat(kNaN) : value;
  return Floats(Words(value) | (Words(codes) & 0x80000000));
}

// From codes to bfloat16. A local one keeps its table in registers.
template <class Code>
class Decoder {
 public:
  ALWAYS_INLINE Decoder() {
    if constexpr (kHasByteLookup) {
      static const MagnitudeTable shared = tabulate();
      table_ = shared;
    }
  }

  template <int Size>
  ALWAYS_INLINE void decode(const Code* from, Bf16* to) const {
    if constexpr (kHasByteLookup) {
      static_assert(Size % kLineBytes == 0);
      UNROLLED for (int i = 0; i < Size; i += kLineBytes) look_up_line(from + i, table_, to + i);
    } else {
      UNROLLED for (int i = 0; i < Size; i += 2 * kLanes) compute(from + i, to + i);
    }
  }

  // `size` is whole cache lines, and the prefetcher takes a step for each.
  template <class Prefetcher>
  ALWAYS_INLINE void decode_lines(const Code* from, Index size, Bf16* to,
                                  Prefetcher& prefetcher) const {
    for (Index i = 0; i < size; i += kLineBytes) {
      prefetcher.template advance<1>();
      decode<kLineBytes>(from + i, to + i);
    }
  }

 private:
  // Two codes a lane become two bfloat16 a lane.
  static ALWAYS_INLINE void compute(const Code* from, Bf16* to) {
    Ints pairs = sign_extend(read<Shorts>(from));
    Floats first = value_of(Ints(Words(pairs) << 24) >> 24, Code{});
    write(to, Words(first) >> 16 | Words(value_of(pairs >> 8, Code{})));
  }

  static NEVER_INLINE MagnitudeTable tabulate() {
    Code codes[kMagnitudes];
    Bf16 values[kMagnitudes];
    for (int i = 0; i < kMagnitudes; ++i) codes[i] = Code(i);
    for (int i = 0; i < kMagnitudes; i += 2 * kLanes) compute(codes + i, values + i);
    MagnitudeTable table;
    for (int i = 0; i < kMagnitudes; ++i) table.low[i] = values[i], table.high[i] = values[i] >> 8;
    return table;
  }

  MagnitudeTable table_;
};

}  // namespace jaxserve
