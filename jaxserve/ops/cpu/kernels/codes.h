// Values of one byte. Each is exact in bfloat16, so products decode them and use the usual tile.
#pragma once

#include "vectors.h"

namespace jaxserve {

// The codes are in the low byte of each lane, sign-extended.
ALWAYS_INLINE Floats value_of(Ints codes, int8_t) { return __builtin_convertvector(codes, Floats); }

// Two codes a lane become two bfloat16 a lane.
template <class Code>
ALWAYS_INLINE void decode_vector(const Code* from, Bf16* to) {
  Ints pairs = sign_extend(read<Shorts>(from));
  Floats first = value_of(Ints(Words(pairs) << 24) >> 24, Code{});
  write(to, Words(first) >> 16 | Words(value_of(pairs >> 8, Code{})));
}

template <class Code>
MagnitudeTable tabulate() {
  Code codes[kMagnitudes];
  Bf16 values[kMagnitudes];
  for (int i = 0; i < kMagnitudes; ++i) codes[i] = Code(i);
  for (int i = 0; i < kMagnitudes; i += 2 * kLanes) decode_vector(codes + i, values + i);
  MagnitudeTable table;
  for (int i = 0; i < kMagnitudes; ++i) table.low[i] = values[i], table.high[i] = values[i] >> 8;
  return table;
}

// `size` is whole cache lines, and `on_line()` is called for each.
template <class Code, class OnLine>
ALWAYS_INLINE void decode(const Code* from, Index size, Bf16* to, OnLine on_line) {
  if constexpr (kHasByteLookup) {
    static const MagnitudeTable shared = tabulate<Code>();
    const MagnitudeTable table = shared;  // A copy can stay in registers.
    for (Index i = 0; i < size; i += kLineBytes) on_line(), look_up_line(from + i, table, to + i);
  } else {
    for (Index line = 0; line < size; line += kLineBytes) {
      on_line();
      UNROLLED for (int i = 0; i < kLineBytes; i += 2 * kLanes) {
        decode_vector(from + line + i, to + line + i);
      }
    }
  }
}

}  // namespace jaxserve
