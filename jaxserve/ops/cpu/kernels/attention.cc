// A row is one query head of one token. The rows that share a KV head pass over its keys together,
// a chunk at a time, each keeping a running softmax. Chunks start at fixed absolute positions and
// a hidden key adds exactly zero, so a row's result doesn't depend on the rows beside it.
#include "attention.h"

#include <memory>
#include <optional>
#include <vector>

#include "kv_chunk.h"
#include "tile.h"

namespace jaxserve {
namespace {

constexpr Index kItemRows = 48;
constexpr float kLowestPeak = -1e30f;  // Finite, so that subtracting it from -inf is no NaN.

Range visible_keys(const Attention& problem, Index position, Index kv_len) {
  return {problem.window ? std::max<Index>(position - problem.window + 1, 0) : 0,
          problem.causal ? position + 1 : kv_len};
}

// A unit of work: some rows of one request that share a KV head.
struct Item {
  Index request, kv_head, first_row, rows;
  Range blocks;  // Those that any of the rows sees. Others may have no page.

  const char* block(const Attention& problem, Index index) const {
    const KvPool& kv = problem.kv;
    const int32_t* pages = problem.page_table[request];
    if (kv.page_blocks == 1) return kv.block(pages[index], kv_head, 0);  // Division is slow.
    return kv.block(pages[index / kv.page_blocks], kv_head, index % kv.page_blocks);
  }
};

class ItemPass {
 public:
  ItemPass(const Attention& problem, const Item& item, const Item* next_item)
      : problem_(problem),
        item_(item),
        next_item_(next_item),
        dim_(problem.kv.padded_dim()),
        kv_len_(problem.kv_lens[item.request]),
        is_coded_(problem.kv.format != KvFormat::kBf16),
        has_scales_(problem.kv.format == KvFormat::kInt8),
        decodes_late_(is_coded_ && item.rows <= kTileRows),
        span_(decodes_late_ ? kMaxTileColumns : kChunkTokens),
        keys_(problem.kv, ChunkHalf::kKeys, span_),
        values_(problem.kv, ChunkHalf::kValues, span_) {
    Index group = problem.heads / problem.kv.kv_heads;
    const int32_t* starts = problem.query_starts + item.request;
    for (Index row = 0; row < item.rows; ++row) {
      Index token = starts[0] + (item.first_row + row) / group;
      Index head = item.kv_head * group + (item.first_row + row) % group;
      rows_[row] = {Floats{}, kLowestPeak, (token * problem.heads + head) * problem.head_dim,
                    visible_keys(problem, kv_len_ - (starts[1] - token), kv_len_)};
      if (problem.sinks) {  // As if it had seen one key already.
        rows_[row].peak = to_float(problem.sinks[head]) * kLog2E;
        rows_[row].total[0] = 1;
      }
      copy_to_left(problem.queries + rows_[row].offset, problem.head_dim, queries_[row]);
    }
    std::fill_n(weighted_, item.rows * dim_, 0.0f);
  }

  void run() {
    Index first = round_down(item_.blocks.begin, kChunkBlocks);
    for (; first < item_.blocks.end; first += kChunkBlocks) {
      start_chunk(first);
      for_row_tiles(item_.rows, [&](int first_row, int rows) {
        with_constant_rows(rows, [&](auto rows) { attend_tile<rows>(first_row); });
      });
    }
    for (Index row = 0; row < item_.rows; ++row) {
      float factor = 1 / sum_of(rows_[row].total);
      for_vectors(problem_.head_dim, [&](Index i, int count) {
        store(problem_.out + rows_[row].offset + i, load(weighted_ + row * dim_ + i) * factor,
              count);
      });
    }
  }

 private:
  struct Row {
    Floats total;  // Of the weights so far, lane by lane.
    float peak;    // The highest scaled score so far.
    Index offset;  // In the queries and the output.
    Range keys;
  };

  Range within_chunk(Range keys) const {
    return {std::clamp<Index>(keys.begin - chunk_, 0, kChunkTokens),
            std::clamp<Index>(keys.end - chunk_, 0, kChunkTokens)};
  }

