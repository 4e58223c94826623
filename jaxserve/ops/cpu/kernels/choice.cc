#include "choice.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "vectors.h"

namespace jaxserve {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();  // Fails every comparison.

float highest(Logits logits) {
  Floats best = splat(-kInfinity);
  for_vectors(logits.size, [&](Index i, int count) {
    best = maximum(best, load(logits.data + i, count, kNan));
  });
  return max_of(best);
}

// Integers in the same order as the floats that they stand for.
int64_t encode(float value) {
  int32_t bits = bit_cast<int32_t>(value);
  return bits < 0 ? -(bits & INT32_MAX) : bits;
}

float decode(int64_t code) { return code < 0 ? -decode(-code) : bit_cast<float>(int32_t(code)); }

// Finds a threshold by bisection, discarding the logits that can no longer be the answer.
class ThresholdSearch {
 public:
  // Gives each logit its `weight_of`, and returns their sum over those that reach `floor`.
  template <class WeightOf>
  float start(Logits logits, float floor, WeightOf weight_of) {
    size_ = logits.size;
    floor_ = floor;
    values_.resize(size_ + kLanes);
    weights_.resize(size_ + kLanes);
    for_vectors(size_, [&](Index i, int count) {
      Floats values = load(logits.data + i, count, kNan);
      store(&values_[i], values);
      store(&weights_[i], weight_of(values));
    });
    at_floor_ = reaching(floor);
    return at_floor_.weight;
  }

  // The highest t in [floor, best] such that the logits >= t weigh at least `target`, or the floor.
  float highest_reaching(float target, float best) {
    int64_t low = encode(floor_), high = encode(best);
    Tally from_low = at_floor_, past_high = {};
    for (int probe = 0; low < high; ++probe) {
      if (Index open = from_low.count - past_high.count; open < size_ / kShrinkFactor) {
        keep_between(decode(low), decode(high));
        target -= past_high.weight;
        from_low.count = open;
        past_high = {};
      }
      int64_t middle = low + (high - low + 1) / 2;
      // Halving the codes would spend the passes over the whole row on the exponent.
      if (probe < kProbesByValue) {
        float value = std::max(decode(high) - kUsualDepth, decode(low) / 2 + decode(high) / 2);
        middle = std::clamp(encode(value), low + 1, high);
      }
      if (Tally tally = reaching(decode(middle)); tally.weight >= target) {
        low = middle;
        from_low = tally;
      } else {
        high = middle - 1;
        past_high = tally;
      }
    }
    // On a thread that flushes subnormals, a threshold of 0 is found as the highest of those.
    return std::abs(low) < encode(std::numeric_limits<float>::min()) ? 0 : decode(low);
  }

 private:
  static constexpr Index kShrinkFactor = 64;
  static constexpr int kProbesByValue = 10;
  static constexpr float kUsualDepth = 6;  // How far below the best logit a threshold tends to lie.

  struct Tally {
    float weight;
    Index count;
  };

  Tally reaching(float threshold) const {
    Floats weight = {};
    Mask count = {};
    for (Index i = 0; i < size_; i += kLanes) {
      Mask reaches = load(&values_[i]) >= threshold;
      weight += reaches ? load(&weights_[i]) : Floats{};
      count -= reaches;
    }
    Tally tally{sum_of(weight), 0};
    for (int lane = 0; lane < kLanes; ++lane) tally.count += count[lane];
    return tally;
  }

  void keep_between(float low, float high) {
    Index kept = 0;
    for (Index i = 0; i < size_; i += kLanes) {
      Floats values = load(&values_[i]);
      Mask is_inside = (values >= low) & (values <= high);
      if (!any(is_inside)) continue;
      for (int lane = 0; lane < kLanes; ++lane) {
        values_[kept] = values[lane];
        weights_[kept] = weights_[i + lane];
        kept -= is_inside[lane];
      }
    }
    size_ = kept;
    store(&values_[kept], splat(kNan));
  }

