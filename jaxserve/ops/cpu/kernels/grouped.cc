#include "grouped.h"

#include <algorithm>

#include "entries.h"

namespace jaxserve {
namespace {

constexpr Index kWordsAhead = 16 * kGroupedColumns;

// From a code in the highest bits. A subnormal one is first read as if it were normal.
template <int ExponentBits, int FractionBits>
ALWAYS_INLINE Floats small_float(Words codes) {
  constexpr int kBias = (1 << (ExponentBits - 1)) - 1;
  constexpr uint32_t kMagnitude = ((1u << (ExponentBits + FractionBits)) - 1) << (23 - FractionBits);
  constexpr float kLeastNormal = 2.0f / (1 << kBias);
  Floats normal = Floats((codes >> (8 - ExponentBits) & kMagnitude) + ((127 - kBias) << 23));
  Floats magnitude = minimum(normal, multiply_add(normal, splat(2), splat(-kLeastNormal)));
  return Floats(Words(magnitude) | (codes & 0x80000000));
}

template <Code C>
ALWAYS_INLINE Entries<C> entries_of(const GroupedPanel& panel, Index input, int column) {
  Index at = Index{panel.index[input]} * kGroupedColumns + column;
  return Entries<C>(panel.entries + at * entry_bytes(C));
}

// The nth weight of each word.
template <Code C>
ALWAYS_INLINE Floats weights_of(Words words, int nth, Entries<C> entries) {
  constexpr int kBits = 32 / codes_in_word(C);
  Words at_top = words << (32 - kBits * (nth + 1));
  if constexpr (C == Code::kFp8) return small_float<4, 3>(at_top) * entries.scale;
  if constexpr (C == Code::kFp4) return small_float<2, 1>(at_top) * entries.scale;
  Ints codes = Ints(words >> kBits * nth & ((1 << kBits) - 1));
  return (__builtin_convertvector(codes, Floats) - entries.zero) * entries.scale;
}

template <Code C, bool IsOneGroup>
ALWAYS_INLINE void decode_words(const GroupedPanel& panel, Index input, Bf16* to) {
  const uint32_t* from = panel.words + input / codes_in_word(C) * kGroupedColumns;
  for (int column = 0; column < kGroupedColumns; column += kLanes) {
    prefetch(from + column + kWordsAhead);
    Words words = read<Words>(from + column);
    Entries<C> shared = entries_of<C>(panel, input, column);
    auto weight = [&](int nth) {  // Its high half is the nearest bfloat16.
      Entries<C> entries = IsOneGroup ? shared : entries_of<C>(panel, input + nth, column);
      if constexpr (C == Code::kCompact4) entries.scale *= panel.balance[input + nth];
      return Words(weights_of(words, nth, entries)) + 0x8000;
    };
    UNROLLED for (int nth = 0; nth < codes_in_word(C); nth += 2) {
      Words pairs = weight(nth) >> 16 | (weight(nth + 1) & 0xFFFF0000);
      write(to + nth * kGroupedColumns + 2 * column, pairs);
    }
  }
}

template <Code C>
NEVER_INLINE void decode_as(GroupedPanel panel, Index start, Index size, Bf16* to) {
  constexpr int kCodes = codes_in_word(C);
  for (Index input = start; input < start + size; input += kCodes, to += kCodes * kGroupedColumns) {
    const int32_t* index = panel.index + input;
    if (std::equal(index + 1, index + kCodes, index)) {
      decode_words<C, true>(panel, input, to);
    } else {
      decode_words<C, false>(panel, input, to);
    }
  }
}

}  // namespace

void GroupedPanel::decode(Index start, Index size, Bf16* to) const {
  switch (code) {
    case Code::kUint4: return decode_as<Code::kUint4>(*this, start, size, to);
    case Code::kUint8: return decode_as<Code::kUint8>(*this, start, size, to);
    case Code::kFp4: return decode_as<Code::kFp4>(*this, start, size, to);
    case Code::kFp8: return decode_as<Code::kFp8>(*this, start, size, to);
    case Code::kCompact4: return decode_as<Code::kCompact4>(*this, start, size, to);
  }
}

}  // namespace jaxserve
