#include "tests/rows/subject.h"

#include <absl/strings/str_join.h>

#include "ir/printer.h"
#include "passes/pipeline.h"
#include "pipewright/config.h"

namespace pipewright::testing {
namespace {

TensorList with_gradients(const at::Tensor& loss, const TensorList& parameters) {
  TensorList results = torch::autograd::grad({loss}, parameters, {}, false, false, /*allow_unused=*/true);
  results.insert(results.begin(), loss.detach());
  return results;
}

TensorList registered(torch::nn::Module& module, const TensorList& values) {
  TensorList parameters;
  for (const at::Tensor& value : values)
    parameters.push_back(module.register_parameter(std::to_string(parameters.size()), value.clone()));
  return parameters;
}

}  // namespace

TensorList run_plain(const Loss& loss, const TensorList& values) {
  torch::nn::Module module;
  const TensorList parameters = registered(module, values);
  return with_gradients(loss(parameters), parameters);
}

Fused::Fused(const Loss& loss, const TensorList& values, bool on_gpu)
    : parameters_(registered(module_, values)),
      tracer_(module_),
      recording_(tracer_.record([&] { return loss(parameters_); })) {
  recording_.graph.roots = recording_.graph.loss_terms;
  graph_ = run_passes(recording_.graph, {rules_of(parse_config("rewrites=true").message()), true, on_gpu});
  live_rows_ = graph_.liveness->find(graph_, recording_.known);
}

TensorList Fused::run() {
  Interpreter interpreter(graph_, recording_.known, {}, *tracer_.model, at::kCPU, *this);
  for (const Node& node : graph_.nodes) interpreter.run({&node});
  return with_gradients(interpreter.fetch(graph_.loss_terms.at(0)), parameters_);
}

std::string Fused::operators() const {
  std::vector<std::string> names;
  for (const Node& node : graph_.nodes) {
    if (!node.is_view) names.push_back(node.name().substr(node.name().rfind(':') + 1));
  }
  return absl::StrJoin(names, " ");
}

std::string Fused::text() const {
  return to_string(recording_.graph, *tracer_.model) + "becomes\n" + to_string(graph_, *tracer_.model);
}

ProgramLauncher::ProgramLauncher(Function function) {
  static Function current;
  current = std::move(function);
  usual_ = kernels::gpu::set_launcher(
      c10::kCPU,
      {kernels::gpu::launch_on_cpu, [](const kernels::rows::Launch& launch, c10::Device) { return current(launch); }});
}

}  // namespace pipewright::testing
