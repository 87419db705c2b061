#include "engine/planning.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <numeric>

#include "engine/rewrite/split_backward.h"
#include "engine/step_totals.h"
#include "engine/transport/exchange.h"
#include "partitioner/planner.h"
#include "tracer/trace.h"

namespace pipewright {
namespace {

// Times a node as a stage would run it.
Cost time_node(const Microbatch& microbatch, const Node& node) {
  const Program& program = *microbatch.program;
  const auto split = program.rewrites ? split_backward_of(program.graph, node) : std::nullopt;
  const at::Tensor sum = split ? at::zeros(program.graph.type(node.inputs[split->weight]).sizes,
                                           program.graph.type(node.inputs[split->weight]).dtype)
                               : at::Tensor();
  return timed_cost(program.graph, microbatch.known, node, [&](Tensors inputs) -> Trial {
    const at::AutoGradMode tracked(true);
    if (!split) return {replay(program.graph, node, std::move(inputs), microbatch.random), [] {}};
    inputs[split->weight] = inputs[split->weight].detach();
    auto add = std::make_shared<AddGradient>();
    at::Tensor output = split->run(node, std::move(inputs), [add](AddGradient work) { *add = std::move(work); });
    return {{std::move(output)}, [add, &sum] { (*add)(sum, false); }};
  });
}

proto::Plan plan_for(const ModelCore& core, const Microbatch& microbatch) {
  const Program& program = *microbatch.program;
  // If every label of the first batch is masked, nothing is live; later batches will need it all.
  std::vector<int> nodes = program.live;
  if (program.graph.loss_terms.empty() && program.graph.outputs.empty()) {
    nodes.resize(program.graph.nodes.size());
    std::iota(nodes.begin(), nodes.end(), 0);
  }
  const GeneratorGuard generator;
  const proto::Trace trace = make_trace(program.graph, nodes, *core.tensors(), [&](const Node& node) {
    return core.config().trace_execution_times() ? time_node(microbatch, node) : computed_cost(program.graph, node);
  });
  return make_plan(trace, core.config(), {core.job().size()});
}

}  // namespace

proto::Plan agree_on_plan(const ModelCore& core, const RecordedStep& step, int replica) {
  Job& job = core.job();
  const int planner = core.layout().rank_of(0, replica);
  proto::Plan plan;
  Claim claim = core.claim(Call::kTrainStep);
  if (job.rank() == planner) {
    claim.failure =
        failure_of([&] { plan = plan_for(core, *std::ranges::max_element(step.microbatches, {}, size_of)); });
  }
  agree(job, claim);
  ABSL_CHECK(
      plan.ParseFromString(job.or_end([&] { return broadcast(job.world(), plan.SerializeAsString(), planner); })));
  return plan;
}

}  // namespace pipewright