  void start_chunk(Index first_block) {
    chunk_ = first_block * kBlockTokens;
    auto [begin, end] = item_.blocks;
    for (Index i = 0; i < kChunkBlocks; ++i) {
      // A tile may reach past the item's blocks. The nearest stands in, and is then masked.
      const char* block = item_.block(problem_, std::clamp(first_block + i, begin, end - 1));
      keys_.set_block(i, block);
      values_.set_block(i, block);
    }
    // Fetching runs a chunk ahead, on into the item that this thread is likely to get next.
    Index lead = std::min(kChunkBlocks, end - begin), count = 0;
    for (Index i = std::max(first_block, begin); i < std::min(first_block + kChunkBlocks, end);
         ++i) {
      if (Index beyond = i + lead - end; beyond < 0) {
        upcoming_[count++] = item_.block(problem_, i + lead);
      } else if (next_item_ && beyond < next_item_->blocks.size()) {
        upcoming_[count++] = next_item_->block(problem_, next_item_->blocks.begin + beyond);
      }
    }
    upcoming_[count] = nullptr;
    // It steps once for each line that is read, and a line of codes becomes two more.
    Index stride = ceil_div(kLineBytes, is_coded_ ? 3 : 1);
    prefetcher_ = {upcoming_, 2 * problem_.kv.half_bytes, stride};

    if (decodes_late_) return;
    Range tokens = within_chunk({begin * kBlockTokens, end * kBlockTokens});
    keys_.decode(tokens, prefetcher_);
    values_.decode(tokens, prefetcher_);
  }

  // Calls `visit` on the parts of `seen`, each while it can be read from `half`.
  template <class Visit>
  ALWAYS_INLINE void for_spans(ChunkHalf& half, Range seen, Visit visit) {
    for (Index begin = seen.begin & -span_; begin < seen.end; begin += span_) {
      Range span{std::max(begin, seen.begin), std::min(begin + span_, seen.end)};
      if (decodes_late_) half.decode(span, prefetcher_);
      visit(span);
    }
  }

  template <int Rows>
  void attend_tile(int first) {
    Range seen = within_chunk({rows_[first].keys.begin, rows_[first + Rows - 1].keys.end});
    if (seen.size() == 0) return;
    seen = {round_down(seen.begin, kBlockTokens), round_up(seen.end, kBlockTokens)};
    for_spans(keys_, seen, [&](Range span) { score<Rows>(first, span); });
    if (problem_.soft_cap) cap_scores(Rows, seen);
    weigh<Rows>(first, seen);
    for_spans(values_, seen, [&](Range span) {
      if (chunk_ + span.end > kv_len_) hide_stale_values();
      Index column = 0;
      for (; column + Tile<Rows>::kColumns <= dim_; column += Tile<Rows>::kColumns) {
        add_values<Tile<Rows>>(first, column, span);
      }
      for (; column < dim_; column += kLanes) add_values<Tile<Rows, 1>>(first, column, span);
    });
  }

  template <int Rows>
  NEVER_INLINE void score(int first, Range seen) {
    Tile<Rows> tile;
    BlockPrefetcher prefetcher = prefetcher_;
    for (Index key = round_down(seen.begin, tile.kColumns); key < seen.end; key += tile.kColumns) {
      const Bf16* keys[tile.kVectors];
      UNROLLED for (int v = 0; v < tile.kVectors; ++v) {
        size_t at = key + v * kLanes;
        keys[v] = keys_.block_of(at) + 2 * (at % kBlockTokens);
      }
      tile.clear();
      for (Index i = 0; i < problem_.head_dim; i += 2) {
        prefetcher.advance<tile.kLines>();
        tile.add_pair([&](int row) { return queries_[first + row] + i; },
                      [&](int column) { return keys[column / kLanes] + i * kBlockTokens; });
      }
      if (has_scales_) {
        tile.for_each([&](Floats& sum, int, int at) { sum *= keys_.scales_from(key + at); });
      }
      tile.store_to(scores_[0] + key, kChunkTokens);
    }
    prefetcher_ = prefetcher;
  }

