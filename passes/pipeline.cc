#include "passes/pipeline.h"

#include <absl/strings/str_cat.h>

#include "ir/live_rows.h"
#include "ir/verifier.h"
#include "passes/liveness.h"
#include "passes/parameter_casts.h"
#include "passes/synchronized_norms.h"
#include "pipewright/error.h"

namespace pipewright {
namespace {

struct Pass {
  std::string_view name;
  void (*run)(Graph& graph, const PassOptions& options);
};

constexpr Pass kPasses[] = {
    {"eliminate_dead_code", [](Graph& graph, const PassOptions&) { eliminate_dead_code(graph); }},
    {"fold_parameter_casts", [](Graph& graph, const PassOptions&) { fold_parameter_casts(graph); }},
    {"analyze_dead_rows",
     [](Graph& graph, const PassOptions& options) {
       if (std::ranges::count(options.rules, kDeadRows, &NamedRule::name) > 0)
         graph.liveness = std::make_shared<const RowLiveness>(graph);
     }},
    {"synchronize_norms", [](Graph& graph, const PassOptions&) { synchronize_norms(graph); }},
    {"fuse", [](Graph& graph, const PassOptions& options) { fuse(graph, options.rules, options.may_draw); }},
    {"mark_gradients", [](Graph& graph, const PassOptions&) { mark_gradients(graph); }},
};

}  // namespace

Graph run_passes(Graph graph, const PassOptions& options) {
  for (const auto& [name, run] : kPasses) {
    run(graph, options);
    if (const std::optional<std::string> defect = find_defect(graph)) {
      throw Error(absl::StrCat("the pass ", name, " left a malformed graph: ", *defect,
                               ". This is a fault in Pipewright. Report it; the config rewrites=false may avoid it."));
    }
  }
  return graph;
}

}  // namespace pipewright
