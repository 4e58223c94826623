#include "kv_pool.h"

#include <sys/mman.h>

#include "codes.h"

namespace jaxserve {
namespace {

// One token's place in the block of one head.
struct Place {
  const KvPool& kv;
  char* block;
  Index lane, head_dim;

  template <class T>
  void put(const T* key, const T* value) const {
    T* key_to = reinterpret_cast<T*>(block) + 2 * lane;
    T* value_to = reinterpret_cast<T*>(block + kv.half_bytes);
    value_to += round_down(lane, 2) * kv.padded_dim() + lane % 2;
    for (Index i = 0, size = head_dim; i < size; i += 2) {
      std::memcpy(key_to + i * kBlockTokens, key + i, 2 * sizeof *key);
      value_to[2 * i] = value[i];
      value_to[2 * i + 2] = value[i + 1];
    }
  }

  void put_int8(const Bf16* key, const Bf16* value) const {
    int8_t key_codes[kMaxHeadDim], value_codes[kMaxHeadDim];
    char* scale = block + kv.scales_offset() + lane * sizeof(float);
    write(scale, to_int8(key, head_dim, key_codes));
    write(scale + kv.half_bytes, to_int8(value, head_dim, value_codes));
    put(key_codes, value_codes);
  }

  void put_fp8(const Bf16* key, const Bf16* value) const {
    Fp8 key_codes[kMaxHeadDim], value_codes[kMaxHeadDim];
    to_fp8(key, head_dim, key_codes);
    to_fp8(value, head_dim, value_codes);
    put(key_codes, value_codes);
  }
};

}  // namespace

void clear_kv(const ThreadPool& pool, KvPool kv) {
  Matrix<char> pages{kv.data, kv.pages, kv.block(1, 0, 0) - kv.data};
#ifdef MADV_HUGEPAGE
  // Attention jumps between blocks, and with small pages nearly every jump misses the TLB.
  constexpr Index kHugePage = 2 << 20;
  Index begin = round_up(reinterpret_cast<Index>(pages[0]), kHugePage);
  Index end = round_down(reinterpret_cast<Index>(pages[pages.rows]), kHugePage);
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
  parallel_rows(pool, pages.rows, pages.columns,
                [&](Index page) { std::memset(pages[page], 0, pages.columns); });
}

void write_kv(const ThreadPool& pool, KvPool kv, Matrix<const Bf16> keys, Matrix<const Bf16> values,
              const int32_t* slots) {
  Index head_dim = kv.head_dim, tokens = keys.rows;
  while (tokens > 0 && slots[tokens - 1] < 0) --tokens;
  parallel_rows(pool, tokens, keys.columns * kBlockTokens, [&](Index token) {
    if (slots[token] < 0) return;
    Index page = slots[token] / kv.page_tokens(), offset = slots[token] % kv.page_tokens();
    for (Index head = 0; head < kv.kv_heads; ++head) {
      const Bf16 *key = keys[token] + head * head_dim, *value = values[token] + head * head_dim;
      Place place{kv, kv.block(page, head, offset / kBlockTokens), offset % kBlockTokens, head_dim};
      switch (kv.format) {
        case KvFormat::kBf16: place.put(key, value); break;
        case KvFormat::kInt8: place.put_int8(key, value); break;
        case KvFormat::kFp8: place.put_fp8(key, value); break;
      }
    }
  });
}

}  // namespace jaxserve
