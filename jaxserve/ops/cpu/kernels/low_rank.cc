#include "low_rank.h"

#include "vectors.h"

namespace jaxserve {
namespace {

constexpr Index kGroupRows = 48;

}  // namespace

bool LowRank::has_slots_of(Index rows, Index num_experts) const {
  auto is_known = [&](Index slot) { return -1 <= slot && slot < slots / num_experts; };
  return !row_slots || std::all_of(row_slots, row_slots + rows, is_known);
}

LowRankChange::LowRankChange(const ThreadPool& pool, const LeftRows& x, const LowRank& factors)
    : factors_(factors) {
  if (!factors.row_slots) return;
  by_slot_ = Grouping(factors.row_slots, x.count, factors.slots, kGroupRows);
  narrow_.reset(new Bf16[by_slot_.members.size() * narrow().columns]);

  Index strips = factors.strips, items = by_slot_.groups.size() * strips;
  auto strip_of = [&](Index item) {
    Index slot = by_slot_.groups[item / strips].key;
    return factors.shrink + (slot * strips + item % strips) * x.stride * kStripColumns;
  };
  parallel_for(pool, items, [&](Index item) {
    const Group& group = by_slot_.groups[item / strips];
    alignas(64) float sums[kGroupRows][kStripColumns];
    int32_t picks[kGroupRows];
    for (Index row = 0; row < group.size; ++row) {
      int32_t member = by_slot_.members[group.first + row];
      picks[row] = x.picks ? x.picks[member] : member;
    }
    multiply_panel<kStripColumns>({x.data, x.stride, group.size, picks}, strip_of(item), x.stride,
                                  strip_of(std::min(item + 1, items - 1)), sums[0]);
    for (Index row = 0; row < group.size; ++row) {
      Bf16* to = narrow()[group.first + row] + item % strips * kStripColumns;
      for (int i = 0; i < kStripColumns; i += kLanes) store(to + i, load(sums[row] + i));
    }
  });
}

void LowRankChange::add_to(Block& block, Index first_row, Index panel,
                           const Index (&matrices)[2]) const {
  const int32_t* members = by_slot_.members.data();
  Index rank = factors_.rank, half_size = rank * kHalfPanel;
  for (const Group& group : by_slot_.groups) {
    const int32_t *rows = members + group.first, *end = rows + group.size;
    if (*rows < first_row) rows = std::lower_bound(rows, end, first_row);
    if (Index past = first_row + block.rows(); end[-1] >= past) {
      end = std::lower_bound(rows, end, past);
    }
    if (rows == end) continue;

    const Bf16* expand = factors_.expand + (group.key * factors_.panels + panel) * 2 * half_size;
    for (int half = 0; half < 2; ++half, expand += half_size) {
      LeftRows left{narrow()[rows - members] + matrices[half] * rank, narrow().columns, end - rows};
      alignas(64) float changes[kGroupRows][kHalfPanel];
      multiply_panel<kHalfPanel>(left, expand, rank, expand + 2 * half_size, changes[0]);
      for (Index row = 0; row < left.count; ++row) {
        float* sums = block[rows[row] - first_row] + half * kHalfPanel;
        UNROLLED for (int i = 0; i < kHalfPanel; i += kLanes) {
          store(sums + i, load(sums + i) + load(changes[row] + i));
        }
      }
    }
  }
}

}  // namespace jaxserve
