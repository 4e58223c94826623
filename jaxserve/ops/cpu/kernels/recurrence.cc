// Every token takes the same steps, be it of a prefill, a decode or a draft. So a result doesn't
// depend on where chunks end.
#include "recurrence.h"

#include <algorithm>
#include <cmath>

#include "vectors.h"

namespace jaxserve {
namespace {

constexpr Index kRunChannels = 1024;
// A matrix's columns don't affect each other, and a strip of them fits the first-level cache.
constexpr int kStripVectors = 4, kStripColumns = kStripVectors * kLanes;

void convolve_run(const Convolution& problem, const Span& span, Index first) {
  Index channels = problem.x.columns, size = std::min(kRunChannels, channels - first);
  auto stored = [&](Index position) {
    Index slot = Index{span.row} * problem.window + position % problem.window;
    return problem.windows + slot * channels + first;
  };
  for (Index token = 0; token < span.length; ++token) {
    float* sums = problem.out[span.start + token] + first;
    for_vectors(size, [&](Index i, int count) {
      store(sums + i, problem.bias ? load(problem.bias + first + i, count) : Floats{}, count);
    });
    for (Index lag = 0; lag < problem.taps.rows && lag <= span.position + token; ++lag) {
      const float* input = lag <= token ? problem.x[span.start + token - lag] + first
                                        : stored(span.position + token - lag);
      const Bf16* tap = problem.taps[problem.taps.rows - 1 - lag] + first;
      for_vectors(size, [&](Index i, int count) {
        Floats sum = load(sums + i, count);
        store(sums + i, multiply_add(load(input + i, count), load(tap + i, count), sum), count);
      });
    }
    if (!problem.silu) continue;
    for_vectors(size, [&](Index i, int count) {
      Floats sum = load(sums + i, count);
      store(sums + i, times_sigmoid(sum, sum), count);
    });
  }
  for (Index token = std::max<Index>(span.length - problem.window, 0); token < span.length;
       ++token) {
    std::copy_n(problem.x[span.start + token] + first, size, stored(span.position + token));
  }
}

// One head of one request, on a copy of its matrix as `[strips][key_dim][kStripColumns]`.
class HeadPass {
 public:
  HeadPass(const Scan& problem, const Span& span, Index head)
      : problem_(problem),
        span_(span),
        head_(head),
        stored_(problem.matrices +
                (Index{span.row} * problem.heads + head) * problem.key_dim * problem.value_dim) {
    thread_local std::vector<Floats> copy;
    Index strips = ceil_div(problem.value_dim, kStripColumns);
    copy.assign(strips * problem.key_dim * kStripVectors, Floats{});
    copy_ = copy.data();
  }

  void run() {
    if (span_.position > 0) {
      for_each_vector([](Floats& own, float* stored, int count) { own = load(stored, count); });
    }
    take(0, span_.kept);
    for_each_vector([](Floats& own, float* stored, int count) { store(stored, own, count); });
    take(span_.kept, span_.length);
  }

 private:
  // In the order of the stored matrix.
  template <class Visit>
  ALWAYS_INLINE void for_each_vector(Visit visit) {
    for (Index row = 0; row < problem_.key_dim; ++row) {
      for_vectors(problem_.value_dim, [&](Index i, int count) {
        Floats* strip = copy_ + i / kStripColumns * problem_.key_dim * kStripVectors;
        visit(strip[row * kStripVectors + i % kStripColumns / kLanes],
              stored_ + row * problem_.value_dim + i, count);
      });
    }
  }

  void take(Index begin, Index end) {
    for (Index column = 0; column < problem_.value_dim; column += kStripColumns) {
      Floats* strip = copy_ + column / kStripColumns * problem_.key_dim * kStripVectors;
      for (Index token = begin; token < end; ++token) step(strip, span_.start + token, column);
    }
  }

  NEVER_INLINE void step(Floats* strip, Index token, Index column) const {
    Index key_dim = problem_.key_dim, first = head_ * problem_.value_dim + column;
    Index key_start = head_ / (problem_.heads / problem_.key_heads) * key_dim;
    const float *query = problem_.queries[token] + key_start, *key = problem_.keys[token] + key_start;
    auto lanes = [&](int v) {
      return int(std::clamp<Index>(problem_.value_dim - column - v * kLanes, 0, kLanes));
    };
    Floats decay = splat(std::exp(problem_.log_decays[token][head_]));
    Floats recalled[kStripVectors] = {}, written[kStripVectors], output[kStripVectors] = {};
    for (Index row = 0; problem_.is_delta && row < key_dim; ++row) {
      UNROLLED for (int v = 0; v < kStripVectors; ++v) {
        recalled[v] = multiply_add(strip[row * kStripVectors + v], splat(key[row]), recalled[v]);
      }
    }
    UNROLLED for (int v = 0; v < kStripVectors; ++v) {
      Floats value = load(problem_.values[token] + first + v * kLanes, lanes(v));
      written[v] = (value - decay * recalled[v]) * problem_.rates[token][head_];
    }
    for (Index row = 0; row < key_dim; ++row) {
      Floats along = splat(key[row]), asked = splat(query[row]);
      UNROLLED for (int v = 0; v < kStripVectors; ++v) {
        Floats& cell = strip[row * kStripVectors + v];
        cell = multiply_add(along, written[v], cell * decay);
        output[v] = multiply_add(asked, cell, output[v]);
      }
    }
    UNROLLED for (int v = 0; v < kStripVectors; ++v) {
      store(problem_.out[token] + first + v * kLanes, output[v], lanes(v));
    }
  }

  const Scan& problem_;
  const Span span_;
  const Index head_;
  float* const stored_;
  Floats* copy_;
};

}  // namespace

void convolve(const ThreadPool& pool, const Convolution& problem, const std::vector<Span>& spans) {
  Index runs = ceil_div(problem.x.columns, kRunChannels), count = spans.size();
  parallel_for(pool, runs * count, [&](Index item) {
    convolve_run(problem, spans[item % count], item / count * kRunChannels);
  });
}

void scan(const ThreadPool& pool, const Scan& problem, const std::vector<Span>& spans) {
  Index count = spans.size();  // Each thread gets some of every request's heads.
  parallel_for(pool, problem.heads * count,
               [&](Index item) { HeadPass(problem, spans[item % count], item / count).run(); });
}

void copy_runs(const ThreadPool& pool, std::vector<Extent> from, std::vector<Extent> to) {
  std::vector<std::pair<Extent, char*>> copies;
  for (auto source = from.begin(), target = to.begin(); source != from.end() && target != to.end();) {
    Index size = std::min(source->size, target->size);
    if (source->data && target->data) copies.push_back({{source->data, size}, target->data});
    for (auto* run : {&source, &target}) {
      if ((*run)->data) (*run)->data += size;
      if (((*run)->size -= size) == 0) ++*run;
    }
  }
  parallel_for(pool, copies.size(), [&](Index item) {
    auto [source, target] = copies[item];
    std::memcpy(target, source.data, source.size);
  });
}

}  // namespace jaxserve