  // They stay unscaled. tanh(x) is 1 - 2 / (1 + exp(2 * x)).
  NEVER_INLINE void cap_scores(int rows, Range seen) {
    float cap = problem_.soft_cap / problem_.scale, rate = 2 * kLog2E / cap;
    for (int row = 0; row < rows; ++row) {
      for (Index key = seen.begin; key < seen.end; key += kLanes) {
        Floats growth = power_of_two(minimum(load(scores_[row] + key) * rate, splat(127)));
        store(scores_[row] + key, cap - 2 * cap / (1 + growth));
      }
    }
  }

  // Turns scores into weights, and rescales the past of rows whose peak has risen.
  template <int Rows>
  NEVER_INLINE void weigh(int first, Range seen) {
    Row* rows = rows_ + first;
    for (int row = 0; row < Rows; ++row) {
      Range visible = within_chunk(rows[row].keys);
      std::fill(scores_[row] + seen.begin, scores_[row] + visible.begin, -kInfinity);
      std::fill(scores_[row] + visible.end, scores_[row] + seen.end, -kInfinity);
    }

    Floats highest[Rows], minus_peaks[Rows], totals[Rows];
    UNROLLED for (int row = 0; row < Rows; ++row) highest[row] = splat(-kInfinity);
    for (Index key = seen.begin; key < seen.end; key += kLanes) {
      UNROLLED for (int row = 0; row < Rows; ++row) {
        highest[row] = maximum(highest[row], load(scores_[row] + key));
      }
    }

    float scale = problem_.scale * kLog2E;
    UNROLLED for (int row = 0; row < Rows; ++row) {
      float peak = maximum(rows[row].peak, max_of(highest[row]) * scale);
      Floats decay = power_of_two(splat(rows[row].peak - peak));
      float* weighted = weighted_ + (first + row) * dim_;
      for (Index i = 0; i < dim_; i += kLanes) store(weighted + i, load(weighted + i) * decay);
      rows[row].peak = peak;
      minus_peaks[row] = splat(-peak);
      totals[row] = rows[row].total * decay;
    }

    BlockPrefetcher prefetcher = prefetcher_;
    for (Index key = seen.begin; key < seen.end; key += kLanes) {
      prefetcher.advance<Rows>();
      Floats value_scales = has_scales_ ? values_.scales_from(key) : Floats{};
      UNROLLED for (int row = 0; row < Rows; ++row) {
        Floats weight =
            power_of_two<4>(multiply_add(load(scores_[row] + key), splat(scale), minus_peaks[row]));
        totals[row] += weight;
        // The scale of a hidden value may be a stale NaN.
        if (has_scales_) weight = weight == 0 ? weight : weight * value_scales;
        store(weights_[row] + key, weight);
      }
    }
    prefetcher_ = prefetcher;
    UNROLLED for (int row = 0; row < Rows; ++row) rows[row].total = totals[row];
  }

  // Slots past the request's end may hold NaN, which a weight of zero would not stop.
  void hide_stale_values() {
    const Bf16* values = values_.block_of(kv_len_ - chunk_);
    if (values == last_values_) return;
    Index tokens = kv_len_ % kBlockTokens;
    for (Index token = 0; token < kBlockTokens; token += 2) {
      uint32_t keep = token + 1 < tokens ? 0xFFFFFFFF : token < tokens ? 0xFFFF : 0;
      for (Index i = token * dim_; i < (token + 2) * dim_; i += 2 * kLanes) {
        Words pairs = read<Words>(values + i) & keep;
        std::memcpy(last_values_ + i, &pairs, sizeof pairs);
      }
    }
    values_.replace_block_of(kv_len_ - chunk_, last_values_);
  }

