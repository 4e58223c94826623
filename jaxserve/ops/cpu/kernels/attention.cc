// A row is one query head of one token. The rows that share a KV head pass over its keys together,
// a chunk at a time, each keeping a running softmax. Chunks start at fixed absolute positions and
// a hidden key adds exactly zero, so a row's result doesn't depend on the rows beside it.
#include "attention.h"

#include <vector>

#include "tile.h"

namespace jaxserve {
namespace {

constexpr Index kChunkTokens = 256;
constexpr Index kChunkBlocks = kChunkTokens / kBlockTokens;
constexpr Index kItemRows = 48;
constexpr float kLowestPeak = -1e30f;  // Finite, so that subtracting it from -inf is no NaN.

struct Range {
  Index begin, end;
};

struct Item {
  Index request, kv_head, first_row, rows;
};

Range visible_keys(const Attention& problem, Index position, Index kv_len) {
  return {problem.window ? std::max<Index>(position - problem.window + 1, 0) : 0,
          problem.causal ? position + 1 : kv_len};
}

class ItemPass {
 public:
  ItemPass(const Attention& problem, Item item)
      : problem_(problem), item_(item), dim_(problem.kv.padded_dim), kv_len_(problem.kv_lens[item.request]) {
    Index group = problem.heads / problem.kv.kv_heads;
    const int32_t* starts = problem.query_starts + item.request;
    for (Index row = 0; row < item.rows; ++row) {
      Index token = starts[0] + (item.first_row + row) / group;
      Index head = item.kv_head * group + (item.first_row + row) % group;
      rows_[row] = {Floats{}, kLowestPeak, (token * problem.heads + head) * problem.head_dim,
                    visible_keys(problem, kv_len_ - (starts[1] - token), kv_len_)};
      copy_to_left(problem.queries + rows_[row].offset, problem.head_dim, queries_ + row * dim_);
    }
    std::fill_n(weighted_, item.rows * dim_, 0.0f);
  }

