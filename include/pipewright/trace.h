#pragma once

#include <torch/nn/module.h>

#include <filesystem>
#include <memory>
#include <optional>

#include "pipewright/batch.h"
#include "pipewright/config.h"
#include "pipewright/step.h"

namespace pipewright {

namespace proto {
class Trace;
}

// A Trace is a step as numbers, from which `pipewright plan` lays the model out on any cluster.
class Trace {
 public:
  // This constructor is for the engine. The message is not part of the interface.
  explicit Trace(const proto::Trace& message);

  // A .pb file gets binary Protobuf, a .json file JSON, and any other Protobuf text.
  void save(const std::filesystem::path& file) const;

 private:
  std::shared_ptr<const proto::Trace> message_;
};

struct TraceOptions {
  // The trace covers every layout of this many ranks. By default it covers those of any power of two.
  std::optional<int> ranks{};
  // These two are as in DistributedModel::prepare.
  Optimizers optimizers{};
  JoinedLoss loss{};
};

namespace detail {
Trace trace(std::shared_ptr<torch::nn::Module> module, const BindBatch& bind, const Config& config,
            const TraceOptions& options);
}  // namespace detail

// Records a training step in this process alone, without running it. The module may be deferred or on the meta device,
// and stays as it is. `batch` is the whole batch of a step, over all replicas. The config's `hardware` says what device
// the trace is for, and need not be there.
template <class Batch, class Step>
Trace trace(std::shared_ptr<torch::nn::Module> module, const Batch& batch, Step&& step, const Config& config = {},
            const TraceOptions& options = {}) {
  return detail::trace(std::move(module), detail::binder(batch, step), config, options);
}

}  // namespace pipewright
