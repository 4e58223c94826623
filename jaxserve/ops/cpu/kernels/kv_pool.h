// The layout of one layer's keys and values.
#pragma once

#include "parallel.h"

namespace jaxserve {

constexpr int kBlockTokens = 16;
constexpr int kMaxHeadDim = 256;

// `[pages][kv_heads][blocks of 16 tokens]`. A block holds its keys and then its values, each as
// pairs along the axis that attention sums over, so that both products use the same tile:
//
//   keys    [padded_dim / 2][16 tokens][2 dims]
//   values  [8][padded_dim][2 tokens]
struct KvPool {
  Bf16* data;
  Index pages, kv_heads, page_blocks, padded_dim;

  Index page_tokens() const { return page_blocks * kBlockTokens; }
  Index values_offset() const { return kBlockTokens * padded_dim; }

  Bf16* block(Index page, Index head, Index index) const {
    return data + ((page * kv_heads + head) * page_blocks + index) * 2 * values_offset();
  }
};

// Zeroes a new pool, on huge pages where the system grants them.
void clear_kv(const ThreadPool&, Matrix<Bf16> pages);

// A row of `keys` or `values` is all of a token's heads. Negative slots are skipped.
void write_kv(const ThreadPool&, KvPool, Matrix<const Bf16> keys, Matrix<const Bf16> values,
              const int32_t* slots);

}  // namespace jaxserve