  std::vector<float> values_, weights_;  // Padded to whole vectors with NaN values.
  Index size_;
  float floor_;
  Tally at_floor_;
};

// The hash and the noise of noise.py.
Words mix(Words x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6B;
  x = (x ^ (x >> 13)) * 0xC2B2AE35;
  return x ^ (x >> 16);
}

Floats uniform(Words ids, const uint32_t key[2]) {
  Floats bits = __builtin_convertvector(mix(mix(ids + key[0]) ^ key[1]), Floats);
  return minimum((bits + 0.5f) * 0x1p-32f, splat(1 - 0x1p-24f));
}

float gumbel(float uniform) { return -std::log(-std::log1p(-uniform)); }

// gumbel(u) <= -log(u), and a float's bits, read as a number, never overstate its logarithm.
Floats gumbel_bound(Floats uniform) {
  constexpr float kRoundingMargin = 1e-3f;
  Floats log2 = __builtin_convertvector(Mask(uniform), Floats) * 0x1p-23f - 127;
  return kRoundingMargin - kLn2 * log2;
}

int32_t first_highest(Logits logits) {
  float best = highest(logits);
  Index start = 0;
  while (start + kLanes < logits.size && !any(load(logits.data + start) == best)) start += kLanes;
  return std::find(logits.data + start, logits.data + logits.size - 1, best) - logits.data;
}

}  // namespace

float cutoff(Logits logits, float temperature, float min_p, Index top_k, float top_p) {
  if (!(temperature > 0) || !(min_p > 0 || top_k > 0 || top_p < 1)) return -kInfinity;
  float best = highest(logits);
  if (!std::isfinite(best)) return -kInfinity;

  thread_local ThresholdSearch search;
  float floor = min_p > 0 ? std::min(best, best + temperature * std::log(min_p)) : -kInfinity;
  if (top_k > 0 && top_k < logits.size) {
    search.start(logits, floor, [](Floats) { return splat(1); });
    floor = search.highest_reaching(top_k, best);
  }
  if (top_p < 1) {
    float scale = std::min(kLog2E / temperature, std::numeric_limits<float>::max());
    float mass =
        search.start(logits, floor, [&](Floats x) { return power_of_two((x - best) * scale); });
    floor = search.highest_reaching(top_p * mass, best);
  }
  return floor;
}

int32_t draw(Logits logits, float temperature, float cutoff, const uint32_t key[2]) {
  if (!(temperature > 0)) return first_highest(logits);
  Words lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  float best = -kInfinity;
  int32_t token = 0;
  for_vectors(logits.size, [&](Index start, int count) {
    Floats values = load(logits.data + start, count, kNan);
    Mask survives = values >= cutoff;
    if (!any(survives)) return;
    // Few tokens could beat the best so far, and only they pay for two logarithms.
    Floats uniforms = uniform(lanes + uint32_t(start), key);
    Mask could_win = survives & (values + temperature * gumbel_bound(uniforms) > best);
    if (!any(could_win)) return;
    for (int lane = 0; lane < count; ++lane) {
      if (!could_win[lane]) continue;
      if (float score = values[lane] + temperature * gumbel(uniforms[lane]); score > best) {
        best = score;
        token = start + lane;
      }
    }
  });
  return token;
}

float log_normalizer(Logits logits) {
  // Summing in short runs keeps the many small terms from vanishing beside a large one.
  constexpr Index kRun = 1024;
  float best = highest(logits);
  if (std::isinf(best)) return best;
  double total = 0;
  for (Index start = 0; start < logits.size; start += kRun) {
    Floats sums = {};
    for_vectors(std::min(kRun, logits.size - start), [&](Index i, int count) {
      sums += power_of_two((load(logits.data + start + i, count, -kInfinity) - best) * kLog2E);
    });
    total += sum_of(sums);
  }
  return best + std::log(total);
}

}  // namespace jaxserve
