#include "engine/loss/terms.h"

#include <ATen/ATen.h>

namespace pipewright {

void begin_terms(Recording& recording, std::vector<double> pool_weights) {
  recording.graph.loss_terms.clear();
  recording.graph.roots.clear();
  recording.graph.structure.add(recording.terms.size());
  recording.terms.clear();
  recording.pool_weights = std::move(pool_weights);
}

void add_term(Recording& recording, ValueId value, LossTerm term) {
  recording.lacks_term |= recording.pool_weights[term.pool] == 0;
  if (recording.pool_weights[term.pool] == 0) return;
  Graph& graph = recording.graph;
  term.differentiable &= graph.type(value).requires_grad;
  graph.loss_terms.push_back(value);
  if (term.differentiable) graph.roots.push_back(value);
  graph.structure.add(value).add(term.differentiable);
  recording.terms.push_back(term);
}

ValueId add_one(Recording& recording) {
  recording.known.push_back(at::ones({}, at::kDouble));
  recording.provenance.emplace_back();
  const auto index = static_cast<int>(recording.known.size() - 1);
  return recording.builder().add_source(Value::Source::kKnown, index, TensorType::of(recording.known.back()));
}

}  // namespace pipewright
