#include "four_bits.h"

#include <algorithm>

#include "entries.h"

namespace jaxserve {
namespace {

constexpr int kPairs = kRunInputs / 2, kPairVectors = kPairs / kLanes;
constexpr Index kPassRows = 48;  // Their sums and runs stay in the first-level cache.
constexpr Index kWordsAhead = 16 * kPanelColumns, kGroupsAhead = 4;

// A checkpoint's weights must give their own output. So a second run holds what the first one
// rounded off, and the two miss an input by under 2^-14 of the run's largest.
constexpr int terms_for(Code code) { return code == Code::kCompact4 ? 1 : 2; }

// How many inputs are summed under one entry.
constexpr int span_of(Code code) { return code == Code::kFp4 ? kRunInputs / 2 : kRunInputs; }

bool multiplies_as_integers(const PackedWeight& weight) {
  const GroupedPanel& panel = weight.first_grouped;
  return ByteSums::kIsFast && weight.groups && codes_in_word(panel.code) == 8 &&
         weight.inputs % kRunInputs == 0 && panel.group_size > 0 &&
         panel.group_size % span_of(panel.code) == 0;
}

ALWAYS_INLINE Floats every_other(const float* from) {
  Floats values = {};
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) values[lane] = from[2 * lane];
  return values;
}

void round_run(const Bf16* inputs, const float* balance, int terms, Run* runs) {
  Floats values[2][kPairVectors];
  Ints peaks = {};  // Compared as bits, so that a NaN wins and reaches the sums.
  for (int v = 0; v < kPairVectors; ++v) {
    Words pairs = read<Words>(inputs + 2 * v * kLanes);
    values[0][v] = Floats(pairs << 16), values[1][v] = Floats(pairs & 0xFFFF0000);
    if (balance) {
      const float* own = balance + 2 * v * kLanes;
      for (int side = 0; side < 2; ++side) values[side][v] *= every_other(own + side);
    }
    for (auto& side : values) peaks = maximum(peaks, Ints(side[v]) & 0x7FFFFFFF);
  }
  int32_t peak = bit_cast<int32_t>(1e-30f);  // Or one over the step could overflow.
  for (int lane = 0; lane < kLanes; ++lane) peak = std::max(peak, peaks[lane]);

  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  float step = bit_cast<float>(peak) / 127;
  for (Run* run = runs; run < runs + terms; ++run, step /= 128) {
    for (int side = 0; side < 2; ++side) {
      for (int v = 0; v < kPairVectors; ++v) {
        Floats rounded = values[side][v] * (1 / step) + kRounder;
        write(run->codes[side] + v * kLanes, __builtin_convertvector(Ints(rounded), Bytes));
        values[side][v] -= (rounded - kRounder) * step;
      }
    }
    int totals[2] = {};
    for (int i = 0; i < kPairs; ++i) totals[2 * i / kPairs] += run->codes[0][i] + run->codes[1][i];
    run->step = step, run->total = (totals[0] + totals[1]) * step;
    for (int half = 0; half < 2; ++half) run->half_totals[half] = totals[half] * step;
  }
}

// A span of inputs for a vector of columns, in registers. A weight is `byte * scale + offset`.
template <Code C>
struct Weights {
  static constexpr int kWords = span_of(C) / 8;

  Words bytes[2][kWords];
  Floats scale, offset;

  ALWAYS_INLINE Weights(const uint32_t* words, const char* entries) {
    UNROLLED for (int i = 0; i < kWords; ++i) {
      Words both = read<Words>(words + i * kPanelColumns);
      bytes[0][i] = unsigned_values(both), bytes[1][i] = unsigned_values(both >> 4);
    }
    Entries<C> entry(entries);
    scale = C == Code::kFp4 ? entry.scale / 2 : entry.scale;
    offset = scale * (C == Code::kFp4 ? splat(-12) : -entry.zero);
  }

