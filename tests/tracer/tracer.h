#pragma once

#include <functional>
#include <memory>

#include "tracer/recorder.h"

namespace pipewright {

// This records a loss in one process, without an engine.
class Tracer {
 public:
  explicit Tracer(const torch::nn::Module& module) : model(std::make_shared<ModelTensors>(module)) {}

  Recording record(const std::function<at::Tensor()>& loss) {
    StepContext context(model, shapes, /*training=*/true);
    Recording recording;
    const ReadValue no_reads = [](ValueId, std::span<const ValueId>) -> at::Tensor {
      throw std::logic_error("a read");
    };
    pipewright::record({1, [&] { return StepOutput{loss()}; }}, context, no_reads, recording);
    return recording;
  }

  std::shared_ptr<ModelTensors> model;
  ShapeInference shapes;
};

}  // namespace pipewright
