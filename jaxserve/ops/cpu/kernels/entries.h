// One group's entries for a vector of columns. A weight is `(its code's value - zero) * scale`.
#pragma once

#include "grouped.h"
#include "vectors.h"

namespace jaxserve {

template <Code C>
struct Entries {
  Floats scale, zero = {};

  ALWAYS_INLINE explicit Entries(const char* from) {
    if constexpr (C == Code::kFp4) {
      scale = widen(read<Bf16s>(from));
    } else if constexpr (C == Code::kFp8) {
      scale = read<Floats>(from);
    } else if constexpr (C == Code::kCompact4) {
      Ints entries = zero_extend(read<Bytes>(from));
      scale = Floats(((entries >> 2) << 19) + bit_cast<int32_t>(1.0f));
      zero = __builtin_convertvector((entries & 3) + 6, Floats);
    } else {
      Ints entries = read<Ints>(from);
      scale = Floats(entries & ~0xFF);
      zero = __builtin_convertvector(entries & 0xFF, Floats);
    }
  }
};

}  // namespace jaxserve
