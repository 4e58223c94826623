// Brings together the rows that use the same adapter or expert, so that its weights are read once.
#pragma once

#include <algorithm>
#include <vector>

#include "common.h"

namespace jaxserve {

// Some of the positions that hold one key: `members[first:first + size]`.
struct Group {
  Index key, first, size;
};

// The positions in a list of keys, sorted by key and then by position. Negative keys are left out.
struct Grouping {
  Grouping() = default;

  // A key with more than `max_size` positions gets several groups.
  Grouping(const int32_t* keys, Index count, Index num_keys, Index max_size) {
    std::vector<Index> sizes(num_keys), places(num_keys);
    for (Index i = 0; i < count; ++i) {
      if (keys[i] >= 0) ++sizes[keys[i]];
    }
    Index end = 0;
    for (Index key = 0; key < num_keys; ++key) {
      places[key] = end;
      end += sizes[key];
      Index size = round_up(even_share(sizes[key], max_size), kTileRows);
      for (Index first = places[key]; first < end; first += size) {
        groups.push_back({key, first, std::min(size, end - first)});
      }
    }
    members.resize(end);
    for (Index i = 0; i < count; ++i) {
      if (keys[i] >= 0) members[places[keys[i]]++] = i;
    }
  }

  std::vector<int32_t> members;
  std::vector<Group> groups;
};

}  // namespace jaxserve
