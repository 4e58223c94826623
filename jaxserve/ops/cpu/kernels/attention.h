// Ragged paged attention.
#pragma once

#include "kv_pool.h"

namespace jaxserve {

struct Attention {
  const Bf16* queries;  // [tokens][heads][head_dim], like `out`
  Bf16* out;
  Index tokens, heads, head_dim;
  KvPool kv;
  Matrix<const int32_t> page_table;
  const int32_t *kv_lens, *query_starts;
  float scale;
  Index window;  // 0 is none.
  bool causal;
  float soft_cap;     // 0 is none.
  const Bf16* sinks;  // By head, or null.
};

// Says what would make `attend` leave its buffers, or returns null.
const char* find_fault(const Attention&);

void attend(const ThreadPool&, const Attention&);

}  // namespace jaxserve
