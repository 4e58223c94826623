#include "parallel.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

namespace jaxserve {
namespace {

// A step makes hundreds of short calls, and waking a thread takes longer than many of them.
constexpr auto kLinger = std::chrono::microseconds(100);
constexpr int kMaxThreads = 128;
constexpr int kMaxCrews = 16;
constexpr int kSpinsBeforeYielding = 2000;
constexpr int kLinesInSpin = 32;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// One thread's run of items. Its owner takes from the front and others from the back, so that
// what the owner has prefetched stays its own.
class alignas(64) Share {
 public:
  static constexpr Index kNone = -1;

  void assign(uint64_t begin, uint64_t end) {
    bounds_.store(end << 32 | begin, std::memory_order_relaxed);
  }

  Index take(bool from_front) {
    uint64_t bounds = bounds_.load(std::memory_order_relaxed);
    while (true) {
      Index begin = uint32_t(bounds), end = bounds >> 32;
      if (begin == end) return kNone;
      uint64_t rest = from_front ? bounds + 1 : bounds - (uint64_t{1} << 32);
      if (bounds_.compare_exchange_weak(bounds, rest)) return from_front ? begin : end - 1;
    }
  }

 private:
  std::atomic<uint64_t> bounds_{0};
};

// Where one caller at a time meets the workers that linger from earlier calls.
class Crew {
 public:
  bool try_acquire() { return !is_taken_.exchange(true, std::memory_order_acquire); }
  void release() { is_taken_.store(false, std::memory_order_release); }

  void run(const ThreadPool& pool, int threads, Index count, const Callback<Index>& body,
           Upcoming upcoming) {
    body_ = &body;
    upcoming_ = upcoming;
    threads_ = threads;
    for (int i = 0; i < threads; ++i)
      shares_[i].assign(count * i / threads, count * (i + 1) / threads);
    next_seat_.store(1, std::memory_order_relaxed);
    ++epoch_;
    for (int missing = threads - 1 - workers_; missing > 0; --missing) {
      ++workers_;
      pool.schedule([](void* crew) { static_cast<Crew*>(crew)->linger(); }, this);
    }
    work(0);
    ++epoch_;
    for (int spins = 0; working_ > 0; ++spins) {
      spins < kSpinsBeforeYielding ? relax() : std::this_thread::yield();
    }
  }

 private:
  void work(int seat) {
    for (int i = 0; i < threads_; ++i) {
      Share& share = shares_[(seat + i) % threads_];
      for (Index item; (item = share.take(i == 0)) != Share::kNone;) (*body_)(item);
    }
  }

  void linger() {
    using Clock = std::chrono::steady_clock;
    uint64_t served = 0;
    const char *next = nullptr, *end = nullptr;
    for (auto deadline = Clock::now() + kLinger; Clock::now() < deadline; relax()) {
      for (int i = 0; i < kLinesInSpin && next < end; ++i, next += kLineBytes) prefetch(next);
      uint64_t epoch = epoch_;
      if (epoch % 2 == 0 || epoch == served) continue;
      served = epoch;
      // Either the caller sees this count and waits, or this thread sees that the loop has closed.
      ++working_;
      if (epoch_ == epoch) {
        if (int seat = next_seat_++; seat < threads_) {
          work(seat);
          if (Index share = upcoming_.bytes / threads_) {
            next = upcoming_.data + seat * share, end = next + share;
          }
        }
      }
      --working_;
      deadline = Clock::now() + kLinger;
    }
    --workers_;
  }

  alignas(64) std::atomic<bool> is_taken_{false};
  std::atomic<int> workers_{0};                 // Scheduled, lingering or working.
  alignas(64) std::atomic<uint64_t> epoch_{0};  // Odd while a loop is open.
  std::atomic<int> working_{0}, next_seat_{0};
  int threads_ = 0;
  const Callback<Index>* body_ = nullptr;
  Upcoming upcoming_;
  Share shares_[kMaxThreads];
};

// Static, because a worker outlives the call that scheduled it.
Crew crews[kMaxCrews];

std::atomic<Index> usable_cores{1};

}  // namespace

extern "C" __attribute__((visibility("default"))) void jaxserve_set_cores(int count) {
  usable_cores = count;
}

void parallel_for(const ThreadPool& pool, Index count, Callback<Index> body, Upcoming upcoming) {
  // With many virtual devices or in a container, XLA's pool has more threads than there are cores.
  const Index cores = usable_cores.load(std::memory_order_relaxed);
  int threads = std::min({pool.size, cores, count, Index{kMaxThreads}});
  if (threads > 1) {
    for (Crew& crew : crews) {
      if (!crew.try_acquire()) continue;
      crew.run(pool, threads, count, body, upcoming);
      return crew.release();
    }
  }
  for (Index item = 0; item < count; ++item) body(item);
}

}  // namespace jaxserve
