// Weights of 4 or 8 bits with a scale for each group, as pallas_kernels/codes.py describes them.
#pragma once

#include "common.h"

namespace jaxserve {

enum class Code { kUint4, kUint8, kFp4, kFp8, kCompact4 };

constexpr int kGroupedColumns = 64, kMostCodesInWord = 8;

constexpr int codes_in_word(Code code) { return code == Code::kUint8 || code == Code::kFp8 ? 4 : 8; }
constexpr int entry_bytes(Code code) {
  return code == Code::kCompact4 ? 1 : code == Code::kFp4 ? sizeof(Bf16) : sizeof(float);
}

struct GroupedPanel {
  Code code;
  const uint32_t* words;  // `[inputs / codes_in_word][columns]`
  const char* entries;    // `[groups][columns]`
  const int32_t* index;   // Each input's group.
  Index group_size;       // Zero if a group's inputs aren't consecutive.
  const float* balance;   // Each input's factor, if the code is kCompact4.

  // Writes `[size / 2][columns][2]`. It starts at a whole word, and goes on to the end of one.
  void decode(Index start, Index size, Bf16* to) const;
};

}  // namespace jaxserve