  void run() {
    Range keys = keys_of(0, item_.rows);
    for (chunk_ = round_down(keys.begin, kChunkTokens); chunk_ < keys.end; chunk_ += kChunkTokens) {
      locate_blocks(keys);
      for_row_tiles(item_.rows, [&](int first, int rows) { attend_tile(first, rows); });
    }
    for (Index row = 0; row < item_.rows; ++row) {
      float factor = 1 / sum_of(rows_[row].total);
      for_vectors(problem_.head_dim, [&](Index i, int count) {
        store(problem_.out + rows_[row].offset + i, load(weighted_ + row * dim_ + i) * factor, count);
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

  Range keys_of(Index first, Index rows) const {
    return {rows_[first].keys.begin, rows_[first + rows - 1].keys.end};
  }

  Range within_chunk(Range keys) const {
    return {std::clamp<Index>(keys.begin - chunk_, 0, kChunkTokens),
            std::clamp<Index>(keys.end - chunk_, 0, kChunkTokens)};
  }

  // Blocks outside `keys` may have no page, so the nearest one inside stands in for them.
  void locate_blocks(Range keys) {
    const KvPool& kv = problem_.kv;
    const int32_t* pages = problem_.page_table[item_.request];
    for (Index i = 0; i < 2 * kChunkBlocks; ++i) {
      Index block = std::clamp(chunk_ + i * kBlockTokens, keys.begin, keys.end - 1) / kBlockTokens;
      keys_[i] = kv.block(pages[block / kv.page_blocks], item_.kv_head, block % kv.page_blocks);
    }
    for (Index i = 0; i < kChunkBlocks; ++i) values_[i] = keys_[i] + kv.values_offset();
  }

  void attend_tile(int first, int rows) {
    Range seen = within_chunk(keys_of(first, rows));
    if (seen.begin == seen.end) return;
    seen = {round_down(seen.begin, kBlockTokens), round_up(seen.end, kBlockTokens)};
    with_constant_rows(rows, [&](auto rows) { score<rows>(first, seen); });
    for (int row = 0; row < rows; ++row) weigh(first + row, seen, scores_[row], weights_[row]);
    if (chunk_ + seen.end > kv_len_) hide_stale_values();
    with_constant_rows(rows, [&](auto rows) {
      Index column = 0;
      for (; column + Tile<rows>::kColumns <= dim_; column += Tile<rows>::kColumns) {
        add_values<Tile<rows>>(first, column, seen);
      }
      for (; column < dim_; column += kLanes) add_values<Tile<rows, 1>>(first, column, seen);
    });
  }

  // Meanwhile fetches the values of the same blocks.
  template <int Rows>
  void score(int first, Range seen) {
    Tile<Rows> tile;
    const Left* queries = queries_ + first * dim_;
    Index dim = dim_, head_dim = problem_.head_dim, to_values = problem_.kv.values_offset();
    for (size_t key = round_down(seen.begin, tile.kColumns); Index(key) < seen.end; key += tile.kColumns) {
      const Bf16* const* blocks = keys_ + key / kBlockTokens;
      tile.clear();
      for (Index i = 0; i < head_dim; i += 2) {
        tile.add_pair(queries + i, dim, [&](int column) {
          const Bf16* pairs = blocks[column / kBlockTokens] + i * kBlockTokens +
                              2 * (key % kBlockTokens + column % kBlockTokens);
          if (column % kBlockTokens == 0) prefetch(pairs + to_values);
          return pairs;
        });
      }
      tile.store_to(scores_[0] + key, kChunkTokens);
    }
  }

  // Turns one row's scores into weights, and rescales its past if the peak has risen.
  void weigh(Index index, Range seen, float* scores, Left* weights) {
    Row& row = rows_[index];
    Range visible = within_chunk(row.keys);
    std::fill(scores + seen.begin, scores + visible.begin, -kInfinity);
    std::fill(scores + visible.end, scores + seen.end, -kInfinity);

    float scale = problem_.scale * kLog2E;
    Floats highest = splat(-kInfinity);
    for (Index key = seen.begin; key < seen.end; key += kLanes) highest = maximum(highest, load(scores + key));
    float peak = maximum(row.peak, max_of(highest) * scale);
    Floats decay = power_of_two(splat(row.peak - peak)), total = row.total * decay;
    float* weighted = weighted_ + index * dim_;
    for (Index i = 0; i < dim_; i += kLanes) store(weighted + i, load(weighted + i) * decay);

    for (Index key = seen.begin; key < seen.end; key += kLanes) {
      Floats weight = power_of_two<4>(multiply_add(load(scores + key), splat(scale), splat(-peak)));
      total += weight;
      store(weights + key, weight);
    }
    row.peak = peak;
    row.total = total;
  }

  // Slots past the request's end may hold NaN, which a weight of zero would not stop.
  void hide_stale_values() {
    const Bf16*& values = values_[(kv_len_ - chunk_) / kBlockTokens];
    if (values == last_values_) return;
    Index tokens = kv_len_ % kBlockTokens;
    for (Index token = 0; token < kBlockTokens; token += 2) {
      uint32_t keep = token + 1 < tokens ? 0xFFFFFFFF : token < tokens ? 0xFFFF : 0;
      for (Index i = token * dim_; i < (token + 2) * dim_; i += 2 * kLanes) {
        Words pairs = read<Words>(values + i) & keep;
        std::memcpy(last_values_ + i, &pairs, sizeof pairs);
      }
    }
    values = last_values_;
  }

  // Meanwhile fetches the keys of the next chunk.
  template <class ValueTile>
  void add_values(int first, Index first_column, Range seen) {
    Index dim = dim_;
    float* weighted = weighted_ + first * dim + first_column;
    ValueTile tile;
    tile.load_from(weighted, dim);
    for (Index block = seen.begin / kBlockTokens; block < seen.end / kBlockTokens; ++block) {
      const Bf16 *values = values_[block], *next_keys = keys_[block + kChunkBlocks];
#pragma GCC unroll 1
      for (Index token = 0; token < kBlockTokens; token += 2) {
        tile.add_pair(weights_[0] + block * kBlockTokens + token, kChunkTokens, [&](int column) {
          Index offset = token * dim + 2 * (first_column + column);
          if (2 * column % kLineElements == 0) prefetch(next_keys + offset);
          return values + offset;
        });
      }
    }
    tile.store_to(weighted, dim);
  }

  const Attention& problem_;
  const Item item_;
  const Index dim_, kv_len_;
  Index chunk_;                         // The position of its first key.
  const Bf16* keys_[2 * kChunkBlocks];  // Of this chunk and the next.
  const Bf16* values_[kChunkBlocks];
  Row rows_[kItemRows];
  alignas(64) Left queries_[kItemRows * kMaxHeadDim];
  alignas(64) float weighted_[kItemRows * kMaxHeadDim];
  alignas(64) float scores_[kTileRows][kChunkTokens];
  alignas(64) Left weights_[kTileRows][kChunkTokens];
  alignas(64) Bf16 last_values_[kBlockTokens * kMaxHeadDim];
};

}  // namespace

const char* find_fault(const Attention& problem) {
  Index page_tokens = problem.kv.page_tokens();
  for (Index request = 0; request < problem.page_table.rows; ++request) {
    Index start = problem.query_starts[request], end = problem.query_starts[request + 1];
    Index kv_len = problem.kv_lens[request];
    if (start == end) continue;
    if (start < 0 || end < start || end > problem.tokens) return "query_starts must rise within the batch";
    if (kv_len < end - start) return "a request has more queries than keys";
    if (kv_len > problem.page_table.columns * page_tokens) return "a request outgrows its page table";
    Index first_key = visible_keys(problem, kv_len - (end - start), kv_len).begin;
    for (Index i = first_key / page_tokens; i * page_tokens < kv_len; ++i) {
      Index page = problem.page_table[request][i];
      if (page < 0 || page >= problem.kv.pages) return "a page table entry is outside the KV pool";
    }
  }
  return nullptr;
}

void attend(const ThreadPool& pool, const Attention& problem) {
  std::vector<Item> items;
  Index group = problem.heads / problem.kv.kv_heads;
  for (Index request = 0; request < problem.page_table.rows; ++request) {
    Index rows = (problem.query_starts[request + 1] - problem.query_starts[request]) * group;
    for (Index head = 0; rows > 0 && head < problem.kv.kv_heads; ++head) {
      // Late rows see the most keys. They go first, so that the threads finish together.
      for (Index first = round_down(rows - 1, kItemRows); first >= 0; first -= kItemRows) {
        items.push_back({request, head, first, std::min(kItemRows, rows - first)});
      }
    }
  }
  parallel_for(pool, items.size(), [&](Index item) { ItemPass(problem, items[item]).run(); });
}

}  // namespace jaxserve
