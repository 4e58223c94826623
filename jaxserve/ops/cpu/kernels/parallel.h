// A parallel loop over XLA's threads.
#pragma once

#include "common.h"

namespace jaxserve {

// The threads that one call may borrow.
struct ThreadPool {
  using Task = void (*)(void*);

  Index size;
  Callback<Task, void*> schedule;
};

// Memory that a later loop will read, its items in order.
struct Upcoming {
  const char* data = nullptr;
  Index bytes = 0;
};

// Runs `body` on each item of [0, count). A thread mostly gets consecutive items, in order.
// Any number of threads may call this at once, and it finishes even if the pool never helps.
// Threads that are left with nothing to do start fetching what is `upcoming`.
void parallel_for(const ThreadPool& pool, Index count, Callback<Index> body, Upcoming = {});

// The same for cheap rows, in runs that are worth handing to another thread.
template <class Body>
void parallel_rows(const ThreadPool& pool, Index rows, Index row_elements, Body body) {
  constexpr Index kRunElements = 16384;
  Index run = ceil_div(kRunElements, row_elements + 1);
  parallel_for(pool, ceil_div(rows, run), [&](Index item) {
    for (Index row = item * run; row < rows && row < (item + 1) * run; ++row) body(row);
  });
}

}  // namespace jaxserve
