#include "kv_pool.h"

#include <sys/mman.h>

namespace jaxserve {

void clear_kv(const ThreadPool& pool, Matrix<Bf16> pages) {
#ifdef MADV_HUGEPAGE
  // Attention jumps between blocks, and with small pages nearly every jump misses the TLB.
  constexpr Index kHugePage = 2 << 20;
  Index begin = round_up(reinterpret_cast<Index>(pages[0]), kHugePage);
  Index end = round_down(reinterpret_cast<Index>(pages[pages.rows]), kHugePage);
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
  parallel_rows(pool, pages.rows, pages.columns,
                [&](Index page) { std::memset(pages[page], 0, pages.columns * sizeof(Bf16)); });
}

void write_kv(const ThreadPool& pool, KvPool kv, Matrix<const Bf16> keys, Matrix<const Bf16> values,
              const int32_t* slots) {
  Index head_dim = keys.columns / kv.kv_heads, tokens = keys.rows;
  while (tokens > 0 && slots[tokens - 1] < 0) --tokens;
  parallel_rows(pool, tokens, keys.columns * kBlockTokens, [&](Index token) {
    if (slots[token] < 0) return;
    Index page = slots[token] / kv.page_tokens(), offset = slots[token] % kv.page_tokens();
    Index lane = offset % kBlockTokens;
    for (Index head = 0; head < kv.kv_heads; ++head) {
      const Bf16 *key = keys[token] + head * head_dim, *value = values[token] + head * head_dim;
      Bf16* block = kv.block(page, head, offset / kBlockTokens);
      Bf16* key_to = block + 2 * lane;
      Bf16* value_to = block + kv.values_offset() + round_down(lane, 2) * kv.padded_dim + lane % 2;
      for (Index i = 0; i < head_dim; i += 2) {
        std::memcpy(key_to + i * kBlockTokens, key + i, 2 * sizeof *key);
        value_to[2 * i] = value[i];
        value_to[2 * i + 2] = value[i + 1];
      }
    }
  });
}

}  // namespace jaxserve
