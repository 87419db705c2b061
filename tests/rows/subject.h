// A function of some parameters, run through the passes in one process.
#pragma once

#include <functional>
#include <vector>

#include "engine/runtime/interpreter.h"
#include "kernels/gpu/launcher.h"
#include "tests/tracer/tracer.h"

namespace pipewright::testing {

using TensorList = std::vector<at::Tensor>;
using Loss = std::function<at::Tensor(const TensorList& parameters)>;

// The loss, and then the gradient of each parameter, which may be undefined.
TensorList run_plain(const Loss& loss, const TensorList& values);

class Fused final : Interpreter::Environment {
 public:
  Fused(const Loss& loss, const TensorList& values, bool on_gpu = false);

  // Gives what run_plain does.
  TensorList run();
  // The names of the nodes that are no views, without their namespaces.
  std::string operators() const;
  std::string text() const;

 private:
  at::Tensor load(ValueId value) override {
    return parameters_[graph_.values[value].index].to(graph_.type(value).dtype);
  }
  const LiveRows* live_rows() const override { return &live_rows_; }

  torch::nn::Module module_;
  TensorList parameters_;
  Tracer tracer_;
  Recording recording_;
  Graph graph_;
  LiveRows live_rows_;
};

// While it lives, the CPU's row programs go to another function.
class ProgramLauncher {
 public:
  using Function = std::function<std::optional<std::string>(const kernels::rows::Launch&)>;
  explicit ProgramLauncher(Function function);
  ~ProgramLauncher() { kernels::gpu::set_launcher(c10::kCPU, usual_); }

 private:
  kernels::gpu::Launcher usual_;
};

}  // namespace pipewright::testing