  template <class ValueTile>
  NEVER_INLINE void add_values(int first, Index first_column, Range seen) {
    Index dim = dim_;
    float* weighted = weighted_ + first * dim + first_column;
    BlockPrefetcher prefetcher = prefetcher_;
    ValueTile tile;
    tile.load_from(weighted, dim);
    for (Index key = seen.begin; key < seen.end; key += kBlockTokens) {
      const Bf16* values = values_.block_of(key) + 2 * first_column;
#pragma GCC unroll 1
      for (Index token = key; token < key + kBlockTokens; token += 2, values += 2 * dim) {
        prefetcher.advance<tile.kLines>();
        tile.add_pair([&](int row) { return weights_[row] + token; },
                      [&](int column) { return values + 2 * column; });
      }
    }
    tile.store_to(weighted, dim);
    prefetcher_ = prefetcher;
  }

  // Not a power of two, or the rows would compete for a few sets of the cache.
  static constexpr Index kQueryStride = kMaxHeadDim + 32;

  const Attention& problem_;
  const Item item_, *next_item_;
  const Index dim_, kv_len_;
  const bool is_coded_, has_scales_;
  // Several tiles share one decoding of a chunk. A lone tile decodes a short span just before
  // reading it, so that it never leaves the first-level cache.
  const bool decodes_late_;
  const Index span_;
  Index chunk_;  // The position of its first key.
  ChunkHalf keys_, values_;
  const char* upcoming_[kChunkBlocks + 1];
  BlockPrefetcher prefetcher_;
  Row rows_[kItemRows];
  alignas(64) Left queries_[kItemRows][kQueryStride];
  alignas(64) float weighted_[kItemRows * kMaxHeadDim];
  alignas(64) float scores_[kTileRows][kChunkTokens];
  alignas(64) Left weights_[kTileRows][kChunkTokens];
  alignas(64) Bf16 last_values_[kBlockTokens * kMaxHeadDim];
};

std::vector<Item> list_items(const Attention& problem) {
  std::vector<Item> items;
  Index group = problem.heads / problem.kv.kv_heads;
  for (Index request = 0; request < problem.page_table.rows; ++request) {
    Index tokens = problem.query_starts[request + 1] - problem.query_starts[request];
    Index kv_len = problem.kv_lens[request], rows = tokens * group;
    auto keys_of = [&](Index row) {
      return visible_keys(problem, kv_len - tokens + row / group, kv_len);
    };
    for (Index head = 0; rows > 0 && head < problem.kv.kv_heads; ++head) {
      for (Index first = 0; first < rows; first += kItemRows) {
        Index count = std::min(kItemRows, rows - first);
        Range blocks{keys_of(first).begin / kBlockTokens,
                     ceil_div(keys_of(first + count - 1).end, kBlockTokens)};
        items.push_back({request, head, first, count, blocks});
      }
    }
  }
  return items;
}

}  // namespace

const char* find_fault(const Attention& problem) {
  Index page_tokens = problem.kv.page_tokens();
  for (Index request = 0; request < problem.page_table.rows; ++request) {
    Index start = problem.query_starts[request], end = problem.query_starts[request + 1];
    Index kv_len = problem.kv_lens[request];
    if (start == end) continue;
    if (start < 0 || end < start || end > problem.tokens)
      return "query_starts must rise within the batch";
    if (kv_len < end - start) return "a request has more queries than keys";
    if (kv_len > problem.page_table.columns * page_tokens)
      return "a request outgrows its page table";
    Index first_key = visible_keys(problem, kv_len - (end - start), kv_len).begin;
    for (Index i = first_key / page_tokens; i * page_tokens < kv_len; ++i) {
      Index page = problem.page_table[request][i];
      if (page < 0 || page >= problem.kv.pages) return "a page table entry is outside the KV pool";
    }
  }
  return nullptr;
}

void attend(const ThreadPool& pool, const Attention& problem) {
  std::vector<Item> items = list_items(problem);
  parallel_for(pool, items.size(), [&](size_t index) {
    // Too large for the stack of a thread that isn't ours.
    thread_local auto pass = std::make_unique<std::optional<ItemPass>>();
    pass->emplace(problem, items[index], index + 1 < items.size() ? &items[index + 1] : nullptr).run();
  });
}

}  // namespace jaxserve
