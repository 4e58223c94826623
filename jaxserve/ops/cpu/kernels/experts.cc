// A route is one token's choice of one expert. Routes are sorted by expert, so a token adds up its
// experts in rising order, whichever tokens are beside it.
#include "experts.h"

#include <memory>

#include "four_bits.h"
#include "grouping.h"
#include "vectors.h"

namespace jaxserve {
namespace {

// Groups run in waves, whose hidden activations stay in cache between the two products.
constexpr Index kWaveRoutes = kBlockRows;

struct Routes {
  std::vector<Group> groups;
  std::vector<int32_t> tokens, experts;
  std::vector<float> weights;
};

Routes sort_routes(const Mixture& mixture) {
  Index top_k = mixture.experts.columns, count = mixture.x.rows * top_k;
  Grouping by_expert(mixture.experts.data, count, mixture.num_experts, kBlockRows);
  Routes routes{by_expert.groups, std::vector<int32_t>(count), std::vector<int32_t>(count),
                std::vector<float>(count)};
  for (Index i = 0; i < count; ++i) {
    routes.tokens[i] = by_expert.members[i] / top_k;
    routes.experts[i] = mixture.experts.data[by_expert.members[i]];
    routes.weights[i] = mixture.weights.data[by_expert.members[i]];
  }
  return routes;
}

struct Wave {
  const Mixture& mixture;
  const Routes& routes;
  const Group* groups;
  Index num_groups;
  Matrix<Bf16> hidden;

  Matrix<Bf16> hidden_of(const Group& group) const {
    return hidden.from(group.first - first_route());
  }

  Index first_route() const { return groups[0].first; }
  Index num_routes() const {
    return groups[num_groups - 1].first + groups[num_groups - 1].size - first_route();
  }

  // The factors with a slot for each of the wave's routes, which are kept in `slots`.
  LowRank by_route(LowRank factors, std::vector<int32_t>& slots) const {
    if (!factors.row_slots) return factors;
    for (const Group* group = groups; group < groups + num_groups; ++group) {
      for (Index route = group->first; route < group->first + group->size; ++route) {
        Index slot = factors.row_slots[routes.tokens[route]];
        slots.push_back(slot < 0 ? -1 : slot * mixture.num_experts + group->key);
      }
    }
    factors.row_slots = slots.data();
    return factors;
  }

  void compute_hidden(const ThreadPool& pool) const {
    std::vector<int32_t> slots;
    LowRank factors = by_route(mixture.gate_up_change, slots);
    LeftRows inputs{mixture.x.data, mixture.x.columns, num_routes(), &routes.tokens[first_route()]};
    LowRankChange change(pool, inputs, factors);
    RoundedRows left(pool, inputs, mixture.gate_up, &routes.experts[first_route()]);
    Index panels = mixture.gate_up.panels, items = num_groups * panels;
    auto panel_of = [&](Index item) { return groups[item / panels].key * panels + item % panels; };
    parallel_for(pool, items, [&](Index item) {
      const Group& group = groups[item / panels];
      LeftRows x = left.part(group.first - first_route(), group.size);
      Block block(x, mixture.gate_up, panel_of(item), panel_of(std::min(item + 1, items - 1)));
      bool has_gate = mixture.activation.kind != Activation::kRelu2;
      change.add_to(block, group.first - first_route(), item % panels, {0, has_gate});
      Index column = item % panels * kHalfPanel;
      if (!has_gate) return block.store_squared_relu_to(hidden_of(group), 2 * column);
      if (mixture.gate_biases.data) {
        Index count = mixture.gate_biases.columns - column;
        block.add_bias(mixture.gate_biases[group.key] + column, count, 0);
        block.add_bias(mixture.up_biases[group.key] + column, count, kHalfPanel);
      }
      block.store_gated_to(hidden_of(group), column, mixture.activation);
    });
  }

  // One thread takes a run of columns through all the groups, as they may share tokens.
  void add_outputs(const ThreadPool& pool, Matrix<float> residual) const {
    std::vector<int32_t> slots;
    LowRank factors = by_route(mixture.down_change, slots);
    LeftRows inputs{hidden.data, hidden.columns, num_routes()};
    LowRankChange change(pool, inputs, factors);
    RoundedRows left(pool, inputs, mixture.down, &routes.experts[first_route()]);
    Index panels = mixture.down.panels;
    parallel_for(pool, panels, [&](Index panel) {
      for (Index i = 0; i < num_groups; ++i) {
        const Group& group = groups[i];
        Index next = i + 1 < num_groups ? groups[i + 1].key * panels + panel
                                        : groups[0].key * panels + std::min(panel + 1, panels - 1);
        Block block(left.part(group.first - first_route(), group.size), mixture.down,
                    group.key * panels + panel, next);
        change.add_to(block, group.first - first_route(), panel, {0, 0});
        add_weighted(block, group, residual, panel * kPanelColumns);
      }
    });
  }

  void add_weighted(Block& block, const Group& group, Matrix<float> residual, Index first) const {
    Index columns = std::min<Index>(kPanelColumns, residual.columns - first);
    for (Index row = 0; row < group.size; ++row) {
      float* to = residual[routes.tokens[group.first + row]] + first;
      Floats weight = splat(routes.weights[group.first + row]);
      for_vectors(columns, [&](Index i, int count) {
        store(to + i, multiply_add(load(block[row] + i), weight, load(to + i, count)), count);
      });
    }
  }
};

}  // namespace

void add_experts(const ThreadPool& pool, const Mixture& mixture, Matrix<float> residual) {
  Routes routes = sort_routes(mixture);
  Index rows = std::min<Index>(kWaveRoutes, routes.tokens.size()), width = mixture.down.inputs;
  std::unique_ptr<Bf16[]> hidden(new Bf16[rows * width]);
  const Group *group = routes.groups.data(), *end = group + routes.groups.size();
  while (group < end) {
    const Group* first = group;
    while (group < end && group->first + group->size - first->first <= kWaveRoutes) ++group;
    Wave wave{mixture, routes, first, group - first, {hidden.get(), rows, width}};
    wave.compute_hidden(pool);
    wave.add_outputs(pool, residual);
  }
}

}  // namespace jaxserve
