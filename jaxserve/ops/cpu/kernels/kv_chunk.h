// One chunk of a head's keys and values as attention reads it: in bfloat16, and fetched ahead.
#pragma once

#include <algorithm>
#include <memory>

#include "codes.h"
#include "kv_pool.h"

namespace jaxserve {

constexpr Index kChunkTokens = 256;
constexpr Index kChunkBlocks = kChunkTokens / kBlockTokens;

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
};

// Fetches a null-terminated list of blocks, a few steps at a time. It goes through each in address
// order, which memory serves far faster than the order in which the products read.
struct BlockPrefetcher {
  const char* const* blocks;
  Index block_bytes;
  Index stride;  // At most a line. A shorter one slows the walk down.
  const char *next = nullptr, *end = nullptr;

  template <int Steps>
  ALWAYS_INLINE void advance() {
    if (next >= end) {
      if (!*blocks) return;
      next = *blocks++;
      end = next + block_bytes;
    }
    UNROLLED for (int step = 0; step < Steps; ++step) prefetch(next + step * kLineBytes);
    next += Steps * stride;
  }
};

// The keys or the values of a chunk. Tokens are counted from the chunk's start.
class ChunkHalf {
 public:
  enum Which { kKeys, kValues };

  // Codes are decoded into a ring of `ring_tokens`, a power of two.
  ChunkHalf(const KvPool& kv, Which which, Index ring_tokens)
      : kv_(kv),
        offset_(which * kv.half_bytes),
        block_size_(kBlockTokens * kv.padded_dim()),
        ring_mask_(ring_tokens / kBlockTokens - 1),
        ring_(kv.format == KvFormat::kBf16 ? nullptr : thread_ring(which)) {}

  void set_block(Index index, const char* block) {
    stored_[index] = block + offset_;
    blocks_[index] = ring_ ? ring_ + (index & ring_mask_) * block_size_
                           : reinterpret_cast<const Bf16*>(stored_[index]);
  }

  // Makes these whole blocks readable.
  ALWAYS_INLINE void decode(Range tokens, BlockPrefetcher& prefetcher) {
    if (kv_.format == KvFormat::kInt8) decode_as<int8_t>(tokens, prefetcher);
    if (kv_.format == KvFormat::kFp8) decode_as<Fp8>(tokens, prefetcher);
  }

  const Bf16* block_of(size_t token) const { return blocks_[token / kBlockTokens]; }

  // Only int8 has them, and they need no decoding.
  Floats scales_from(size_t token) const {
    const char* scales = stored_[token / kBlockTokens] + block_size_;
    return read<Floats>(scales + token % kBlockTokens * sizeof(float));
  }

  void replace_block_of(size_t token, const Bf16* block) { blocks_[token / kBlockTokens] = block; }

 private:
  // Too large for the stack of a thread that isn't ours.
  static Bf16* thread_ring(Which which) {
    struct Rings {
      alignas(64) Bf16 halves[2][kChunkTokens * kMaxHeadDim];
    };
    thread_local auto rings = std::make_unique<Rings>();
    return rings->halves[which];
  }

  template <class Code>
  NEVER_INLINE void decode_as(Range tokens, BlockPrefetcher& shared) {
    BlockPrefetcher prefetcher = shared;
    Decoder<Code> decoder;
    for (Index i = tokens.begin / kBlockTokens; i < tokens.end / kBlockTokens; ++i) {
      decoder.decode_lines(reinterpret_cast<const Code*>(stored_[i]), block_size_,
                           ring_ + (i & ring_mask_) * block_size_, prefetcher);
    }
    shared = prefetcher;
  }

  const KvPool& kv_;
  const Index offset_, block_size_, ring_mask_;
  Bf16* const ring_;
  const char* stored_[kChunkBlocks];
  const Bf16* blocks_[kChunkBlocks];
};

}  // namespace jaxserve
