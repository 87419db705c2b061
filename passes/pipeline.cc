#include "passes/pipeline.h"

#include <absl/strings/str_cat.h>

#include "ir/live_rows.h"
#include "ir/verifier.h"
#include "passes/liveness.h"
#include "passes/parameter_casts.h"
#include "passes/projections.h"
#include "passes/row_programs.h"
#include "passes/synchronized_norms.h"
#include "passes/tensor_parallel.h"
#include "pipewright/error.h"

namespace pipewright {
namespace {

struct Pass {
  std::string_view name;
  void (*run)(Graph& graph, const PassOptions& options);
  std::string_view rewrite;  // If this is set, the pass runs only if the options have that rewrite.
};

template <void (*kRun)(Graph&)>
void plain(Graph& graph, const PassOptions& /*options*/) {
  kRun(graph);
}

// Gathering rows costs launches and passes over memory, which weigh more beside a GPU's matrix products.
void analyze_dead_rows(Graph& graph, const PassOptions& options) {
  graph.liveness = std::make_shared<const RowLiveness>(graph, options.on_gpu ? 1.0 / 4 : 1.0 / 16);
}

constexpr Pass kPasses[] = {
    {"eliminate_dead_code", plain<eliminate_dead_code>},
    {"fold_parameter_casts", plain<fold_parameter_casts>},
    {"analyze_dead_rows", analyze_dead_rows, kDeadRows},
    {"distribute", distribute},
    {"synchronize_norms", plain<synchronize_norms>},
    {"fuse", [](Graph& graph, const PassOptions& options) { fuse(graph, options.rules, options.may_draw); }},
    {"mark_gradients", plain<mark_gradients>},
    {"fuse_projections", fuse_projections, kLinear},
    {"fuse_row_programs", fuse_row_programs, kRowPrograms},
    {"mark_gradients", plain<mark_gradients>},
};

}  // namespace

Graph run_passes(Graph graph, const PassOptions& options) {
  for (const auto& [name, run, rewrite] : kPasses) {
    if (!rewrite.empty() && !options.has(rewrite)) continue;
    run(graph, options);
    if (const std::optional<std::string> defect = find_defect(graph)) {
      throw Error(absl::StrCat("the pass ", name, " left a malformed graph: ", *defect,
                               ". This is a fault in Pipewright. Report it; the config rewrites=false may avoid it."));
    }
  }
  return graph;
}

}  // namespace pipewright
