#include "engine/planning/subject.h"

#include "engine/planning/trace.h"
#include "partitioner/planner.h"
#include "passes/tensor_parallel.h"

namespace pipewright {
namespace {

// A kernel may use the parameters of several layers, which the config's pins or stages would keep apart. The plan is
// then made for a graph without such kernels. It serves the fused one too, in which the parameters travel to their
// kernel.
Graph with_room_to_cut(const ModelTensors& model, const proto::Config& resolved, Graph fused, const Graph& recorded,
                       PassOptions options) {
  const auto no_costs = [](std::span<const Node* const> distinct) { return std::vector<Cost>(distinct.size()); };
  if (can_cut_as_asked(make_trace(fused, model, no_costs), resolved)) return fused;
  std::vector<NamedRule> rules(options.rules.begin(), options.rules.end());
  std::erase_if(rules, [](const NamedRule& rule) { return rule.name == kProjections || rule.name == kRowPrograms; });
  options.rules = rules;
  return run_passes(recorded, options);
}

}  // namespace

Subject subject_of(const PlanRequest& request, const proto::Config& resolved, int tensor_ranks) {
  const Microbatch& microbatch = request.largest();
  const Graph& recorded = request.largest_as_recorded();
  Subject subject{recorded};
  if (tensor_ranks > 1)
    subject.choices = choose_splits(recorded, static_cast<int>(request.model.parameters().size()), tensor_ranks);
  std::vector<std::optional<Split>> splits;
  for (const SplitChoice& choice : subject.choices) splits.push_back(choice.split);
  PassOptions options = request.passes;
  options.tensor_parallel = {{0, tensor_ranks}, splits};

  // If every label of the first batch is masked, little may be live; later batches will need it all.
  if (microbatch.lacks_term || recorded.results().empty()) {
    distribute(subject.graph, options);
  } else {
    subject.graph =
        with_room_to_cut(request.model, resolved, tensor_ranks > 1 ? run_passes(recorded, options) : *microbatch.graph,
                         recorded, options);
  }
  return subject;
}

void add_splits(const Subject& subject, proto::Plan& plan) {
  for (int index = 0; const auto& [split, why_whole] : subject.choices) {
    proto::Plan::Parameter& parameter = *plan.mutable_parameters(index++);
    parameter.set_why_whole(why_whole);
    parameter.clear_split();
    if (!split) continue;
    parameter.mutable_split()->set_axis(split->axis);
    parameter.mutable_split()->mutable_segments()->Assign(split->segments.begin(), split->segments.end());
  }
  const std::set<std::string> names = whole_operators(subject.graph);
  plan.mutable_whole_operators()->Assign(names.begin(), names.end());
}

}  // namespace pipewright