  static ALWAYS_INLINE Words unsigned_values(Words codes) {
    // Twice e2m1's values are integers from -12 to 12.
    static constexpr uint8_t kFp4[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return C == Code::kFp4 ? look_up_nibbles(codes & 0x0F0F0F0F, kFp4) : codes & 0x0F0F0F0F;
  }

  ALWAYS_INLINE Floats add_product(Floats sum, const Run& run, int half) const {
    ByteSums products;
    UNROLLED for (int side = 0; side < 2; ++side) {
      UNROLLED for (int i = 0; i < kWords; ++i) {
        products.add(bytes[side][i], run.codes[side] + 4 * (half * kWords + i));
      }
    }
    float total = span_of(C) == kRunInputs ? run.total : run.half_totals[half];
    sum = multiply_add(offset, splat(total), sum);
    return multiply_add(__builtin_convertvector(products.total(), Floats), scale * run.step, sum);
  }
};

template <Code C>
NEVER_INLINE void multiply_pass(const Run* runs, Index run_stride, Index rows, GroupedPanel panel,
                                Index inputs, float* sums) {
  constexpr int kTerms = terms_for(C), kSpan = span_of(C);
  constexpr Index kGroupBytes = kPanelColumns * entry_bytes(C);
  for (Index input = 0; input < inputs; input += kSpan) {
    const uint32_t* words = panel.words + input / 8 * kPanelColumns;
    const char* entries = panel.entries + panel.index[input] * kGroupBytes;
    const Run* first_run = runs + input / kRunInputs * run_stride;
    int half = input % kRunInputs / kSpan;
    for (Index i = 0; i < rows * kTerms; ++i) prefetch(first_run + run_stride + i);
    for (Index i = 0; i < kGroupBytes; i += kLineBytes) {
      prefetch(entries + kGroupsAhead * kGroupBytes + i);
    }
    for (int column = 0; column < kPanelColumns; column += kLanes) {
      for (int i = 0; i < kSpan / 8 * kLanes; i += kLineBytes / sizeof *words) {
        prefetch(words + kWordsAhead + kSpan / 8 * column + i);
      }
      const Weights<C> weights(words + column, entries + column * entry_bytes(C));
      const Run* run = first_run;
      for (float* at = sums + column; at < sums + rows * kPanelColumns; at += kPanelColumns) {
        Floats sum = load(at);
        UNROLLED for (int i = 0; i < kTerms; ++i) sum = weights.add_product(sum, *run++, half);
        store(at, sum);
      }
    }
  }
}

template <Code C>
void multiply_as(const LeftRows& x, const GroupedPanel& panel, Index inputs, float* sums) {
  Index pass_rows = even_share(x.count, kPassRows);
  for (Index first = 0; first < x.count; first += pass_rows) {
    multiply_pass<C>(x.runs + first * terms_for(C), x.run_stride,
                     std::min(pass_rows, x.count - first), panel, inputs,
                     sums + first * kPanelColumns);
  }
}

}  // namespace

RoundedRows::RoundedRows(const ThreadPool& pool, const LeftRows& x, const PackedWeight& weight,
                         const int32_t* matrices)
    : rows_(x) {
  if (!multiplies_as_integers(weight)) return;
  terms_ = terms_for(weight.first_grouped.code);
  Index count = weight.inputs / kRunInputs, stride = x.count * terms_;
  runs_.reset(new Run[count * stride]);
  rows_.runs = runs_.get(), rows_.run_stride = stride;
  parallel_rows(pool, count, stride * kRunInputs, [&](Index run) {
    for (Index row = 0; row < x.count; ++row) {
      Index input = run * kRunInputs, matrix = matrices ? matrices[row] : 0;
      const float* balance = weight.first_grouped.balance;
      if (balance) balance += matrix * weight.inputs + input;
      round_run(x[row] + input, balance, terms_, &runs_[run * stride + row * terms_]);
    }
  });
}

LeftRows RoundedRows::part(Index first, Index count) const {
  LeftRows part = rows_;
  part.count = count;
  part.runs += first * terms_;
  if (part.picks) {
    part.picks += first;
  } else {
    part.data += first * part.stride;
  }
  return part;
}

void multiply_runs(const LeftRows& x, const GroupedPanel& panel, Index inputs, float* sums) {
  std::fill_n(sums, x.count * kPanelColumns, 0);
  if (panel.code == Code::kCompact4) multiply_as<Code::kCompact4>(x, panel, inputs, sums);
  if (panel.code == Code::kUint4) multiply_as<Code::kUint4>(x, panel, inputs, sums);
  if (panel.code == Code::kFp4) multiply_as<Code::kFp4>(x, panel, inputs, sums);
}

}  // namespace jaxserve
