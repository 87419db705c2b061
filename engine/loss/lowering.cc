#include "engine/loss/lowering.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/loss/tail_run.h"
#include "engine/loss/terms.h"
#include "tensors/modes.h"

namespace pipewright {
namespace {

bool is_sum_of_means(const Tail& tail) {
  const auto is_one_mean = [&](const Tail::Input& pool) {
    const TensorType& type = tail.recording.graph.type(pool.value);
    return (pool.spread.is_same() || pool.spread.combiner.kind == Combiner::Kind::kMean) && type.numel() == 1 &&
           at::isFloatingType(type.dtype);
  };
  const auto is_constant = [](const NumberShare& number) { return number.role == proto::LossPart::Number::CONSTANT; };
  return tail.is_linear && tail.inner_nodes == 0 && !tail.mixing && tail.known_totals.empty() &&
         tail.injections.empty() && std::ranges::all_of(tail.pools, is_one_mean) &&
         std::ranges::all_of(tail.part.numbers, is_constant);
}

// The loss is `offset`, plus each pool times its coefficient.
struct Weighting {
  double offset;
  std::vector<LossTerm> terms;
};

// Returns nothing if a pool's gradient is not its coefficient, as where it is used both with and without detach().
std::optional<Weighting> weighting_of(const Tail& tail, const ModelTensors& model) {
  const ModeGuard tracked(true);
  const Graph& graph = tail.recording.graph;
  Part part = tail.part;
  part.totals.assign(part.totals.size(), {});
  std::vector<Term> terms;
  const auto loss_at = [&](auto is_one) {
    terms.clear();
    for (int pool = 0; const auto& [value, spread] : tail.pools) {
      at::Tensor number = graph.type(value).empty().fill_(is_one(pool) ? 1 : 0);
      terms.push_back(
          {pool++, 1, number.requires_grad_(graph.values[value].has_gradient && graph.type(value).requires_grad)});
    }
    return TailRun(tail, terms, part, {&part}, model, at::kCPU).finish();
  };

  const at::Tensor at_zero = loss_at([](int) { return false; });
  const std::vector<at::Tensor> gradients = term_gradients(at_zero, terms);
  Weighting weighting{at_zero.item<double>()};
  const auto rise_at = [&](auto is_one) { return loss_at(is_one).template item<double>() - weighting.offset; };
  double sum = 0;
  double size = std::abs(weighting.offset);
  for (int pool = 0, counted = 0; pool < std::ssize(gradients); ++pool) {
    const bool is_trained = gradients[pool].defined();
    const double coefficient = is_trained ? gradients[pool].item<double>() : rise_at([&](int i) { return i == pool; });
    const bool is_by_rows = tail.pools[pool].spread.order == Spread::Order::kEven;
    weighting.terms.push_back({coefficient, is_by_rows ? 0 : ++counted, is_trained});
    sum += coefficient;
    size += std::abs(coefficient);
  }
  return std::abs(rise_at([](int) { return true; }) - sum) <= 1e-6 * size ? std::optional(weighting) : std::nullopt;
}

}  // namespace

bool lower_to_pools(const Tail& tail, std::span<Recording* const> microbatches, const ModelTensors& model) {
  const std::optional<Weighting> weighting = is_sum_of_means(tail) ? weighting_of(tail, model) : std::nullopt;
  if (!weighting) return false;
  for (Recording* microbatch : microbatches) {
    std::vector<double> weights{static_cast<double>(microbatch->rows)};
    for (size_t pool = 0; pool < weighting->terms.size(); ++pool) {
      if (weighting->terms[pool].pool > 0) weights.push_back(microbatch->pool_weights[pool]);
    }
    const std::vector<ValueId> values = microbatch->graph.loss_terms;
    const std::vector<LossTerm> terms = microbatch->terms;
    begin_terms(*microbatch, std::move(weights));
    for (size_t i = 0; i < terms.size(); ++i) add_term(*microbatch, values[i], weighting->terms[terms[i].pool]);
    if (weighting->offset != 0) add_term(*microbatch, add_one(*microbatch), {weighting->offset, 0, false});
  }
  return true;
}

}  // namespace pipewright
