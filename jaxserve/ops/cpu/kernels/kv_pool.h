// The layout of one layer's keys and values.
#pragma once

#include "parallel.h"

namespace jaxserve {

constexpr int kBlockTokens = 16;
constexpr int kMaxHeadDim = 512;

enum class KvFormat { kBf16, kInt8, kFp8 };

// `[pages][kv_heads][blocks of 16 tokens]`. A block has two halves, its keys and its values, each
// as pairs along the axis that attention sums over, so that both products use the same tile:
//
//   keys    [padded_dim / 2][16 tokens][2 dims]
//   values  [8][padded_dim][2 tokens]
//
// In int8, the 16 tokens' float32 scales follow their codes. A half may have room to spare.
struct KvPool {
  char* data;
  KvFormat format;
  Index pages, kv_heads, page_blocks, half_bytes, head_dim;

  Index page_tokens() const { return page_blocks * kBlockTokens; }
  Index padded_dim() const { return round_up(head_dim, kBlockTokens); }
  Index scales_offset() const { return padded_dim() * kBlockTokens; }

  char* block(Index page, Index head, Index index) const {
    return data + ((page * kv_heads + head) * page_blocks + index) * 2 * half_bytes;
  }
};

// Zeroes a new pool, on huge pages where the system grants them.
void clear_kv(const ThreadPool&, KvPool);

// A row of `keys` or `values` is all of a token's heads. Negative slots are skipped.
void write_kv(const ThreadPool&, KvPool, Matrix<const Bf16> keys, Matrix<const Bf16> values,
              const int32_t* slots);

}  // namespace jaxserve
