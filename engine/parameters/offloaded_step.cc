#include "engine/parameters/offloaded_step.h"

#include <ATen/ATen.h>

#include "engine/parameters/optimizer_state.h"
#include "engine/parameters/optimizer_step.h"
#include "proto/limits.h"
#include "tensors/contents.h"
#include "tensors/copy_lane.h"

namespace pipewright {
namespace {

struct Stepped {
  at::Tensor parameter;
  at::Tensor gradient;
};
using Part = std::vector<Stepped>;

// Takes the gradients away, so that the optimizer steps only the parameters that get theirs back.
std::vector<Part> take_parts(const torch::optim::Optimizer& optimizer) {
  std::vector<at::Tensor> parameters = parameters_of(optimizer);
  std::erase_if(parameters, [](const at::Tensor& parameter) { return !parameter.grad().defined(); });
  size_t all = 0;
  for (const at::Tensor& parameter : parameters) all += parameter.nbytes();
  std::vector<Part> parts(1);
  for (size_t bytes = 0; const at::Tensor& parameter : parameters) {
    if (bytes > 0 && bytes + parameter.nbytes() > all / proto::kOffloadedParts) parts.emplace_back();
    bytes = (parts.back().empty() ? 0 : bytes) + parameter.nbytes();
    parts.back().push_back({parameter, std::exchange(parameter.mutable_grad(), {})});
  }
  return parts;
}

class OffloadedStep {
 public:
  OffloadedStep(torch::optim::Optimizer& optimizer, at::Device device)
      : optimizer_(optimizer), states_(read_states(optimizer)), up_(device), down_(device) {}

  void run() {
    const std::vector<Part> parts = take_parts(optimizer_);
    Arrivals next = start_uploads(parts.front());
    for (size_t i = 0; i < parts.size(); ++i) {
      const Arrivals arrivals = std::exchange(next, i + 1 < parts.size() ? start_uploads(parts[i + 1]) : Arrivals());
      step(parts[i], arrivals);
    }
    if (last_download_) last_download_->done.synchronize();
  }

 private:
  using Arrivals = std::vector<std::pair<at::Tensor, CopyLane::Copy>>;

  std::vector<at::Tensor> state_of(const Part& part) const {
    std::vector<at::Tensor> tensors;
    for (const auto& [parameter, gradient] : part) {
      const auto state = states_.find(parameter.unsafeGetTensorImpl());
      if (state == states_.end()) continue;
      for (const auto& [name, tensor] : state->second.tensors) {
        if (is_shardable(name)) tensors.push_back(tensor);
      }
    }
    return tensors;
  }

  // The optimizer makes new tensors for state that is missing, or of another dtype than its parameter.
  bool keeps_its_tensors(const Stepped& stepped) const {
    const std::vector<at::Tensor> tensors = state_of({stepped});
    const auto fits = [&](const at::Tensor& tensor) { return tensor.dtype() == stepped.parameter.dtype(); };
    return !tensors.empty() && std::ranges::all_of(tensors, fits);
  }

  Arrivals start_uploads(const Part& part) const {
    Arrivals arrivals;
    for (const at::Tensor& tensor : state_of(part)) {
      if (tensor.is_cpu()) arrivals.emplace_back(tensor, up_.to_device(tensor));
    }
    return arrivals;
  }

  void step(const Part& part, const Arrivals& arrivals) {
    absl::flat_hash_map<const c10::TensorImpl*, at::Tensor> on_host;
    for (const auto& [tensor, copy] : arrivals) {
      on_host[tensor.unsafeGetTensorImpl()] = tensor.tensor_data();
      replace_contents(tensor, up_.await(copy));
    }
    for (const auto& [parameter, gradient] : part) parameter.mutable_grad() = gradient;
    move_state_to_parameters(optimizer_);
    step_optimizer(optimizer_);
    for (const auto& [parameter, gradient] : part) parameter.mutable_grad().reset();

    if (!std::ranges::all_of(part, [&](const Stepped& one) { return keeps_its_tensors(one); }))
      states_ = read_states(optimizer_);
    for (const at::Tensor& tensor : state_of(part))
      replace_contents(tensor,
                       last_download_.emplace(down_.to_host(tensor, on_host[tensor.unsafeGetTensorImpl()])).tensor);
  }

  torch::optim::Optimizer& optimizer_;
  ParameterStates states_;
  CopyLane up_;
  CopyLane down_;
  std::optional<CopyLane::Copy> last_download_;
};

}  // namespace

void step_offloaded(torch::optim::Optimizer& optimizer, at::Device device) {
  const at::NoGradGuard no_grad;
  OffloadedStep(optimizer, device).run();
}

}  // namespace pipewright
